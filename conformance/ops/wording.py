"""For `explain`: its usual sections, and formats and layouts in words."""

from collections.abc import Sequence

from bitparity.conformance.core.contract import Section
from bitparity.conformance.judging.display import value_text
from bitparity.reference.base.evidence import Evidence
from bitparity.reference.formats.table import Format
from bitparity.reference.layouts.record import Layout

ROUNDING_WORDS = {
    "nearest_even": "to nearest, ties to even",
    "ties_away": "to nearest, ties away from zero",
    "ties_toward_zero": "to nearest, ties toward zero",
    "toward_zero": "toward zero",
    "up": "up",
    "down": "down",
    "stochastic": (
        "by adding random_bits / 2**random_width of a step to the magnitude and truncating"
    ),
}


def explanation(
    arithmetic: Sequence[str],
    edges: Sequence[str] = (),
    *,
    acceptance: Sequence[str] = (),
    oddities: Sequence[str] = (),
    source: str,
    evidence: str = Evidence.SOURCE,
) -> list[Section]:
    """The usual sections, in their order. An empty one is not shown."""
    return [
        ("Arithmetic", list(arithmetic)),
        ("Edge rules", list(edges)),
        ("Acceptance", list(acceptance)),
        ("Oddities", list(oddities)),
        ("Source", [source]),
        ("Evidence", [evidence]),
    ]


def format_facts(format: Format) -> str:
    largest = value_text(format.max_value)
    if format.kind == "table":
        return f"{format.name}: a table of {len(format.levels)} levels, up to {largest}"
    if format.kind == "integer":
        step = f" in steps of 2**-{format.mantissa_bits}" if format.mantissa_bits else ""
        return f"{format.name}: {format.bits}-bit integer{step}, up to {largest}"
    specials = {
        "ieee": "infinities and NaN",
        "fn": "NaN but no infinity",
        "fnuz": "NaN in place of -0, no infinity",
        "none": "no infinity or NaN",
    }
    return (
        f"{format.name}: {format.exponent_bits} exponent and {format.mantissa_bits} mantissa bits, "
        f"bias {format.bias}, up to {largest}, {specials[format.specials]}"
    )


def overflow_rule_text(format: Format, overflow: str) -> str:
    if overflow == "saturate":
        return "Overflow and infinities saturate."
    return f"Overflow and infinities give {'infinity' if format.specials == 'ieee' else 'NaN'}."


def layout_facts(layout: Layout) -> list[str]:
    facts = [f"{layout.name}: {layout.summary}" if layout.summary else layout.name]
    if layout.period != (1, 1) or layout.transposed:
        facts.append(
            f"row = [{layout.rows}], column = [{layout.columns}], stored as [{layout.order}], "
            f"slowest digit first{'; the words are then transposed' if layout.transposed else ''}"
        )
    if layout.offset:
        least, most = layout.code_range
        facts.append(f"A field holds code {layout.offset:+d}, for codes from {least} to {most}.")
    return facts + shape_rules(layout)


def shape_rules(layout: Layout) -> list[str]:
    rules = []
    if layout.shape_multiple != (1, 1):
        rules.append("The shape must be a multiple of {} x {}.".format(*layout.shape_multiple))
    if layout.tile != layout.shape_multiple:
        rules.append(
            "Each expert is padded with zeros to a multiple of {} x {}.".format(*layout.tile)
        )
    if layout.bits and layout.extents(layout.tile)[-1] * layout.bits % (8 * layout.word_bytes):
        rules.append(f"Zero bits fill up the last {layout.word} of each stream.")
    return rules
