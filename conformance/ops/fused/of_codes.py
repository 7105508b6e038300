"""The fused operations that start from FP8 codes: `fused/cast_back` and `fused/transpose`."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from bitparity.conformance.core.allowed import Allowed, Observed
from bitparity.conformance.core.contract import Section
from bitparity.conformance.core.plan import Case, Inputs, Plan
from bitparity.conformance.core.ports import FLOAT32, Port
from bitparity.conformance.core.registry import operation
from bitparity.conformance.core.signature import Signature
from bitparity.conformance.judging.display import value_line
from bitparity.conformance.ops import wording
from bitparity.conformance.ops.cast.contracts import Decode, narrowed, narrowing_text
from bitparity.conformance.ops.fused.base import MATRIX, TE_SOURCE, FusedOptions
from bitparity.reference.base.arrays import Array, Shape
from bitparity.reference.formats.casts import decode
from bitparity.reference.formats.table import Format, get_format
from bitparity.reports.model.record import Line

# One whose products land on 16-bit ties, and ones that round, underflow and overflow.
_INVERSE_SCALES = (1.0, 1 + 2.0**-5 + 2.0**-8, 1 / 3.3, 1.7 * 2.0**-22, 1.3 * 2.0**-125, 2.0**121)


@dataclass(frozen=True, kw_only=True)
class OfCodes(Decode):
    options: FusedOptions

    @property
    def format(self) -> Format:
        return get_format(self.options.format)


@operation("fused", ["cast_back"])
class CastBack(OfCodes):
    @cached_property
    def signature(self) -> Signature:
        plain = super().signature
        return replace(plain, inputs=(*plain.inputs, Port("scale_inv", (), FLOAT32)))

    def explain(self) -> list[Section]:
        arithmetic = ["values = code * scale_inv in float32", wording.format_facts(self.format)]
        edges = [narrowing_text(self.options.out_dtype), "A NaN code gives any NaN."]
        source = TE_SOURCE.format("cast/fp8/dequantize_fp8.cuh")
        return wording.explanation(arithmetic, edges, source=source)

    def from_values(self, x: Array) -> Inputs:
        return super().from_values(x) | {"scale_inv": np.asarray(1 / 73, np.float32)}

    def cases(self, check: str, plan: Plan) -> Iterator[Case]:
        for case in super().cases(check, plan):
            for scale in _INVERSE_SCALES:
                given = {"scale_inv": np.asarray(scale, np.float32)}
                yield Case(f"{case.label}, times {scale:.3g}", case.inputs | given)

    def allowed(self, inputs: Inputs, observed: Observed) -> Iterator[Allowed]:
        with np.errstate(all="ignore"):
            values = self.scaled(decode(inputs["codes"], self.format), inputs["scale_inv"])
        yield narrowed(values, self.options.out_dtype)

    def scaled(self, values: Array, scale_inv: Array) -> Array:
        return np.asarray(values * scale_inv)

    def trace(self, inputs: Inputs, output: str, index: Shape) -> list[Line]:
        return [*super().trace(inputs, output, index), value_line("scale_inv", inputs["scale_inv"])]


@operation("fused", ["transpose"])
class Transpose(OfCodes):
    @cached_property
    def signature(self) -> Signature:
        return Signature(
            inputs=(Port("codes", MATRIX, self.format),),
            outputs=(Port("transposed", MATRIX[::-1], self.format, dense=True),),
        )

    def explain(self) -> list[Section]:
        source = TE_SOURCE.format("transpose/transpose.cu")
        return wording.explanation(["transposed[j, i] = codes[i, j]"], source=source)

    def allowed(self, inputs: Inputs, observed: Observed) -> Iterator[Allowed]:
        yield Allowed("transposed", self.format, inputs["codes"].T.copy())

    def trace(self, inputs: Inputs, output: str, index: Shape) -> list[Line]:
        return super().trace(inputs, output, index[::-1])
