"""TransformerEngine's FP8 operations, which scale, cast and track amax in one pass."""

import numpy as np
from numpy.typing import ArrayLike

from bitparity.reference.base.arrays import Array, as_floats
from bitparity.reference.base.errors import InputError
from bitparity.reference.formats.casts import encode
from bitparity.reference.recipes.block_statistics import amax_of_rows
from bitparity.reference.recipes.quantized import as_tensor_wide


def scaled_cast(
    x: ArrayLike,
    scale: ArrayLike,
    amax: ArrayLike = 0.0,
    *,
    format: object = "e4m3fn",
    rounding: str = "nearest_even",
    overflow: str = "saturate",
) -> tuple[Array, Array, Array]:
    """The codes of `x * scale`, the running amax, and `1 / scale`, all computed in float32.

    The amax is that of `x` before scaling, merged into the given one. It ignores NaN.
    """
    values = as_floats("x", x)
    if values.dtype == np.float64:
        raise InputError(
            "x has dtype float64; pass float32, float16 or bfloat16, as a kernel gets."
        )
    multiplier = as_tensor_wide("scale", scale, ())
    with np.errstate(all="ignore"):
        values = values.astype(np.float32, copy=False)
        seen = amax_of_rows(values.reshape(1, values.size), "skip")[0, 0]
        return (
            encode(values * multiplier, format, rounding=rounding, overflow=overflow),
            np.asarray(np.maximum(as_tensor_wide("amax", amax, ()), seen)),
            np.asarray(1 / multiplier),
        )
