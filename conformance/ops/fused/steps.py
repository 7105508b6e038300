"""The first half of a fused operation: from its tensors to one float32 value for each element."""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

from bitparity.conformance.core.legacy_options import Options
from bitparity.conformance.core.plan import Case, Inputs, Plan, narrow
from bitparity.conformance.inputs import elementwise
from bitparity.conformance.inputs.amaxes import earlier_amax
from bitparity.conformance.ops.fused import cases as rows
from bitparity.conformance.ops.fused.choices import (
    dtype_option,
    math_option,
    norm_from,
    resolved,
    rounded_text,
    weight_dtype_option,
)
from bitparity.conformance.ops.fused.operands import Operand
from bitparity.reference.base.arrays import Array
from bitparity.reference.bounds import activations
from bitparity.reference.bounds.intervals import Interval
from bitparity.reference.bounds.norms import Norm, Statistics
from bitparity.reference.formats.table import get_format

# Here SiLU is the identity and GELU's derivative is 1, exactly.
_WIDE_OPEN = 64.0


@dataclass(frozen=True, kw_only=True)
class Step(ABC):
    # Whether the value can have more bits than the input, so that rounding it is a choice.
    adds_bits: ClassVar[bool] = True

    @staticmethod
    def fields_from(options: Options) -> dict[str, Any]:
        return {}

    @property
    @abstractmethod
    def operands(self) -> tuple[Operand, ...]: ...

    @property
    def statistic_names(self) -> tuple[str, ...]:
        return ()

    @abstractmethod
    def formulas(self) -> list[str]: ...

    def statistics(self, inputs: Inputs) -> Statistics:
        return {}

    @abstractmethod
    def values(self, inputs: Inputs, statistics: Statistics) -> Interval: ...

    @abstractmethod
    def from_values(self, x: Array) -> Inputs: ...

    def carrying(self, x: Array) -> Inputs | None:
        """Inputs whose values are `x` itself, wherever the step can pass one through."""
        return self.from_values(x)

    def cases(self, check: str, plan: Plan) -> Iterator[Case]:
        """Hard inputs of the step itself."""
        return iter(())

    def typical_amax(self, x: Array) -> float:
        return earlier_amax(x)


@dataclass(frozen=True, kw_only=True)
class Identity(Step):
    name: str = "x"

    adds_bits: ClassVar[bool] = False

    @property
    def operands(self) -> tuple[Operand, ...]:
        return (Operand(self.name, "matrix", "values"),)

    def formulas(self) -> list[str]:
        return [f"v = {self.name}"]

    def values(self, inputs: Inputs, statistics: Statistics) -> Interval:
        return Interval.of(inputs[self.name])

    def from_values(self, x: Array) -> Inputs:
        return {self.name: x}


@dataclass(frozen=True, kw_only=True)
class Activation(Step):
    math: str
    # Only the diagnosis sets this, to model a fault.
    with_erf: bool = False

    @staticmethod
    def fields_from(options: Options) -> dict[str, Any]:
        return {"math": math_option(options)}


_GELU = "gelu(x) = x * (0.5 + 0.5 * tanh(x * (0.79788456 + 0.03567741 * x * x)))"


@dataclass(frozen=True, kw_only=True)
class Gelu(Activation):
    @property
    def operands(self) -> tuple[Operand, ...]:
        return (Operand("x", "matrix", "values"),)

    def formulas(self) -> list[str]:
        return [_GELU, "v = gelu(x)"]

    def values(self, inputs: Inputs, statistics: Statistics) -> Interval:
        return (activations.erf_gelu if self.with_erf else activations.gelu)(inputs["x"], self.math)

    def from_values(self, x: Array) -> Inputs:
        return {"x": x}


@dataclass(frozen=True, kw_only=True)
class Multiplied(Activation):
    """A function of one matrix, rounded to `factor_dtype`, times another matrix."""

    factor_dtype: str

    argument: ClassVar[str]
    multiplier: ClassVar[str]

    @staticmethod
    def fields_from(options: Options) -> dict[str, Any]:
        factor_dtype = dtype_option(options, "factor_dtype")
        return Activation.fields_from(options) | {"factor_dtype": factor_dtype}

    @abstractmethod
    def factor(self, x: Array) -> Interval: ...

    def values(self, inputs: Inputs, statistics: Statistics) -> Interval:
        x = inputs[self.argument]
        factor = self.factor(x).rounded(resolved(self.factor_dtype, x.dtype))
        return (factor * inputs[self.multiplier]).rounded()

    def paired(self, argument: Array, multiplier: Array) -> Inputs:
        named = {self.argument: argument, self.multiplier: multiplier}
        return {operand.name: named[operand.name] for operand in self.operands}

    def cases(self, check: str, plan: Plan) -> Iterator[Case]:
        for label, x in elementwise.CASES[check](get_format("e5m2"), plan):
            yield Case(f"{self.argument}: {label}", self.paired(x, rows.noise(x.shape, x.dtype)))


@dataclass(frozen=True, kw_only=True)
class DGelu(Multiplied):
    argument: ClassVar[str] = "x"
    multiplier: ClassVar[str] = "dy"

    @property
    def operands(self) -> tuple[Operand, ...]:
        return Operand("dy", "matrix", "values"), Operand("x", "matrix", "what GELU was given")

    def formulas(self) -> list[str]:
        return [_GELU, f"v = dy * {rounded_text('dgelu(x)', self.factor_dtype)}"]

    def factor(self, x: Array) -> Interval:
        return (activations.erf_dgelu if self.with_erf else activations.dgelu)(x, self.math)

    def from_values(self, x: Array) -> Inputs:
        return self.paired(rows.noise(x.shape, x.dtype, spread=1.5), x)

    def carrying(self, x: Array) -> Inputs:
        return self.paired(np.full_like(x, _WIDE_OPEN), x)


@dataclass(frozen=True, kw_only=True)
class SiluMul(Multiplied):
    argument: ClassVar[str] = "gate"
    multiplier: ClassVar[str] = "up"

    @property
    def operands(self) -> tuple[Operand, ...]:
        return Operand("gate", "matrix", "values"), Operand("up", "matrix", "values")

    def formulas(self) -> list[str]:
        return [
            "silu(x) = x / (1 + exp(-x))",
            f"v = {rounded_text('silu(gate)', self.factor_dtype)} * up",
        ]

    def factor(self, x: Array) -> Interval:
        return activations.silu(x, self.math)

    def from_values(self, x: Array) -> Inputs:
        return self.paired(rows.noise(x.shape, x.dtype, spread=1.5), x)

    def carrying(self, x: Array) -> Inputs:
        with np.errstate(invalid="ignore"):
            up = narrow(x.astype(np.float64) / _WIDE_OPEN, x.dtype)
        return self.paired(np.full_like(x, _WIDE_OPEN), up)


@dataclass(frozen=True, kw_only=True)
class Normalise(Step):
    norm: Norm
    weight_dtype: str
    factor_dtype: str

    @staticmethod
    def fields_from(options: Options, centred: bool = True) -> dict[str, Any]:
        return {
            "norm": norm_from(options, centred, forward=True),
            "weight_dtype": weight_dtype_option(options),
            "factor_dtype": dtype_option(options, "factor_dtype"),
        }

    @property
    def operands(self) -> tuple[Operand, ...]:
        holds = "in x's dtype" if self.weight_dtype == "input" else "float32"
        weights = ("gamma", "beta") if self.norm.centred else ("gamma",)
        return Operand("x", "matrix", "values"), *(Operand(w, "cols", holds) for w in weights)

    @property
    def statistic_names(self) -> tuple[str, ...]:
        return self.norm.statistic_names

    def formulas(self) -> list[str]:
        norm = self.norm
        gain = "(1 + gamma)" if norm.zero_centered_gamma else "gamma"
        centred = "(x - mu)" if norm.centred else "x"
        normalised = rounded_text(f"rsigma * {centred}", self.factor_dtype)
        return [
            *["mu = mean(x)"] * norm.centred,
            f"rsigma = 1 / sqrt(mean({centred}**2) + {norm.eps!r})",
            f"v = {gain} * {normalised}{' + beta' * norm.centred}",
        ]

    def statistics(self, inputs: Inputs) -> Statistics:
        return self.norm.statistics(inputs["x"])

    def values(self, inputs: Inputs, statistics: Statistics) -> Interval:
        x = inputs["x"]
        dtype = resolved(self.factor_dtype, x.dtype)
        narrower = None if dtype == np.float32 else dtype
        return self.norm.forward(x, inputs["gamma"], inputs.get("beta"), statistics, narrower)

    def from_values(self, x: Array) -> Inputs:
        dtype, width = resolved(self.weight_dtype, x.dtype), x.shape[1]
        gamma = rows.gamma(width, dtype, self.norm.zero_centered_gamma)
        beta = {"beta": rows.noise((1, width), dtype, spread=0.5)} if self.norm.centred else {}
        return {"x": x, "gamma": gamma, **beta}

    def carrying(self, x: Array) -> None:
        return None

    def with_gain(self, inputs: Inputs, gain: Array | float) -> Inputs:
        gamma = inputs["gamma"]
        stored = np.broadcast_to(gain, gamma.shape) - self.norm.zero_centered_gamma
        return inputs | {"gamma": narrow(stored, gamma.dtype)}

    def cases(self, check: str, plan: Plan) -> Iterator[Case]:
        for label, x in rows.CASES[check](plan):
            yield Case(label, self.from_values(x), is_narrow=plan.is_narrow(x))
        inputs = self.from_values(rows.noise(plan.plain_shape(), plan.dtype))
        for label, gain in rows.gains(check, inputs["gamma"].shape[1]):
            yield Case(label, self.with_gain(inputs, gain))

    def typical_amax(self, x: Array) -> float:
        return math.e**2
