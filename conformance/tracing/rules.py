"""One rule for each ATen operator: from its operands' ranges to its result's, before any cast."""

import math
from collections.abc import Callable, Sequence
from functools import partial, reduce
from operator import itemgetter
from typing import Any

import torch

from bitparity.conformance.tracing.nodes import dtype_of
from bitparity.conformance.tracing.ranges import arithmetic, casts, moves, products, sums
from bitparity.conformance.tracing.ranges.arithmetic import (
    FUNCTIONS,
    divide,
    less,
    maximum,
    minimum,
    multiply,
    truth,
)
from bitparity.conformance.tracing.ranges.context import Context, NoRule
from bitparity.conformance.tracing.ranges.integers import Choices, combined, masked, moving
from bitparity.conformance.tracing.ranges.range import Range, as_float32, at_corners
from bitparity.conformance.tracing.ranges.ranking import Ranking
from bitparity.reference.formats.casts import steps_are_bfloat16
from bitparity.reference.formats.table import get_format

Rule = Callable[..., Any]

# A longer sum of integers is no packing of fields into a word.
_MOST_FIELDS = 32


def _add(c: Context, a: Range, b: Range, alpha: Range | None = None) -> Range:
    if c.step.is_whole:
        return a + (b if alpha is None else b * alpha)
    b = b if alpha is None else multiply(b, alpha)
    if c.step.only_feeds_a_sum:
        return sums.add_in_any_order(a, b)
    if isinstance(a, sums.PartialSum) or isinstance(b, sums.PartialSum):
        whole = sums.add_in_any_order(a, b)
        return Range(whole.value, whole.low, whole.high)
    return arithmetic.add(a, b)


def _scales_an_exponent(c: Context) -> bool:
    """Whether it is a lone product with a constant, of which only the exponent is used."""
    step = c.step
    is_lone = not step.earlier_products and isinstance(step.node.args[1], int | float)
    return is_lone and step.only_feeds_an_exponent and step.dtype != torch.float64


def _multiply(c: Context, a: Range, b: Range) -> Range:
    if c.step.is_whole:
        return a * b
    if _scales_an_exponent(c):
        return (a * b).hull(a / arithmetic.reciprocal_of(b)).map(as_float32)
    return multiply(a, b, c.step.earlier_products)


def _divide(c: Context, a: Range, b: Range, rounding_mode: str | None = None) -> Range:
    if rounding_mode:
        quotient = a / b if c.step.is_whole else divide(a, b)
        if c.step.dtype in casts.HALVES:
            quotient = quotient.widened(quotient.finite_size * torch.finfo(c.step.dtype).eps)
        whole = quotient.map(torch.floor if rounding_mode == "floor" else torch.trunc)
        # torch takes the remainder off first, in the tensors' dtype, and differs around inf.
        is_special = quotient.largest.isinf() | b.largest.isinf()
        return arithmetic.rounded(whole, 2).with_either_zero().open_where(is_special)
    is_ieee = c.options.math == "ieee" and not c.step.earlier_products
    if not (is_ieee or _scales_an_exponent(c)):
        return divide(a, b, c.step.earlier_products)
    either = (a / b).hull(a * arithmetic.reciprocal_of(b))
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


def _round(c: Context, x: Range, decimals: Range | None = None) -> Range:
    if decimals is not None:
        raise NoRule("Rounding to decimals has no rule; multiply, round and divide.")
    return x.map(torch.round)


def _times_power_of_two(x: torch.Tensor, exponent: torch.Tensor) -> torch.Tensor:
    return x * exponent.exp2()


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
    "log2": lambda c, x: arithmetic.binary_logarithm(x, c.is_fast),
    "sin": lambda c, x: arithmetic.wave(torch.sin, x, c.is_fast),
    "cos": lambda c, x: arithmetic.wave(torch.cos, x, c.is_fast),
    "ldexp": _ldexp,
    "fmod": lambda c, a, b: arithmetic.remainder(torch.fmod, a, b),
    "remainder": lambda c, a, b: arithmetic.remainder(torch.remainder, a, b),
    "neg": lambda c, x: -x,
    "abs": lambda c, x: abs(x),
    "sign": lambda c, x: x.map(torch.sign),
    "copysign": lambda c, x, other: arithmetic.with_sign_of(x, other),
    "maximum": lambda c, a, b: maximum(a, b),
    "minimum": lambda c, a, b: minimum(a, b),
    "fmax": lambda c, a, b: arithmetic.ignoring_nan(maximum, a, b),
    "fmin": lambda c, a, b: arithmetic.ignoring_nan(minimum, a, b),
    "clamp": lambda c, x, min=None, max=None: arithmetic.clamp(x, min, max),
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
    "logical_or": lambda c, a, b: truth(truth(a) + truth(b)),
}

# On integers, these leave no gap in a range. Any other operator is run for each choice.
GAPLESS = {
    *("add", "sub", "neg", "abs", "maximum", "minimum", "clamp"),
    *("lt", "gt", "le", "ge", "eq", "ne", "logical_not", "logical_and", "logical_or"),
}
# For integers with too many choices to list.
WIDE_INTEGERS: dict[str, Rule] = {
    **{name: ELEMENTWISE[name] for name in (*GAPLESS, "mul", "div")},
    **dict.fromkeys(
        ("lshift", "bitwise_left_shift"), lambda c, x, n: at_corners(_times_power_of_two, x, n)
    ),
    **dict.fromkeys(
        ("rshift", "bitwise_right_shift"),
        lambda c, x, n: at_corners(_times_power_of_two, x, -n).map(torch.floor),
    ),
    **dict.fromkeys(("and", "bitwise_and"), lambda c, x, mask: masked(x, mask)),
    "where": lambda c, condition, a, b: arithmetic.choose(condition, a, b),
}


def _as_rows(x: Range, dim: int | Sequence[int] | None) -> Range:
    """With these axes, or all, as one last axis."""
    rank = len(x.shape)
    axes = [dim] if isinstance(dim, int) else list(dim or ())
    axes = axes if rank and axes else list(range(rank))
    count, last = math.prod(x.shape[axis] for axis in axes), list(range(-len(axes), 0))

    def as_rows(end: torch.Tensor) -> torch.Tensor:
        moved = end.movedim(axes, last)
        return moved.reshape(*moved.shape[: rank - len(axes)], count)

    return moving(x, as_rows)


def _by_rows(reduction: Callable[[Context, Range], Range]) -> Rule:
    """From a reduction along the last axis to one along any axes."""

    def rule(c: Context, x: Range, dim: Any = None, keepdim: bool = False, **dtype: Any) -> Range:
        y = reduction(c, _as_rows(_converted(c, x) if dtype.get("dtype") else x, dim))
        return moving(y, lambda end: end.reshape(c.step.shape))

    return rule


def _sum(c: Context, x: Range) -> Range:
    if c.step.dtype.is_floating_point:
        return sums.total(x, c.options.chain)
    if not isinstance(x, Choices) or not 0 < x.shape[-1] <= _MOST_FIELDS:
        return x.map(lambda end: end.sum(-1))
    fields = (moving(x, itemgetter((..., place))) for place in range(x.shape[-1]))
    return reduce(lambda a, b: combined(torch.add, [a, b], torch.int64, Range.__add__), fields)


def _moments(
    c: Context, x: Range, dim: Any = None, correction: Any = 1, keepdim: bool = False
) -> list[Range]:
    both = sums.moments(_as_rows(x, dim), 1 if correction is None else correction, c.options.chain)
    return [each.map(lambda end: end.reshape(c.step.shape)) for each in both]


def _from_rows(c: Context, x: Range, dim: int) -> Range:
    return moving(x, lambda end: end.movedim(-1, dim).reshape(c.step.shape))


def _running_sum(c: Context, x: Range, dim: int, dtype: torch.dtype | None = None) -> Range:
    rows = _as_rows(_converted(c, x) if dtype else x, dim)
    if not c.step.dtype.is_floating_point:
        return _from_rows(c, rows.map(lambda end: end.cumsum(-1)), dim)
    return _from_rows(c, sums.running_sum(rows, c.options.chain, c.step.dtype), dim)


def _ranked(c: Context, x: Range, dim: int, ranking: Ranking) -> list[Range]:
    own = None if c.own is None else _as_rows(Range.of(c.own), dim).low
    return [_from_rows(c, each, dim) for each in ranking(_as_rows(x, dim), own)]


def _topk(
    c: Context, x: Range, k: int, dim: int = -1, largest: bool = True, sorted: bool = True
) -> list[Range]:
    return _ranked(c, x, dim, Ranking(count=k, descending=largest, in_order=sorted))


def _sort(
    c: Context, x: Range, dim: int = -1, descending: bool = False, stable: bool | None = None
) -> list[Range]:
    # Integers have so many ties that some order must be taken, unless the kernel shows its own.
    is_stable = bool(stable) or (c.step.is_whole and c.own is None)
    count = (x.shape or (1,))[dim]
    return _ranked(c, x, dim, Ranking(count=count, descending=descending, is_stable=is_stable))


def _position(largest: bool, c: Context, x: Range, dim: Any = None, keepdim: bool = False) -> Range:
    rows = _as_rows(x, dim)
    own = None if c.own is None else c.own.reshape(*rows.shape[:-1], 1)
    first = Ranking(count=1, descending=largest, is_stable=True, nan_always_wins=True)
    return moving(first(rows, own)[1], lambda end: end.reshape(c.step.shape))


_largest = _by_rows(lambda c, x: sums.row_maximum(x))
_smallest = _by_rows(lambda c, x: -sums.row_maximum(-x))


def _extreme(largest: bool, c: Context, x: Range, *dim: Any, **more: Any) -> Any:
    """Along one axis, `max` and `min` also return indices, which are seldom used."""
    values = (_largest if largest else _smallest)(c, x, *dim, **more)
    if not dim:
        return values
    is_used = any(user.args[1] == 1 for user in c.step.node.users)
    return [values, _position(largest, c, x, *dim, **more) if is_used else None]


def _searched(c: Context, boundaries: Range, x: Range, **how: Any) -> Range:
    if how.get("sorter") is not None:
        raise NoRule("A `sorter` has no rule; gather the sorted sequence first.")
    x = x if isinstance(x, Range) else c.number(x)
    pairs = (boundaries.value, x.value), (boundaries.high, x.low), (boundaries.low, x.high)
    ends = (torch.searchsorted(a.contiguous(), b.contiguous(), **how).double() for a, b in pairs)
    y = Range(*ends)
    is_unknown = x.is_open | (boundaries.is_open | boundaries.low.isnan()).any()
    return Range(y.value, y.low * ~is_unknown, y.high.masked_fill(is_unknown, boundaries.shape[-1]))


def _converted(c: Context, x: Range, source: Any = None) -> Range:
    """To the step's dtype. The evaluation rounds to narrower floats."""
    given, dtype = dtype_of(source or c.step.node.args[0]), c.step.dtype
    if not dtype.is_floating_point:
        return casts.cast(x, dtype) if given.is_floating_point else casts.wrapped(x, dtype)
    return x.rounded_or_not() if given.itemsize >= 4 and given != torch.float32 else x


def _viewed(c: Context, x: Range, dtype: torch.dtype) -> Range:
    source = dtype_of(c.step.node.args[0])
    if 8 in (source.itemsize, dtype.itemsize) and source != dtype:
        raise NoRule("The bits of 64-bit values cannot be followed; use two of 32 bits.")
    return x if source == c.step.dtype else casts.viewed(x, source, c.step.dtype)


def _encoded(c: Context, x: Range, name: str, rounding: str, overflow: str | None) -> Range:
    if not steps_are_bfloat16(format := get_format(name)):
        raise NoRule(f"Codes of {name} have no rule; use `.to(dtype)`, or torch.bucketize.")
    return casts.codes_of(casts.to_format(x, format, rounding, overflow), format)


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
    "sum": _by_rows(_sum),
    "mean": _by_rows(lambda c, x: sums.mean(x, c.options.chain)),
    "any": _by_rows(lambda c, x: truth(truth(x).map(lambda end: end.sum(-1)))),
    "var": lambda *given, **more: _moments(*given, **more)[0],
    "var_mean": _moments,
    "cumsum": _running_sum,
    "amax": _largest,
    "amin": _smallest,
    "max": partial(_extreme, True),
    "min": partial(_extreme, False),
    "argmax": partial(_position, True),
    "argmin": partial(_position, False),
    "topk": _topk,
    "sort": _sort,
    "searchsorted": _searched,
    "bucketize": lambda c, x, boundaries, **how: _searched(c, boundaries, x, **how),
    **dict.fromkeys(("mm", "bmm", "_int_mm"), lambda c, a, b, *dtype: products.product(c, a, b)),
    "addmm": products.product_with_bias,
    "_scaled_mm": products.scaled_product,
    "convolution": products.convolution,
    "where": WIDE_INTEGERS["where"],
    "frexp": lambda c, x: arithmetic.mantissa_and_exponent(x),
    "_to_copy": lambda c, x, **placement: _converted(c, x),
    "copy": lambda c, old, new, *_: _filled(c, _converted(c, new, c.step.node.args[1])),
    "view_dtype": _viewed,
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

MOVES = moves.MOVES
RANKINGS = {"topk", "sort", "argmax", "argmin", "max", "min"}
PRODUCTS = {"mm", "bmm", "_int_mm", "addmm", "_scaled_mm", "convolution"}
# These give one of their operands' values, so that no rounding can follow.
SELECTIONS = MOVES | {
    *("neg", "abs", "maximum", "minimum", "fmax", "fmin", "relu", "where", "copysign"),
    *("amax", "amin", "max", "min", "topk", "sort", "copy", "_to_copy", "clamp", "view_dtype"),
}
