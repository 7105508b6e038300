"""`bitparity list`, `explain` and `new`: what can be checked, its definition, and a stub for it."""

import json
import re
import textwrap
from collections.abc import Callable, Sequence
from typing import Any

from bitparity.conformance.adapters.key_values import parse_keywords
from bitparity.conformance.adapters.libraries.discovery import library_names
from bitparity.conformance.core.checks import CHECKS
from bitparity.conformance.core.contract import Contract
from bitparity.conformance.core.options import VALUE_DTYPES
from bitparity.conformance.core.ports import Port
from bitparity.conformance.core.signature import Signature
from bitparity.conformance.ops.catalogue import contract_names, get_contract
from bitparity.conformance.ops.wording import format_facts
from bitparity.reference.base.arrays import FLOAT_DTYPES, DType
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


def explanation(name: str, keywords: Sequence[str], example: str | None = None) -> str:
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
    contract = _contract(name, parse_keywords(keywords), example)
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


def _contract(name: str, options: dict[str, Any], example: str | None) -> Contract:
    if ":" not in name:
        return get_contract(name, options)
    # These bring torch, which a name does not need.
    from bitparity.conformance.adapters.importing import named
    from bitparity.conformance.engine.declaring import make_claim

    against = named(name, options | {"example": example})
    return make_claim(against.contract or name, "", **against.keywords).contract


def _indented(text: str) -> str:
    """Prose is wrapped. Text of several lines is a drawing, and keeps its shape."""
    return textwrap.indent(text, "  ") if "\n" in text else _WRAPPER.fill(text)


def stub(name: str, keywords: Sequence[str], cuda: bool) -> str:
    contract = get_contract(name, parse_keywords(keywords))
    function = re.sub(r"\W", "_", contract.name)
    return _cuda_stub(contract, function) if cuda else _python_stub(contract, function)


def _python_stub(contract: Contract, function: str) -> str:
    signature, options = contract.signature, options_text(contract.options.changed())
    claim = ", ".join(filter(None, [f'"{contract.name}"', options]))
    lines = [
        "from bitparity.conformance import implements",
        "",
        "",
        f'@implements({claim}, device="cpu")',
        f"def {function}({', '.join(signature.input_names)}):",
        f'    """{signature}, on torch tensors.',
        "",
        *(f"    {line}" for line in signature.describe_ports()),
        "",
        f"    `bitparity explain {contract.name}` gives the arithmetic.",
        '    """',
        "    raise NotImplementedError",
    ]
    return "\n".join(lines) + "\n"


def _cuda_stub(contract: Contract, function: str) -> str:
    signature = contract.signature
    inputs = contract.ordinary(tuple(signature.dims.values()), FLOAT_DTYPES["float32"])
    types = {
        port.name: ("" if port.updated else "const ")
        + f"{_cuda_type(signature, port, argument.dtype)}*"
        for port, argument in zip(signature.inputs, signature.arguments(inputs), strict=True)
        if not isinstance(argument, tuple)
    }
    names = signature.cuda_names(signature.output_names)[len(signature.inputs) :]
    returned = [port for port in signature.outputs if port.name not in signature.updated]
    for name, port in zip(names, returned, strict=True):
        types[name] = f"{_cuda_type(signature, port, signature.storage(inputs)[port.name].dtype)}*"
    types |= dict.fromkeys(["numel"] if signature.any_rank else signature.dims, "int64_t")
    launch = f"{function}<T><<<ceil_div(numel, 256), 256>>>({', '.join(types)})"
    annotations = {"contract": contract.name, **contract.options.changed(), "launch": launch}
    lines = [
        *(f"// {line}" for line in signature.describe_ports()),
        "",
        *(f"// bitparity: {key} = {json.dumps(value)}" for key, value in annotations.items()),
        "template <class T>",
        f"__global__ void {function}({', '.join(f'{t} {name}' for name, t in types.items())}) {{",
        f"  // `bitparity explain {contract.name}` gives the arithmetic.",
        "}",
    ]
    return "\n".join(lines) + "\n"


def _cuda_type(signature: Signature, port: Port, dtype: DType) -> str:
    """`T` is the dtype under test, or else the result's. Other narrow floats are bits."""
    result = signature.outputs[0]
    first = signature.logical[0]
    moves = first.format == result.format and (first.holds_codes or dtype.itemsize != 2)
    decodes = first.format is not None and not moves
    is_like_result = port is result or (port.format == result.format and dtype.itemsize == 2)
    if port.format is None or (decodes and is_like_result and dtype.name in VALUE_DTYPES):
        return "T"
    if dtype.name == "float32":
        return "float"
    return f"{'int' if dtype.kind == 'i' else 'uint'}{8 * dtype.itemsize}_t"
