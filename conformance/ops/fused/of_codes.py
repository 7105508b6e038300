"""The fused operations that start from FP8 codes: `fused/cast_back` and `fused/transpose`."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

from bitparity.conformance.core.contract import Section
from bitparity.conformance.core.legacy import Port
from bitparity.conformance.core.plan import Case, Inputs, Plan
from bitparity.conformance.core.storage import Storage
from bitparity.conformance.judging.display import value_line
from bitparity.conformance.ops import wording
from bitparity.conformance.ops.fused import sentences
from bitparity.conformance.ops.fused.legacy_decode import Decode, narrowed_codes, narrowing_text
from bitparity.reference.base.arrays import Array, Shape
from bitparity.reference.formats.casts import decode
from bitparity.reference.recipes.quantized import as_tensor_wide
from bitparity.reports.model.record import Line

# One whose products land on 16-bit ties, and ones that round, underflow and overflow.
_INVERSE_SCALES = (1.0, 1 + 2.0**-5 + 2.0**-8, 1 / 3.3, 1.7 * 2.0**-22, 1.3 * 2.0**-125, 2.0**121)


@dataclass(frozen=True, kw_only=True)
class CastBack(Decode):
    # Only the diagnosis sets this, to model a fault.
    divides: bool = False

    @property
    def input_ports(self) -> tuple[Port, ...]:
        return *super().input_ports, Port("scale_inv", "0-d float32")

    def explain(self) -> list[Section]:
        return [
            (
                "Arithmetic",
                ["values = code * scale_inv in float32", wording.format_facts(self.format)],
            ),
            ("Edge rules", [narrowing_text(self.out_dtype), "A NaN code gives any NaN."]),
            *sentences.source("cast/fp8/dequantize_fp8.cuh"),
        ]

    def from_values(self, x: Array) -> Inputs:
        return super().from_values(x) | {"scale_inv": np.asarray(1 / 73, np.float32)}

    def cases(self, check: str, plan: Plan) -> Iterator[Case]:
        for case in super().cases(check, plan):
            for scale in _INVERSE_SCALES:
                given = {"scale_inv": np.asarray(scale, np.float32)}
                yield Case(f"{case.label}, times {scale:.3g}", case.inputs | given)

    def inputs_from(self, arguments: Sequence[Any]) -> Inputs:
        codes, scale_inv = arguments
        return super().inputs_from([codes]) | {
            "scale_inv": as_tensor_wide("scale_inv", scale_inv, ())
        }

    def expected(self, inputs: Inputs) -> dict[str, Array]:
        values, scale_inv = decode(inputs["codes"], self.format), inputs["scale_inv"]
        with np.errstate(all="ignore"):
            scaled = values / (1 / scale_inv) if self.divides else values * scale_inv
        return {"values": narrowed_codes(np.asarray(scaled), self.out_dtype)}

    def trace(self, inputs: Inputs, output: str, index: Shape) -> list[Line]:
        return [*super().trace(inputs, output, index), value_line("scale_inv", inputs["scale_inv"])]


@dataclass(frozen=True, kw_only=True)
class Transpose(Decode):
    out_dtype: str = "uint8"

    elementwise: ClassVar[bool] = False

    @property
    def input_ports(self) -> tuple[Port, ...]:
        return (Port("codes", wording.stored_text(self.format, "[rows, cols]")),)

    @property
    def output_ports(self) -> tuple[Port, ...]:
        return (Port("transposed", wording.stored_text(self.format, "[cols, rows]")),)

    @property
    def stacked_along(self) -> Mapping[str, int | None]:
        return {"transposed": 1}

    def explain(self) -> list[Section]:
        return [
            ("Arithmetic", ["transposed[j, i] = codes[i, j]"]),
            *sentences.source("transpose/transpose.cu"),
        ]

    def inputs_from(self, arguments: Sequence[Any]) -> Inputs:
        self.require_rank("codes", np.shape(arguments[0]))
        return super().inputs_from(arguments)

    def storage(self, inputs: Inputs) -> dict[str, Storage]:
        return {"transposed": Storage(self.format, inputs["codes"].shape[::-1], dense=True)}

    def expected(self, inputs: Inputs) -> dict[str, Array]:
        return {"transposed": inputs["codes"].T.copy()}

    def as_matrix(self, output: str, array: Array) -> Array:
        return array.T

    def trace(self, inputs: Inputs, output: str, index: Shape) -> list[Line]:
        return super().trace(inputs, output, index[::-1])
