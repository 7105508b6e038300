"""`pack/<layout>` and `unpack/<layout>`: moving codes into a layout and back."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

from bitparity.conformance.contracts import wording
from bitparity.conformance.contracts.base import Contract, Section
from bitparity.conformance.contracts.options import Options
from bitparity.conformance.contracts.ports import Port, Storage, WrongSignature
from bitparity.conformance.inputs.plan import Inputs, scrambled
from bitparity.reference.arrays import Array, Shape
from bitparity.reference.formats import Format
from bitparity.reference.layout_record import Layout
from bitparity.reference.layouts import layout as get_layout
from bitparity.reference.packing import pack


@dataclass(frozen=True, kw_only=True)
class _Moves(Contract):
    layout: Layout
    padding: str

    takes_values: ClassVar[bool] = False

    @staticmethod
    def fields_from(subject: str, options: Options) -> dict[str, Any]:
        return {
            "layout": get_layout(subject),
            "padding": options.padding(),
            "experts": options.flag("experts"),
        }

    @property
    def item(self) -> Format:
        bits = self.layout.bits or 8
        return Format(name=f"uint{bits}", bits=bits, kind="integer", signed=False, source="")

    @property
    def value_checks(self) -> tuple[str, ...]:
        return ()

    @property
    def grain(self) -> tuple[int, int]:
        return (1, 1) if self.layout.pads else self.layout.tile

    @property
    def stacks(self) -> bool:
        return self.experts or self.layout.rows_lead

    @property
    def array_port(self) -> Port:
        shape = "[experts, rows, cols]" if self.experts else "[rows, cols]"
        return Port("array", f"uint8 {shape}, one {self.item.bits}-bit code to a byte")

    @property
    def buffer_port(self) -> Port:
        return Port("buffer", f"uint8, in {self.layout.name}")

    def explain(self) -> list[Section]:
        padding = (
            "Padding must be zero." if self.padding == "zero" else "Padding may hold anything."
        )
        return [
            ("Layout", wording.layout_facts(self.layout)),
            ("Edge rules", [padding] if self.layout.pads else ["There is no padding."]),
            ("Source", [self.layout.source]),
            ("Evidence", [self.layout.evidence]),
        ]

    def from_values(self, x: Array) -> Inputs:
        return {"array": scrambled(x, self.item.bits).astype(np.uint8)}


@dataclass(frozen=True, kw_only=True)
class Pack(_Moves):
    @property
    def input_ports(self) -> tuple[Port, ...]:
        return (self.array_port,)

    @property
    def output_ports(self) -> tuple[Port, ...]:
        return (self.buffer_port,)

    def storage(self, inputs: Inputs) -> dict[str, Storage]:
        return {"buffer": Storage(self.item, inputs["array"].shape, self.layout, self.padding)}

    def inputs_from(self, arguments: Sequence[Any]) -> Inputs:
        array = super().inputs_from(arguments)["array"]
        if array.itemsize != 1:
            raise WrongSignature(f"array has dtype {array.dtype}, not uint8")
        return {"array": array.view(np.uint8)}

    def expected(self, inputs: Inputs) -> dict[str, Array]:
        return {"buffer": inputs["array"]}


@dataclass(frozen=True, kw_only=True)
class Unpack(_Moves):
    @property
    def input_ports(self) -> tuple[Port, ...]:
        return self.buffer_port, Port("shape", "a tuple of ints: the array's shape")

    @property
    def output_ports(self) -> tuple[Port, ...]:
        return (self.array_port,)

    def arguments(self, inputs: Inputs) -> tuple[Array | Shape, ...]:
        return pack(inputs["array"], self.layout), inputs["array"].shape

    def inputs_from(self, arguments: Sequence[Any]) -> Inputs:
        buffer, shape = arguments
        self.require_rank("array", shape)
        return {"array": Storage(self.item, shape, self.layout).read("buffer", buffer)[0]}

    def storage(self, inputs: Inputs) -> dict[str, Storage]:
        return {"array": Storage(self.item, inputs["array"].shape)}

    def expected(self, inputs: Inputs) -> dict[str, Array]:
        return {"array": inputs["array"]}
