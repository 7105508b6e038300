"""From the sums that are allowed to the outputs that are allowed."""

from dataclasses import dataclass, replace

import numpy as np

from bitparity.conformance.core.allowed import Allowed, any_nan, any_zero
from bitparity.conformance.core.ports import FLOAT32, INT32
from bitparity.conformance.ops.gemm.sums.problem import Problem, ends_of, hull, scaled_sums
from bitparity.reference.base.arrays import Array, bits_of
from bitparity.reference.bounds import activations
from bitparity.reference.bounds.intervals import Interval, product
from bitparity.reference.formats.casts import encode
from bitparity.reference.formats.table import Format

_SMOOTH = {"gelu": activations.gelu, "erf_gelu": activations.erf_gelu, "silu": activations.silu}
_DERIVATIVES = {"gelu": activations.dgelu, "erf_gelu": activations.erf_dgelu}
ACTIVATIONS = ("identity", "relu", *_SMOOTH)


def rounded(values: Array, format: Format, rounding: str = "nearest_even") -> Array:
    """The codes of float64 values, rounded once. FP8 saturates."""
    if format is INT32:
        return np.rint(values).astype(np.int64).astype(np.int32)
    if format.bits == 8 or rounding != "nearest_even":
        overflow = "saturate" if format.bits == 8 else "nonfinite"
        return encode(values, format, rounding=rounding, overflow=overflow)
    with np.errstate(all="ignore"):
        narrow = values.astype(np.float32)
        if format.name == "bf16":
            # ml_dtypes goes through float32. An odd float32 is never taken for a tie.
            cut = np.abs(narrow) > np.abs(values)
            values = ((bits_of(narrow) - cut) | (narrow != values)).view(np.float32)
        return bits_of(values.astype(format.dtype))


def as_values(codes: Array, format: Format) -> Array:
    with np.errstate(invalid="ignore"):
        return codes.view(np.dtype(format.dtype)).astype(np.float64)


def through(values: Interval, format: Format) -> Interval:
    """After they were stored in `format`."""
    return values.map(lambda end: as_values(rounded(end, format), format))


@dataclass(frozen=True, kw_only=True)
class Epilogue:
    """What follows the sums. `format` is d's, and `side_format` that of the other matrices."""

    bias: bool = False
    bias_applied: str = "before_rounding"
    accumulate: bool = False
    activation: str = "identity"
    math: str = "libm"
    gradient: bool = False
    saves_pre_activation: bool = False
    format: Format = FLOAT32
    side_format: Format = FLOAT32

    def apply(self, sums: Interval, problem: Problem, order: str) -> dict[str, Allowed]:
        values = self.values(sums, problem, order)
        return {name: self.allowed(name, each) for name, each in values.items()}

    @np.errstate(all="ignore")
    def values(self, sums: Interval, problem: Problem, order: str) -> dict[str, Interval]:
        """`d`, and any of `pre_activation`, `bias_grad` and `amax`, before their last rounding."""
        if self.format is INT32:
            return {"d": sums}
        values, is_open = {}, sums.is_open
        y = z = self._linear(sums, problem, order)
        if self.saves_pre_activation:
            values["pre_activation"] = z.open_where(is_open)
            # The activation may read the rounded value that was stored.
            z = _stored_or_not(z, self.side_format)
        if self.activation == "relu":
            y = z.map(lambda end: np.fmax(end, 0))
        elif self.activation != "identity":
            y = self._smoothly_activated(z, problem)
            # What an infinity gives depends on how the formula is written.
            is_open = is_open | y.is_open | np.isinf(z.low) | np.isinf(z.high)
            if self.gradient and self.bias:
                column_sums = _column_sums(_stored_or_not(y, self.format), problem)
                values["bias_grad"] = column_sums.open_where(np.asarray(is_open.any(axis=0)))
        if self.format.bits == 8:
            amax = hull(y.smallest.max(initial=0), y.largest.max(initial=0))
            values["amax"] = amax.open_where(np.asarray((is_open | np.isnan(y.low)).any()))
            in_float32 = (end.astype(np.float32) for end in ends_of(y))
            y = hull(*(end * problem.d_scale for end in (*ends_of(y), *in_float32)))
        if self.activation == "relu":
            # fmaxf drops a NaN, and torch keeps it.
            y = replace(y, value=np.where(np.isnan(z.low), np.nan, y.value))
        return values | {"d": y.open_where(is_open)}

    @np.errstate(invalid="ignore")
    def allowed(self, output: str, values: Interval) -> Allowed:
        """The codes of one of `values`, and NaN wherever that is its value.

        A zero may have either sign, which depends on whether a zero bias is added.
        """
        format = {"d": self.format, "amax": FLOAT32}.get(output, self.side_format)
        low = high = self.codes(values.low, format)
        allowed = Allowed(output, format, low)
        if (is_range := values.low < values.high).any():
            middle = np.where(np.isinf(values.high), values.low, values.low / 2 + values.high / 2)
            high = np.where(is_range, self.codes(values.high, format), low)
            # With one code for zero, only ends that differ in value count as open.
            low, high = (np.where(any_zero(format, end), 0, end) for end in (low, high))
            allowed = Allowed(output, format, self.codes(middle, format), (low, high))
        ends_at_zero = any_zero(format, low) | any_zero(format, high)
        allowed = allowed.also(ends_at_zero, any_zero, opens=False)
        return allowed.also(values.is_open | np.isnan(values.value), any_nan, opens=False)

    def codes(self, values: Array, format: Format) -> Array:
        """The last rounding."""
        return np.asarray(rounded(values, format))

    def _linear(self, sums: Interval, problem: Problem, order: str) -> Interval:
        """The sums times their scales, plus the bias and c."""
        ends = ends_of(through(sums, self.format) if problem.rounds_before_scaling else sums)
        scales, bias, c = (problem.a_scale, problem.b_scale), problem.bias, problem.c

        def scaled(addend: Array) -> Interval:
            return hull(*(z for end in ends for z in scaled_sums(end, *scales, addend, order)))

        if self.bias_applied == "after_rounding":
            return _plus(_plus(through(scaled(np.zeros(())), self.format), bias), c)
        if not self.accumulate or order != "any":
            return _plus(scaled(bias), c)
        ways = _plus(scaled(bias), c), _plus(scaled(c), bias), scaled(bias + c)
        return hull(*(end for way in ways for end in ends_of(way)))

    def _smoothly_activated(self, z: Interval, problem: Problem) -> Interval:
        if problem.pre_activation is None:
            return _SMOOTH[self.activation](z, self.math)
        slope = _DERIVATIVES[self.activation](problem.pre_activation, self.math)
        return product(z, slope, roundings=1)

    def formulas(self, scaled_product: str, output: str) -> list[str]:
        """For `explain`."""
        z = scaled_product
        if self.bias and not self.gradient:
            z = f"{z} + bias" if self.bias_applied == "before_rounding" else f"round({z}) + bias"
        z += " + c" if self.accumulate else ""
        if self.activation == "identity":
            return [f"{output} = {z}"]
        if self.gradient:
            return [f"{output} = {z} * d_{self.activation}(pre_activation)"]
        form = {"gelu": ", the tanh form", "relu": ", of which NaN gives 0 or NaN"}
        return [f"{output} = {self.activation}({z}){form.get(self.activation, '')}"]


def _stored_or_not(values: Interval, format: Format) -> Interval:
    return hull(*ends_of(values), *ends_of(through(values, format)))


def _plus(values: Interval, addend: Array) -> Interval:
    """Added exactly, or in float32."""
    if not addend.any():
        return values
    in_float32 = (end.astype(np.float32) + addend.astype(np.float32) for end in ends_of(values))
    return hull(*(end + addend for end in ends_of(values)), *in_float32)


def _column_sums(y: Interval, problem: Problem) -> Interval:
    """In any order in float32."""
    terms = y.map(lambda end: end * problem.repeats)
    size = terms.largest.sum(axis=0)
    error = np.where(np.isfinite(size), np.expm1(problem.rows_in_all * 2.0**-24) * size, 0)
    return hull(terms.low.sum(axis=0) - error, terms.high.sum(axis=0) + error)
