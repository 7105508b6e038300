"""`pack/`, `unpack/` and `dequantize/<layout>` for layouts that hold codes and scales together."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

from bitparity.conformance.core.comparison import Comparison, exact
from bitparity.conformance.core.contract import EDGE_CHECKS, Contract, Outputs, Section
from bitparity.conformance.core.options import Options
from bitparity.conformance.core.plan import Case, Inputs, Plan, repeated, scrambled, thinned
from bitparity.conformance.core.storage import Port, Storage, WrongSignature
from bitparity.conformance.inputs.codes import LABELS, codes_for
from bitparity.conformance.ops import wording
from bitparity.conformance.ops.cast.decode import narrowed_codes, narrowing_text
from bitparity.reference.base.arrays import Array, Shape
from bitparity.reference.formats.table import Format, get_format
from bitparity.reference.layouts.container_packing import quantized_from, read_parts, write_parts
from bitparity.reference.layouts.container_record import Container
from bitparity.reference.layouts.containers import CONTAINERS
from bitparity.reference.recipes.quantized import dequantize

_TOP_FLOAT16_EXPONENT_BIT = 0x4000


@dataclass(frozen=True, kw_only=True)
class _MovesBlocks(Contract):
    """Its logical inputs are the container's parts, as codes."""

    container: Container

    takes_values: ClassVar[bool] = False

    @staticmethod
    def fields_from(subject: str, options: Options) -> dict[str, Any]:
        return {"container": CONTAINERS[subject], "experts": options.flag("experts")}

    @property
    def value_checks(self) -> tuple[str, ...]:
        return ()

    @property
    def grain(self) -> tuple[int, int]:
        return 1, self.container.block

    @property
    def formats(self) -> dict[str, Format]:
        """Of each unpacked array."""
        recipe = self.container.recipe
        names = {
            "codes": recipe.element,
            "scales": recipe.scale_format,
            "zero_points": recipe.zero_point_format,
        }
        return {name: get_format(format) for name, format in names.items() if format}

    def unpacked(self, shape: Shape) -> dict[str, Storage]:
        grid = (*shape[:-1], shape[-1] // self._sub_block)
        return {
            name: Storage(format, shape if name == "codes" else grid, of_values=format.bits > 8)
            for name, format in self.formats.items()
        }

    @property
    def _sub_block(self) -> int:
        container = self.container
        return container.block // max(part.count for part in container.parts[1:])

    @property
    def _leading(self) -> str:
        return "experts, rows" if self.experts else "rows"

    @property
    def array_ports(self) -> tuple[Port, ...]:
        return tuple(
            Port(name, f"{stored.dtype} [{self._leading}, cols / {self._sub_block}]")
            if name != "codes"
            else Port(name, wording.stored_text(stored.format, f"[{self._leading}, cols]"))
            for name, stored in self.unpacked((0, 0)).items()
        )

    @property
    def buffer_port(self) -> Port:
        row = f"cols / {self.container.block} * {self.container.block_bytes}"
        return Port("buffer", f"uint8 [{self._leading}, {row}], in {self.container.name}")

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
        ]

    def from_values(self, x: Array) -> Inputs:
        blocks, parts = x.reshape(-1, self.container.block), {}
        for number, part in enumerate(self.container.parts):
            codes = scrambled(blocks[:, number : number + part.count], part.bits)
            # With that bit clear, a float16 is finite.
            codes = (codes & ~np.uint64(_TOP_FLOAT16_EXPONENT_BIT)).astype(part.format.code_dtype)
            parts[part.name] = codes.reshape(self.container.part_shape(part.name, x.shape))
        return parts


@dataclass(frozen=True, kw_only=True)
class PackBlocks(_MovesBlocks):
    @property
    def input_ports(self) -> tuple[Port, ...]:
        return self.array_ports

    @property
    def output_ports(self) -> tuple[Port, ...]:
        return (self.buffer_port,)

    def arguments(self, inputs: Inputs) -> tuple[Array | Shape, ...]:
        stored = self.unpacked(inputs["codes"].shape)
        return tuple(storage.write(inputs[name]) for name, storage in stored.items())

    def inputs_from(self, arguments: Sequence[Any]) -> Inputs:
        given = super().inputs_from(arguments)
        stored = self.unpacked(given["codes"].shape)
        return {name: storage.read(name, given[name])[0] for name, storage in stored.items()}

    def storage(self, inputs: Inputs) -> dict[str, Storage]:
        shape = self.container.buffer_shape(inputs["codes"].shape)
        return {"buffer": Storage(get_format("uint8"), shape)}

    def expected(self, inputs: Inputs) -> dict[str, Array]:
        return {"buffer": write_parts(inputs, self.container)}

    def compare(self, inputs: Inputs, actual: Outputs) -> list[Comparison]:
        """A mismatch is reported by its block, and its byte within that."""
        shape = (*self.container.blocks(inputs["codes"].shape), self.container.block_bytes)
        expected, got = (each["buffer"].reshape(shape) for each in (self.expected(inputs), actual))
        return [exact("buffer", get_format("uint8"), expected, got)]


@dataclass(frozen=True, kw_only=True)
class UnpackBlocks(_MovesBlocks):
    @property
    def input_ports(self) -> tuple[Port, ...]:
        return self.buffer_port, Port("shape", "a tuple of ints: the codes' shape")

    @property
    def output_ports(self) -> tuple[Port, ...]:
        return self.array_ports

    def arguments(self, inputs: Inputs) -> tuple[Array | Shape, ...]:
        return write_parts(inputs, self.container), inputs["codes"].shape

    def inputs_from(self, arguments: Sequence[Any]) -> Inputs:
        buffer, shape = arguments
        self.require_rank("codes", shape)
        return read_parts(buffer, self.container, tuple(shape))

    def storage(self, inputs: Inputs) -> dict[str, Storage]:
        return self.unpacked(inputs["codes"].shape)

    def expected(self, inputs: Inputs) -> dict[str, Array]:
        q = quantized_from(inputs, self.container)
        return {name: getattr(q, name).view(f.code_dtype) for name, f in self.formats.items()}


@dataclass(frozen=True, kw_only=True)
class DequantizeBlocks(_MovesBlocks):
    out_dtype: str

    @staticmethod
    def fields_from(subject: str, options: Options) -> dict[str, Any]:
        return _MovesBlocks.fields_from(subject, options) | {"out_dtype": options.out_dtype()}

    @property
    def value_checks(self) -> tuple[str, ...]:
        return EDGE_CHECKS

    @property
    def input_ports(self) -> tuple[Port, ...]:
        return (self.buffer_port,)

    @property
    def output_ports(self) -> tuple[Port, ...]:
        return (Port("values", f"{self.out_dtype} [{self._leading}, cols]"),)

    def explain(self) -> list[Section]:
        layout, (heading, edges), *origin = super().explain()
        return [layout, (heading, [*edges, narrowing_text(self.out_dtype)]), *origin]

    def cases(self, check: str, plan: Plan) -> Iterator[Case]:
        """Random codes under each kind of scale. A block's two floats run in opposite orders."""
        inputs = self.ordinary(plan.plain_shape(), plan.dtype)
        floats = [part for part in self.container.parts[1:] if part.format.kind != "integer"]
        for direction, part in zip((1, -1), floats, strict=False):
            shape = inputs[part.name].shape
            chosen = thinned(codes_for(check, part.format, plan), math.prod(shape))
            inputs[part.name] = repeated(chosen[::direction], shape)
        yield Case(f"scales: {LABELS[check]}", inputs)

    def arguments(self, inputs: Inputs) -> tuple[Array | Shape, ...]:
        return (write_parts(inputs, self.container),)

    def inputs_from(self, arguments: Sequence[Any]) -> Inputs:
        container, buffer = self.container, np.asarray(arguments[0])
        self.require_rank("buffer", buffer.shape)
        blocks, spare = divmod(buffer.shape[-1], container.block_bytes)
        if spare or buffer.dtype.kind not in "iu" or buffer.itemsize > 1:
            raise WrongSignature(
                f"buffer is {buffer.dtype} {list(buffer.shape)}, not rows of whole blocks of "
                f"{container.block_bytes} bytes"
            )
        return read_parts(buffer, container, (*buffer.shape[:-1], blocks * container.block))

    def storage(self, inputs: Inputs) -> dict[str, Storage]:
        format = get_format(self.out_dtype)
        return {"values": Storage(format, inputs["codes"].shape, of_values=True)}

    def expected(self, inputs: Inputs) -> dict[str, Array]:
        values = dequantize(quantized_from(inputs, self.container))
        return {"values": narrowed_codes(values, self.out_dtype)}
