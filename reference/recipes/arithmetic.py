"""A recipe's arithmetic in NumPy: its formulas, and the MX family's exact power-of-two rules."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from bitparity.reference.base.arrays import FLOAT_DTYPES, Array, bits_of, quieted
from bitparity.reference.formats.table import Format
from bitparity.reference.recipes.formulas import (
    APPROXIMATE_FUNCTIONS,
    Operation,
    Term,
    names_in,
    parse,
)

# Which value an approximate step takes: the lowest allowed, the correctly rounded, the highest.
Side = Literal[-1, 0, 1]

_SMALLEST_NORMAL = np.float32(2.0**-126)
_BELOW_E4M3_MANTISSA = 0xFFFFF


def flush(value: Array) -> Array:
    return np.where(np.abs(value) < _SMALLEST_NORMAL, np.copysign(0, value), value)


def _through(dtype: str) -> Callable[[Array], Array]:
    return lambda value: value.astype(FLOAT_DTYPES[dtype]).astype(value.dtype)


def _without_mantissa(carry: int) -> Callable[[Array], Array]:
    def clear(value: Array) -> Array:
        bits = (bits_of(value.astype(np.float32)) + np.uint32(carry)) & np.uint32(0xFF800000)
        return np.where(np.isnan(value), value, np.asarray(bits).view(np.float32))

    return clear


_OPERATIONS: dict[str, Callable[..., Any]] = {
    "+": np.add,
    "-": np.subtract,
    "*": np.multiply,
    "/": np.divide,
    "==": np.equal,
    "!=": np.not_equal,
    "<": np.less,
    "<=": np.less_equal,
    ">": np.greater,
    ">=": np.greater_equal,
    "negate": np.negative,
    "abs": np.abs,
    "min": lambda a, b: np.fmin(quieted(a), quieted(b)),
    "max": lambda a, b: np.fmax(quieted(a), quieted(b)),
    "clamp": lambda value, least, most: np.minimum(np.maximum(value, least), most),
    "floor": np.floor,
    "ceil": np.ceil,
    "round": np.rint,
    "pow2_down": _without_mantissa(0),
    "pow2_up": _without_mantissa(0x7FFFFF),
    "pow2": lambda power: np.exp2(power.astype(np.float64)).astype(power.dtype),
    "log2": lambda value: np.log2(value.astype(np.float64)).astype(value.dtype),
    "flush": flush,
    "fp16": _through("float16"),
    "bf16": _through("bfloat16"),
}


def evaluate(formula: str, variables: Mapping[str, Array], side: Side = 0) -> Array:
    """The formula's value. It is float32 unless a variable is float64.

    `narrow` rounds to the dtype of the variable of that name. `side` picks an end of the range
    that approximate steps leave open.
    """
    # Each approximate step puts its candidates on a new leading axis: broadcasting tries them all.
    rank = max([0, *(variables[name].ndim for name in names_in(formula) if name in variables)])
    candidate_axes = 0

    def value_of(term: Term) -> Array:
        nonlocal candidate_axes
        if not isinstance(term, Operation):
            return variables[term] if isinstance(term, str) else np.asarray(term, np.float32)
        if term.name == "if":
            condition, chosen, other = term.operands
            holds = value_of(condition)
            if holds.all() and not candidate_axes:
                return value_of(chosen)
            return np.where(holds, value_of(chosen), value_of(other))
        operands = [value_of(operand) for operand in term.operands]
        if term.name == "narrow":
            return _through(variables["narrow"].dtype.name)(operands[0])
        if term.name not in APPROXIMATE_FUNCTIONS:
            return np.asarray(_OPERATIONS[term.name](*operands))
        choices = np.zeros((), np.int32)
        if side:
            choices = np.array([-1, 0, 1], np.int32).reshape(3, *[1] * (rank + candidate_axes))
            candidate_axes += 1
        if term.name == "rcp":
            return _approximate_reciprocal(operands[0], choices)
        dividend, divisor = operands
        if term.name == "div_full":
            shift = _into_reciprocal_range(divisor)
            return np.asarray(dividend * shift * _approximate_reciprocal(divisor * shift, choices))
        return np.where(choices == 0, dividend / divisor, dividend * (1 / divisor))

    with np.errstate(all="ignore"):
        result = value_of(parse(formula))
    if result.ndim <= rank:
        return result
    extreme = np.min if side < 0 else np.max
    return np.asarray(extreme(result, axis=tuple(range(result.ndim - rank))))


def _into_reciprocal_range(divisor: Array) -> Array:
    """The power of two after which neither the divisor nor its reciprocal is flushed."""
    size = np.abs(divisor)
    return np.select([size > 2.0**126, size < _SMALLEST_NORMAL], [0.25, 2.0**24], 1).astype("f4")


def _approximate_reciprocal(value: Array, ulps: Array) -> Array:
    """The correctly rounded reciprocal moved by `ulps`, where the hardware may be that far off.

    On Hopper it is correctly rounded for every operand with an E4M3 mantissa, 6 among them.
    """
    operand = flush(value.astype(np.float32))
    rounded = np.asarray(1 / operand)
    may_be_off = ((bits_of(operand) & _BELOW_E4M3_MANTISSA) != 0) & np.isfinite(rounded)
    return flush(np.asarray(rounded.view(np.int32) + ulps * may_be_off).view(np.float32))


@dataclass(frozen=True)
class PowerOfTwoRule:
    """With amax = m * 2**e and 1 <= m < 2, the scale is 2**(e - emax), doubled if `doubles`."""

    summary: str
    doubles: Callable[[Array, Format], Array]


POWER_OF_TWO_RULES = {
    "floor": PowerOfTwoRule(
        "2**(floor(log2(amax)) - emax)",
        lambda m, element: np.zeros(m.shape, bool),
    ),
    "ceil": PowerOfTwoRule(
        "2**(ceil(log2(amax)) - emax)",
        lambda m, element: m > 1,
    ),
    "rceil": PowerOfTwoRule(
        "the least power of two with amax <= element_max * scale",
        lambda m, element: m > element.max_value / 2.0**element.emax,
    ),
    "even": PowerOfTwoRule(
        "2**(floor(log2(amax rounded to the element's mantissa, ties up)) - emax)",
        lambda m, element: m >= 2 - 2.0 ** -(element.mantissa_bits + 1),
    ),
}


def power_of_two_scale(rule: str, amax: Array, element: Format) -> Array:
    """The scale before it is limited to its format. Zero, inf and NaN pass through."""
    half_m, exponent = np.frexp(amax)
    exponent = exponent - 1 - element.emax + POWER_OF_TWO_RULES[rule].doubles(2 * half_m, element)
    # 2**128 would overflow float32, and no scale format reaches it.
    scale = np.ldexp(np.float32(1), np.minimum(exponent, 127))
    return np.where(np.isfinite(amax) & (amax != 0), scale, amax).astype(np.float32)
