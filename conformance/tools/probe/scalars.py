"""The probe's inputs to conversions and approximate functions, and what their answers show."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from bitparity.conformance.core.plan import both_signs, fixed_generator, thinned, with_neighbours
from bitparity.reference.base.arrays import Array, bits_of
from bitparity.reference.bounds.activations import TANH_ERRORS
from bitparity.reference.formats.casts import decode, encode
from bitparity.reference.formats.table import DETERMINISTIC_ROUNDINGS, OVERFLOWS, get_format

_MOST_CODES = 256
_SAMPLES = 1 << 13
_ROUNDING_BY_MODIFIER = {"rn": "nearest_even", "rz": "toward_zero", "rp": "up"}


def conversion_inputs(format: str) -> Array:
    """Values, ties and their neighbours from zero to beyond the largest, infinity and NaN."""
    chosen = get_format(format)
    codes = np.arange(chosen.max_code)
    codes = np.union1d(thinned(codes, _MOST_CODES), [*codes[:8], *codes[-8:]])
    low, high = (decode(each, chosen).astype(np.float64) for each in (codes, codes + 1))
    beyond = high[-1] + (high[-1] - low[-1]) * np.array([0, 0.5, 1, 4])
    with np.errstate(over="ignore"):
        points = np.concatenate([[0], low, (low + high) / 2, beyond]).astype(np.float32)
    magnitudes = np.append(with_neighbours(points, 1), np.array([np.inf, np.nan], "f4"))
    return both_signs(magnitudes) if chosen.signed else magnitudes


@dataclass(frozen=True)
class Conversion:
    """`rules` are the (rounding, overflow) pairs under which `encode` gives every answer."""

    rules: tuple[tuple[str, str], ...]
    documented: tuple[str, str]
    nan_codes: tuple[int, ...]


def read_conversion(name: str, format: str, x: Array, codes: Array) -> Conversion:
    chosen, is_nan = get_format(format), np.isnan(x)
    rules = tuple(
        (rounding, overflow)
        for rounding in DETERMINISTIC_ROUNDINGS
        for overflow in (OVERFLOWS if chosen.nan_code is not None else ("saturate",))
        if np.array_equal(
            encode(x[~is_nan], chosen, rounding=rounding, overflow=overflow), codes[~is_nan]
        )
    )
    modifiers = name.split(".")
    overflow = "saturate" if "satfinite" in modifiers else "nonfinite"
    nan_codes = tuple(map(int, np.unique(codes[is_nan])))
    return Conversion(rules, (_ROUNDING_BY_MODIFIER[modifiers[1]], overflow), nan_codes)


@dataclass(frozen=True)
class _Function:
    """Inputs have these binary exponents. An error is relative to `least_size` at the least."""

    exact: Callable[[Array], Array]
    exponents: range
    signed: bool
    least_size: float = 0.0
    allowed_ulps: float = np.inf
    allowed_error: float = np.inf


_FUNCTIONS = {
    # Acceptance allows the correctly rounded result and its two neighbours.
    "rcp": _Function(np.reciprocal, range(-100, 100), True, allowed_ulps=1.5),
    "sqrt": _Function(np.sqrt, range(-100, 100), False),
    "rsqrt": _Function(lambda x: 1 / np.sqrt(x), range(-100, 100), False),
    "ex2": _Function(np.exp2, range(-12, 6), True),
    "lg2": _Function(np.log2, range(-12, 12), False, least_size=1.0),
    "tanh": _Function(np.tanh, range(-12, 4), True, allowed_error=TANH_ERRORS["approx"][1]),
}


def approximation_inputs(function: str) -> Array:
    generator, chosen = fixed_generator(), _FUNCTIONS[function]
    x = np.ldexp(1 + generator.random(_SAMPLES), generator.choice(chosen.exponents, _SAMPLES))
    return np.asarray(x * generator.choice((1, -1 if chosen.signed else 1), _SAMPLES), np.float32)


@dataclass(frozen=True)
class Approximation:
    """`is_allowed` is false if it errs by more than acceptance assumes of this instruction."""

    samples: int
    share_correctly_rounded: float
    most_ulps: float
    most_relative_error: float
    is_allowed: bool


def read_approximation(function: str, x: Array, y: Array) -> Approximation:
    chosen = _FUNCTIONS[function]
    exact = chosen.exact(x.astype(np.float64))
    size = np.maximum(np.abs(exact), chosen.least_size)
    error = np.nan_to_num(np.abs(y - exact), nan=np.inf, posinf=np.inf)
    ulps = float((error / np.ldexp(1.0, np.frexp(size)[1] - 24)).max())
    relative = float((error / size).max())
    return Approximation(
        samples=len(x),
        share_correctly_rounded=float(np.mean(bits_of(y) == bits_of(exact.astype(np.float32)))),
        most_ulps=ulps,
        most_relative_error=relative,
        is_allowed=ulps <= chosen.allowed_ulps and relative <= chosen.allowed_error,
    )
