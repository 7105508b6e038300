"""One rule for each ATen operator: from its operands' ranges to its result's, before any cast."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from bitparity.conformance.tracing.nodes import dtype_of, name_of
from bitparity.conformance.tracing.ranges import (
    arithmetic,
    casts,
    moves,
    products,
    reductions,
    sums,
)
from bitparity.conformance.tracing.ranges.arithmetic import (
    FUNCTIONS,
    divide,
    less,
    maximum,
    minimum,
    multiply,
    truth,
)
from bitparity.conformance.tracing.ranges.context import Context, NoRule, Rule, with_declared_zeros
from bitparity.conformance.tracing.ranges.integers import bitwise, moving
from bitparity.conformance.tracing.ranges.range import Range, as_float32, at_corners
from bitparity.conformance.tracing.ranges.reductions import converted
from bitparity.reference.bounds.intervals import error_of
from bitparity.reference.formats.casts import steps_are_bfloat16
from bitparity.reference.formats.table import get_format


def _add(c: Context, a: Range, b: Range, alpha: Range | None = None) -> Range:
    if c.step.is_whole:
        return a + (b if alpha is None else b * alpha)
    b = b if alpha is None else multiply(b, alpha)
    if c.is_fast and [name_of(user) for user in c.step.node.users] == ["exp"]:
        # A fast softmax may multiply both terms by log2(e) before it subtracts them.
        return (a + b).widened((a.finite_size + b.finite_size) * error_of(3))
    if c.step.only_feeds_a_sum:
        return sums.add_in_any_order(a, b)
    if isinstance(a, sums.PartialSum) or isinstance(b, sums.PartialSum):
        whole = sums.add_in_any_order(a, b)
        return Range(whole.value, whole.low, whole.high)
    return arithmetic.add(a, b)


def _scales_an_exponent(c: Context) -> bool:
    """Whether it is a lone product with a constant, of which only the exponent is used."""
    step, factor = c.step, c.step.node.args[1]
    is_lone = not step.earlier_products and isinstance(factor, int | float) and factor != 0
    return is_lone and step.only_feeds_an_exponent and step.dtype != torch.float64


def _multiply(c: Context, a: Range, b: Range) -> Range:
    if c.step.is_whole:
        return a * b
    if _scales_an_exponent(c):
        factor: Any = c.step.node.args[1]
        return (a * b).hull(a / c.number(1 / factor)).map(as_float32)
    return multiply(a, b, c.step.earlier_products)


def _divide(c: Context, a: Range, b: Range, rounding_mode: str | None = None) -> Range:
    if rounding_mode:
        quotient = a / b if c.step.is_whole else divide(a, b)
        if c.step.dtype in casts.HALVES:
            quotient = quotient.widened(quotient.finite_size * torch.finfo(c.step.dtype).eps)
        quotient = arithmetic.or_flushed(quotient) if c.is_fast else quotient
        whole = quotient.map(torch.floor if rounding_mode == "floor" else torch.trunc)
        # torch takes the remainder off first, in the tensors' dtype, and differs around inf.
        is_special = quotient.largest.isinf() | b.largest.isinf()
        return arithmetic.rounded(whole, 2).with_either_zero().open_where(is_special)
    is_ieee = c.options.math == "ieee" and not c.step.earlier_products
    if not (is_ieee or _scales_an_exponent(c)):
        return divide(a, b, c.step.earlier_products)
    by_reciprocal = a * (c.number(1) / b).map(as_float32)
    may_fuse = any(name_of(user) in ("add", "sub") for user in c.step.node.users)
    either = (a / b).hull(by_reciprocal if may_fuse else by_reciprocal.map(as_float32))
    return either.map(as_float32) if _scales_an_exponent(c) else either.rounded_or_not()


def _power(c: Context, x: Range, exponent: Range) -> Range:
    base, power = (each if isinstance(each, int | float) else None for each in c.step.node.args)
    if base == 2 or (not x.shape and x.is_point and x.low == 2):
        return FUNCTIONS["exp2"](exponent, c.is_fast).map(lambda end: end.expand(c.step.shape))

    def as_root(root: Range) -> Range:
        """C's `pow` ignores the sign of zero and of inf, and a square root does not."""
        return root.open_where(x.low.signbit() & ((x.low == 0) | x.low.isinf()))

    usual: dict[float | None, Callable[[], Range]] = {
        1: lambda: x,
        2: lambda: arithmetic.square(x),
        -1: lambda: divide(c.number(1), x),
        0.5: lambda: as_root(FUNCTIONS["sqrt"](x, c.is_fast)),
        -0.5: lambda: as_root(arithmetic.reciprocal_root(x)),
    }
    if power in usual:
        return usual[power]()
    is_even = power is not None and power % 2 == 0
    return arithmetic.power(abs(x) if is_even else x, exponent, c.is_fast)


def _log2(c: Context, x: Range) -> Range:
    """Where it gives an exponent, the fast one's error would halve or double a scale."""
    gives_exponent = {name_of(user) for user in c.step.node.users} <= {"floor", "ceil"}
    return arithmetic.binary_logarithm(x, c.is_fast and not gives_exponent)


def _round(c: Context, x: Range, decimals: Range | None = None) -> Range:
    if decimals is not None:
        raise NoRule("Rounding to decimals has no rule; multiply, round and divide.")
    return x.map(torch.round)


def _shifted_left(c: Context, x: Range, places: Range) -> Range:
    return at_corners(lambda end, count: end * count.exp2(), x, places)


def _shifted_right(c: Context, x: Range, places: Range) -> Range:
    return _shifted_left(c, x, -places).map(torch.floor)


def _bitwise(name: str, c: Context, a: Range, b: Range) -> Range:
    return bitwise(name, a, b, c.step.dtype)


def _ldexp(c: Context, x: Range, exponent: Range) -> Range:
    """torch may form the power first, in the result's dtype."""
    power = FUNCTIONS["exp2"](exponent, c.is_fast)
    return multiply(x, power.hull(casts.cast(power, c.step.dtype)))


# Their numbers become ranges too. Where an operand may be anything, so may the result.
ELEMENTWISE: dict[str, Rule] = {
    "add": _add,
    "sub": lambda c, a, b, alpha=None: _add(c, a, -b, alpha),
    "mul": _multiply,
    "div": _divide,
    "reciprocal": lambda c, x: divide(c.number(1), x, c.step.earlier_products),
    "pow": _power,
    "rsqrt": lambda c, x: arithmetic.reciprocal_root(x),
    **{name: lambda c, x, f=f: f(x, c.is_fast) for name, f in FUNCTIONS.items()},
    "sigmoid": lambda c, x: arithmetic.sigmoid(x, c.is_fast),
    "log2": _log2,
    "sin": lambda c, x: arithmetic.wave(torch.sin, x, c.is_fast),
    "cos": lambda c, x: arithmetic.wave(torch.cos, x, c.is_fast),
    "ldexp": _ldexp,
    "fmod": lambda c, a, b: arithmetic.remainder(torch.fmod, a, b),
    "remainder": lambda c, a, b: arithmetic.remainder(torch.remainder, a, b),
    "neg": lambda c, x: arithmetic.negated(x),
    "abs": lambda c, x: abs(x),
    "sign": lambda c, x: x.map(torch.sign),
    "copysign": lambda c, x, other: arithmetic.with_sign_of(x, other),
    "maximum": lambda c, a, b: maximum(a, b),
    "minimum": lambda c, a, b: minimum(a, b),
    "fmax": lambda c, a, b: arithmetic.ignoring_nan(maximum, a, b),
    "fmin": lambda c, a, b: arithmetic.ignoring_nan(minimum, a, b),
    "clamp": lambda c, x, min=None, max=None: arithmetic.clamp(x, min, max),
    "clamp_min": lambda c, x, min: arithmetic.clamp(x, min, None),
    "relu": lambda c, x: maximum(x, c.number(0)),
    "round": _round,
    "floor": lambda c, x: x.map(torch.floor),
    "ceil": lambda c, x: x.map(torch.ceil),
    "trunc": lambda c, x: x.map(torch.trunc),
    "lt": lambda c, a, b: less(a, b),
    "gt": lambda c, a, b: less(b, a),
    "le": lambda c, a, b: less(a, b, torch.le),
    "ge": lambda c, a, b: less(b, a, torch.le),
    "eq": lambda c, a, b: arithmetic.equal(a, b),
    "ne": lambda c, a, b: arithmetic.negation(arithmetic.equal(a, b)),
    "isnan": lambda c, x: Range.of(x.low.isnan()),
    "isinf": lambda c, x: arithmetic.equal(abs(x), c.number(math.inf)),
    "signbit": lambda c, x: arithmetic.sign_bit(x),
    "logical_not": lambda c, x: arithmetic.negation(x),
    "logical_and": lambda c, a, b: truth(a) * truth(b),
    "logical_xor": lambda c, a, b: abs(truth(a) + -truth(b)),
    "logical_or": lambda c, a, b: truth(truth(a) + truth(b)),
}

# The fast forms of these may take or give zero in place of a subnormal.
FLUSHING = {*FUNCTIONS, "pow", "rsqrt", "sin", "cos", "floor", "ceil", "fmod", "remainder"}

# On integers, these leave no gap in a range. Any other operator is run for each choice.
GAPLESS = {
    *("add", "sub", "neg", "abs", "maximum", "minimum", "clamp"),
    *("lt", "gt", "le", "ge", "eq", "ne", "logical_not", "logical_and", "logical_or"),
}
# For integers with too many choices to list.
WIDE_INTEGERS: dict[str, Rule] = {
    **{name: ELEMENTWISE[name] for name in (*GAPLESS, "mul", "div")},
    **dict.fromkeys(("lshift", "bitwise_left_shift"), _shifted_left),
    **dict.fromkeys(("rshift", "bitwise_right_shift"), _shifted_right),
    **{
        f"{prefix}{name}": partial(_bitwise, name)
        for name in ("and", "or", "xor")
        for prefix in ("", "bitwise_")
    },
    "where": lambda c, condition, a, b: arithmetic.choose(condition, a, b),
}


def _searched(c: Context, boundaries: Range, x: Range, **how: Any) -> Range:
    if how.get("sorter") is not None:
        raise NoRule("A `sorter` has no rule; gather the sorted sequence first.")
    x = x if isinstance(x, Range) else c.number(x)
    pairs = (boundaries.value, x.value), (boundaries.high, x.low), (boundaries.low, x.high)
    ends = (torch.searchsorted(a.contiguous(), b.contiguous(), **how).double() for a, b in pairs)
    y = Range(*ends)
    # torch puts NaN last, but its compiler puts it first.
    is_unknown = x.is_open | x.low.isnan() | (boundaries.is_open | boundaries.low.isnan()).any()
    return Range(y.value, y.low * ~is_unknown, y.high.masked_fill(is_unknown, boundaries.shape[-1]))


def _viewed(c: Context, x: Range, dtype: torch.dtype) -> Range:
    source = dtype_of(c.step.node.args[0])
    if 8 in (source.itemsize, dtype.itemsize) and source != dtype:
        raise NoRule("The bits of 64-bit values cannot be followed; use two of 32 bits.")
    if source == c.step.dtype:
        return x
    if source.is_floating_point:
        x = casts.cast(x, source)
        # The bits of a wider float are taken apart, as for an exponent, and then its sign counts.
        x = with_declared_zeros(x, c.options) if source.itemsize == 1 else x
    return casts.viewed(x, source, c.step.dtype)


def _encoded(c: Context, x: Range, name: str, rounding: str, overflow: str | None) -> Range:
    if not steps_are_bfloat16(format := get_format(name)):
        raise NoRule(f"Codes of {name} have no rule; use `.to(dtype)`, or torch.bucketize.")
    values = casts.to_format(x, format, rounding, overflow)
    return casts.codes_of(with_declared_zeros(values, c.options), format)


def _attention_weights(c: Context, x: Range, dtype: torch.dtype) -> Range:
    """Rounded to `dtype` under a running maximum that is not known, after a fast exponential."""
    limits = torch.finfo(dtype)
    share = limits.eps / 2 + 2.0**-13 if dtype in casts.HALVES else 2.0**-19
    lost = limits.smallest_normal * (limits.eps / 2 if dtype == torch.float16 else 1)
    size = x.finite_size
    return x.widened(torch.minimum(size * share + lost, 2 * size))


def _filled(c: Context, value: float | Range) -> Range:
    filling = value if isinstance(value, Range) else c.number(value)
    return moving(filling, lambda end: end.expand(c.step.shape))


def _steps(c: Context, *limits: float, **placement: Any) -> Range:
    """torch adds a multiple of the step to the start, or to that of a group of elements."""
    start, _, step = (0, *limits, 1) if len(limits) == 1 else (*limits, 1)[:3]
    numbers = torch.arange(c.step.shape[0], dtype=torch.float64, device=c.device)
    exact = Range.of(start + numbers * step)
    if start % 1 == step % 1 == 0:
        return exact if c.step.is_whole else exact.rounded_or_not()
    radius = (abs(start) + numbers * abs(step)) * torch.finfo(c.step.dtype).eps * 2
    return exact.widened(radius)


OTHERS: dict[str, Rule] = {
    **reductions.RULES,
    "searchsorted": _searched,
    "bucketize": lambda c, x, boundaries, **how: _searched(c, boundaries, x, **how),
    **dict.fromkeys(("mm", "bmm", "_int_mm"), lambda c, a, b, *dtype: products.product(c, a, b)),
    "addmm": products.product_with_bias,
    "_scaled_mm": products.scaled_product,
    "convolution": products.convolution,
    "where": WIDE_INTEGERS["where"],
    "frexp": lambda c, x: arithmetic.mantissa_and_exponent(x),
    "_to_copy": lambda c, x, **placement: converted(c, x),
    "copy": lambda c, old, new, *_: _filled(c, converted(c, new, c.step.node.args[1])),
    "view_dtype": _viewed,
    "attention_weights": _attention_weights,
    "may_flush": lambda c, x: arithmetic.or_flushed(x),
    "encode": _encoded,
    "decode": lambda c, codes, name: casts.values_of(codes, get_format(name)),
    "scalar_tensor": lambda c, value, **placement: _filled(c, value),
    "full": lambda c, size, value, **placement: _filled(c, value),
    "full_like": lambda c, x, value, **placement: _filled(c, value),
    "arange": _steps,
    **dict.fromkeys(
        ("empty", "empty_permuted", "empty_strided"),
        lambda c, *size, **placement: c.anything(value=math.nan),
    ),
}

# These only select or count, so torch computes them, as it does any operator on integers. Where
# an operand is not certain they may give anything.
OF_CERTAIN_OPERANDS = {"nonzero", "masked_select", "histc", "cummax", "median"}

MOVES = moves.MOVES
RANKINGS = {"topk", "sort", "argmax", "argmin", "max", "min"}
PRODUCTS = {"mm", "bmm", "_int_mm", "addmm", "_scaled_mm", "convolution"}
# These give one of their operands' values, so that no rounding can follow.
SELECTIONS = MOVES | {
    *("neg", "abs", "maximum", "minimum", "fmax", "fmin", "relu", "where", "copysign"),
    *("amax", "amin", "max", "min", "topk", "sort", "copy", "_to_copy", "view_dtype"),
    *("clamp", "clamp_min", "masked_select", "cummax", "median"),
}
