"""A contract's inputs and outputs, and how an output sits in memory."""

import math
from dataclasses import dataclass

import numpy as np

from bitparity.conformance.acceptance import Comparison
from bitparity.reference.arrays import Array, DType, Shape
from bitparity.reference.formats import Format
from bitparity.reference.layout_record import Layout
from bitparity.reference.packing import pack, unpack_with_padding


@dataclass(frozen=True)
class Port:
    name: str
    description: str


class WrongSignature(Exception):
    """The kernel takes or returns something other than what its contract says."""


@dataclass(frozen=True)
class Storage:
    """One output of one call: codes of `format` in a logical `shape`, placed by `layout`.

    An output `of_values` is returned as floats; any other as integers or in the format's dtype.
    """

    format: Format
    shape: Shape
    layout: Layout | None = None
    padding: str = "zero"
    of_values: bool = False

    @property
    def buffer_shape(self) -> Shape:
        return self.layout.buffer_shape(self.shape) if self.layout else self.shape

    @property
    def dtype(self) -> DType:
        if self.layout and self.layout.bits:
            return np.dtype(np.uint8)
        if self.of_values and self.format.dtype is not None:
            return self.format.dtype
        return self.format.code_dtype

    def write(self, codes: Array) -> Array:
        return (pack(codes, self.layout) if self.layout else codes).view(self.dtype)

    def read(self, name: str, returned: Array) -> tuple[Array, list[Comparison]]:
        """The logical codes, and the verdict on any padding."""
        self._check(name, returned)
        size = math.prod(self.buffer_shape)
        buffer = returned.reshape(-1)[:size].view(self.format.code_dtype)
        if self.layout is None:
            return buffer.reshape(self.shape), []
        padded = unpack_with_padding(buffer, self.layout, self.shape)
        if self.layout.bits and self.format.code_range[0] < 0:
            spare = 8 - self.layout.bits
            padded = (padded << spare).view(np.int8) >> spare
        inside = (..., slice(self.shape[-2]), slice(self.shape[-1]))
        codes = padded[inside]
        if padded.size == codes.size or self.padding == "any":
            return codes, []
        wrong = padded != 0
        wrong[inside] = False
        padding = Comparison(
            f"padding of {name}",
            self.format,
            np.zeros_like(padded),
            padded,
            wrong,
            counted=padded.size - codes.size,
        )
        return codes, [padding]

    def _check(self, name: str, returned: Array) -> None:
        as_bytes = returned.dtype.kind in "iu" and returned.itemsize == self.dtype.itemsize
        if returned.dtype != self.format.dtype and (self.of_values or not as_bytes):
            raise WrongSignature(f"{name} has dtype {returned.dtype}, not {self.dtype}")
        wanted, size = self.buffer_shape, math.prod(self.buffer_shape)
        if returned.shape == wanted:
            return
        # A flat buffer may have any shape, and slack at its end.
        is_flat = self.layout is not None and (len(wanted) == 1 or returned.ndim == 1)
        squeezes = [n for n in returned.shape if n != 1] == [n for n in wanted if n != 1]
        if not (squeezes or (is_flat and returned.size >= size) or returned.size == size == 0):
            raise WrongSignature(f"{name} has shape {list(returned.shape)}, not {list(wanted)}")
