"""Formats, layouts, recipes and the fused kernels' options as C++. Only fields cross over."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import cache
from typing import cast

import numpy as np

from bitparity.reference.base.errors import InputError, one_of
from bitparity.reference.formats.table import Format, get_format
from bitparity.reference.layouts.record import Digit, Layout
from bitparity.reference.recipes.formulas import FUNCTIONS, Operation, Term, parse
from bitparity.reference.recipes.record import Recipe, Ways

SCALE_RULES = ("formula", "floor", "ceil", "rceil", "even")  # `ScaleRule` in recipes.cuh
_NEAREST = ("nearest_even", "ties_away", "ties_toward_zero")
_SPELLINGS = {
    "+": "__fadd_rn({}, {})",
    "-": "__fsub_rn({}, {})",
    "*": "__fmul_rn({}, {})",
    "/": "__fdiv_rn({}, {})",
    "negate": "(-{})",
    "if": "({} ? {} : {})",
    "select": "formula::select({}, {}, {})",
    # `divide` is one of the ways in division.cuh.
    "shared /": "divide({}, {})",
    "NaN to min": "(Division::gives_nan ? formula::min({0}, {1}) : {0})",
    "NaN to max": "(Division::gives_nan ? formula::max({0}, {1}) : {0})",
    "rarely if": "(divide.rarely({}) ? {} : {})",
    "usually if": "(!divide.rarely(!{}) ? {} : {})",
    # `Ways.GUARD`, without its division.
    "guarded": "(divide.rarely(!is_finite_magnitude(fabsf(v.factor)) || !v.factor) ? {2} : {1})",
}
_GUARD = parse(Ways.GUARD.removeprefix(" if ").removesuffix(" else "))
_BUCKETS = 64
# A launcher fills in the input's type.
_TYPES = {"input": "{0}", "float32": "FP32", "float16": "FP16", "bfloat16": "BF16"}
_MOMENTS = ("before_rounding", "after_rounding")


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


def chosen_struct(types: Iterable[str], constants: Mapping[str, object], *functions: str) -> str:
    """`struct Chosen`, by which a kernel's template gets a generated description."""
    fields = (f"static constexpr {name} = {value};" for name, value in constants.items())
    members = "".join(f"  {member}\n" for member in (*types, *fields, *functions))
    return f"struct Chosen {{\n{members}}};\n"


@cache
def recipe_struct(recipe: Recipe) -> str:
    """`struct Chosen`, as recipes.cuh reads it."""
    formulas = formulas_of(recipe)
    plain = parse(str(formulas.pop("scaled")))
    scaled = _without_needless_limits(_marked(plain), recipe)
    rows, columns = recipe.block if isinstance(recipe.block, tuple) else (1, recipe.block)
    constants = {
        "int block": columns if isinstance(columns, int) else 0,
        "int block_rows": rows,
        "ScaleRule scale_rule": f"ScaleRule::{scale_rule_of(recipe)}",
        "float scale_min": _literal(recipe.scale_min),
        "Rounding scale_rounding": f"Rounding::{recipe.scale_rounding}",
        "Rounding rounding": f"Rounding::{recipe.rounding}",
        "bool saturate": cpp_bool(recipe.overflow == "saturate"),
        "bool negative_zero": cpp_bool(keeps_lone_sign_bit(recipe)),
        "bool exact": cpp_bool(recipe.exact),
        "bool has_tensor_scale": cpp_bool(recipe.tensor_scale),
        "bool has_zero_point": cpp_bool(recipe.zero_point_format),
        "bool uses_extremes": cpp_bool(recipe.quantizer_names & {"lowest", "highest"}),
        "bool uses_peak": cpp_bool("peak" in recipe.quantizer_names),
        "bool divides_by_shared": cpp_bool(divides_by_shared(recipe)),
        "bool tiny_quotient_is_zero": cpp_bool(_tiny_quotient_is_zero(plain, recipe)),
        "bool is_static": cpp_bool(recipe.static),
        "Nonfinite nonfinite": f"Nonfinite::{recipe.nonfinite}",
        "float amax_limit": _literal(recipe.amax_limit or 0),
    }
    return chosen_struct(
        (_format_member(name, format) for name, format in formats_of(recipe).items()),
        constants,
        *(
            _function(f"float {name}(const Variables& v)", _expression(parse(formula)))
            for name, formula in formulas.items()
            if formula
        ),
        "template <class Division>",
        _function("float scaled(const Variables& v, Division& divide)", _expression(scaled)),
    )


def _format_member(name: str, format: Format) -> str:
    if format.kind != "table":
        return f"using {name} = {format_type(format)};"
    codes = [code for code, _ in format.levels]
    first_levels, reach = _buckets(format)
    buckets = (f"{{{n}, {_literal(format.thresholds[n + reach // 2 - 1])}}}" for n in first_levels)
    members = (
        f"static constexpr int last_bucket = {_BUCKETS - 1}, levels_in_reach = {reach};",
        _look_up("Bucket", "bucket", buckets),
        _look_up("float", "value", (_literal(value) for _, value in sorted(format.levels))),
        _look_up("float", "threshold", map(_literal, format.thresholds)),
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


def scale_rule_of(recipe: Recipe) -> str:
    return recipe.scale_rule if recipe.scale_rule in SCALE_RULES[1:] else "formula"


def formats_of(recipe: Recipe) -> dict[str, Format]:
    element = recipe.element_type
    if element.bits > 8:
        raise InputError(f"recipe has {element.name} elements; the kernels take up to 8 bits.")
    rounded = {"rounding": element, "scale_rounding": recipe.scale_type}
    for field, format in rounded.items():
        if format.kind == "table" and getattr(recipe, field) not in _NEAREST:
            raise InputError(
                f"recipe has {field}={getattr(recipe, field)!r}; the kernels round {format.name} "
                f"only to nearest."
            )
    zero_point = get_format(recipe.zero_point_format or "uint8")
    return {"Element": element, "Scale": recipe.scale_type, "ZeroPoint": zero_point}


def formulas_of(recipe: Recipe) -> dict[str, str | None]:
    """In the order of `Formula` in interpreter.cuh."""
    return {
        "tensor_scale": recipe.tensor_scale_rule,
        "amax": recipe.amax_formula,
        "raw_scale": recipe.scale_rule if scale_rule_of(recipe) == "formula" else None,
        "zero_point": recipe.zero_point_rule,
        "factor": recipe.factor,
        "scaled": recipe.element_formula,
        "decoded": recipe.decoder,
    }


def keeps_lone_sign_bit(recipe: Recipe) -> bool:
    """False if the code that is just a sign bit means -0, and the recipe writes +0 for it."""
    element = recipe.element_type
    return recipe.negative_zero or element.kind != "float" or element.specials == "fnuz"


def _expression(term: Term) -> str:
    """A formula over the `Variables` of recipes.cuh."""
    if not isinstance(term, Operation):
        return f"v.{term}" if isinstance(term, str) else _literal(term)
    operands = [_expression(operand) for operand in term.operands]
    if term.name == "narrow":
        operands.insert(0, "v")
    if term.name == "/" and not any(map(_is_computed, term.operands)):
        # The compiler works this out itself, which it does not do for the intrinsic.
        return f"({' / '.join(operands)})"
    if term.name in FUNCTIONS:
        return f"formula::{term.name}({', '.join(operands)})"
    return _SPELLINGS.get(term.name, f"({{}} {term.name} {{}})").format(*operands)


def _is_computed(term: Term) -> bool:
    return isinstance(term, Operation | str) and term != "element_max"


def _literal(number: float) -> str:
    with np.errstate(over="ignore"):
        narrowed = np.float32(number)
    if np.isfinite(narrowed):
        return f"{float(narrowed).hex()}f"
    return f"__uint_as_float({int(narrowed.view(np.uint32)):#x}u)"


def divides_by_shared(recipe: Recipe) -> bool:
    """Whether its elements go through division.cuh."""
    formula = parse(recipe.element_formula)
    return _marked(formula) != formula


def _without_needless_limits(formula: Term, recipe: Recipe) -> Term:
    """Saturating to a float does the work of both limits, but only the inner one replaces NaN."""
    saturates = recipe.overflow == "saturate" and recipe.element_type.kind == "float"
    if not saturates or recipe.limit or recipe.nan_becomes not in ("highest", "lowest"):
        return formula
    inner = cast(Operation, cast(Operation, formula).operands[0])
    is_quotient = inner.operands[0] == Operation("shared /", ("x", "scale"))
    return Operation(f"NaN to {inner.name}", inner.operands) if is_quotient else inner


def _tiny_quotient_is_zero(formula: Term, recipe: Recipe) -> bool:
    """Whether the formula is one quotient within limits, and any below 2**-50 gets a zero code."""
    while isinstance(formula, Operation) and formula.name in ("min", "max"):
        formula, limit = formula.operands
        if _varies(limit):
            return False
    element = recipe.element_type
    is_coarse = element.kind in ("float", "integer") and element.bias + element.mantissa_bits < 40
    return (
        formula == parse("x / scale")
        and is_coarse
        and recipe.rounding in (*_NEAREST, "toward_zero")
    )


def _marked(term: Term) -> Term:
    """Marks each quotient of an element by a value of its block, and each rare case."""
    if not isinstance(term, Operation):
        return term
    operands = tuple(map(_marked, term.operands))
    if term.name == "if" and operands[0] == _GUARD:
        return Operation("guarded", operands)
    name = "shared /" if _is_shared_quotient(term) else _rare_choice(term) or term.name
    # Behind a branch, each element would take its own reciprocal.
    return Operation("select" if name == "if" and operands != term.operands else name, operands)


def _rare_choice(term: Term) -> str | None:
    """Where a block chooses between dividing and something cheaper, dividing is rare."""
    if not isinstance(term, Operation) or term.name != "if":
        return None
    condition, first, second = term.operands
    if _varies(condition) or not (_varies(first) and _varies(second)):
        return None
    if _always_divides(first) == _always_divides(second):
        return None
    return "rarely if" if _always_divides(first) else "usually if"


def _is_shared_quotient(term: Operation) -> bool:
    return term.name == "/" and _varies(term.operands[0]) and not _varies(term.operands[1])


def _always_divides(term: Term) -> bool:
    if not isinstance(term, Operation):
        return False
    if term.name == "if":
        return all(map(_always_divides, term.operands[1:]))
    return _is_shared_quotient(term) or any(map(_always_divides, term.operands))


def _varies(term: Term) -> bool:
    return any(map(_varies, term.operands)) if isinstance(term, Operation) else term == "x"


@dataclass(frozen=True, kw_only=True)
class Arithmetic:
    """Where a fused kernel rounds and approximates. The fields are its contract's options."""

    math: str = "libm"
    factor_dtype: str = "float32"
    intermediate_dtype: str = "float32"
    amax_taken: str = "after_rounding"
    dbias_taken: str = "before_rounding"

    @property
    def math_type(self) -> str:
        return f"Math::{one_of('math', self.math, ('libm', 'approx'))}"

    @property
    def roundings_type(self) -> str:
        types = ("factor_dtype", "intermediate_dtype")
        arguments = [_TYPES[one_of(name, getattr(self, name), _TYPES)] for name in types] + [
            cpp_bool(one_of(name, getattr(self, name), _MOMENTS) == "after_rounding")
            for name in ("amax_taken", "dbias_taken")
        ]
        return f"Roundings<{', '.join(arguments)}>"


IN_FLOAT32 = Arithmetic()


def fp8_type(format: object) -> str:
    chosen = get_format(format)
    if chosen.bits != 8 or chosen.kind != "float":
        raise InputError(f"format is {chosen.name!r}; use an FP8 format, such as 'e4m3fn'.")
    return format_type(chosen)
