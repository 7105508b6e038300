"""`pack/<layout>` and `unpack/<layout>` for layouts that hold codes and scales together."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

from bitparity.conformance.acceptance import Comparison, exact
from bitparity.conformance.contracts import wording
from bitparity.conformance.contracts.base import Contract, Outputs, Section
from bitparity.conformance.contracts.options import Options
from bitparity.conformance.contracts.ports import Port, Storage
from bitparity.conformance.inputs.plan import Inputs, scrambled
from bitparity.reference.arrays import Array, Shape
from bitparity.reference.container_packing import quantized_from, read_parts, write_parts
from bitparity.reference.container_record import Container
from bitparity.reference.containers import CONTAINERS
from bitparity.reference.formats import Format, get_format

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
