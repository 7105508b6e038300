"""How an output sits in memory, and reading it from there."""

import math
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from bitparity.conformance.core.allowed import Allowed, any_code
from bitparity.reference.base.arrays import Array, DType, Shape
from bitparity.reference.formats.casts import decode
from bitparity.reference.formats.table import Format, get_format
from bitparity.reference.layouts.packing import codes_from, pack, spare_bits, unpack_with_padding
from bitparity.reference.layouts.record import Layout

# A test of something besides an output's codes, such as its padding, and what stands there.
Extra = tuple[Allowed, Array]


class WrongSignature(Exception):
    """The kernel takes or returns something other than what its contract says."""


@dataclass(frozen=True)
class Storage:
    """One output of one call: codes of `format` in a logical `shape`, placed by `layout`.

    An output `of_values` is returned as floats; any other as integers or in the format's dtype.
    The scales of an empty input are empty, but the signature may have `shown` a shape that is not.
    Where moving the elements is the work, as in a transpose, rows must be `dense` in memory.
    """

    format: Format
    shape: Shape
    layout: Layout | None = None
    padding: str = "zero"
    of_values: bool = False
    shown: Shape | None = None
    dense: bool = False
    or_dtype: str | None = None

    @cached_property
    def buffer_shape(self) -> Shape:
        shape = self.shown or self.shape
        return self.layout.buffer_shape(shape) if self.layout else shape

    @cached_property
    def dtype(self) -> DType:
        if self.layout and self.layout.bits:
            return np.dtype(self.layout.word)
        if self.of_values and self.format.dtype is not None:
            return self.format.dtype
        return self.format.code_dtype

    def write(self, codes: Array) -> Array:
        if self.shown:
            return np.zeros(self.buffer_shape, self.dtype)
        return (pack(codes, self.layout) if self.layout else codes).view(self.dtype)

    def read(self, name: str, returned: Array) -> tuple[Array, list[Extra]]:
        """The logical codes, and the verdict on any padding."""
        if returned.dtype != self.dtype and self.or_dtype and returned.dtype.name == self.or_dtype:
            if returned.dtype.kind == "i" and self.format.kind == "integer":
                # Stray high bits must not wrap around to a right value.
                returned = returned.clip(*self.format.code_range)
            returned = returned.astype(self.dtype)
        if self.shown:
            own = replace(self, shape=self.shown if returned.size else self.shape, shown=None)
            own.read(name, returned)
            return np.zeros(self.shape, self.format.code_dtype), []
        if self.format.kind == "exponent" and returned.dtype == np.float32:
            return self._read_powers_of_two(name, returned)
        returned = self._behind_view(name, returned)
        self._check(name, returned)
        size = math.prod(self.buffer_shape)
        buffer, layout = np.ascontiguousarray(returned).reshape(-1)[:size], self.layout
        if layout is None or layout.bits is None:
            buffer = buffer.view(self.format.code_dtype)
        if layout is None:
            return buffer.reshape(self.shape), []
        padded = unpack_with_padding(buffer, layout, self.shape)
        inside = (..., slice(self.shape[-2]), slice(self.shape[-1]))
        codes = codes_from(padded[inside], layout, self.format.code_range[0] < 0)
        if self.padding == "any":
            return codes, []
        paddings = []
        if padded.size > codes.size:
            is_padding = np.ones(padded.shape, bool)
            is_padding[inside] = False
            stored = padded.view(codes.dtype)
            zeros = Allowed(f"padding of {name}", self.format, np.zeros_like(stored))
            paddings.append((replace(zeros, judged=is_padding), stored))
        if (spare := spare_bits(buffer, layout, self.shape)).size:
            zeros = Allowed(f"padding bits of {name}", get_format("uint8"), np.zeros_like(spare))
            paddings.append((zeros, spare))
        return codes, paddings

    def _read_powers_of_two(self, name: str, returned: Array) -> tuple[Array, list[Extra]]:
        """E8M0 scales held as float32, whose exponent field is their code."""
        if self.layout and self.layout.bits:
            raise WrongSignature(f"{name} has dtype float32, not {self.dtype}")
        as_floats = replace(self, format=get_format("fp32"), of_values=True)
        bits, paddings = as_floats.read(name, returned)
        codes = (bits >> 23).astype(self.format.code_dtype)
        powers = Allowed.exactly(f"bits of {name}", as_floats.format, decode(codes, self.format))
        powers = powers.also(codes == self.format.nan_code, any_code, opens=False)
        return codes, [(powers, bits), *paddings]

    def _strides_due(self, returned: Array) -> Shape | None:
        """Those of the layout's [rows, columns] view, if `returned` has that view's shape."""
        view = self.layout.view_of(self.shape) if self.layout and returned.size else None
        return view[1] if view and returned.shape == view[0] else None

    def _may_be_buffer(self, returned: Array) -> bool:
        """One that was made by transposing has a view's shape only if it is square."""
        if len(self.buffer_shape) > 1:
            return squeezed(returned.shape) == squeezed(self.buffer_shape)
        return returned.flags.c_contiguous or returned.shape[-2] == returned.shape[-1]

    def reads_two_ways(self, returned: Array) -> bool:
        strides = self._strides_due(returned)
        if strides is None or returned.flags.c_contiguous:
            return False
        return _has_strides(returned, strides) and self._may_be_buffer(returned)

    def _behind_view(self, name: str, returned: Array) -> Array:
        """The buffer, if `returned` is a view of it. Padding that a view hides is not judged."""
        if self.layout is None or (strides := self._strides_due(returned)) is None:
            return returned
        if _has_strides(returned, strides):
            buffer = np.zeros(self.buffer_shape, returned.dtype)
            steps = [step * buffer.itemsize for step in strides]
            np.ndarray(returned.shape, buffer.dtype, buffer.view("u1"), strides=steps)[...] = (
                returned
            )
            return buffer
        if self._may_be_buffer(returned):
            return returned
        own = tuple(step // returned.itemsize for step in returned.strides)
        raise WrongSignature(
            f"{name} has shape {list(returned.shape)} and strides {own}, but in "
            f"{self.layout.name} that shape has strides {strides}"
        )

    def _check(self, name: str, returned: Array) -> None:
        as_bytes = returned.dtype.kind in "iu" and returned.itemsize == self.dtype.itemsize
        as_format = returned.dtype == self.format.dtype and returned.itemsize == self.dtype.itemsize
        if not as_format and (self.of_values or not as_bytes):
            raise WrongSignature(f"{name} has dtype {returned.dtype}, not {self.dtype}")
        is_matrix = len(squeezed(returned.shape)) == 2 and returned.size
        if self.dense and is_matrix and returned.squeeze().strides[1] != returned.itemsize:
            raise WrongSignature(f"{name} is only a view, whose rows are not contiguous in memory")
        wanted, size = self.buffer_shape, math.prod(self.buffer_shape)
        if returned.shape == wanted:
            return
        # A flat buffer may have any shape, and slack at its end.
        is_flat = self.layout is not None and (len(wanted) == 1 or returned.ndim == 1)
        squeezes = squeezed(returned.shape) == squeezed(wanted)
        if not (squeezes or (is_flat and returned.size >= size) or returned.size == size == 0):
            raise WrongSignature(f"{name} has shape {list(returned.shape)}, not {list(wanted)}")


def _has_strides(array: Array, strides: Shape) -> bool:
    """Even along an axis of one, the longer stride of a matrix shows that its padding is there."""
    own = [step // array.itemsize for step in array.strides]
    tells = [n > 1 for n in array.shape]
    tells[-2:] = (n > 1 or due > 1 for n, due in zip(array.shape[-2:], strides[-2:], strict=True))
    return all(
        step == due for step, due, matters in zip(own, strides, tells, strict=True) if matters
    )


def squeezed(shape: Shape) -> list[int]:
    return [n for n in shape if n != 1]
