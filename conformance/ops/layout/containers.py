"""`pack/`, `unpack/` and `dequantize/<layout>` for layouts that hold codes and scales together."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from bitparity.conformance.core.allowed import Allowed, Observed
from bitparity.conformance.core.contract import EDGE_CHECKS, Contract, Section
from bitparity.conformance.core.options import DTypeName, Flag, Options
from bitparity.conformance.core.plan import Case, Inputs, Plan, repeated, scrambled, thinned
from bitparity.conformance.core.ports import SHAPE, Axis, Port
from bitparity.conformance.core.registry import operation
from bitparity.conformance.core.signature import Signature
from bitparity.conformance.core.storage import WrongSignature
from bitparity.conformance.inputs.codes import LABELS, codes_for
from bitparity.conformance.ops.cast.contracts import narrowed, narrowing_text
from bitparity.conformance.ops.layout.drawing import draw_block
from bitparity.reference.base.arrays import Array, Shape
from bitparity.reference.formats.table import Format, get_format
from bitparity.reference.layouts.containers import CONTAINERS, Container
from bitparity.reference.layouts.packing import quantized_from, read_parts, write_parts
from bitparity.reference.recipes.quantized import dequantize

_TOP_FLOAT16_EXPONENT_BIT = 0x4000


class BlockOptions(Options):
    experts: Flag = False


class DequantizeBlockOptions(BlockOptions):
    out_dtype: DTypeName = "float32"


@dataclass(frozen=True, kw_only=True, eq=False)
class FromBuffer(Signature):
    """The kernel is given one buffer, which holds all the parts."""

    container: Container

    def arguments(self, inputs: Inputs) -> tuple[Array | Shape, ...]:
        return (write_parts(inputs, self.container), self.shape_of(inputs))[: len(self.inputs)]

    def inputs_from(self, arguments: Sequence[Any]) -> Inputs:
        container, buffer = self.container, np.asarray(arguments[0])
        if arguments[1:]:
            return read_parts(buffer, container, self.stated_shape(arguments[1]))
        shape = sum(self.inputs[0].sizes_in(buffer).values(), ())
        if buffer.shape[-1] % container.block_bytes or buffer.dtype not in ("u1", "i1"):
            raise WrongSignature(
                f"buffer is {buffer.dtype} {list(buffer.shape)}, not rows of whole blocks of "
                f"{container.block_bytes} bytes"
            )
        return read_parts(buffer, container, shape)


@dataclass(frozen=True, kw_only=True)
class Blocks(Contract):
    """Its logical inputs are the container's parts, as codes."""

    options: BlockOptions

    @property
    def container(self) -> Container:
        return CONTAINERS[self.options.subject]

    def _port(self, name: str, format: Format, count: int) -> Port:
        """`count` of it to a block."""
        common = math.gcd(count, self.container.block)
        axis = Axis("cols", self.container.block // common, count // common)
        return Port(name, ("rows", axis), format, holds_codes=True)

    @property
    def arrays(self) -> tuple[Port, ...]:
        """The container, unpacked."""
        container, recipe = self.container, self.container.recipe
        scales = max(part.count for part in container.parts[1:])
        arrays = (
            ("codes", recipe.element, container.block),
            ("scales", recipe.scale_format, scales),
            ("zero_points", recipe.zero_point_format, scales),
        )
        return tuple(self._port(name, get_format(f), count) for name, f, count in arrays if f)

    @property
    def buffer(self) -> Port:
        row = Axis("cols", self.container.block, self.container.block_bytes)
        return Port("buffer", ("rows", row), get_format("uint8"), f"in {self.container.name}")

    def from_buffer(self, inputs: tuple[Port, ...], outputs: tuple[Port, ...]) -> Signature:
        container = self.container
        return FromBuffer(
            dims={"rows": 1, "cols": container.block},
            inputs=inputs,
            outputs=outputs,
            parts=tuple(self._port(part.name, part.format, part.count) for part in container.parts),
            container=container,
        ).for_experts(self.options.experts)

    def explain(self) -> list[Section]:
        container = self.container
        facts = [
            f"{container.name}: {container.summary}",
            *(f"{name} = {a} * {b}, exact in float32" for name, a, b in container.products),
            f"value = {container.recipe.decoder}",
        ]
        return [
            ("Layout", facts),
            ("Edge rules", [f"Rows are whole blocks of {container.block}. There is no padding."]),
            ("Source", [container.source]),
            ("Evidence", [container.evidence]),
            ("One block", ["\n".join(draw_block(container))]),
        ]

    def from_values(self, x: Array) -> Inputs:
        blocks, parts = x.reshape(-1, self.container.block), {}
        for number, part in enumerate(self.container.parts):
            codes = scrambled(blocks[:, number : number + part.count], part.bits)
            # With that bit clear, a float16 is finite.
            codes = (codes & ~np.uint64(_TOP_FLOAT16_EXPONENT_BIT)).astype(part.format.code_dtype)
            parts[part.name] = codes.reshape(self.container.part_shape(part.name, x.shape))
        return parts


@operation("pack", [name for name, each in CONTAINERS.items() if not each.decode_only])
class PackBlocks(Blocks):
    @cached_property
    def signature(self) -> Signature:
        dims = {"rows": 1, "cols": self.container.block}
        signature = Signature(dims=dims, inputs=self.arrays, outputs=(self.buffer,))
        return signature.for_experts(self.options.experts)

    def allowed(self, inputs: Inputs, observed: Observed) -> Iterator[Allowed]:
        # A mismatch is reported by its block, and its byte within that.
        shape = (*self.container.blocks(inputs["codes"].shape), self.container.block_bytes)
        buffer = write_parts(inputs, self.container)
        yield Allowed("buffer", get_format("uint8"), buffer.reshape(shape))


@operation("unpack", CONTAINERS)
class UnpackBlocks(Blocks):
    @cached_property
    def signature(self) -> Signature:
        return self.from_buffer((self.buffer, SHAPE), self.arrays)

    def allowed(self, inputs: Inputs, observed: Observed) -> Iterator[Allowed]:
        unpacked = quantized_from(inputs, self.container)
        for port in self.arrays:
            assert port.format
            yield Allowed.exactly(port.name, port.format, getattr(unpacked, port.name))


@operation("dequantize", CONTAINERS)
@dataclass(frozen=True, kw_only=True)
class DequantizeBlocks(Blocks):
    options: DequantizeBlockOptions

    value_checks = EDGE_CHECKS

    @cached_property
    def signature(self) -> Signature:
        values = Port("values", ("rows", "cols"), get_format(self.options.out_dtype))
        return self.from_buffer((self.buffer,), (values,))

    def explain(self) -> list[Section]:
        layout, (heading, edges), *origin = super().explain()
        return [layout, (heading, [*edges, narrowing_text(self.options.out_dtype)]), *origin]

    def cases(self, check: str, plan: Plan) -> Iterator[Case]:
        """Random codes under each kind of scale. A block's two floats run in opposite orders."""
        inputs = self.ordinary(plan.plain_shape(), plan.dtype)
        floats = [part for part in self.container.parts[1:] if part.format.kind != "integer"]
        for direction, part in zip((1, -1), floats, strict=False):
            shape = inputs[part.name].shape
            chosen = thinned(codes_for(check, part.format, plan), math.prod(shape))
            inputs[part.name] = repeated(chosen[::direction], shape)
        yield Case(f"scales: {LABELS[check]}", inputs)

    def allowed(self, inputs: Inputs, observed: Observed) -> Iterator[Allowed]:
        yield narrowed(dequantize(quantized_from(inputs, self.container)), self.options.out_dtype)
