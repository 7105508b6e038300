"""Suspects for the fused operations. Those that only widen an interval come last, since a wide
interval also holds what a more exact suspect explains."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from itertools import chain, islice
from typing import Any, cast

import numpy as np

from bitparity.conformance.core.codes import values_of
from bitparity.conformance.core.contract import Contract
from bitparity.conformance.core.plan import Inputs
from bitparity.conformance.core.suspect import Clues, Suspect, measured_suspects, suspects_for
from bitparity.conformance.judging.judge import Comparison
from bitparity.conformance.ops.fused.backward import Backward
from bitparity.conformance.ops.fused.base import Fused
from bitparity.conformance.ops.fused.faults import (
    DividingCastBack,
    ErfDGelu,
    ErfGelu,
    FaultyVariance,
    with_fault,
)
from bitparity.conformance.ops.fused.forward import Forward
from bitparity.conformance.ops.fused.of_codes import CastBack, Transpose
from bitparity.conformance.ops.fused.quantizing import Quantizing
from bitparity.conformance.ops.fused.steps import (
    Activation,
    DGelu,
    Gated,
    Gelu,
    Normalise,
    SiluMul,
    WithStep,
)
from bitparity.conformance.ops.quantize.contract import Quantize
from bitparity.conformance.ops.quantize.suspects import quantize_suspects, with_ways_read_again
from bitparity.conformance.ops.quantize.ways import WayState
from bitparity.conformance.ops.suspects import (
    changing,
    convention,
    input_suspects,
    overflow_suspects,
    rounding_suspects,
    same_size,
)
from bitparity.reference.base.arrays import Array
from bitparity.reference.formats.table import Format

_USUAL_EPS = (1e-5, 1e-6, 1e-12, 1e-8, 1e-3, 0.0)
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

# It is a `Decode` only for its inputs: no format changes how codes move.
suspects_for.register(Transpose, lambda contract: iter(()))


@suspects_for.register
def _of_cast_back(contract: CastBack) -> Iterator[Suspect]:
    text = "it divides by the scale instead of multiplying by scale_inv"
    dividing = DividingCastBack(name=contract.name, options=contract.options)
    yield Suspect("divides-by-scale", "scale", text, dividing)
    text = "it takes scale_inv for the scale"
    yield Suspect("scale-inverted", "scale", text, contract, changing("scale_inv", np.reciprocal))
    yield from _other_formats(contract, contract.format, "reads")


@suspects_for.register
def _of_forward(contract: Forward) -> Iterator[Suspect]:
    step, format, is_matrix = contract.step, contract.format, not contract.signature.any_rank
    yield from _rounding_faults(contract)
    if format:
        faults = overflow_suspects(format, "saturate", lambda v: with_fault(contract, overflow=v))
        yield from (replace(each, declare={}) for each in faults)
        yield from _other_formats(contract, format, "writes")
    if format and step.adds_bits:
        yield from _intermediate_suspects(contract)
    if not is_matrix:
        yield from input_suspects(contract)
    for output in ("amax", "dbias"):
        if contract.intermediate_dtype != "float32" and contract.returns(output):
            option = f"{output}_taken"
            other = "before" if getattr(contract.options, option) == "after_rounding" else "after"
            text = f"{output} is taken {other} the rounding to a 16-bit type"
            yield _with_option(contract, option, f"{other}_rounding", text)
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
    yield from _step_suspects(contract)


@suspects_for.register
def _of_backward(contract: Backward) -> Iterator[Suspect]:
    yield from _rounding_faults(contract)
    yield _gamma_suspect(contract)
    yield _fault(contract, "sum-skips-last-row")
    if contract.options.norm.centred:
        yield _fault(contract, "dx-skips-mean")
    text = "it takes rsigma for sigma"
    yield Suspect("rsigma-inverted", "rsigma", text, contract, changing("rsigma", np.reciprocal))


@suspects_for.register
def _of_quantizing(contract: Quantizing) -> Iterator[Suspect]:
    def holding(each: Quantizing, state: WayState) -> Quantizing:
        return replace(each, quantizer=replace(each.quantizer, way_state=state))

    suspects = chain(
        _intermediate_suspects(contract), _quantizer_suspects(contract), _step_suspects(contract)
    )
    return with_ways_read_again(contract, suspects, contract.quantizer.way_state, holding)


def _quantizer_suspects(contract: Quantizing) -> Iterator[Suspect]:
    for suspect in quantize_suspects(contract.quantizer):
        # The quantiser's own input is not among this contract's.
        if suspect.aspect != "input":
            declare = dict(suspect.declare)
            if "contract" in declare:
                declare["recipe"] = declare.pop("contract").removeprefix("quantize/")
            changed = replace(contract, quantizer=cast(Quantize, suspect.contract))
            yield replace(suspect, contract=changed, declare=declare)


@measured_suspects.register
def _in_16_bits(contract: Forward | Backward, clues: Clues) -> Iterator[Suspect]:
    """No one order of adding reproduces every such kernel, so this suspect widens an interval.
    A wide interval also holds other faults, and so it needs more evidence than the others do."""
    text = "the sums over rows err as if their terms or partial sums were kept in 16 bits"
    sums = (each for each in clues.ordinary if each.output in ("dbias", "dgamma", "dbeta"))
    if any(map(_errs_most_where_it_cancels, sums)):
        # float16 is the more exact, but overflows and underflows sooner.
        suspects = (
            Suspect("sums-in-16-bits", "accumulator", text, with_fault(contract, sums_in=dtype))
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


def _with_option(contract: Contract, option: str, value: Any, text: str) -> Suspect:
    return convention(option, value, text, contract.with_options(**{option: value}))


def _fault(contract: Forward | Backward, cause: str) -> Suspect:
    return Suspect(cause, "terms", _FAULTS[cause], with_fault(contract, fault=cause))


def _rounding_faults(contract: Forward | Backward) -> Iterator[Suspect]:
    """Other contracts have an option for this, but these have none to declare."""
    for each in rounding_suspects("nearest_even", lambda v: with_fault(contract, rounding=v)):
        yield replace(each, declare={})


def _other_formats(contract: Contract, format: Format, verb: str) -> Iterator[Suspect]:
    for other in same_size(format):
        if other.kind == "float":
            yield _with_option(contract, "format", other.name, f"it {verb} {other.name}")


def _without_last_row(x: Array) -> Array:
    return np.concatenate([x[:-1], np.zeros_like(x[-1:])])


def _other_dtype(contract: Fused, option: str, what: str, when: str = "") -> Suspect:
    if getattr(contract.options, option) == "float32":
        text = f"{what} is rounded to the input's type{when}"
        return _with_option(contract, option, "input", text)
    return _with_option(
        contract, option, "float32", f"{what} is not rounded to a 16-bit type{when}"
    )


def _intermediate_suspects(contract: WithStep) -> Iterator[Suspect]:
    yield (suspect := _other_dtype(contract, "intermediate_dtype", "the value to be quantised"))
    own = contract.options.values()
    if (own["intermediate_dtype"], own.get("amax_taken")) == ("float32", "after_rounding"):
        # Alone, the rounding would be contradicted by the amax that still matches.
        both = {"intermediate_dtype": "input", "amax_taken": "before_rounding"}
        cause = "intermediate_dtype=input+amax_taken=before_rounding"
        text = f"{suspect.text}, and amax is taken before that"
        yield Suspect(cause, suspect.aspect, text, contract.with_options(**both), declare=both)


def _step_suspects(contract: WithStep) -> Iterator[Suspect]:
    step = contract.step
    if isinstance(step, Gated | Normalise):
        what = "the normalised value" if isinstance(step, Normalise) else "the activation"
        yield _other_dtype(contract, "factor_dtype", what, " before it is multiplied")
    if isinstance(step, Gelu | DGelu):
        with_erf = replace(contract, make_step=ErfGelu if isinstance(step, Gelu) else ErfDGelu)
        yield Suspect("erf-gelu", "function", "it computes GELU with erf instead of tanh", with_erf)
    if isinstance(step, SiluMul):
        text = "it takes the second half for the gate"
        yield Suspect("gate-and-up-swapped", "halves", text, contract, _with_halves_swapped)
    if isinstance(step, Normalise):
        yield from _norm_suspects(contract)
    if isinstance(step, Activation) and contract.options.math == "libm":
        text = "its errors are beyond libm's, and within those of the approximate instructions"
        yield _with_option(contract, "math", "approx", text)


def _with_halves_swapped(inputs: Inputs) -> Inputs:
    return inputs | {"gate": inputs["up"], "up": inputs["gate"]}


def _gamma_suspect(contract: Fused) -> Suspect:
    adds_one = not contract.options.zero_centered_gamma
    text = "it adds 1 to gamma" if adds_one else "it does not add 1 to gamma"
    return _with_option(contract, "zero_centered_gamma", adds_one, text)


def _norm_suspects(contract: WithStep) -> Iterator[Suspect]:
    norm = contract.options.norm
    yield _gamma_suspect(contract)
    for eps in _USUAL_EPS:
        if eps != norm.eps:
            yield _with_option(contract, "eps", eps, f"its eps is {eps:g}")
    for cause, text in _VARIANCE_FAULTS.items():
        if norm.centred or cause != "one-pass-variance":
            faulty = replace(contract, make_step=partial(FaultyVariance, fault=cause))
            yield Suspect(cause, "variance", text, faulty)
    if norm.chain:
        text = f"a row's sums err by more than a chain of {norm.chain} additions can"
        yield Suspect("longer-chain", "chain", text, contract.with_options(chain=None))
