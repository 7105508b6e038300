"""Suspects for the fused operations. Those that only widen an interval come last, since a wide
interval also holds what a more exact suspect explains."""

from collections.abc import Iterator
from dataclasses import dataclass, fields, replace
from functools import partial
from itertools import islice
from typing import Any

import ml_dtypes
import numpy as np

from bitparity.conformance.core.allowed import Allowed, Observed
from bitparity.conformance.core.codes import values_of
from bitparity.conformance.core.contract import Reach
from bitparity.conformance.core.plan import Inputs
from bitparity.conformance.core.suspect import Clues, Suspect, measured_suspects, suspects_for
from bitparity.conformance.judging.judge import Comparison
from bitparity.conformance.judging.solving import TINY, Solved, Unknown, solved_suspects
from bitparity.conformance.ops.fused.backward import Backward
from bitparity.conformance.ops.fused.base import Fused
from bitparity.conformance.ops.fused.forward import Forward, as_returned
from bitparity.conformance.ops.fused.of_codes import CastBack, Transpose
from bitparity.conformance.ops.fused.serving_suspects import serving_suspects, solved_swiglu
from bitparity.conformance.ops.fused.steps import (
    Activation,
    DGelu,
    Gated,
    Gelu,
    Normalise,
    Values,
    WithStep,
)
from bitparity.conformance.ops.suspects import (
    changing,
    input_suspects,
    other_option,
    overflow_suspects,
    rounding_suspects,
    same_size,
)
from bitparity.reference.base.arrays import FLOAT_DTYPES, Array
from bitparity.reference.bounds import activations
from bitparity.reference.bounds.intervals import Interval, total
from bitparity.reference.bounds.norms import Statistics
from bitparity.reference.formats.table import Format, get_format

# Any other is solved for, which takes outputs that no second difference disturbs.
_USUAL_EPS = (1e-5, 1e-6, 0.0)
_LEAST_SPREAD = 8
_FAULTS = {
    "amax-after-scaling": "amax is taken after scaling",
    "signed-amax": "amax is the largest value, not the largest magnitude",
    "amax-of-input": "amax is that of the input, not of the result",
    "amax-skips-last-row": "amax leaves out the last row",
    "amax-in-bfloat16": "amax is rounded to bfloat16",
    "amax-in-float16": "amax is rounded to float16",
    "sum-skips-last-row": "the sums over rows leave out the last row",
    "dbias-from-codes": "dbias is summed from the quantised values",
    "dx-skips-mean": "dx lacks the term mean(d)",
}
_VARIANCE_FAULTS = {
    "eps-outside-root": "eps is added to the root instead of the variance",
    "unbiased-variance": "the variance is divided by n - 1",
    "one-pass-variance": (
        "the variance cancels when the mean is large, as E[x^2] - mean^2 does in float32"
    ),
}


def _with_fault(contract: Forward | Backward, **faults: Any) -> Fused:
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


class _DividingCastBack(CastBack):
    def scaled(self, values: Array, scale_inv: Array) -> Array:
        return np.asarray(values / (1 / scale_inv))


class _ErfGelu(Gelu):
    function = staticmethod(activations.erf_gelu)


class _ErfDGelu(DGelu):
    function = staticmethod(activations.erf_dgelu)


@dataclass(frozen=True)
class _FaultyVariance(Normalise):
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


# It is a `Decode` only for its inputs: no format changes how codes move.
suspects_for.register(Transpose, lambda contract: iter(()))


@suspects_for.register
def _of_cast_back(contract: CastBack) -> Iterator[Suspect]:
    text = "it divides by the scale instead of multiplying by scale_inv"
    dividing = _DividingCastBack(name=contract.name, options=contract.options)
    yield Suspect("divides-by-scale", "scale", text, dividing)
    text = "it takes scale_inv for the scale"
    yield Suspect("scale-inverted", "scale", text, contract, changing("scale_inv", np.reciprocal))
    yield from _other_formats(contract, "reads")


@suspects_for.register
def _of_forward(contract: Forward) -> Iterator[Suspect]:
    step, format, is_matrix = contract.step, contract.format, not contract.signature.any_rank
    yield from _rounding_faults(contract)
    if format:
        faults = overflow_suspects(format, "saturate", lambda v: _with_fault(contract, overflow=v))
        yield from (replace(each, declare={}) for each in faults)
        yield from _other_formats(contract, "writes")
    if format and step.adds_bits:
        yield from intermediate_suspects(contract)
    if not is_matrix:
        yield from input_suspects(contract)
    for output in ("amax", "dbias"):
        if contract.intermediate_dtype != "float32" and contract.returns(output):
            yield other_moment(contract, output)
    if contract.returns("amax"):
        text = "it overwrites the running amax instead of merging into it"
        forgotten = changing("amax", np.zeros_like)
        yield Suspect("amax-overwritten", "running amax", text, contract, forgotten)
        applies = {
            "amax-after-scaling": format,
            "amax-of-input": is_matrix,
            "amax-skips-last-row": is_matrix,
        }
        yield from (_fault(contract, c) for c in _FAULTS if "amax" in c and applies.get(c, True))
    if contract.returns("dbias"):
        yield _fault(contract, "sum-skips-last-row")
        yield _fault(contract, "dbias-from-codes")
    if is_matrix and not isinstance(step, Normalise):
        text = "it leaves out the last row, and writes zeros there"
        shortened = changing(step.ports[0].name, _without_last_row)
        yield Suspect("last-rows", "rows", text, contract, shortened)
    yield from step_suspects(contract)


@suspects_for.register
def _of_backward(contract: Backward) -> Iterator[Suspect]:
    yield from _rounding_faults(contract)
    yield _gamma_suspect(contract)
    yield _fault(contract, "sum-skips-last-row")
    if contract.options.norm.centred:
        yield _fault(contract, "dx-skips-mean")
    text = "it takes rsigma for sigma"
    yield Suspect("rsigma-inverted", "rsigma", text, contract, changing("rsigma", np.reciprocal))


@measured_suspects.register
def _measured(contract: Forward | Backward, clues: Clues) -> Iterator[Suspect]:
    if isinstance(contract, Forward):
        yield from solved_eps(contract, clues)
        yield from solved_swiglu(contract, clues)
    yield from _in_16_bits(contract, clues)


def solved_eps(contract: WithStep, clues: Clues) -> Iterator[Suspect]:
    def with_eps(eps: Solved) -> Suspect:
        return other_option(contract, "eps", eps.value, f"its eps is {eps.words}")

    if isinstance(contract.step, Normalise):
        yield from solved_suspects(clues, [Unknown(contract.options.eps or TINY, with_eps)])


def _in_16_bits(contract: Forward | Backward, clues: Clues) -> Iterator[Suspect]:
    """No one order of adding reproduces every such kernel, so this suspect widens an interval.
    A wide interval also holds other faults, and so it needs more evidence than the others do."""
    text = "the sums over rows err as if their terms or partial sums were kept in 16 bits"
    sums = (each for each in clues.ordinary if each.output in ("dbias", "dgamma", "dbeta"))
    if any(map(_errs_most_where_it_cancels, sums)):
        # float16 is the more exact, but overflows and underflows sooner.
        suspects = (
            Suspect("sums-in-16-bits", "accumulator", text, _with_fault(contract, sums_in=dtype))
            for dtype in ("bfloat16", "float16")
        )
        yield from islice(filter(clues.explains_all, suspects), 1)


def _errs_most_where_it_cancels(sums: Comparison) -> bool:
    """A wrong factor, or a wrong rounding at the end, errs by a like share of every sum."""
    if not sums.mismatches:
        return False
    expected, actual = (values_of(sums.format, c[sums.wrong]) for c in (sums.expected, sums.actual))
    with np.errstate(all="ignore"):
        shares = np.abs(actual / expected - 1)
        return bool(shares.max() > _LEAST_SPREAD * np.median(shares))


def _fault(contract: Forward | Backward, cause: str) -> Suspect:
    return Suspect(cause, "terms", _FAULTS[cause], _with_fault(contract, fault=cause))


def _rounding_faults(contract: Forward | Backward) -> Iterator[Suspect]:
    """Other contracts have an option for this, but these have none to declare."""
    for each in rounding_suspects("nearest_even", lambda v: _with_fault(contract, rounding=v)):
        yield replace(each, declare={})


def _other_formats(contract: Forward | CastBack, verb: str) -> Iterator[Suspect]:
    for other in same_size(get_format(contract.options.format)):
        if other.kind == "float":
            yield other_option(contract, "format", other.name, f"it {verb} {other.name}")


def _without_last_row(x: Array) -> Array:
    return np.concatenate([x[:-1], np.zeros_like(x[-1:])])


def _other_dtype(contract: Fused, option: str, what: str, when: str = "") -> Suspect:
    if getattr(contract.options, option) == "float32":
        text = f"{what} is rounded to the input's type{when}"
        return other_option(contract, option, "input", text)
    text = f"{what} is not rounded to a 16-bit type{when}"
    return other_option(contract, option, "float32", text)


def other_moment(contract: Fused, output: str) -> Suspect:
    option = f"{output}_taken"
    other = "before" if getattr(contract.options, option) == "after_rounding" else "after"
    text = f"{output} is taken {other} the rounding to a 16-bit type"
    return other_option(contract, option, f"{other}_rounding", text)


def intermediate_suspects(contract: WithStep) -> Iterator[Suspect]:
    yield (suspect := _other_dtype(contract, "intermediate_dtype", "the value to be quantised"))
    own = contract.options.values()
    if (own["intermediate_dtype"], own.get("amax_taken")) == ("float32", "after_rounding"):
        # Alone, the rounding would be contradicted by the amax that still matches.
        both = {"intermediate_dtype": "input", "amax_taken": "before_rounding"}
        cause = "intermediate_dtype=input+amax_taken=before_rounding"
        text = f"{suspect.text}, and amax is taken before that"
        yield Suspect(cause, suspect.aspect, text, contract.with_options(**both), declare=both)


def step_suspects(contract: WithStep) -> Iterator[Suspect]:
    step = contract.step
    if isinstance(step, Gated | Normalise):
        what = "the normalised value" if isinstance(step, Normalise) else "the activation"
        yield _other_dtype(contract, "factor_dtype", what, " before it is multiplied")
    if isinstance(step, Gelu | DGelu):
        with_erf = replace(contract, make_step=_ErfGelu if isinstance(step, Gelu) else _ErfDGelu)
        yield Suspect("erf-gelu", "function", "it computes GELU with erf instead of tanh", with_erf)
    yield from serving_suspects(contract)
    if isinstance(step, Normalise):
        yield from _norm_suspects(contract)
    if isinstance(step, Activation) and contract.options.math == "libm":
        text = "its errors are beyond libm's, and within those of the approximate instructions"
        yield other_option(contract, "math", "approx", text)
    if contract.options.values().get("subnormals") == "kept":
        yield other_option(contract, "subnormals", "flushed", "it flushes subnormals to zero")


def _gamma_suspect(contract: Fused) -> Suspect:
    adds_one = not contract.options.zero_centered_gamma
    text = "it adds 1 to gamma" if adds_one else "it does not add 1 to gamma"
    return other_option(contract, "zero_centered_gamma", adds_one, text)


def _norm_suspects(contract: WithStep) -> Iterator[Suspect]:
    norm = contract.options.norm
    yield _gamma_suspect(contract)
    for eps in _USUAL_EPS:
        if eps != norm.eps:
            yield other_option(contract, "eps", eps, f"its eps is {eps:g}")
    for cause, text in _VARIANCE_FAULTS.items():
        if norm.centred or cause != "one-pass-variance":
            faulty = replace(contract, make_step=partial(_FaultyVariance, fault=cause))
            yield Suspect(cause, "variance", text, faulty)
    if norm.chain:
        text = f"a row's sums err by more than a chain of {norm.chain} additions can"
        yield Suspect("longer-chain", "chain", text, contract.with_options(chain=None))
