"""Formats, layouts and recipes as C++ declarations. Only their fields cross over."""

from collections.abc import Iterable
from functools import cache

import numpy as np

from bitparity.device.codegen.formula_source import expression, literal, with_shared_divisions
from bitparity.device.codegen.recipe_fields import (
    formats_of,
    formulas_of,
    keeps_lone_sign_bit,
    scale_rule_of,
)
from bitparity.reference.base.errors import InputError
from bitparity.reference.formats.table import Format
from bitparity.reference.layouts.record import Digit, Layout
from bitparity.reference.recipes.formulas import parse
from bitparity.reference.recipes.record import Recipe

_BUCKETS = 64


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
    formulas = formulas_of(recipe)
    scaled = with_shared_divisions(parse(str(formulas.pop("scaled"))))
    rows, columns = recipe.block if isinstance(recipe.block, tuple) else (1, recipe.block)
    constants = {
        "int block": columns if isinstance(columns, int) else 0,
        "int block_rows": rows,
        "ScaleRule scale_rule": f"ScaleRule::{scale_rule_of(recipe)}",
        "float scale_min": literal(recipe.scale_min),
        "Rounding scale_rounding": f"Rounding::{recipe.scale_rounding}",
        "Rounding rounding": f"Rounding::{recipe.rounding}",
        "bool saturate": cpp_bool(recipe.overflow == "saturate"),
        "bool negative_zero": cpp_bool(keeps_lone_sign_bit(recipe)),
        "bool exact": cpp_bool(recipe.exact),
        "bool has_tensor_scale": cpp_bool(recipe.tensor_scale),
        "bool has_zero_point": cpp_bool(recipe.zero_point_format),
        "bool uses_extremes": cpp_bool(recipe.quantizer_names & {"lowest", "highest"}),
        "bool uses_peak": cpp_bool("peak" in recipe.quantizer_names),
        "bool divides_by_shared": cpp_bool(scaled != parse(recipe.element_formula)),
        "bool is_static": cpp_bool(recipe.static),
        "Nonfinite nonfinite": f"Nonfinite::{recipe.nonfinite}",
        "float amax_limit": literal(recipe.amax_limit or 0),
    }
    members = [
        *(_format_member(name, format) for name, format in formats_of(recipe).items()),
        *(f"static constexpr {name} = {value};" for name, value in constants.items()),
        *(
            _function(f"float {name}(const Variables& v)", expression(parse(formula)))
            for name, formula in formulas.items()
            if formula
        ),
        "template <class Division>",
        _function("float scaled(const Variables& v, Division& divide)", expression(scaled)),
    ]
    return "struct Chosen {\n" + "".join(f"  {member}\n" for member in members) + "};\n"


def _format_member(name: str, format: Format) -> str:
    if format.kind != "table":
        return f"using {name} = {format_type(format)};"
    codes = [code for code, _ in format.levels]
    first_levels, reach = _buckets(format)
    buckets = (f"{{{n}, {literal(format.thresholds[n + reach // 2 - 1])}}}" for n in first_levels)
    members = (
        f"static constexpr int last_bucket = {_BUCKETS - 1}, levels_in_reach = {reach};",
        _look_up("Bucket", "bucket", buckets),
        _look_up("float", "value", (literal(value) for _, value in sorted(format.levels))),
        _look_up("float", "threshold", map(literal, format.thresholds)),
        _function("uint32 rising_code(int i)", "i")
        if codes == sorted(codes)
        else _look_up("uint32", "rising_code", map(str, codes)),
    )
    return f"struct {name} : {format_type(format)} {{ {' '.join(members)} }};"


def _buckets(format: Format) -> tuple[list[int], int]:
    """For `encode_by_search`: each bucket's first level, and a power of two that spans any."""
    centres, step = np.linspace(format.max_value, -format.max_value, _BUCKETS, retstep=True)
    # A little more than half a step allows for the kernel's roundings.
    lowest, highest = (np.searchsorted(format.thresholds, centres + k * step) for k in (0.6, -0.6))
    lowest[-1], highest[0] = 0, len(format.thresholds)
    reach = 1 << int((highest - lowest).max()).bit_length()
    return np.minimum(lowest, len(format.levels) - reach).tolist(), reach


def _look_up(type: str, name: str, entries: Iterable[str]) -> str:
    table = f"static constexpr {type} table[] = {{{', '.join(entries)}}};"
    return _function(f"{type} {name}(int i)", "table[i]", first=table)


def _function(signature: str, result: str, first: str = "") -> str:
    return f"static BITPARITY_INLINE {signature} {{ {first} return {result}; }}"
