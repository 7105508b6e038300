"""The first half of a fused operation: from its tensors to one float32 value `v` per element."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import ClassVar

import numpy as np

from bitparity.conformance.core.contract import EDGE_CHECKS, VALUE_CHECKS, Section
from bitparity.conformance.core.plan import Case, Inputs, Plan, narrow
from bitparity.conformance.core.ports import ANY_SHAPE, Port
from bitparity.conformance.inputs import elementwise
from bitparity.conformance.inputs.amaxes import earlier_amax
from bitparity.conformance.ops import wording
from bitparity.conformance.ops.fused import cases as rows
from bitparity.conformance.ops.fused.base import (
    MATRIX,
    TE_SOURCE,
    Fused,
    FusedOptions,
    dtype_for,
    rounded_text,
    row_sums_text,
)
from bitparity.reference.base.arrays import Array, DType
from bitparity.reference.bounds import activations
from bitparity.reference.bounds.intervals import Interval
from bitparity.reference.bounds.norms import Statistics
from bitparity.reference.formats.table import get_format

# Here SiLU is the identity and GELU's derivative is 1, exactly.
_SATURATING = 64.0
_GELU = "gelu(x) = x * (0.5 + 0.5 * tanh(x * (0.79788456 + 0.03567741 * x * x)))"

# v "before_rounding" to the intermediate dtype, and "after_rounding".
Values = dict[str, Interval]


@dataclass(frozen=True)
class Step(ABC):
    options: FusedOptions

    # Its file in TransformerEngine.
    source: ClassVar[str]
    edge_rules: ClassVar[tuple[str, ...]] = ()
    # Whether v can have more bits than the input, so that rounding it is a choice.
    adds_bits: ClassVar[bool] = True

    @property
    def ports(self) -> tuple[Port, ...]:
        return (Port("x", MATRIX),)

    @abstractmethod
    def formulas(self) -> list[str]: ...

    @abstractmethod
    def acceptance(self) -> list[str]: ...

    def explain(self, arithmetic: list[str], edges: list[str], rules: list[str]) -> list[Section]:
        """Its own lines, and then these about what follows it."""
        return wording.explanation(
            [*self.formulas(), *arithmetic],
            [*self.edge_rules, *edges],
            acceptance=[*self.acceptance(), *rules],
            source=TE_SOURCE.format(self.source),
        )

    def statistics(self, inputs: Inputs) -> Statistics:
        return {}

    @abstractmethod
    def values(self, inputs: Inputs, statistics: Statistics) -> Interval: ...

    def from_values(self, x: Array) -> Inputs:
        return {self.ports[0].name: x}

    def passing_through(self, x: Array) -> Inputs:
        """Inputs for which v is `x` itself, as far as the step can pass a value through."""
        return self.from_values(x)

    def cases(self, check: str, plan: Plan) -> Iterator[Case]:
        """Hard inputs of the step itself."""
        return iter(())

    def typical_amax(self, x: Array) -> float:
        return earlier_amax(x)


class Identity(Step):
    source = "transpose/rtc/cast_transpose_fusion.cu"
    adds_bits = False

    @property
    def ports(self) -> tuple[Port, ...]:
        return (Port("dy" if "dbias" in self.options.subject else "x", MATRIX),)

    def formulas(self) -> list[str]:
        return [f"v = {self.ports[0].name}"]

    def acceptance(self) -> list[str]:
        return ["The codes and amax are exact."]

    def values(self, inputs: Inputs, statistics: Statistics) -> Interval:
        return Interval.of(inputs[self.ports[0].name])


class AnyRank(Identity):
    source = "util/vectorized_pointwise.h"
    ports = (Port("x", ANY_SHAPE),)


class Activation(Step):
    source = "util/math.h"
    edge_rules = ("-inf gives NaN, as -inf * 0.",)
    function: ClassVar["staticmethod[[Array, str], Interval]"]

    def acceptance(self) -> list[str]:
        error = "2 ulp" if self.options.math == "libm" else "2**-11 of its value"
        return [f"Interval: tanh or exp may be off by {error}, and is exact once saturated."]


class Gelu(Activation):
    function = staticmethod(activations.gelu)

    def formulas(self) -> list[str]:
        return [_GELU, "v = gelu(x)"]

    def values(self, inputs: Inputs, statistics: Statistics) -> Interval:
        return self.function(inputs["x"], self.options.math)


class Gated(Activation):
    """A `function` of the input `argument`, rounded to `factor_dtype`, times the `multiplier`."""

    argument: ClassVar[str]
    multiplier: ClassVar[str]

    def values(self, inputs: Inputs, statistics: Statistics) -> Interval:
        x, options = inputs[self.argument], self.options
        factor = self.function(x, options.math).rounded(dtype_for(options.factor_dtype, x.dtype))
        return (factor * inputs[self.multiplier]).rounded()

    def paired(self, argument: Array, multiplier: Array) -> Inputs:
        named = {self.argument: argument, self.multiplier: multiplier}
        return {port.name: named[port.name] for port in self.ports}

    def from_values(self, x: Array) -> Inputs:
        return self.paired(rows.noise(x.shape, x.dtype, spread=1.5), x)

    def cases(self, check: str, plan: Plan) -> Iterator[Case]:
        for label, x in elementwise.CASES[check](get_format("e5m2"), plan):
            yield Case(f"{self.argument}: {label}", self.paired(x, rows.noise(x.shape, x.dtype)))


class DGelu(Gated):
    function = staticmethod(activations.dgelu)
    argument, multiplier = "x", "dy"
    ports = Port("dy", MATRIX), Port("x", MATRIX, note="what GELU was given")

    def formulas(self) -> list[str]:
        return [_GELU, f"v = dy * {rounded_text('dgelu(x)', self.options.factor_dtype)}"]

    def passing_through(self, x: Array) -> Inputs:
        return self.paired(np.full_like(x, _SATURATING), x)


class SiluMul(Gated):
    function = staticmethod(activations.silu)
    argument, multiplier = "gate", "up"
    ports = Port("gate", MATRIX), Port("up", MATRIX)

    def formulas(self) -> list[str]:
        factor = rounded_text("silu(gate)", self.options.factor_dtype)
        return ["silu(x) = x / (1 + exp(-x))", f"v = {factor} * up"]

    def passing_through(self, x: Array) -> Inputs:
        with np.errstate(invalid="ignore"):
            up = narrow(x.astype(np.float64) / _SATURATING, x.dtype)
        return self.paired(np.full_like(x, _SATURATING), up)


class Normalise(Step):
    source = "normalization/"
    edge_rules = (
        "A NaN makes its whole row NaN.",
        "The statistics of a row are free if it holds inf, or its squares overflow.",
    )

    @property
    def ports(self) -> tuple[Port, ...]:
        weights = ("gamma", "beta") if self.options.norm.centred else ("gamma",)
        return Port("x", MATRIX), *map(self.options.weight_port, weights)

    def formulas(self) -> list[str]:
        norm = self.options.norm
        gain = "(1 + gamma)" if norm.zero_centered_gamma else "gamma"
        name = "d" if norm.centred else "x"
        root = f"rsigma = 1 / sqrt(mean({name}**2) + {norm.eps!r})"
        v = f"v = {gain} * {rounded_text(f'rsigma * {name}', self.options.factor_dtype)}"
        return ["mu = mean(x)", "d = x - mu", root, f"{v} + beta"] if norm.centred else [root, v]

    def acceptance(self) -> list[str]:
        methods = "The variance may be by two passes or by Welford's method."
        return [row_sums_text(self.options.norm), methods]

    def statistics(self, inputs: Inputs) -> Statistics:
        norm = self.options.norm
        return norm.statistics(norm.moments(inputs["x"]))

    def values(self, inputs: Inputs, statistics: Statistics) -> Interval:
        x, gamma, beta = inputs["x"], inputs["gamma"], inputs.get("beta")
        dtype = dtype_for(self.options.factor_dtype, x.dtype)
        return self.options.norm.forward(x, gamma, beta, statistics, dtype)

    def from_values(self, x: Array) -> Inputs:
        dtype, width = dtype_for(self.options.weight_dtype, x.dtype), x.shape[1]
        inputs = {"x": x, "gamma": rows.gamma(width, dtype, self.options.zero_centered_gamma)}
        if self.options.norm.centred:
            inputs["beta"] = rows.noise((1, width), dtype, spread=0.5)
        return inputs

    def with_gain(self, plan: Plan, gain: Array | float) -> Inputs:
        """Plain random inputs, but for the gain."""
        inputs = self.from_values(rows.noise(plan.plain_shape(), plan.dtype))
        stored = np.broadcast_to(gain, inputs["gamma"].shape) - self.options.zero_centered_gamma
        return inputs | {"gamma": narrow(stored, inputs["gamma"].dtype)}

    def cases(self, check: str, plan: Plan) -> Iterator[Case]:
        for label, x in rows.CASES[check](plan):
            yield Case(label, self.from_values(x), is_narrow=plan.is_narrow(x))
        for label, gain in rows.gains(check, plan.plain_shape()[1]):
            yield Case(label, self.with_gain(plan, gain))

    def typical_amax(self, x: Array) -> float:
        return math.e**2


@dataclass(frozen=True, kw_only=True)
class WithStep(Fused):
    """A contract that starts with a step."""

    make_step: Callable[[FusedOptions], Step]

    @cached_property
    def step(self) -> Step:
        return self.make_step(self.options)

    @property
    def intermediate_dtype(self) -> str:
        return "input" if self.name.endswith("_plain") else self.options.intermediate_dtype

    def rounds_to(self, inputs: Inputs) -> DType:
        return dtype_for(self.intermediate_dtype, inputs[self.step.ports[0].name].dtype)

    def values(self, inputs: Inputs, statistics: Statistics | None = None) -> Values:
        before = self.step.values(inputs, statistics or self.step.statistics(inputs))
        dtype = self.rounds_to(inputs)
        after = before if dtype == np.float32 else before.rounded(dtype)
        return {"before_rounding": before, "after_rounding": after}

    @property
    def value_checks(self) -> tuple[str, ...]:
        return EDGE_CHECKS if isinstance(self.step, Normalise) else VALUE_CHECKS

    def magnitudes(self, dtype: DType) -> tuple[float, float]:
        return (2.0**-8, 2.0**6) if self.step.adds_bits else (2.0**-14, 2.0**14)
