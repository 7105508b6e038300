"""`checkpoint/gptq`: the four tensors of a GPTQ layer to its weights."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

from bitparity.conformance.core.contract import Contract, Section
from bitparity.conformance.core.options import Options
from bitparity.conformance.core.plan import Inputs, narrow, scrambled
from bitparity.conformance.core.storage import Port, Storage
from bitparity.conformance.judging.display import value_line
from bitparity.conformance.ops import wording
from bitparity.reference import gptq
from bitparity.reference.base.arrays import FLOAT_DTYPES, Array, Shape, bits_of
from bitparity.reference.base.errors import whole_number
from bitparity.reference.base.evidence import Evidence
from bitparity.reference.formats.table import get_format
from bitparity.reference.layouts.packing import pack, unpack
from bitparity.reference.layouts.record import Layout
from bitparity.reference.layouts.table import gptq_layouts
from bitparity.reports.model.record import Line


@dataclass(frozen=True, kw_only=True)
class GptqCheckpoint(Contract):
    """Its logical `g_idx` is a column, read modulo the number of groups, so that it can shrink."""

    bits: int
    version: int
    group: int

    takes_values: ClassVar[bool] = False

    @staticmethod
    def fields_from(subject: str, options: Options) -> dict[str, Any]:
        return {
            "bits": options.take("bits", 4, lambda value: gptq_layouts(value, 1)[0].bits),
            "version": options.take(
                "version", 1, lambda value: whole_number("version", value, 1, 2)
            ),
            "group": options.take("group", 32, lambda value: whole_number("group", value, 1, 4096)),
        }

    @property
    def layouts(self) -> tuple[Layout, Layout]:
        return gptq_layouts(self.bits, self.version)

    @property
    def value_checks(self) -> tuple[str, ...]:
        return ()

    @property
    def grain(self) -> tuple[int, int]:
        return math.lcm(self.group, self.layouts[0].grain[0]), self.layouts[1].grain[1]

    @property
    def rows_are_independent(self) -> bool:
        return False

    @property
    def input_ports(self) -> tuple[Port, ...]:
        return (
            Port("qweight", f"int32 [K * {self.bits} / 32, N], in {self.layouts[0].name}"),
            Port(
                "qzeros",
                f"int32 [K / {self.group}, N * {self.bits} / 32], in {self.layouts[1].name}",
            ),
            Port("scales", f"float16 [K / {self.group}, N]"),
            Port("g_idx", "int32 [K]: each row's group, in any order"),
        )

    @property
    def output_ports(self) -> tuple[Port, ...]:
        return (Port("weights", "float16 [K, N]"),)

    def explain(self) -> list[Section]:
        rule = "weights[k, n] = scales[g, n] * (code[k, n] - zero_point[g, n]), with g = g_idx[k]"
        return [
            ("Arithmetic", [rule, "The subtraction is in integers; the product is rounded once."]),
            ("Layouts", [fact for layout in self.layouts for fact in wording.layout_facts(layout)]),
            ("Source", [self.layouts[0].source]),
            ("Evidence", [Evidence.SOURCE]),
        ]

    def from_values(self, x: Array) -> Inputs:
        per_group = x[:: self.group]
        zero_points = np.clip(scrambled(-per_group, self.bits), *self.layouts[1].code_range)
        order = np.random.default_rng(len(x)).permutation(len(x))
        return {
            "codes": scrambled(x, self.bits).astype(np.uint8),
            "zero_points": zero_points.astype(np.uint8),
            "scales": narrow(np.abs(per_group) / 64, FLOAT_DTYPES["float16"]),
            "g_idx": (order // self.group).astype(np.int32)[:, None],
        }

    def arguments(self, inputs: Inputs) -> tuple[Array, Array, Array, Array]:
        return (
            pack(inputs["codes"], self.layouts[0]),
            pack(inputs["zero_points"], self.layouts[1]),
            inputs["scales"],
            _groups(inputs),
        )

    def inputs_from(self, arguments: Sequence[Any]) -> Inputs:
        qweight, qzeros, scales, g_idx = super().inputs_from(arguments).values()
        return {
            "codes": unpack(
                qweight, self.layouts[0], self.layouts[0].unpacked_shape(qweight.shape)
            ),
            "zero_points": unpack(qzeros, self.layouts[1], scales.shape),
            "scales": scales,
            "g_idx": g_idx.reshape(-1, 1),
        }

    def storage(self, inputs: Inputs) -> dict[str, Storage]:
        return {"weights": Storage(get_format("fp16"), inputs["codes"].shape, of_values=True)}

    def expected(self, inputs: Inputs) -> dict[str, Array]:
        weights = gptq.dequantize(*self.arguments(inputs), bits=self.bits, version=self.version)
        return {"weights": bits_of(weights)}

    def trace(self, inputs: Inputs, output: str, index: Shape) -> list[Line]:
        group = _groups(inputs)[index[0]]
        return [
            value_line("code", inputs["codes"][index]),
            value_line("group", group),
            value_line("zero point", inputs["zero_points"][group, index[1]]),
            value_line("scale", inputs["scales"][group, index[1]]),
        ]


def _groups(inputs: Inputs) -> Array:
    return np.asarray(inputs["g_idx"][:, 0] % max(len(inputs["scales"]), 1))
