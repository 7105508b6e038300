"""Between a GEMM's logical inputs, which hold values, and the arguments that a kernel is given."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from bitparity.conformance.core.plan import Inputs
from bitparity.conformance.core.ports import Port, Sizes
from bitparity.conformance.core.signature import Signature
from bitparity.conformance.core.storage import WrongSignature
from bitparity.reference.base.arrays import Array, Shape
from bitparity.reference.formats.casts import decode, encode
from bitparity.reference.formats.table import Format
from bitparity.reference.layouts.packing import pack, unpack
from bitparity.reference.layouts.record import Layout


def as_given(values: Array, format: Format) -> Array:
    """Logical values in their format's own dtype."""
    with np.errstate(all="ignore"):
        if format.bits <= 8 and format.kind != "integer":
            return encode(values, format).view(np.dtype(format.dtype))
        return values.astype(np.int8 if format.bits < 8 else format.dtype)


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


class PackedPort(Port):
    """An input that its layout moves as it is. Its buffer may come back in any shape."""

    def argument(self, logical: Array, sizes: Sizes) -> Array:
        buffer = pack(logical, self.layout) if self.layout else logical
        return buffer.reshape(-1) if None in self.axes else buffer

    def sizes_in(self, argument: Array) -> Sizes:
        """Only an operand shows them: scales may be padded, or cover part of a block."""
        return {}

    def read(self, argument: Array, sizes: Sizes) -> Array:
        if self.layout and self.layout.name != "row_major":
            signed = bool(self.format and self.format.kind == "integer" and self.format.signed)
            argument = unpacked(self.name, argument, self.layout, self.shape(sizes), signed)
        return Port(self.name, self.axes, transposed=self.transposed).read(argument, sizes)


class ValuePort(PackedPort):
    """Held as float32 values, and passed in its format's own dtype, or as codes below 8 bits."""

    format: Format

    def describe(self) -> str:
        if self.format.bits < 8 or (self.layout and self.layout.bits):
            return super().describe()
        listed = ", ".join(map(str, self._as_passed(self._axes)))
        arranged = self.layout.name if self.layout and self.layout.name != "row_major" else ""
        text = f"{self.format.dtype} {f'[{listed}]' if listed else '0-d'}"
        return ", ".join(filter(None, (text, arranged, self.note)))

    def argument(self, logical: Array, sizes: Sizes) -> Array:
        given = as_given(logical.T if self.transposed else logical, self.format)
        is_bits = self.format.bits < 8 or (self.layout and self.layout.bits)
        is_bits = is_bits and self.format.kind != "integer"
        return super().argument(given.view(np.uint8) if is_bits else given, sizes)

    def sizes_in(self, argument: Array) -> Sizes:
        if self.name not in ("a", "b"):
            return {}
        sizes = Port(self.name, self.axes, transposed=self.transposed).sizes_in(argument)
        per_byte = 8 // self.layout.bits if self.layout and self.layout.bits else 1
        return sizes | {"K": (sizes["K"][0] * per_byte,)}

    def read(self, argument: Array, sizes: Sizes) -> Array:
        return self.values_in(super().read(argument, sizes))

    def values_in(self, argument: Array) -> Array:
        format = self.format
        if argument.dtype == np.uint8 and format.bits <= 8 and format.kind != "integer":
            return decode(argument, format)
        if argument.dtype != (dtype := as_given(np.zeros(0), format).dtype):
            raise WrongSignature(f"{self.name} has dtype {argument.dtype}, not {dtype}")
        return argument.astype(np.float32)


class GemmSignature(Signature):
    """Its first input is [M, K], and its second is the other operand."""

    def sizes_in(self, arguments: Sequence[Array]) -> Sizes:
        """Those of somebody else's call."""
        return self.inputs[1].sizes_in(arguments[1]) | self.inputs[0].sizes_in(arguments[0])

    def inputs_from(self, arguments: Sequence[Any]) -> Inputs:
        given = list(map(np.asarray, arguments))
        sizes = self.sizes_in(given)
        (depth,) = sizes["K"]
        if depth % (block := self.block("K")):
            raise WrongSignature(f"K is {depth}, not a multiple of {block}")
        return {p.name: p.read(each, sizes) for p, each in zip(self.inputs, given, strict=True)}

    def block(self, dim: str) -> int:
        """The most of a dimension that one element of any input covers."""
        return math.lcm(*(axis.per for _, axis in self.along(list(self.dims).index(dim)).values()))
