"""What every GEMM comes down to, once its layouts are undone."""

from dataclasses import dataclass, field
from functools import partial, reduce

import numpy as np

from bitparity.reference.base.arrays import Array
from bitparity.reference.bounds.intervals import Interval
from bitparity.reference.bounds.sums import Operand
from bitparity.reference.gemm.chains import multiply_add

# Which float32 multiplication comes first. The last one is fused with the addition after it.
SCALE_ORDERS = {
    "any": "in any order",
    "product": "by their product",
    "a_first": "by a's and then by b's",
    "b_first": "by b's and then by a's",
}

_one = partial(np.ones, (), np.float32)
_zero = partial(np.zeros, (), np.float32)


@dataclass(frozen=True, eq=False)
class Problem:
    """a @ b.T * a_scale * b_scale + bias + c. The rest are float32, and broadcast to [M, N].

    `operand_error` is how far a sum can move with the way in which its operands are rounded. Each
    row stands for `repeats` of the whole product's `rows_in_all`.
    """

    a: Operand
    b: Operand
    a_scale: Array = field(default_factory=_one)
    b_scale: Array = field(default_factory=_one)
    bias: Array = field(default_factory=_zero)
    c: Array = field(default_factory=_zero)
    pre_activation: Array | None = None
    d_scale: Array = field(default_factory=_one)
    operand_error: Array = field(default_factory=_zero)
    repeats: Array = field(default_factory=_one)
    rows_in_all: Array = field(default_factory=_one)
    # Whether a sum is rounded to the output's type before the scales multiply it.
    rounds_before_scaling: bool = False


@np.errstate(invalid="ignore")
def hull(*values: Array) -> Interval:
    """From the least to the greatest, around their middle. NaN among them makes both ends NaN."""
    low, high = (np.asarray(reduce(pick, values), np.float64) for pick in (np.minimum, np.maximum))
    if not (low < high).any():
        return Interval(low, low, low)
    return Interval(low / 2 + high / 2, low, high)


def ends_of(interval: Interval) -> tuple[Array, ...]:
    """Both ends, or only one if they are the same, which halves the work on them."""
    return (interval.low,) if interval.is_point else (interval.low, interval.high)


def scaled_sums(
    value: Array, a_scale: Array, b_scale: Array, addend: Array, order: str
) -> list[Array]:
    """value * a_scale * b_scale + addend, in each way that `order` allows."""
    narrow, addend = value.astype(np.float32), addend.astype(np.float32)
    factors = {
        "product": (narrow, a_scale * b_scale),
        "a_first": (narrow * a_scale, b_scale),
        "b_first": (narrow * b_scale, a_scale),
    }
    if order != "any":
        return [multiply_add(*factors[order], addend)]
    sums = [value * a_scale.astype(np.float64) * b_scale + addend]
    sums += [left * right + addend for left, right in factors.values()]
    if addend.any():
        sums += [multiply_add(left, right, addend) for left, right in factors.values()]
    # A kernel that works in float64 still rounds to float32 before a narrower type, or does not.
    return [*sums, sums[0].astype(np.float32)]
