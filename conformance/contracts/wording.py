"""Sentences about formats and layouts that several contracts use in `explain`."""

from bitparity.conformance.display import value_text
from bitparity.reference.formats import Format
from bitparity.reference.layout_record import Layout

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


def stored_text(format: Format, shape: str, layout: Layout | None = None) -> str:
    if format.bits > 8 and layout is not None:
        what = f"{format.dtype} {shape}"
    elif layout is not None and layout.bits:
        what = f"{format.name} codes {shape}, packed into uint8"
    else:
        what = f"{format.name} codes {shape}, as {format.code_dtype}"
    return what if layout is None or layout.name == "row_major" else f"{what}, {layout.name}"


def layout_facts(layout: Layout) -> list[str]:
    rows, columns = layout.tile
    facts = [f"{layout.name}: {layout.summary}" if layout.summary else layout.name]
    if (rows, columns) != (1, 1):
        facts.append(
            f"row = [{layout.rows}], column = [{layout.columns}], stored as [{layout.order}], "
            "slowest digit first"
        )
        edge = "Each expert is padded with zeros to" if layout.pads else "The shape must be"
        facts.append(f"{edge} a multiple of {rows} x {columns}.")
    return facts
