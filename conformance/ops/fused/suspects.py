"""Suspects for the fused operations. Those that only widen an interval come last, since a wide
interval also holds what a more exact suspect explains."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from bitparity.conformance.core.legacy import Contract
from bitparity.conformance.core.suspect import Suspect
from bitparity.conformance.ops.fused.backward import Backward
from bitparity.conformance.ops.fused.cast import FusedCast
from bitparity.conformance.ops.fused.forward import Forward
from bitparity.conformance.ops.fused.of_codes import CastBack
from bitparity.conformance.ops.fused.quantizing import Quantizing
from bitparity.conformance.ops.fused.steps import (
    Activation,
    DGelu,
    Gelu,
    Multiplied,
    Normalise,
    SiluMul,
    Step,
)
from bitparity.conformance.ops.quantize.suspects import quantize_suspects
from bitparity.conformance.ops.suspects import (
    changing,
    convention,
    input_suspects,
    overflow_suspects,
    rounding_suspects,
    same_size,
)
from bitparity.reference.base.arrays import Array
from bitparity.reference.bounds.norms import Norm
from bitparity.reference.formats.table import Format

_USUAL_EPS = (1e-5, 1e-6, 1e-12, 1e-8, 1e-3, 0.0)
_AMAX_FAULTS = {
    "amax-after-scaling": "amax is taken after scaling",
    "signed-amax": "amax is the largest value, not the largest magnitude",
    "amax-of-input": "amax is that of the input, not of the result",
    "amax-skips-last-row": "amax leaves out the last row",
    "amax-in-bfloat16": "amax is rounded to bfloat16",
    "amax-in-float16": "amax is rounded to float16",
}
_AMAX_FORMULAS = {
    "amax-after-scaling": "x * scale",
    "signed-amax": "max(x, 0)",
    "amax-in-bfloat16": "bf16(x)",
    "amax-in-float16": "fp16(x)",
}
_SKIPS_LAST_ROW = "sum-skips-last-row", "the sums over rows leave out the last row"


def fused_suspects(contract: Contract) -> Iterator[Suspect]:
    match contract:
        case FusedCast():
            yield from _cast_suspects(contract, contract.format)
            yield from input_suspects(contract)
            yield _amax_overwritten(contract)
            for cause, formula in _AMAX_FORMULAS.items():
                changed = replace(contract, amax_of=formula)
                yield Suspect(cause, "amax", _AMAX_FAULTS[cause], changed)
        case CastBack():
            text = "it divides by the scale instead of multiplying by scale_inv"
            yield Suspect("divides-by-scale", "scale", text, replace(contract, divides=True))
            text = "it takes scale_inv for the scale"
            yield Suspect(
                "scale-inverted", "scale", text, contract, changing("scale_inv", np.reciprocal)
            )
            yield from _other_formats(contract, contract.format, "reads")
        case Forward():
            yield from _forward_suspects(contract)
        case Backward():
            yield from _backward_suspects(contract)
        case Quantizing():
            yield from _intermediate_suspects(contract)
            yield from _quantizer_suspects(contract)
            yield from _step_suspects(contract.step, lambda step: replace(contract, step=step))


def _as_faults(suspects: Iterator[Suspect]) -> Iterator[Suspect]:
    """For a contract that has no such options."""
    return (replace(suspect, declare={}) for suspect in suspects)


def _cast_suspects(contract: FusedCast | Forward, format: Format) -> Iterator[Suspect]:
    yield from _rounding_faults(contract)
    yield from _as_faults(
        overflow_suspects(format, contract.overflow, lambda rule: replace(contract, overflow=rule))
    )
    yield from _other_formats(contract, format, "writes")


def _rounding_faults(contract: FusedCast | Forward | Backward) -> Iterator[Suspect]:
    return _as_faults(
        rounding_suspects(contract.rounding, lambda rule: replace(contract, rounding=rule))
    )


def _other_formats(
    contract: FusedCast | Forward | CastBack, format: Format, verb: str
) -> Iterator[Suspect]:
    for other in same_size(format):
        if other.kind == "float":
            text = f"it {verb} {other.name}"
            yield convention("format", other.name, text, replace(contract, format=other))


def _amax_overwritten(contract: Contract) -> Suspect:
    text = "it overwrites the running amax instead of merging into it"
    return Suspect(
        "amax-overwritten", "running amax", text, contract, changing("amax", np.zeros_like)
    )


def _forward_suspects(contract: Forward) -> Iterator[Suspect]:
    step = contract.step
    if contract.format:
        yield from _cast_suspects(contract, contract.format)
    else:
        yield from _rounding_faults(contract)
    if contract.format and step.adds_bits:
        yield from _intermediate_suspects(contract)
    if contract.intermediate_dtype != "float32":
        for option in ("amax_taken", "dbias_taken")[: 1 + contract.with_dbias]:
            other = "before" if getattr(contract, option) == "after_rounding" else "after"
            changes: dict[str, Any] = {option: f"{other}_rounding"}
            text = f"{option.removesuffix('_taken')} is taken {other} the rounding to a 16-bit type"
            yield convention(option, changes[option], text, replace(contract, **changes))
    if contract.with_amax:
        yield _amax_overwritten(contract)
        for cause, text in _AMAX_FAULTS.items():
            if contract.format or cause != "amax-after-scaling":
                yield Suspect(cause, "output", text, replace(contract, fault=cause))
    if contract.with_dbias:
        from_codes = "dbias-from-codes", "dbias is summed from the quantised values"
        for cause, text in (_SKIPS_LAST_ROW, from_codes):
            yield Suspect(cause, "output", text, replace(contract, fault=cause))
    if not isinstance(step, Normalise):
        text = "it leaves out the last row, and writes zeros there"
        first = step.operands[0].name
        yield Suspect("last-rows", "rows", text, contract, changing(first, _without_last_row))
    yield from _step_suspects(step, lambda other: replace(contract, step=other))


def _without_last_row(x: Array) -> Array:
    return np.concatenate([x[:-1], np.zeros_like(x[-1:])])


def _other_dtype(option: str, current: str, what: str) -> tuple[str, str, str]:
    if current == "float32":
        return option, "input", f"{what} is rounded to the input's type"
    return option, "float32", f"{what} is not rounded to a 16-bit type"


def _intermediate_suspects(contract: Forward | Quantizing) -> Iterator[Suspect]:
    option, other, text = _other_dtype(
        "intermediate_dtype", contract.intermediate_dtype, "the value to be quantised"
    )
    changed = replace(contract, intermediate_dtype=other)
    yield convention(option, other, text, changed)
    if isinstance(changed, Forward) and other == "input" and changed.amax_taken == "after_rounding":
        # Alone, the rounding would be contradicted by the amax that still matches.
        early = replace(changed, amax_taken="before_rounding")
        yield Suspect(
            "intermediate_dtype=input+amax_taken=before_rounding",
            option,
            f"{text}, and amax is taken before that",
            early,
            declare={option: other, "amax_taken": "before_rounding"},
        )


def _step_suspects(step: Step, using: Callable[[Step], Contract]) -> Iterator[Suspect]:
    if isinstance(step, Multiplied | Normalise):
        what = "the normalised value" if isinstance(step, Normalise) else "the activation"
        option, other, text = _other_dtype("factor_dtype", step.factor_dtype, what)
        changed = using(replace(step, factor_dtype=other))
        yield convention(option, other, f"{text} before it is multiplied", changed)
    if isinstance(step, Gelu | DGelu):
        text = "it computes GELU with erf instead of tanh"
        yield Suspect("erf-gelu", "function", text, using(replace(step, with_erf=True)))
    if isinstance(step, SiluMul):
        yield Suspect(
            "gate-and-up-swapped",
            "halves",
            "it takes the second half for the gate",
            using(step),
            lambda inputs: inputs | {"gate": inputs["up"], "up": inputs["gate"]},
        )
    if isinstance(step, Normalise):
        yield from _norm_suspects(step.norm, lambda norm: using(replace(step, norm=norm)))
    if isinstance(step, Activation) and step.math == "libm":
        text = "its errors are beyond libm's, and within those of the approximate instructions"
        yield convention("math", "approx", text, using(replace(step, math="approx")))


def _gamma_suspect(norm: Norm, using: Callable[[Norm], Contract]) -> Suspect:
    centred = not norm.zero_centered_gamma
    text = "it adds 1 to gamma" if centred else "it does not add 1 to gamma"
    changed = using(replace(norm, zero_centered_gamma=centred))
    return convention("zero_centered_gamma", centred, text, changed)


def _norm_suspects(norm: Norm, using: Callable[[Norm], Contract]) -> Iterator[Suspect]:
    yield _gamma_suspect(norm, using)
    for eps in _USUAL_EPS:
        if eps != norm.eps:
            yield convention("eps", eps, f"its eps is {eps:g}", using(replace(norm, eps=eps)))
    faults = {
        "eps-outside-root": "eps is added to the root instead of the variance",
        "unbiased-variance": "the variance is divided by n - 1",
    }
    if norm.centred:
        faults["one-pass-variance"] = (
            "the variance cancels when the mean is large, as E[x^2] - mean^2 does in float32"
        )
    for cause, text in faults.items():
        yield Suspect(cause, "variance", text, using(replace(norm, fault=cause)))
    if norm.chain:
        text = f"a row's sums err by more than a chain of {norm.chain} additions can"
        yield Suspect("longer-chain", "chain", text, using(replace(norm, chain=None)))


def _backward_suspects(contract: Backward) -> Iterator[Suspect]:
    def using(norm: Norm) -> Contract:
        return replace(contract, norm=norm)

    yield from _rounding_faults(contract)
    yield _gamma_suspect(contract.norm, using)
    without_mean = [("dx-skips-mean", "dx lacks the term mean(d)")] * contract.norm.centred
    for cause, text in (_SKIPS_LAST_ROW, *without_mean):
        yield Suspect(cause, "terms", text, using(replace(contract.norm, fault=cause)))
    text = "it takes rsigma for sigma"
    yield Suspect("rsigma-inverted", "rsigma", text, contract, changing("rsigma", np.reciprocal))


def _quantizer_suspects(contract: Quantizing) -> Iterator[Suspect]:
    for suspect in quantize_suspects(contract.quantizer):
        # The quantiser's own input is not among this contract's.
        if suspect.aspect != "input":
            changes: dict[str, Any] = {"quantizer": suspect.contract}
            declare = dict(suspect.declare)
            if "contract" in declare:
                declare["recipe"] = declare.pop("contract").removeprefix("quantize/")
            yield replace(suspect, contract=replace(contract, **changes), declare=declare)
