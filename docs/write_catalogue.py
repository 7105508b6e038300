"""Prints docs/catalogue.md, from the definitions."""

from bitparity.conformance.ops.catalogue import contract_names, get_contract
from bitparity.conformance.ops.wording import format_facts
from bitparity.reference.formats.table import ALL_FORMATS
from bitparity.reference.gemm.accumulations import ACCUMULATIONS, Accumulation
from bitparity.reference.layouts.containers import CONTAINERS
from bitparity.reference.layouts.record import ROLES, Layout
from bitparity.reference.layouts.table import LAYOUTS
from bitparity.reference.recipes.record import Recipe
from bitparity.reference.recipes.table import RECIPES

Row = tuple[object, ...]

_INTRODUCTION = """\
# Catalogue

Every format, recipe, scale rule, layout and accumulation that bitparity ships.
`bitparity explain NAME` gives an entry's arithmetic, edge rules and source. *Evidence* says how far
it has been checked against the thing that it describes.

This page is generated: `python docs/write_catalogue.py > docs/catalogue.md`."""

# A longer scale rule is left to `explain`.
_LONGEST_RULE = 48

_ROLE_HEADINGS = {
    "any": "For any array",
    "codes": "Codes",
    "scales": "Scales",
    "weights": "Weights",
    "zero_points": "Zero points",
}


def _table(heading: str, columns: Row, rows: list[Row]) -> str:
    lines = [columns, ("---",) * len(columns), *rows]
    cells = ((str(cell).replace("|", "\\|") for cell in line) for line in lines)
    return "\n".join([heading, "", *(f"| {' | '.join(line)} |" for line in cells)])


def _size(size: object) -> str:
    return " x ".join(map(str, size)) if isinstance(size, tuple) else str(size)


def _recipe(recipe: Recipe) -> Row:
    along = f", axis {recipe.axis}" if recipe.axis != -1 else ""
    scale = "given" if recipe.static else recipe.scale_format
    if not recipe.static and len(recipe.scale_rule) <= _LONGEST_RULE:
        scale += f": `{recipe.scale_rule}`"
    return (
        f"`{recipe.name}`",
        recipe.element,
        _size(recipe.block) + along,
        scale,
        recipe.rounding,
        recipe.version,
        recipe.evidence,
    )


def _scale_rule(name: str) -> Row:
    contract = get_contract(name)
    options = ", ".join(
        f"`{option}={value!r}`" for option, value in contract.options.values().items()
    )
    evidence = dict(contract.explain())["Evidence"][0]
    return f"`{contract.name}`", f"`{contract.signature}`", options, evidence


def _layout(layout: Layout) -> Row:
    needs = "" if layout.shape_multiple == (1, 1) else _size(layout.shape_multiple)
    pads = "" if not layout.pads else "whole words" if layout.tile == (1, 1) else _size(layout.tile)
    return f"`{layout.name}`", layout.summary, needs, pads, layout.evidence


def _accumulations(name: str, by_kind: dict[str, Accumulation]) -> list[Row]:
    """One row for the kinds of operand that share a model."""
    return [
        (
            f"`{name}`",
            ", ".join(kind for kind, each in by_kind.items() if each == model),
            model.describe(),
            model.evidence,
            model.source,
        )
        for model in dict.fromkeys(by_kind.values())
    ]


def catalogue() -> str:
    formats: list[Row] = [
        (f"`{name}`", entry.bits, format_facts(entry).partition(": ")[2], entry.source)
        for name, entry in ALL_FORMATS.items()
    ]
    containers: list[Row] = [
        (f"`{name}`", entry.summary, entry.block, entry.block_bytes, entry.evidence)
        for name, entry in CONTAINERS.items()
    ]
    sections = [
        _INTRODUCTION,
        _table("## Formats", ("Name", "Bits", "Encoding", "Source"), formats),
        _table(
            "## Recipes",
            ("Name", "Element", "Block", "Scale", "Rounding", "Version", "Evidence"),
            list(map(_recipe, RECIPES.values())),
        ),
        _table(
            "## Scale rules",
            ("Contract", "Signature", "Options", "Evidence"),
            list(map(_scale_rule, contract_names("scale"))),
        ),
        "## Layouts",
        *(
            _table(
                f"### {_ROLE_HEADINGS[role]}",
                ("Name", "Arrangement", "Needs multiples of", "Pads to", "Evidence"),
                [_layout(layout) for layout in LAYOUTS.values() if layout.role == role],
            )
            for role in ROLES
        ),
        _table("### Containers", ("Name", "Block", "Values", "Bytes", "Evidence"), containers),
        _table(
            "## Accumulations",
            ("Name", "Operands", "Arithmetic", "Evidence", "Source"),
            [row for entry in ACCUMULATIONS.items() for row in _accumulations(*entry)],
        ),
    ]
    return "\n\n".join(sections)


if __name__ == "__main__":
    print(catalogue())
