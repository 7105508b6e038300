"""`pack/<layout>` and `unpack/<layout>`: moving codes into a layout and back."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

from bitparity.conformance.core.comparison import Comparison
from bitparity.conformance.core.contract import Contract, Outputs, Section
from bitparity.conformance.core.options import Options
from bitparity.conformance.core.plan import Case, Inputs, Plan, scrambled
from bitparity.conformance.core.storage import Port, Storage, WrongSignature
from bitparity.conformance.ops import wording
from bitparity.reference.base.arrays import Array, Shape
from bitparity.reference.formats.table import Format
from bitparity.reference.layouts.record import Layout
from bitparity.reference.layouts.table import layout as get_layout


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
        return self.layout.format

    def unpacked(self, shape: Shape) -> Storage:
        return Storage(self.item, shape, of_values=self.item.bits > 8)

    def packed(self, shape: Shape) -> Storage:
        return Storage(self.item, shape, self.layout, self.padding, of_values=self.item.bits > 8)

    @property
    def value_checks(self) -> tuple[str, ...]:
        return ()

    @property
    def grain(self) -> tuple[int, int]:
        return self.layout.grain

    @property
    def stacks(self) -> bool:
        return self.experts or self.layout.rows_lead

    @property
    def array_port(self) -> Port:
        shape = "[experts, rows, cols]" if self.experts else "[rows, cols]"
        if self.layout.role == "weights":
            shape = shape.replace("rows, cols", "K, N")
        each = "" if self.item.bits > 8 else f", one {self.item.bits}-bit code to a byte"
        return Port("array", f"{self.unpacked(()).dtype} {shape}{each}")

    @property
    def buffer_port(self) -> Port:
        return Port("buffer", f"{self.packed(()).dtype}, in {self.layout.name}")

    def explain(self) -> list[Section]:
        padding = (
            "Padding must be zero." if self.padding == "zero" else "Padding may hold anything."
        )
        return [
            ("Layout", wording.layout_facts(self.layout)),
            ("Edge rules", [padding] if self.layout.pads else ["There is no padding."]),
            ("Steps", [f"{n}. {step.summary}" for n, step in enumerate(self.layout.steps, 1)]),
            ("Notes", list(self.layout.notes)),
            ("Source", [self.layout.source]),
            ("Evidence", [self.layout.evidence]),
        ]

    def from_values(self, x: Array) -> Inputs:
        least, most = self.layout.code_range
        if self.item.bits > 8:
            # With the top exponent bit clear, every pattern is a finite number.
            codes = scrambled(x, self.item.bits) & ~np.uint64(1 << (self.item.bits - 2))
        else:
            patterns = scrambled(x, self.item.bits).astype(np.int16)
            codes = np.clip(patterns + self.item.code_range[0], least, most)
        return {"array": codes.astype(self.item.code_dtype)}


@dataclass(frozen=True, kw_only=True)
class Pack(_Moves):
    @property
    def input_ports(self) -> tuple[Port, ...]:
        return (self.array_port,)

    @property
    def output_ports(self) -> tuple[Port, ...]:
        return (self.buffer_port,)

    def storage(self, inputs: Inputs) -> dict[str, Storage]:
        return {"buffer": self.packed(inputs["array"].shape)}

    @property
    def may_refuse(self) -> bool:
        return self.layout.code_range != self.item.code_range

    @property
    def value_checks(self) -> tuple[str, ...]:
        return ("boundaries",) if self.may_refuse else ()

    def cases(self, check: str, plan: Plan) -> Iterator[Case]:
        if check not in self.value_checks:
            return
        least, most = self.layout.code_range
        held = plan.matrix_of(np.arange(least, most + 1).astype(self.item.code_dtype))
        yield Case("every code that it can store", {"array": held})
        for code in {*self.item.code_range} - {least, most}:
            array = held.copy()
            array.flat[-1] = code
            yield Case(f"code {code}, which it cannot store", {"array": array})

    def refuses(self, inputs: Inputs) -> bool:
        least, most = self.layout.code_range
        return self.may_refuse and bool(
            ((inputs["array"] < least) | (inputs["array"] > most)).any()
        )

    def compare(self, inputs: Inputs, actual: Outputs) -> list[Comparison]:
        # Where no buffer is right, the fault is the missing refusal.
        return [] if self.refuses(inputs) else super().compare(inputs, actual)

    def arguments(self, inputs: Inputs) -> tuple[Array | Shape, ...]:
        return (self.unpacked(inputs["array"].shape).write(inputs["array"]),)

    def inputs_from(self, arguments: Sequence[Any]) -> Inputs:
        array = super().inputs_from(arguments)["array"]
        wanted = self.unpacked(array.shape).dtype
        if array.itemsize != wanted.itemsize:
            raise WrongSignature(f"array has dtype {array.dtype}, not {wanted}")
        return {"array": array.view(self.item.code_dtype)}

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
        return self.packed(inputs["array"].shape).write(inputs["array"]), inputs["array"].shape

    def inputs_from(self, arguments: Sequence[Any]) -> Inputs:
        buffer, shape = arguments
        self.require_rank("array", shape)
        return {"array": self.packed(shape).read("buffer", buffer)[0]}

    def storage(self, inputs: Inputs) -> dict[str, Storage]:
        return {"array": self.unpacked(inputs["array"].shape)}

    def expected(self, inputs: Inputs) -> dict[str, Array]:
        return {"array": inputs["array"]}
