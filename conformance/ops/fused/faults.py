"""Faulty versions of the fused contracts and their steps, for the suspects to name."""

from dataclasses import dataclass, fields, replace
from typing import Any

import ml_dtypes
import numpy as np

from bitparity.conformance.core.allowed import Allowed, Observed
from bitparity.conformance.core.contract import Reach
from bitparity.conformance.core.plan import Inputs
from bitparity.conformance.ops.fused.backward import Backward
from bitparity.conformance.ops.fused.base import Fused
from bitparity.conformance.ops.fused.forward import Forward, as_returned
from bitparity.conformance.ops.fused.of_codes import CastBack
from bitparity.conformance.ops.fused.steps import DGelu, Gelu, Normalise, Values
from bitparity.reference.base.arrays import FLOAT_DTYPES, Array
from bitparity.reference.bounds import activations
from bitparity.reference.bounds.intervals import Interval, total
from bitparity.reference.bounds.norms import Statistics
from bitparity.reference.formats.table import Format, get_format


def with_fault(contract: Forward | Backward, **faults: Any) -> Fused:
    """`faults` are fields of `_Faulty`. Those that the contract already has stay."""
    kind = _FaultyForward if isinstance(contract, Forward) else _FaultyBackward
    return kind(**{each.name: getattr(contract, each.name) for each in fields(contract)} | faults)


@dataclass(frozen=True, kw_only=True)
class _Faulty(Fused):
    rounding: str = "nearest_even"
    overflow: str = "saturate"
    # The id of a cause that changes the terms of one output.
    fault: str | None = None
    # The 16-bit type in which the sums over rows are kept.
    sums_in: str | None = None

    @property
    def reach(self) -> Reach:
        return replace(super().reach, in_order=bool(self.fault or self.sums_in))

    def rounded(self, output: str, format: Format, values: Interval) -> Allowed:
        overflow = self.overflow if format.bits == 8 else None
        return Allowed.within(output, format, values, self.rounding, overflow)

    def in_16_bits(self, sums: Interval, terms: Interval) -> Interval:
        """Adds to each column's sum a rounding of every partial sum to `sums_in`.

        This covers adding the rows in turn from either end, or as a tree. The bound for any order
        would hold nearly every wrong answer.
        """
        if self.sums_in is None:
            return sums
        limits, rows = ml_dtypes.finfo(FLOAT_DTYPES[self.sums_in]), terms.value
        with np.errstate(all="ignore"):
            size = np.abs(rows).sum(axis=0)
            in_turn = (np.abs(np.cumsum(each, axis=0)).sum(axis=0) for each in (rows, rows[::-1]))
            partial_sums = np.maximum(*in_turn) + len(rows).bit_length() * size
            radius = float(limits.eps) / 2 * partial_sums
            radius += len(rows) * float(limits.smallest_subnormal) * (size > 0)
            radius[~(size <= float(limits.max))] = np.inf
        return sums.widened(radius)


@dataclass(frozen=True, kw_only=True)
class _FaultyForward(_Faulty, Forward):
    def dbias(self, inputs: Inputs, v: Values, observed: Observed) -> Interval:
        terms = v[self.options.dbias_taken]
        if self.fault == "sum-skips-last-row":
            terms = terms[:-1]
        elif self.fault == "dbias-from-codes":
            scaled = v["after_rounding"] * inputs["scale"]
            codes = self.rounded("codes", get_format(self.options.format), scaled)
            terms = (as_returned(codes, scaled, observed) / inputs["scale"]).after(2)
        return self.in_16_bits(total(terms, axis=0, repeats=observed.repeats), terms)

    def amax_terms(self, inputs: Inputs, v: Values) -> Interval:
        terms = super().amax_terms(inputs, v)
        match self.fault:
            case "amax-after-scaling":
                return terms * inputs["scale"]
            case "signed-amax":
                return terms.map(lambda end: np.maximum(end, 0))
            case "amax-of-input":
                return Interval.of(next(iter(inputs.values())))
            case "amax-in-bfloat16" | "amax-in-float16":
                return terms.rounded(FLOAT_DTYPES[self.fault.removeprefix("amax-in-")])
            case "amax-skips-last-row":
                return terms[:-1]
        return terms


@dataclass(frozen=True, kw_only=True)
class _FaultyBackward(_Faulty, Backward):
    def dx(self, inputs: Inputs) -> Interval:
        if self.fault == "dx-skips-mean":
            return replace(self.options.norm, centred=False).input_gradient(**inputs)
        return super().dx(inputs)

    def column_sums(self, inputs: Inputs, repeats: Array | int) -> dict[str, Interval]:
        if self.fault == "sum-skips-last-row":
            inputs = self.signature.cropped(inputs, 0, slice(-1))
        dz, centred = Interval.of(inputs["dz"]), Interval.of(inputs["x"]) - inputs.get("mu", 0)
        terms = {"dgamma": dz * centred * inputs["rsigma"], "dbeta": dz}
        sums = super().column_sums(inputs, repeats)
        return {name: self.in_16_bits(sums[name], terms[name]) for name in sums}


class DividingCastBack(CastBack):
    def scaled(self, values: Array, scale_inv: Array) -> Array:
        return np.asarray(values / (1 / scale_inv))


class ErfGelu(Gelu):
    function = staticmethod(activations.erf_gelu)


class ErfDGelu(DGelu):
    function = staticmethod(activations.erf_dgelu)


@dataclass(frozen=True)
class FaultyVariance(Normalise):
    fault: str

    def statistics(self, inputs: Inputs) -> Statistics:
        norm, width = self.options.norm, max(inputs["x"].shape[1], 1)
        moments = norm.moments(inputs["x"])
        variance = moments.variance
        match self.fault:
            case "eps-outside-root":
                variance = variance.map(lambda end: (np.sqrt(end) + self.options.eps) ** 2)
                norm = replace(norm, eps=0.0)
            case "unbiased-variance":
                variance *= Interval.of(width) / (width - 1)
            case "one-pass-variance":
                variance = variance.widened(3 * moments.rounding * moments.mean_square)
        return norm.statistics(moments._replace(variance=variance))
