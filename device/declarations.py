"""Formats, layouts and recipes as C++ declarations. Only their fields cross over."""

from collections.abc import Iterable
from functools import cache

import numpy as np

from bitparity.reference.errors import InputError
from bitparity.reference.formats import Format, get_format
from bitparity.reference.formulas import FUNCTIONS, Operation, Term, parse
from bitparity.reference.layout_record import Digit, Layout
from bitparity.reference.recipe_record import Recipe

_MX_RULES = ("floor", "ceil", "rceil", "even")
_SPELLINGS = {
    "+": "__fadd_rn({}, {})",
    "-": "__fsub_rn({}, {})",
    "*": "__fmul_rn({}, {})",
    "/": "__fdiv_rn({}, {})",
    "negate": "(-{})",
    "if": "({} ? {} : {})",
}


def cpp_bool(value: object) -> str:
    return "true" if value else "false"


def format_type(format: Format) -> str:
    kind = "floating" if format.kind == "float" else format.kind
    return (
        f"Format<Kind::{kind}, {format.bits}, {format.mantissa_bits}, {format.bias}, "
        f"{cpp_bool(format.signed)}, Specials::{format.specials}>"
    )


def layout_type(layout: Layout) -> str:
    if layout.offset or layout.transposed or (layout.word_bytes > 1 and layout.bits != 8):
        raise InputError(
            f"layout is {layout.name!r}, which this kernel cannot address directly; "
            "use row_major, and pack or unpack in a second call."
        )
    return digits_type(layout.tile, (layout.digits[name] for name in layout.memory_order))


def digits_type(tile: tuple[int, int], slowest_first: Iterable[Digit]) -> str:
    listed = ", ".join(f"Digit<{d.axis}, {d.weight}, {d.size or 0}>" for d in slowest_first)
    return f"Layout<{tile[0]}, {tile[1]}, {listed}>"


@cache
def recipe_struct(recipe: Recipe) -> str:
    """`struct Chosen`, as recipes.cuh reads it."""
    element = recipe.element_type
    named_rule = recipe.scale_rule in _MX_RULES
    has_negative_zero = element.kind == "float" and element.specials != "fnuz"
    rows, columns = recipe.block if isinstance(recipe.block, tuple) else (1, recipe.block)
    constants = {
        "int block": columns if isinstance(columns, int) else 0,
        "int block_rows": rows,
        "ScaleRule scale_rule": f"ScaleRule::{recipe.scale_rule if named_rule else 'formula'}",
        "float scale_min": _literal(recipe.scale_min),
        "Rounding scale_rounding": f"Rounding::{recipe.scale_rounding}",
        "Rounding rounding": f"Rounding::{recipe.rounding}",
        "bool saturate": cpp_bool(recipe.overflow == "saturate"),
        "bool negative_zero": cpp_bool(recipe.negative_zero or not has_negative_zero),
        "bool exact": cpp_bool(recipe.exact),
        "bool has_tensor_scale": cpp_bool(recipe.tensor_scale),
        "bool has_zero_point": cpp_bool(recipe.zero_point_format),
        "bool uses_extremes": cpp_bool(recipe.quantizer_names & {"lowest", "highest"}),
        "bool is_static": cpp_bool(recipe.static),
        "Nonfinite nonfinite": f"Nonfinite::{recipe.nonfinite}",
        "float amax_limit": _literal(recipe.amax_limit or 0),
    }
    formulas = {
        "tensor_scale": recipe.tensor_scale_rule,
        "amax": recipe.amax_rule,
        "raw_scale": None if named_rule else recipe.scale_rule,
        "zero_point": recipe.zero_point_rule,
        "factor": recipe.factor,
        "scaled": recipe.scaled,
        "decoded": recipe.decoder,
    }
    members = [
        f"using Element = {format_type(element)};",
        f"using Scale = {format_type(recipe.scale_type)};",
        f"using ZeroPoint = {format_type(get_format(recipe.zero_point_format or 'uint8'))};",
        *(f"static constexpr {name} = {value};" for name, value in constants.items()),
        *(
            f"static BITPARITY_INLINE float {name}(const Variables& v) "
            f"{{ return {_expression(parse(formula))}; }}"
            for name, formula in formulas.items()
            if formula
        ),
    ]
    return "struct Chosen {\n" + "".join(f"  {member}\n" for member in members) + "};\n"


def _expression(term: Term) -> str:
    if not isinstance(term, Operation):
        return f"v.{term}" if isinstance(term, str) else _literal(term)
    operands = [_expression(operand) for operand in term.operands]
    if term.name == "narrow":
        operands.insert(0, "v")
    if term.name in FUNCTIONS:
        return f"formula::{term.name}({', '.join(operands)})"
    return _SPELLINGS.get(term.name, f"({{}} {term.name} {{}})").format(*operands)


def _literal(number: float) -> str:
    with np.errstate(over="ignore"):
        narrowed = np.float32(number)
    if np.isfinite(narrowed):
        return f"{float(narrowed).hex()}f"
    return f"__uint_as_float({int(narrowed.view(np.uint32)):#x}u)"
