"""`scale/cast.graphcore` and `scale/decode.graphcore`: float8 under a given power of two."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from bitparity.conformance.core.allowed import Allowed, Observed
from bitparity.conformance.core.contract import VALUE_CHECKS, Contract, Section
from bitparity.conformance.core.options import DTypeName, Flag
from bitparity.conformance.core.plan import Case, Inputs, Plan, scrambled
from bitparity.conformance.core.ports import ANY_SHAPE, INT32, Port
from bitparity.conformance.core.registry import operation
from bitparity.conformance.core.signature import Signature
from bitparity.conformance.core.suspect import Suspect, suspects_for
from bitparity.conformance.inputs import elementwise
from bitparity.conformance.inputs.codes import LABELS, codes_for
from bitparity.conformance.judging.display import code_line, place_on_grid, value_line
from bitparity.conformance.ops import wording
from bitparity.conformance.ops.cast.contracts import narrowed, narrowing_text
from bitparity.conformance.ops.scale.suspects import other_options
from bitparity.conformance.ops.scale.tensor_scales import (
    GRAPHCORE_DTYPES,
    POPXL_SOURCE,
    GraphcoreOptions,
)
from bitparity.conformance.ops.suspects import changing
from bitparity.reference import graphcore
from bitparity.reference.base.arrays import Array, DType, Shape
from bitparity.reference.formats.table import Format, get_format
from bitparity.reference.recipes.tensor_scale_rules import LOG2_SCALES
from bitparity.reports.model.record import Line

_LOG2_SCALE = Port("log2_scale", (), INT32, "from -32 to 31")
_TRIED = (0, -3, 5, *LOG2_SCALES)


def _with_scale(name: str, array: Array, log2_scale: int) -> Inputs:
    return {name: array, "log2_scale": np.asarray(log2_scale, np.int32)}


class CastOptions(GraphcoreOptions):
    nan_on_overflow: Flag = True


class DecodeOptions(GraphcoreOptions):
    out_dtype: DTypeName = "float32"


@dataclass(frozen=True, kw_only=True)
class UnderLog2Scale(Contract):
    options: GraphcoreOptions

    value_checks = VALUE_CHECKS

    @property
    def format(self) -> Format:
        return get_format(self.options.format)


@operation("scale", ["cast.graphcore"])
@dataclass(frozen=True, kw_only=True)
class GraphcoreCast(UnderLog2Scale):
    options: CastOptions

    @cached_property
    def signature(self) -> Signature:
        return Signature(
            inputs=(Port("x", ANY_SHAPE), _LOG2_SCALE),
            outputs=(Port("codes", ANY_SHAPE, self.format),),
            dtypes=GRAPHCORE_DTYPES,
        )

    def explain(self) -> list[Section]:
        rule = "codes = x * 2**log2_scale, rounded once to nearest, ties to even"
        overflow = "gives NaN" if self.options.nan_on_overflow else "saturates"
        edges = [
            f"Overflow {overflow}; inf gives NaN.",
            "The conversion itself is closed source. The tie rule, that overflow is judged "
            "after rounding, and that a negative underflow gives 0 are assumed.",
        ]
        arithmetic = [rule, wording.format_facts(self.format)]
        return wording.explanation(arithmetic, edges, source=POPXL_SOURCE)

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

    def allowed(self, inputs: Inputs, observed: Observed) -> Iterator[Allowed]:
        log2_scale, to_nan = inputs["log2_scale"].item(), self.options.nan_on_overflow
        codes = graphcore.cast(inputs["x"], self.format, log2_scale, nan_on_overflow=to_nan)
        yield Allowed("codes", self.format, codes)

    def trace(self, inputs: Inputs, output: str, index: Shape) -> list[Line]:
        x = inputs["x"][index]
        scaled = np.asarray(float(x) * 2.0 ** inputs["log2_scale"].item())
        return [
            value_line("input", x),
            value_line("scaled", scaled, place_on_grid(scaled, self.format)),
        ]


@operation("scale", ["decode.graphcore"])
@dataclass(frozen=True, kw_only=True)
class GraphcoreDecode(UnderLog2Scale):
    options: DecodeOptions

    @cached_property
    def signature(self) -> Signature:
        return Signature(
            inputs=(Port("codes", ANY_SHAPE, self.format), _LOG2_SCALE),
            outputs=(Port("values", ANY_SHAPE, get_format(self.options.out_dtype)),),
        )

    def explain(self) -> list[Section]:
        rule = "value = element * 2**log2_scale, so a round trip needs the scale negated"
        arithmetic = [rule, wording.format_facts(self.format)]
        edges = [narrowing_text(self.options.out_dtype), "Any NaN equals any NaN."]
        return wording.explanation(arithmetic, edges, source=POPXL_SOURCE)

    def from_values(self, x: Array) -> Inputs:
        codes = scrambled(x, 8).astype(np.uint8)
        codes[codes == self.format.nan_code] = 0
        return _with_scale("codes", codes, 2 - x.size % 5)

    def cases(self, check: str, plan: Plan) -> Iterator[Case]:
        codes = plan.matrix_of(codes_for(check, self.format, plan))
        for log2_scale in _TRIED:
            label = f"{LABELS[check]}, log2_scale {log2_scale}"
            yield Case(label, _with_scale("codes", codes, log2_scale))

    def allowed(self, inputs: Inputs, observed: Observed) -> Iterator[Allowed]:
        values = graphcore.decode(inputs["codes"], self.format, inputs["log2_scale"].item())
        yield narrowed(values, self.options.out_dtype)

    def trace(self, inputs: Inputs, output: str, index: Shape) -> list[Line]:
        element = code_line("element", self.format, inputs["codes"][index])
        return [element, value_line("log2_scale", inputs["log2_scale"])]


@suspects_for.register
def _suspects(contract: UnderLog2Scale) -> Iterator[Suspect]:
    yield from other_options(contract)
    negated = changing("log2_scale", lambda scale: np.clip(-scale, *LOG2_SCALES))
    text = "it divides by 2**log2_scale instead of multiplying"
    yield Suspect("log2-scale-negated", "tensor scale", text, contract, negated)
