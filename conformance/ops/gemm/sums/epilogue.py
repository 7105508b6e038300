"""From the sums that are allowed to the outputs that are allowed."""

from dataclasses import dataclass

import numpy as np

from bitparity.conformance.ops.gemm.sums.problem import Ends, Problem, distinct, hull, scaled_sums
from bitparity.reference.base.arrays import Array, bits_of
from bitparity.reference.bounds import activations
from bitparity.reference.bounds.intervals import Interval, product
from bitparity.reference.formats.casts import encode
from bitparity.reference.formats.table import Format, get_format

INT32 = Format(name="int32", bits=32, kind="integer", dtype_name="int32", source="two's complement")
FLOAT32 = get_format("fp32")

_SMOOTH = {"gelu": activations.gelu, "erf_gelu": activations.erf_gelu, "silu": activations.silu}
_DERIVATIVES = {"gelu": activations.dgelu, "erf_gelu": activations.erf_dgelu}
ACTIVATIONS = ("identity", "relu", *_SMOOTH)

Mask = Array | np.bool_ | bool


@dataclass(frozen=True, eq=False)
class Allowed:
    """Values from `low` to `high`, before they are rounded. NaN at the ends demands NaN."""

    format: Format
    low: Array
    high: Array
    may_be_nan: Array
    rounding: str = "nearest_even"

    def codes(self) -> tuple[Array, Array, Array]:
        """The lowest, the middle and the highest."""
        if np.array_equal(self.low, self.high, equal_nan=True):
            return (rounded(self.low, self.format, self.rounding),) * 3
        with np.errstate(invalid="ignore"):
            middle = np.where(np.isinf(self.high), self.low, self.low / 2 + self.high / 2)
        low, middle, high = rounded(
            np.stack([self.low, middle, self.high]), self.format, self.rounding
        )
        return low, middle, high


def rounded(values: Array, format: Format, rounding: str = "nearest_even") -> Array:
    """The codes of float64 values. FP8 saturates."""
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


def through(ends: Ends, format: Format) -> Ends:
    low, high = (as_values(rounded(end, format), format) for end in ends)
    return low, high


@dataclass(frozen=True, kw_only=True)
class Epilogue:
    """`side_format` is that of the bias and of the pre-activation; None means the output's.

    The last four fields are for the diagnosis, which tries faults.
    """

    bias: bool = False
    bias_applied: str = "before_rounding"
    accumulate: bool = False
    activation: str = "identity"
    math: str = "libm"
    gradient: bool = False
    saves_pre_activation: bool = False
    rounds_before_scaling: bool = False
    side_format: Format | None = None

    gain: tuple[float, float] = (1.0, 1.0)
    blank: bool = False
    through_float32: bool = False
    rounding: str = "nearest_even"

    @property
    def adds(self) -> bool:
        return self.accumulate or (self.bias and not self.gradient)

    def apply(self, sums: Ends, problem: Problem, format: Format, order: str) -> dict[str, Allowed]:
        """`d`, and whichever of `pre_activation`, `bias_grad` and `amax` follow from the sums."""
        side = self.side_format or format
        is_open = (sums[0] == -np.inf) & (sums[1] == np.inf)
        allowed = {}

        def allow(name: str, format: Format, ends: Ends, free: Mask, nan: Mask = False) -> None:
            low, high = np.where(free, -np.inf, ends[0]), np.where(free, np.inf, ends[1])
            if self.blank:
                low = high = np.zeros(low.shape)
            allowed[name] = Allowed(format, low, high, np.asarray(free | nan), self.rounding)

        with np.errstate(all="ignore"):
            if self.gain != (1.0, 1.0):
                sums = hull(*(end * gain for end in sums for gain in self.gain))
            if format is INT32:
                allow("d", format, through(sums, FLOAT32) if self.through_float32 else sums, False)
                return allowed
            z = self._linear(sums, problem, format, order)
            if self.saves_pre_activation:
                allow("pre_activation", side, z, is_open)
                # The activation may read the rounded value that was stored.
                z = hull(*z, *through(z, side))
            y, is_open, may_be_nan = self._activated(z, problem, is_open)
            if self.gradient and self.bias and self.activation != "identity":
                allow("bias_grad", side, _column_sums(y, format, problem), is_open.any(axis=0))
            if format.bits == 8:
                allow("amax", FLOAT32, _amax(y), (is_open | np.isnan(y[0])).any())
                scaled = [end * problem.d_scale for end in y]
                scaled += [end.astype(np.float32) * problem.d_scale for end in y]
                y = hull(*scaled)
            allow("d", format, y, is_open, may_be_nan)
        return allowed

    def _linear(self, sums: Ends, problem: Problem, format: Format, order: str) -> Ends:
        if self.rounds_before_scaling:
            sums = through(sums, format)
        scales, bias, c = (problem.a_scale, problem.b_scale), problem.bias, problem.c

        def scaled(addend: Array) -> Ends:
            ends = distinct(sums)
            return hull(*(z for end in ends for z in scaled_sums(end, *scales, addend, order)))

        if self.bias_applied == "after_rounding":
            return _plus(_plus(through(scaled(np.zeros(())), format), bias), c)
        if not self.accumulate:
            return scaled(bias)
        if order != "any":
            return _plus(scaled(bias), c)
        return hull(*_plus(scaled(bias), c), *_plus(scaled(c), bias), *scaled(bias + c))

    def _activated(self, z: Ends, problem: Problem, is_open: Array) -> tuple[Ends, Array, Mask]:
        """The ends, where anything is allowed, and where NaN is too."""
        if self.activation == "identity":
            return z, is_open, False
        if self.activation == "relu":
            # fmaxf drops a NaN, and torch keeps it.
            return (np.fmax(z[0], 0), np.fmax(z[1], 0)), is_open, np.isnan(z[0])
        argument = Interval(z[0] / 2 + z[1] / 2, *z)
        if problem.pre_activation is None:
            y = _SMOOTH[self.activation](argument, self.math)
        else:
            slope = _DERIVATIVES[self.activation](problem.pre_activation, self.math)
            y = product(argument, slope, roundings=1)
        # What an infinity gives depends on how the formula is written.
        return (y.low, y.high), is_open | y.is_open | np.isinf(z[0]) | np.isinf(z[1]), False

    def formulas(self, scaled_product: str, output: str) -> list[str]:
        """For `explain`."""
        z = scaled_product
        if self.bias and not self.gradient:
            z = f"{z} + bias" if self.bias_applied == "before_rounding" else f"round({z}) + bias"
        z += " + c" * self.accumulate
        if self.activation == "identity":
            return [f"{output} = {z}"]
        if self.gradient:
            return [f"{output} = {z} * d_{self.activation}(pre_activation)"]
        form = {"gelu": ", the tanh form", "relu": ", of which NaN gives 0 or NaN"}
        return [f"{output} = {self.activation}({z}){form.get(self.activation, '')}"]


def _plus(ends: Ends, addend: Array) -> Ends:
    if not addend.any():
        return ends
    sums = [end + addend for end in ends]
    return hull(*sums, *(end.astype(np.float32) + addend.astype(np.float32) for end in ends))


def _column_sums(y: Ends, format: Format, problem: Problem) -> Ends:
    """In any order in float32, of the values before they are rounded or after."""
    low, high = (end * problem.repeats for end in hull(*y, *through(y, format)))
    size = np.maximum(np.abs(low), np.abs(high)).sum(axis=0)
    error = np.where(np.isfinite(size), np.expm1(problem.rows_in_all * 2.0**-24) * size, 0)
    return hull(low.sum(axis=0) - error, high.sum(axis=0) + error)


def _amax(y: Ends) -> Ends:
    low, high = y
    return np.maximum(low, -high).max(initial=0), np.maximum(high, -low).max(initial=0)
