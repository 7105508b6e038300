"""TEMPORARY: the old Decode, until of_codes.py is converted."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

from bitparity.conformance.core.contract import VALUE_CHECKS, Section
from bitparity.conformance.core.legacy import Contract, Port
from bitparity.conformance.core.legacy_options import Options
from bitparity.conformance.core.plan import Case, Inputs, Plan
from bitparity.conformance.core.storage import Storage
from bitparity.conformance.inputs import codes as code_inputs
from bitparity.conformance.inputs import elementwise
from bitparity.conformance.judging.display import code_line
from bitparity.conformance.ops import wording
from bitparity.conformance.ops.cast.encode import format_evidence
from bitparity.reference.base.arrays import Array, DType, Shape, bits_of
from bitparity.reference.formats.casts import as_codes, decode, encode
from bitparity.reference.formats.table import Format, get_format
from bitparity.reports.model.record import Line


@dataclass(frozen=True, kw_only=True)
class Decode(Contract):
    format: Format
    out_dtype: str

    takes_values: ClassVar[bool] = False
    elementwise: ClassVar[bool] = True

    @staticmethod
    def fields_from(subject: str, options: Options) -> dict[str, Any]:
        return {"format": get_format(subject), "out_dtype": options.out_dtype()}

    @property
    def value_checks(self) -> tuple[str, ...]:
        has_nan = self.format.nan_code is not None
        return tuple(check for check in VALUE_CHECKS if has_nan or check != "nonfinite")

    @property
    def input_ports(self) -> tuple[Port, ...]:
        return (Port("codes", wording.stored_text(self.format, "of any shape")),)

    @property
    def output_ports(self) -> tuple[Port, ...]:
        return (Port("values", f"{self.out_dtype} of the codes' shape"),)

    def explain(self) -> list[Section]:
        return [
            (
                "Arithmetic",
                ["values = what each code stands for", wording.format_facts(self.format)],
            ),
            ("Edge rules", [narrowing_text(self.out_dtype), "A NaN code gives any NaN."]),
            ("Source", [self.format.source]),
            ("Evidence", [format_evidence(self.format)]),
        ]

    def magnitudes(self, dtype: DType) -> tuple[float, float]:
        return elementwise.span_of(self.format, dtype)

    def from_values(self, x: Array) -> Inputs:
        return {"codes": encode(x, self.format, overflow="saturate")}

    def cases(self, check: str, plan: Plan) -> Iterator[Case]:
        chosen = code_inputs.codes_for(check, self.format, plan)
        yield Case(code_inputs.LABELS[check], {"codes": plan.matrix_of(chosen)})

    def inputs_from(self, arguments: Sequence[Any]) -> Inputs:
        (codes,) = arguments
        return {
            "codes": as_codes(
                "codes", Storage(self.format, codes.shape).read("codes", codes)[0], self.format
            )
        }

    def storage(self, inputs: Inputs) -> dict[str, Storage]:
        return {
            "values": Storage(get_format(self.out_dtype), inputs["codes"].shape, of_values=True)
        }

    def expected(self, inputs: Inputs) -> dict[str, Array]:
        return {"values": narrowed_codes(decode(inputs["codes"], self.format), self.out_dtype)}

    def trace(self, inputs: Inputs, output: str, index: Shape) -> list[Line]:
        return [code_line("code", self.format, inputs["codes"][index])]


def narrowed_codes(values: Array, out_dtype: str, rounding: str = "nearest_even") -> Array:
    return (
        bits_of(values) if out_dtype == "float32" else encode(values, out_dtype, rounding=rounding)
    )


def narrowing_text(out_dtype: str) -> str:
    if out_dtype == "float32":
        return "Subnormal results and the sign of zero are kept."
    return (
        f"The float32 result is rounded once to {out_dtype}, to nearest even; overflow gives inf."
    )
