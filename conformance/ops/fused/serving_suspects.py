"""Suspects for a norm's residual and weights, for the forms of SwiGLU, and for masked experts."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from bitparity.conformance.core.plan import Inputs
from bitparity.conformance.core.suspect import Clues, Suspect
from bitparity.conformance.judging.solving import HUGE, Solved, Unknown, solved_suspects
from bitparity.conformance.ops.fused.base import LIMIT_PLACES, FusedOptions
from bitparity.conformance.ops.fused.gated_rows import (
    COUNTED,
    GATE_ORDERS,
    counts_in,
    halves,
    joined,
    with_counts,
)
from bitparity.conformance.ops.fused.steps import Normalise, WithStep
from bitparity.conformance.ops.fused.swiglu import SiluMul
from bitparity.conformance.ops.row_counts import SHORT_COUNTS
from bitparity.conformance.ops.suspects import changing, convention, other_option
from bitparity.reference.base.arrays import Array
from bitparity.reference.bounds.intervals import LARGEST, Interval
from bitparity.reference.bounds.norms import Statistics
from bitparity.reference.formats.casts import encode

_RESIDUAL_FAULTS = {
    "residual-not-updated": "it returns the residual as it was",
    "residual-replaced-by-x": "it stores x as the new residual, not the sum",
    "residual-truncated": "the new residual is truncated, not rounded to nearest",
    "norm-skips-residual": "it stores the sum, but normalises x alone",
    "statistics-skip-residual": "its statistics are those of x alone, not of the sum",
    "x-added-twice": "its second pass adds x to a residual that already holds the sum",
}
_LIMIT_FAULTS = {
    "up-not-limited": "the limit is applied to the gate alone",
    "up-not-limited-below": "up is capped from above, but not from below",
    "offset-before-limit": "it adds the offset to up before the limit, not after it",
}
# Of gpt-oss, and of DeepSeek's and other models.
_GPT_OSS = {"limit": 7.0, "alpha": 1.702, "up_offset": 1.0}
_USUAL = {"limit": (None, 7.0, 10.0), "alpha": (1.0, 1.702), "up_offset": (None, 0.0, 1.0)}


@dataclass(frozen=True)
class _FaultyResidual(Normalise):
    fault: str

    def new_residual(self, inputs: Inputs) -> Array:
        x, old = inputs["x"], inputs["residual"]
        match self.fault:
            case "residual-not-updated":
                return old
            case "residual-replaced-by-x":
                return x.astype(old.dtype)
            case "residual-truncated":
                sums = x.astype(np.float32) + old.astype(np.float32)
                return encode(sums, old.dtype, rounding="toward_zero").view(old.dtype)
        return super().new_residual(inputs)

    def summed(self, inputs: Inputs) -> Inputs:
        return inputs if "skip" in self.fault else Normalise(self.options).summed(inputs)

    def values(self, inputs: Inputs, statistics: Statistics) -> Interval:
        if self.fault == "norm-skips-residual":
            return super().values(inputs, statistics)
        if self.fault == "x-added-twice":
            inputs = inputs | {"residual": self.new_residual(inputs)}
        return Normalise(self.options).values(inputs, statistics)


@dataclass(frozen=True)
class _FaultyLimit(SiluMul):
    fault: str

    def clamped(self, up: Interval) -> Interval:
        if self.fault == "offset-before-limit":
            offset = np.float32(self.options.up_offset or 0)
            return super().clamped((up + offset).rounded()) - offset
        return up if self.fault == "up-not-limited" else self.capped(up)


def serving_suspects(contract: WithStep) -> Iterator[Suspect]:
    if contract.options.residual:
        yield from _residual_suspects(contract)
    if contract.options.weight_dtype == "float32":
        text = "it rounds its float32 weights to x's type"
        yield Suspect("weights-in-16-bits", "weights", text, contract, _with_narrow_weights)
    if isinstance(contract.step, SiluMul):
        yield from _order_suspects(contract)
        yield from _swiglu_suspects(contract)
    if contract.options.experts:
        for cause, text, shorten in SHORT_COUNTS:
            yield Suspect(cause, "counts", text, contract, partial(_with_fewer_rows, shorten))


def _with_narrow_weights(inputs: Inputs) -> Inputs:
    weights = inputs.keys() & {"gamma", "beta"}
    return inputs | {n: inputs[n].astype(inputs["x"].dtype).astype(np.float32) for n in weights}


def _with_fewer_rows(shorten: Callable[[Array], Array], inputs: Inputs) -> Inputs:
    """The rows that it leaves out are zeros."""
    kept = with_counts(inputs, shorten(counts_in(inputs)))[COUNTED]
    return inputs | {n: np.where(kept, inputs[n], inputs[n].dtype.type(0)) for n in ("gate", "up")}


def _residual_suspects(contract: WithStep) -> Iterator[Suspect]:
    other = "before" if contract.options.residual_taken == "after_rounding" else "after"
    text = f"the norm reads x + residual {other} that is rounded to 16 bits"
    yield other_option(contract, "residual_taken", f"{other}_rounding", text)
    ignored = changing("residual", np.zeros_like)
    yield Suspect("residual-ignored", "residual", "it ignores the residual", contract, ignored)
    for cause, text in _RESIDUAL_FAULTS.items():
        faulty = replace(contract, make_step=partial(_FaultyResidual, fault=cause))
        yield Suspect(cause, "residual", text, faulty)


def _order_suspects(contract: WithStep) -> Iterator[Suspect]:
    own = contract.options.gate_order

    def read_as(order: str, inputs: Inputs) -> Inputs:
        return inputs | halves(joined(inputs, own), order)

    for order, words in GATE_ORDERS.items():
        if order != own:
            suspect = convention("gate_order", order, f"it reads x as {words}", contract)
            cause = suspect.id if "interleaved" in (own, order) else "gate-and-up-swapped"
            yield replace(suspect, id=cause, prepare=partial(read_as, order))
    if own == "interleaved":
        text = "it takes the odd columns for the gate"
        yield Suspect("gate-and-up-swapped", "gate_order", text, contract, _swapped)


def _swapped(inputs: Inputs) -> Inputs:
    return inputs | {"gate": inputs["up"], "up": inputs["gate"]}


def _overflowing(options: FusedOptions, inputs: Inputs) -> Inputs:
    """Such a product is as bad as a gate of -inf, which gives NaN."""
    gate, up = inputs["gate"], SiluMul(options).clamped(Interval.of(inputs["up"])).value
    with np.errstate(all="ignore"):
        overflows = gate.astype(np.float64) * np.abs(up + (options.up_offset or 0)) < -LARGEST
    return inputs | {"gate": np.where(overflows, gate.dtype.type(-np.inf), gate)}


def _swiglu_suspects(contract: WithStep) -> Iterator[Suspect]:
    options = contract.options
    for name, values in _USUAL.items():
        for value in (each for each in values if each != getattr(options, name)):
            text = f"its {name} is {value:g}" if value is not None else f"it has no {name}"
            yield other_option(contract, name, value, text)
    if all(getattr(options, name) != value for name, value in _GPT_OSS.items()):
        changed = contract.with_options(**_GPT_OSS)
        yield Suspect(
            "gpt-oss-swiglu", "limit", "it is gpt-oss's SwiGLU", changed, declare=_GPT_OSS
        )
    text = "it multiplies up by the gate before the sigmoid, so a huge negative gate gives NaN"
    yield Suspect("product-overflows", "overflow", text, contract, partial(_overflowing, options))
    if not (limit := options.limit):
        return
    (place,) = set(LIMIT_PLACES) - {options.limit_applied}
    text = f"it caps the gate {place.partition('_')[0]} the activation"
    yield other_option(contract, "limit_applied", place, text)
    floored = changing("gate", lambda gate: np.maximum(gate, gate.dtype.type(-limit)))
    text = "it also limits the gate from below"
    yield Suspect("gate-limited-below", "limit", text, contract, floored)
    for cause, text in _LIMIT_FAULTS.items():
        faulty = replace(contract, make_step=partial(_FaultyLimit, fault=cause))
        yield Suspect(cause, "limit", text, faulty)


def solved_swiglu(contract: WithStep, clues: Clues) -> Iterator[Suspect]:
    """For a limit or an alpha that is not among the usual ones."""

    def with_constant(name: str, number: Solved) -> Suspect:
        return other_option(contract, name, number.value, f"its {name} is {number.words}")

    if isinstance(contract.step, SiluMul):
        starts = {"limit": contract.options.limit or HUGE, "alpha": contract.options.alpha}
        unknowns = (Unknown(start, partial(with_constant, n)) for n, start in starts.items())
        yield from solved_suspects(clues, unknowns)
