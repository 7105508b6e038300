"""What every GEMM comes down to, once its layouts are undone."""

from dataclasses import dataclass, field
from functools import partial

import numpy as np

from bitparity.reference.base.arrays import Array
from bitparity.reference.bounds.sums import Operand
from bitparity.reference.gemm.chains import multiply_add

# The lowest and the highest value allowed, in float64.
Ends = tuple[Array, Array]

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

    `doubt` is how far a sum can move with the way in which its operands are rounded. Each row
    stands for `repeats` of the whole product's `rows_in_all`.
    """

    a: Operand
    b: Operand
    a_scale: Array = field(default_factory=_one)
    b_scale: Array = field(default_factory=_one)
    bias: Array = field(default_factory=_zero)
    c: Array = field(default_factory=_zero)
    pre_activation: Array | None = None
    d_scale: Array = field(default_factory=_one)
    doubt: Array = field(default_factory=_zero)
    repeats: Array = field(default_factory=_one)
    rows_in_all: Array = field(default_factory=_one)


def hull(*values: Array) -> Ends:
    """NaN among the values makes both ends NaN."""
    stacked = np.array(np.broadcast_arrays(*values), np.float64)
    return stacked.min(axis=0), stacked.max(axis=0)


def distinct(ends: Ends) -> tuple[Array, ...]:
    """Both ends, or only one if they are the same, which halves the work on them."""
    return ends[:1] if np.array_equal(*ends, equal_nan=True) else ends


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
