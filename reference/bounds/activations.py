"""GELU, its derivative and SiLU in float32, with the range that their functions' errors allow.

All three are built on one gate, (1 + tanh(a)) / 2, which is the same as 1 / (1 + exp(-2a)).
A kernel may compute either form. docs/intervals.md counts the roundings.
"""

import math as scalar_math

import numpy as np
from numpy.typing import ArrayLike

from bitparity.reference.base.arrays import Array
from bitparity.reference.base.errors import one_of
from bitparity.reference.bounds.intervals import ROUNDOFF, UNDERFLOW, Interval, error_of, product

# The error of tanh in ulps, and as a share of its value: CUDA's bound for `tanhf`, and PTX's for
# `tanh.approx.f32`.
TANH_ERRORS = {"libm": (2, 0.0), "approx": (0, 2.0**-11)}

_LINEAR = scalar_math.sqrt(2 / scalar_math.pi)
_CUBIC = 0.044715 * _LINEAR
_ARGUMENT_ROUNDINGS = 7
_GATE_ROUNDINGS = 7
_SLOPE_ROUNDINGS = 10
# From here on tanh is 1 even in float64.
_SATURATED = 20.0
# The steepest that GELU, its derivative and SiLU get is 1.129.
_STEEPEST = 1.13


def gelu(x: Interval | ArrayLike, math: str = "libm") -> Interval:
    """The tanh form, rounded to float32."""
    x = Interval.of(x)
    return _gated(x, _gate(_tanh_argument(x.value), math))


def erf_gelu(x: Interval | ArrayLike, math: str = "libm") -> Interval:
    """The form with erf, which has the error of `tanhf`. Libraries differ on the sign of zero."""
    x = Interval.of(x)
    gate = _with_error(Interval.of(_normal_cdf(x.value)), x.value, math)
    return _gated(x, gate).with_either_zero()


def silu(x: Interval | ArrayLike, math: str = "libm", alpha: float = 1.0) -> Interval:
    """x * sigmoid(alpha * x). A kernel may round alpha, fold log2(e) in, and round the product."""
    x = Interval.of(x)
    argument = Interval.of(x.value) * (alpha / 2)
    return _gated(x, _gate(argument if alpha == 1 else argument.after(4), math))


def sigmoid(x: ArrayLike, math: str = "libm") -> Interval:
    """SiLU's gate alone."""
    return _gate(Interval.of(x) * 0.5, math).rounded()


def dgelu(x: Interval | ArrayLike, math: str = "libm") -> Interval:
    """The derivative of the tanh form, rounded to float32."""
    given = Interval.of(x)
    point = Interval.of(given.value)
    argument = _tanh_argument(point.value)
    gate = _gate(argument, math)
    # This is (1 - tanh**2) / 4, in which the rounding of the square does not shrink.
    rounding = np.where(np.abs(argument.value) >= _SATURATED, 0, ROUNDOFF / 4)
    bell = (gate * (1 - gate)).widened(rounding)
    steepness = point * point * (6 * _CUBIC) + 2 * _LINEAR
    slope = product(point, bell, steepness, roundings=_SLOPE_ROUNDINGS)
    return _over(given, slope + gate).rounded().with_either_zero()


def erf_dgelu(x: Interval | ArrayLike, math: str = "libm") -> Interval:
    given = Interval.of(x)
    point = given.value
    with np.errstate(all="ignore"):
        slope = point * np.exp(-point * point / 2) / scalar_math.sqrt(2 * scalar_math.pi)
        # exp turns the rounding of its argument into a relative error.
        radius = np.abs(slope) * ROUNDOFF * (_SLOPE_ROUNDINGS + point * point)
    # The slope may be added to erf before the 1 is, which rounds a tiny result as if it were 1.
    radius = radius + ROUNDOFF * (np.abs(point) < _SATURATED)
    gate = _with_error(Interval.of(_normal_cdf(point)), point, math)
    return _over(given, Interval.around(slope, radius) + gate).rounded().with_either_zero()


def _tanh_argument(x: Array) -> Interval:
    with np.errstate(all="ignore"):
        return Interval.of(x * (_LINEAR + _CUBIC * x * x)).after(_ARGUMENT_ROUNDINGS)


def _normal_cdf(x: Array) -> Array:
    with np.errstate(all="ignore"):
        return np.asarray(np.frompyfunc(scalar_math.erfc, 1, 1)(-x * 0.5**0.5), np.float64) / 2


def _gate(argument: Interval, math: str) -> Interval:
    return _with_error(argument.map(lambda a: 1 / (1 + np.exp(-2 * a))), argument.value, math)


def _with_error(gate: Interval, argument: Array, math: str) -> Interval:
    ulps, share = TANH_ERRORS[one_of("math", math, TANH_ERRORS)]
    tanh = np.abs(2 * gate.value - 1)
    ulp = np.ldexp(ROUNDOFF, np.minimum(np.frexp(tanh + UNDERFLOW)[1], 0))
    # One more rounding of tanh covers x/2 + x/2 * tanh without a fused multiply-add.
    of_tanh = ulps * ulp + (share + ROUNDOFF) * tanh
    radius = of_tanh / 2 + error_of(_GATE_ROUNDINGS) * gate.high
    inner = Interval(gate.value, np.maximum(gate.low - radius, 0), gate.high + radius)
    # The form with exp keeps a tiny gate that the form with tanh loses. Twice it covers its error.
    shut = Interval(gate.value, np.zeros_like(radius), 2 * gate.high)
    return inner.where(~(argument <= -_SATURATED), shut).where(~(argument >= _SATURATED), 1.0)


def _gated(x: Interval, gate: Interval) -> Interval:
    # Halving a subnormal x before the product rounds it once more.
    return _over(x, (gate * x.value).within(0, 2 * UNDERFLOW)).rounded()


def _over(x: Interval, at_value: Interval) -> Interval:
    """From the result at `x.value` to the results over all of `x`."""
    if x.is_point:
        return at_value
    with np.errstate(all="ignore"):
        reach = np.where(x.low == x.high, 0, np.maximum(x.high - x.value, x.value - x.low))
    return at_value.where(reach == 0, at_value.widened(_STEEPEST * reach)).open_where(x.is_open)
