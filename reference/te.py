"""TransformerEngine's per-tensor scales: delayed scaling as a state, and current scaling."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import ArrayLike

from bitparity.reference.base.arrays import Array, as_array, as_floats, bits_of
from bitparity.reference.base.errors import InputError, flag, one_of, whole_number
from bitparity.reference.recipes.tensor_scale_rules import (
    AMAX_CHOICES,
    DELAYED_RULES,
    MOST_MARGIN,
    DelayedRule,
    as_epsilon,
    fp8_format,
)

_FLOAT32_MAX = np.finfo(np.float32).max


def _quotient(amax: Array, limit: np.float32, margin: int) -> Array:
    return np.asarray(np.minimum(np.ldexp(limit, -margin) / amax, _FLOAT32_MAX))


def _reciprocal(amax: Array, limit: np.float32, margin: int) -> Array:
    return np.asarray(np.minimum(1 / amax * limit / np.float32(2**margin), _FLOAT32_MAX))


def _power_of_two(amax: Array, limit: np.float32, margin: int) -> Array:
    quotient = limit / amax
    exponent = np.frexp(quotient)[1] - 1 - margin
    power = np.ldexp(np.float32(1), np.abs(exponent))
    return np.where(np.isinf(quotient), quotient, np.where(exponent < 0, 1 / power, power))


# For a finite, positive amax. Each operation is float32.
FORMULAS: dict[str, tuple[Callable[[Array, np.float32, int], Array], str]] = {
    "quotient": (_quotient, "min((format_max * 2**-margin) / amax, float32_max)"),
    "reciprocal": (_reciprocal, "min(((1 / amax) * format_max) / 2**margin, float32_max)"),
    "power_of_two": (_power_of_two, "2**(floor(log2(format_max / amax)) - margin)"),
}


@dataclass(frozen=True, eq=False)
class DelayedScaling:
    """The state of delayed scaling, with a column for each tensor.

    Row 0 of `amax_history` gathers the amax of the current step.
    """

    amax_history: Array
    scale: Array

    def __post_init__(self) -> None:
        history, scale = _float32("amax_history", self.amax_history), _float32("scale", self.scale)
        if history.ndim != 2 or scale.shape != history.shape[1:]:
            raise InputError(
                f"amax_history has shape {history.shape} and scale {scale.shape}; give "
                "[history length, tensors] and [tensors]."
            )
        object.__setattr__(self, "amax_history", history)
        object.__setattr__(self, "scale", scale)

    @classmethod
    def start(cls, tensors: int, history_length: int = 1024) -> "DelayedScaling":
        """Return the state before the first step: a history of zeros, and scales of 1."""
        shape = (
            whole_number("history_length", history_length, 1),
            whole_number("tensors", tensors, 0),
        )
        return cls(np.zeros(shape), np.ones(tensors))

    @property
    def scale_inv(self) -> Array:
        with np.errstate(all="ignore"):
            return 1 / self.scale

    def observed(self, amax: ArrayLike) -> "DelayedScaling":
        """Return the state after a cast of each tensor, which merges its amax into row 0."""
        seen, history = _float32("amax", amax), self.amax_history.copy()
        if seen.shape != self.scale.shape:
            raise InputError(
                f"amax has shape {seen.shape}; give one per tensor: {self.scale.shape}."
            )
        history[:1] = np.maximum(history[:1], seen)
        return replace(self, amax_history=history)

    def updated(
        self,
        rule: str = "delayed.te",
        *,
        format: object = "e4m3fn",
        amax_choice: str | None = None,
        margin: int = 0,
    ) -> "DelayedScaling":
        """Return the state for the next step. `amax_choice` defaults to the rule's own."""
        chosen = DELAYED_RULES[one_of("rule", rule, DELAYED_RULES)]
        limit = np.float32(fp8_format(format).max_value)
        history, margin = self.amax_history, whole_number("margin", margin, 0, MOST_MARGIN)
        with np.errstate(all="ignore"):
            amax = chosen_amax(history, chosen, amax_choice or chosen.amax_choice)
            usable = np.isfinite(amax) & (amax > 0)
            scale = np.where(usable, FORMULAS[chosen.formula][0](amax, limit, margin), self.scale)
            if chosen.inf_inverts:
                scale = np.where(np.isposinf(amax), self.scale_inv, scale)
            rolled = np.roll(history, -1, axis=0)
            rolled[:1] = 0
            idle = (history[:1] == 0).all(axis=0) & chosen.rests_when_idle
        return DelayedScaling(np.where(idle, history, rolled), np.where(idle, self.scale, scale))


def chosen_amax(history: Array, rule: DelayedRule, choice: str) -> Array:
    if one_of("amax_choice", choice, AMAX_CHOICES) == "most_recent":
        history = history[:1]
    if rule.skips_nan and choice == "max":
        history = np.where(np.isnan(history), 0, history)
    return np.asarray(history.max(axis=0, initial=0))


def current_scale(
    x: ArrayLike, *, format: object = "e4m3fn", epsilon: float = 0.0, power_of_two: bool = False
) -> Array:
    """Return `format_max / max(amax, epsilon)` as a 0-d float32, or 1 if that amax is 0 or inf."""
    limit, floor = np.float32(fp8_format(format).max_value), np.float32(as_epsilon(epsilon))
    kept_bits = 0xFF800000 if flag("power_of_two", power_of_two) else 0xFFFFFFFF
    amax = max(tensor_amax(x), floor)
    if amax == 0 or np.isinf(amax):
        return np.ones((), np.float32)
    with np.errstate(over="ignore"):
        scale = _quotient(np.asarray(amax), limit, 0)
    return np.asarray(bits_of(scale) & np.uint32(kept_bits)).view(np.float32)


def tensor_amax(x: ArrayLike) -> np.float32:
    """The largest magnitude, ignoring NaN."""
    magnitudes = np.abs(_float32("x", as_floats("x", x)))
    with np.errstate(invalid="ignore"):
        return np.float32(magnitudes.max(initial=0, where=~np.isnan(magnitudes)))


def _float32(argument: str, value: ArrayLike) -> Array:
    array = as_array(argument, value)
    if not np.can_cast(array.dtype, np.float64):
        raise InputError(f"{argument} has dtype {array.dtype}; give real numbers.")
    with np.errstate(all="ignore"):
        return array.astype(np.float32, copy=False)
