"""RoPE: the range of results of turning each pair of a head by its token's angle."""

from functools import reduce

import numpy as np

from bitparity.reference.base.arrays import Array, DType
from bitparity.reference.bounds.intervals import Interval, error_of


def pairs_of(pairing: str, rotary_dim: int) -> tuple[slice, slice]:
    """The first and the second member of every pair."""
    if pairing == "neox":
        return slice(rotary_dim // 2), slice(rotary_dim // 2, rotary_dim)
    return slice(0, rotary_dim, 2), slice(1, rotary_dim, 2)


@np.errstate(all="ignore")
def rotated(
    x: Array, cos_sin: Array, pairing: str, products: DType, further_roundings: int = 0
) -> Interval:
    """A pair (a, b) becomes (a * cos - b * sin, b * cos + a * sin), before the sum's rounding.

    `cos_sin` broadcasts against `x`, and holds the cosines and then the sines. Each product is
    rounded to `products`, or is fused into the sum. A later factor that is folded into the table
    adds `further_roundings` to each product, except where nothing turns.
    """
    wide = Interval.of(x).value
    cos, sin = np.split(cos_sin.astype(np.float64), 2, axis=-1)
    first, second = pairs_of(pairing, cos_sin.shape[-1])
    ends = [wide.copy() for _ in range(3)]
    for own, other, sign in ((first, second, -1.0), (second, first, 1.0)):
        terms = wide[..., own] * cos, wide[..., other] * (sign * sin)
        left, right = (
            (term, term.astype(np.float32).astype(products).astype(np.float64)) for term in terms
        )
        bounds = reduce(Interval.hull, (Interval.of(a + b) for a in left for b in right))
        if further_roundings:
            radius = error_of(further_roundings) * (np.abs(terms[0]) + np.abs(terms[1]))
            bounds = bounds.where((sin == 0) | ~(radius > 0), bounds.widened(radius))
        for whole, part in zip(ends, (bounds.value, bounds.low, bounds.high), strict=True):
            whole[..., own] = part
    return Interval(*ends)
