"""`scale/cast.graphcore` and `scale/decode.graphcore`: float8 under a given power of two."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

from bitparity.conformance.core.contract import Contract, Section
from bitparity.conformance.core.options import Options
from bitparity.conformance.core.plan import Case, Inputs, Plan, scrambled
from bitparity.conformance.core.storage import Port, Storage
from bitparity.conformance.inputs import elementwise
from bitparity.conformance.inputs.codes import LABELS, codes_for
from bitparity.conformance.judging.display import code_line, place_on_grid, value_line
from bitparity.conformance.ops import wording
from bitparity.conformance.ops.cast.decode import narrowed_codes, narrowing_text
from bitparity.conformance.ops.scale.tensor_scales import (
    GRAPHCORE_DTYPES,
    POPXL_SOURCE,
    graphcore_format,
)
from bitparity.reference import graphcore
from bitparity.reference.base.arrays import Array, DType, Shape
from bitparity.reference.base.errors import flag
from bitparity.reference.base.evidence import Evidence
from bitparity.reference.formats.table import Format, get_format
from bitparity.reference.recipes.tensor_scale_rules import LOG2_SCALES
from bitparity.reports.model.record import Line

_LOG2_SCALE = Port("log2_scale", "0-d int32, from -32 to 31")
_TRIED = (0, -3, 5, *LOG2_SCALES)


def _with_scale(name: str, array: Array, log2_scale: int) -> Inputs:
    return {name: array, "log2_scale": np.asarray(log2_scale, np.int32)}


@dataclass(frozen=True, kw_only=True)
class GraphcoreCast(Contract):
    format: Format
    nan_on_overflow: bool

    elementwise: ClassVar[bool] = True

    @staticmethod
    def fields_from(subject: str, options: Options) -> dict[str, Any]:
        return {
            "format": graphcore_format(options),
            "nan_on_overflow": options.take(
                "nan_on_overflow", True, lambda value: flag("nan_on_overflow", value)
            ),
        }

    @property
    def dtypes(self) -> tuple[str, ...]:
        return GRAPHCORE_DTYPES

    @property
    def input_ports(self) -> tuple[Port, ...]:
        return Port("x", "values of any shape"), _LOG2_SCALE

    @property
    def output_ports(self) -> tuple[Port, ...]:
        return (Port("codes", wording.stored_text(self.format, "of x's shape")),)

    def explain(self) -> list[Section]:
        rule = "codes = x * 2**log2_scale, rounded once to nearest, ties to even"
        edges = [
            f"Overflow {'gives NaN' if self.nan_on_overflow else 'saturates'}; inf gives NaN.",
            (
                "The conversion itself is closed source. The tie rule, that overflow is judged "
                "after rounding, and that a negative underflow gives 0 are assumed."
            ),
        ]
        return [
            ("Arithmetic", [rule, wording.format_facts(self.format)]),
            ("Edge rules", edges),
            ("Source", [POPXL_SOURCE]),
            ("Evidence", [Evidence.SOURCE]),
        ]

    def magnitudes(self, dtype: DType) -> tuple[float, float]:
        return elementwise.span_of(self.format, dtype)

    def from_values(self, x: Array) -> Inputs:
        return _with_scale("x", x, 2 - x.size % 5)

    def cases(self, check: str, plan: Plan) -> Iterator[Case]:
        # Each scale would be another pass over every float32.
        once = check == "exhaustive" and plan.dtype == np.float32
        for log2_scale in _TRIED[1:2] if once else _TRIED:
            for label, x in elementwise.CASES[check](self.format, plan, 2.0**log2_scale):
                yield Case(f"{label}, log2_scale {log2_scale}", _with_scale("x", x, log2_scale))

    def storage(self, inputs: Inputs) -> dict[str, Storage]:
        return {"codes": Storage(self.format, inputs["x"].shape)}

    def expected(self, inputs: Inputs) -> dict[str, Array]:
        x, log2_scale = inputs["x"], inputs["log2_scale"].item()
        return {
            "codes": graphcore.cast(
                x, self.format, log2_scale, nan_on_overflow=self.nan_on_overflow
            )
        }

    def trace(self, inputs: Inputs, output: str, index: Shape) -> list[Line]:
        x = inputs["x"][index]
        scaled = np.asarray(float(x) * 2.0 ** inputs["log2_scale"].item())
        return [
            value_line("input", x),
            value_line("scaled", scaled, place_on_grid(scaled, self.format)),
        ]


@dataclass(frozen=True, kw_only=True)
class GraphcoreDecode(Contract):
    format: Format
    out_dtype: str

    takes_values: ClassVar[bool] = False
    elementwise: ClassVar[bool] = True

    @staticmethod
    def fields_from(subject: str, options: Options) -> dict[str, Any]:
        return {"format": graphcore_format(options), "out_dtype": options.out_dtype()}

    @property
    def input_ports(self) -> tuple[Port, ...]:
        return Port("codes", wording.stored_text(self.format, "of any shape")), _LOG2_SCALE

    @property
    def output_ports(self) -> tuple[Port, ...]:
        return (Port("values", f"{self.out_dtype} of the same shape"),)

    def explain(self) -> list[Section]:
        rule = "value = element * 2**log2_scale, so a round trip needs the scale negated"
        return [
            ("Arithmetic", [rule, wording.format_facts(self.format)]),
            ("Edge rules", [narrowing_text(self.out_dtype), "Any NaN equals any NaN."]),
            ("Source", [POPXL_SOURCE]),
            ("Evidence", [Evidence.SOURCE]),
        ]

    def from_values(self, x: Array) -> Inputs:
        codes = scrambled(x, 8).astype(np.uint8)
        codes[codes == self.format.nan_code] = 0
        return _with_scale("codes", codes, 2 - x.size % 5)

    def cases(self, check: str, plan: Plan) -> Iterator[Case]:
        codes = plan.matrix_of(codes_for(check, self.format, plan))
        for log2_scale in _TRIED:
            label = f"{LABELS[check]}, log2_scale {log2_scale}"
            yield Case(label, _with_scale("codes", codes, log2_scale))

    def storage(self, inputs: Inputs) -> dict[str, Storage]:
        return {
            "values": Storage(get_format(self.out_dtype), inputs["codes"].shape, of_values=True)
        }

    def expected(self, inputs: Inputs) -> dict[str, Array]:
        values = graphcore.decode(inputs["codes"], self.format, inputs["log2_scale"].item())
        return {"values": narrowed_codes(values, self.out_dtype, "nearest_even")}

    def trace(self, inputs: Inputs, output: str, index: Shape) -> list[Line]:
        element = code_line("element", self.format, inputs["codes"][index])
        return [element, value_line("log2_scale", inputs["log2_scale"])]
