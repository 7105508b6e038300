"""`bitparity list` and `bitparity explain`."""

import textwrap
from collections.abc import Callable, Sequence

from bitparity.conformance.adapters.key_values import parse_keywords
from bitparity.conformance.adapters.libraries.discovery import library_names
from bitparity.conformance.core.checks import CHECKS
from bitparity.conformance.ops.catalogue import contract_names, get_contract
from bitparity.conformance.ops.wording import format_facts
from bitparity.reference.base.errors import one_of
from bitparity.reference.formats.table import ALL_FORMATS, FORMATS
from bitparity.reference.gemm.accumulations import ACCUMULATIONS
from bitparity.reference.layouts.containers import CONTAINERS
from bitparity.reference.layouts.table import LAYOUTS
from bitparity.reference.recipes.table import RECIPES
from bitparity.reports.views.text import options_text, printable

Rows = list[tuple[str, ...]]

_WRAPPER = textwrap.TextWrapper(
    100,
    initial_indent="  ",
    subsequent_indent="      ",
    break_long_words=False,
    break_on_hyphens=False,
)
_TABLES: dict[str, Callable[[], Rows]] = {
    "formats": lambda: [
        tuple(format_facts(entry).split(": ", 1)) for entry in ALL_FORMATS.values()
    ],
    "recipes": lambda: [
        (name, f"{entry.element} under {entry.scale_format}, block {entry.block}", entry.evidence)
        for name, entry in RECIPES.items()
    ],
    "layouts": lambda: [
        (name, entry.summary, entry.evidence) for name, entry in (LAYOUTS | CONTAINERS).items()
    ],
    "accumulations": lambda: [
        (name, kind, model.describe(), model.evidence)
        for name, models in ACCUMULATIONS.items()
        for kind, model in models.items()
    ],
    "contracts": lambda: [(name, str(get_contract(name).signature)) for name in contract_names()],
    "checks": lambda: list(CHECKS.items()),
    "libraries": lambda: [(name,) for name in library_names()],
}


def listing(kind: str) -> str:
    if one_of("kind", kind, [*_TABLES, "all"]) != "all":
        return _columns(_TABLES[kind]())
    return "\n\n".join(
        f"{name}\n{textwrap.indent(_columns(rows()), '  ')}" for name, rows in _TABLES.items()
    )


def _columns(rows: Rows) -> str:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return printable("\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows))


def explanation(name: str, keywords: Sequence[str]) -> str:
    """The bare name of a recipe, layout, format or accumulation stands for its first contract."""
    if name in ALL_FORMATS and f"cast/{name}" not in contract_names():
        return f"{format_facts(ALL_FORMATS[name])}\nSource: {ALL_FORMATS[name].source}"
    for family, table in (
        ("quantize", RECIPES),
        ("pack", LAYOUTS),
        ("unpack", CONTAINERS),
        ("cast", FORMATS),
    ):
        if name in table:
            name = f"{family}/{name}"
    if name in ACCUMULATIONS:
        kind, model = next(iter(ACCUMULATIONS[name].items()))
        gemm, operands = "gemm/fp8", f"a_format={kind.replace('fp8', 'e4m3fn')}"
        if model.block_scaled:
            gemm, operands = "gemm/block_scaled", "recipe=mxfp4"
        name, keywords = gemm, [f"accumulation={name}", operands, *keywords]
    contract = get_contract(name, parse_keywords(keywords))
    sections = [
        ("Signature", [str(contract.signature), *contract.signature.describe_ports()]),
        *contract.explain(),
        ("Options", [options_text(contract.options.values())]),
    ]
    parts = [contract.name]
    for heading, lines in sections:
        if any(lines):
            parts.append("\n".join([heading, *map(_indented, filter(None, lines))]))
    return printable("\n\n".join(parts))


def _indented(text: str) -> str:
    """Prose is wrapped. Text of several lines is a drawing, and keeps its shape."""
    return textwrap.indent(text, "  ") if "\n" in text else _WRAPPER.fill(text)
