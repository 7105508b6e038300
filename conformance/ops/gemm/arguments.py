"""Between a GEMM's logical inputs, which hold values, and the arguments that a kernel is given."""

import math

import numpy as np
from numpy.typing import ArrayLike

from bitparity.conformance.core.storage import WrongSignature
from bitparity.reference.base.arrays import Array, Shape
from bitparity.reference.formats.casts import decode, encode
from bitparity.reference.formats.table import Format
from bitparity.reference.layouts.packing import unpack
from bitparity.reference.layouts.record import Layout


def as_given(values: Array, format: Format) -> Array:
    """Logical values in their format's own dtype."""
    with np.errstate(all="ignore"):
        if format.bits <= 8 and format.kind != "integer":
            return encode(values, format).view(np.dtype(format.dtype))
        return values.astype(format.dtype)


def as_logical(name: str, given: ArrayLike, format: Format) -> Array:
    """The float32 values of an argument in its format's dtype, or of its codes as bytes."""
    array = np.asarray(given)
    if array.dtype == np.uint8 and format.bits <= 8 and format.kind != "integer":
        return decode(array, format)
    if array.dtype != format.dtype:
        raise WrongSignature(f"{name} has dtype {array.dtype}, not {format.dtype}")
    return array.astype(np.float32)


def unpacked(name: str, buffer: Array, layout: Layout, shape: Shape, signed: bool = False) -> Array:
    wanted = math.prod(layout.buffer_shape(shape))
    if buffer.size != wanted:
        raise WrongSignature(
            f"{name} has {buffer.size} elements, but {list(shape)} in {layout.name} takes {wanted}"
        )
    is_bytes = layout.bits and buffer.itemsize == 1
    array: Array = unpack(
        buffer.view(np.uint8) if is_bytes else buffer, layout, shape, signed=signed
    )
    return array
