"""`decode/<format>`: codes to values, one by one."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

from bitparity.conformance.core.allowed import Allowed, Observed
from bitparity.conformance.core.contract import VALUE_CHECKS, Contract, Section
from bitparity.conformance.core.options import (
    DTypeName,
    Options,
)
from bitparity.conformance.core.plan import Case, Inputs, Plan
from bitparity.conformance.core.ports import ANY_SHAPE, Port
from bitparity.conformance.core.signature import Signature
from bitparity.conformance.core.suspect import Suspect, suspects_for
from bitparity.conformance.inputs import codes as code_inputs
from bitparity.conformance.inputs import elementwise
from bitparity.conformance.judging.display import code_line
from bitparity.conformance.ops import wording
from bitparity.conformance.ops.cast.encode import format_evidence
from bitparity.conformance.ops.suspects import (
    other_contract,
    same_size,
)
from bitparity.reference.base.arrays import Array, DType, Shape, bits_of
from bitparity.reference.formats.casts import decode, encode
from bitparity.reference.formats.table import FORMATS, Format, get_format
from bitparity.reports.model.record import Line


class DecodeOptions(Options):
    out_dtype: DTypeName = "float32"


@dataclass(frozen=True, kw_only=True)
class Decode(Contract):
    options: DecodeOptions

    @staticmethod
    def names() -> list[str]:
        return [f"decode/{name}" for name in FORMATS if name != "fp32"]

    @property
    def format(self) -> Format:
        return get_format(self.options.subject)

    @cached_property
    def signature(self) -> Signature:
        return Signature(
            inputs=(Port("codes", ANY_SHAPE, self.format, passes_codes=True),),
            outputs=(Port("values", ANY_SHAPE, get_format(self.options.out_dtype)),),
        )

    @property
    def value_checks(self) -> tuple[str, ...]:
        has_nan = self.format.nan_code is not None
        return tuple(check for check in VALUE_CHECKS if has_nan or check != "nonfinite")

    def explain(self) -> list[Section]:
        return [
            (
                "Arithmetic",
                ["values = what each code stands for", wording.format_facts(self.format)],
            ),
            ("Edge rules", [narrowing_text(self.options.out_dtype), "A NaN code gives any NaN."]),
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

    def allowed(self, inputs: Inputs, observed: Observed) -> Iterator[Allowed]:
        yield narrowed(decode(inputs["codes"], self.format), self.options.out_dtype)

    def trace(self, inputs: Inputs, output: str, index: Shape) -> list[Line]:
        return [code_line("code", self.format, inputs["codes"][index])]


@suspects_for.register
def _suspects(contract: Decode) -> Iterator[Suspect]:
    for other in same_size(contract.format):
        text, changed = (
            f"it reads the codes as {other.name}",
            contract.with_options(subject=other.name),
        )
        yield other_contract(f"decode/{other.name}", "format", text, changed)


def narrowed(values: Array, out_dtype: str, rounding: str = "nearest_even") -> Allowed:
    """The output `values`, from their float32 results."""
    codes = (
        bits_of(values) if out_dtype == "float32" else encode(values, out_dtype, rounding=rounding)
    )
    return Allowed("values", get_format(out_dtype), codes)


def narrowing_text(out_dtype: str) -> str:
    if out_dtype == "float32":
        return "Subnormal results and the sign of zero are kept."
    return (
        f"The float32 result is rounded once to {out_dtype}, to nearest even; overflow gives inf."
    )
