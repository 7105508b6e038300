"""A contract's inputs and outputs, and how an output sits in memory."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from bitparity.conformance.acceptance import Comparison, exact
from bitparity.reference.arrays import Array, DType, Shape
from bitparity.reference.formats import Format, get_format
from bitparity.reference.layout_record import Layout
from bitparity.reference.packing import codes_from, pack, spare_bits, unpack_with_padding


@dataclass(frozen=True)
class Port:
    name: str
    description: str


def cuda_names(inputs: Sequence[str], outputs: Iterable[str]) -> list[str]:
    """Ports' names as CUDA source and launch lines spell them."""
    spelt = (f"{name}_out" if name in inputs else name.replace("%", "_percent") for name in outputs)
    return [*inputs, *spelt]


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

    @cached_property
    def buffer_shape(self) -> Shape:
        return self.layout.buffer_shape(self.shape) if self.layout else self.shape

    @cached_property
    def dtype(self) -> DType:
        if self.layout and self.layout.bits:
            return np.dtype(self.layout.word)
        if self.of_values and self.format.dtype is not None:
            return self.format.dtype
        return self.format.code_dtype

    def write(self, codes: Array) -> Array:
        return (pack(codes, self.layout) if self.layout else codes).view(self.dtype)

    def read(self, name: str, returned: Array) -> tuple[Array, list[Comparison]]:
        """The logical codes, and the verdict on any padding."""
        self._check(name, returned)
        size = math.prod(self.buffer_shape)
        buffer, layout = returned.reshape(-1)[:size], self.layout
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
        if counted := padded.size - codes.size:
            wrong = padded != 0
            wrong[inside] = False
            stored = padded.view(codes.dtype)
            paddings.append(
                Comparison(
                    f"padding of {name}",
                    self.format,
                    np.zeros_like(stored),
                    stored,
                    wrong,
                    counted=counted,
                )
            )
        if (spare := spare_bits(buffer, layout, self.shape)).size:
            paddings.append(
                exact(f"padding bits of {name}", get_format("uint8"), np.zeros_like(spare), spare)
            )
        return codes, paddings

    def _check(self, name: str, returned: Array) -> None:
        as_bytes = returned.dtype.kind in "iu" and returned.itemsize == self.dtype.itemsize
        as_format = returned.dtype == self.format.dtype and returned.itemsize == self.dtype.itemsize
        if not as_format and (self.of_values or not as_bytes):
            raise WrongSignature(f"{name} has dtype {returned.dtype}, not {self.dtype}")
        wanted, size = self.buffer_shape, math.prod(self.buffer_shape)
        if returned.shape == wanted:
            return
        # A flat buffer may have any shape, and slack at its end.
        is_flat = self.layout is not None and (len(wanted) == 1 or returned.ndim == 1)
        squeezes = [n for n in returned.shape if n != 1] == [n for n in wanted if n != 1]
        if not (squeezes or (is_flat and returned.size >= size) or returned.size == size == 0):
            raise WrongSignature(f"{name} has shape {list(returned.shape)}, not {list(wanted)}")
