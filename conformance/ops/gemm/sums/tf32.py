"""How float32 operands lose the 13 bits that a tensor core does not read."""

import numpy as np

from bitparity.reference.base.arrays import Array, bits_of

ROUNDINGS = {
    "toward_zero": "by truncation",
    "nearest_even": "by rounding to nearest, ties to even",
    "ties_away": "by rounding to nearest, ties away from zero",
    "any": "by any rounding, or stay as they are",
}
_STEP = 1 << 13


def rounded(values: Array, rounding: str) -> Array:
    is_odd = bits_of(values) // _STEP % 2
    carries = {"toward_zero": 0, "nearest_even": _STEP // 2 - 1 + is_odd, "ties_away": _STEP // 2}
    return _cut(values, carries[rounding])


def operand_error(a: Array, b: Array) -> Array:
    """How far a @ b.T can move if each finite operand becomes either of its TF32 neighbours."""
    sizes, steps = [], []
    for operand in (a, b):
        magnitudes = np.abs(np.where(np.isfinite(operand), operand, 0))
        sizes.append(np.fmin(_cut(magnitudes, _STEP - 1).astype(np.float64), 2.0**128))
        steps.append(sizes[-1] - _cut(magnitudes, 0))
    return np.asarray(steps[0] @ sizes[1].T + sizes[0] @ steps[1].T)


def _cut(values: Array, carry: Array | int) -> Array:
    bits = np.asarray(bits_of(values) + carry, np.uint32) & ~np.uint32(_STEP - 1)
    return np.where(np.isnan(values), values, bits.view(np.float32))
