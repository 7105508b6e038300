"""The first half of a fused operation: from its tensors to one float32 value `v` per element."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import ClassVar

import numpy as np

from bitparity.conformance.core.allowed import Allowed, Observed
from bitparity.conformance.core.contract import EDGE_CHECKS, VALUE_CHECKS, Section
from bitparity.conformance.core.plan import Case, Inputs, Plan
from bitparity.conformance.core.ports import ANY_SHAPE, FLOAT32, Port
from bitparity.conformance.core.signature import Signature
from bitparity.conformance.inputs import elementwise
from bitparity.conformance.inputs.amaxes import earlier_amax
from bitparity.conformance.ops import wording
from bitparity.conformance.ops.fused import cases as rows
from bitparity.conformance.ops.fused import flushing
from bitparity.conformance.ops.fused.base import (
    MATRIX,
    TE_SOURCE,
    Fused,
    FusedOptions,
    dtype_for,
    rounded_text,
    row_sums_text,
)
from bitparity.conformance.ops.fused.gated_rows import Mask
from bitparity.reference.base.arrays import Array, DType
from bitparity.reference.bounds import activations
from bitparity.reference.bounds.intervals import Interval
from bitparity.reference.bounds.norms import Statistics
from bitparity.reference.formats.table import get_format

# Here SiLU is the identity and GELU's derivative is 1, exactly.
SATURATING = 64.0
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
    def passes_values(self) -> bool:
        """Whether `passing_through` can make v any chosen value."""
        return False

    @property
    def ports(self) -> tuple[Port, ...]:
        return (Port("x", MATRIX),)

    def completed(self, signature: Signature) -> Signature:
        """`signature` has its ports first, and then those of what follows it."""
        return signature

    @abstractmethod
    def formulas(self) -> list[str]: ...

    @abstractmethod
    def acceptance(self) -> list[str]: ...

    def explain(self, arithmetic: list[str], edges: list[str], rules: list[str]) -> list[Section]:
        """Its own lines, and then these about what follows it."""
        rules = [*rules, flushing.RULE] if self.options.subnormals == "flushed" else rules
        return wording.explanation(
            [*self.formulas(), *arithmetic],
            [*self.edge_rules, *edges],
            acceptance=[*self.acceptance(), *rules],
            source=TE_SOURCE.format(self.source),
        )

    def summed(self, inputs: Inputs) -> Inputs:
        """With any residual added to x."""
        return inputs

    def statistics(self, inputs: Inputs) -> Statistics:
        """Of the `summed` inputs."""
        return {}

    @abstractmethod
    def values(self, inputs: Inputs, statistics: Statistics) -> Interval: ...

    def multipliers(self, inputs: Inputs, statistics: Statistics) -> list[Array | float]:
        """A bound for each factor of v, which magnifies an error in the others."""
        return [inputs[port.name] for port in self.ports]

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
        return self.paired(np.full_like(x, SATURATING), x)


class Normalise(Step):
    source = "normalization/"
    edge_rules = (
        "A NaN makes its whole row NaN.",
        "The statistics of a row are free if it holds inf, or its squares overflow.",
    )

    @property
    def ports(self) -> tuple[Port, ...]:
        weights = ("gamma", "beta") if self.options.norm.centred else ("gamma",)
        residual = [replace(self._residual, in_place=True)] if self.options.residual else []
        return Port("x", MATRIX), *residual, *map(self.options.weight_port, weights)

    @property
    def _residual(self) -> Port:
        format = FLOAT32 if self.options.residual_dtype == "float32" else None
        return Port("residual", MATRIX, format, like="x")

    def completed(self, signature: Signature) -> Signature:
        if not self.options.residual:
            return signature
        return replace(signature, outputs=(*signature.outputs, self._residual), operands=2)

    def summed(self, inputs: Inputs) -> Inputs:
        if not self.options.residual:
            return inputs
        is_rounded = self.options.residual_taken == "after_rounding"
        return inputs | {"x": self.new_residual(inputs) if is_rounded else _sum(inputs)}

    @np.errstate(all="ignore")
    def new_residual(self, inputs: Inputs) -> Array:
        """Going through float32 changes no 16-bit sum, since it has more than twice the bits."""
        return _sum(inputs).astype(inputs["residual"].dtype)

    def formulas(self) -> list[str]:
        norm = self.options.norm
        gain = "(1 + gamma)" if norm.zero_centered_gamma else "gamma"
        name = "d" if norm.centred else "x"
        root = f"rsigma = 1 / sqrt(mean({name}**2) + {norm.eps!r})"
        v = f"v = {gain} * {rounded_text(f'rsigma * {name}', self.options.factor_dtype)}"
        lines = ["mu = mean(x)", "d = x - mu", root, f"{v} + beta"] if norm.centred else [root, v]
        if not self.options.residual:
            return lines
        stored = f"residual = {rounded_text('x + residual', self.options.residual_dtype)}"
        is_rounded = self.options.residual_taken == "after_rounding"
        return [stored, f"x = {'that' if is_rounded else 'the same sum in float32'}", *lines]

    def acceptance(self) -> list[str]:
        methods = "The variance may be by two passes or by Welford's method."
        return [row_sums_text(self.options.norm), methods]

    def statistics(self, inputs: Inputs) -> Statistics:
        norm = self.options.norm
        return norm.statistics(norm.moments(inputs["x"]))

    def values(self, inputs: Inputs, statistics: Statistics) -> Interval:
        x, gamma, beta = self.summed(inputs)["x"], inputs["gamma"], inputs.get("beta")
        dtype = dtype_for(self.options.factor_dtype, inputs["x"].dtype)
        return self.options.norm.forward(x, gamma, beta, statistics, dtype)

    def multipliers(self, inputs: Inputs, statistics: Statistics) -> list[Array | float]:
        # No normalised value exceeds the root of the row's length.
        gain = np.abs(inputs["gamma"].astype(np.float64)) + self.options.zero_centered_gamma
        return [statistics["rsigma"].largest, gain, math.sqrt(gain.shape[-1])]

    def from_values(self, x: Array) -> Inputs:
        dtype, width = dtype_for(self.options.weight_dtype, x.dtype), x.shape[1]
        inputs = {"x": x}
        if self.options.residual:
            inputs["residual"] = rows.residual_for(x, self._residual_dtype(x))
        inputs["gamma"] = rows.gamma(width, dtype, self.options.zero_centered_gamma)
        if self.options.norm.centred:
            inputs["beta"] = rows.noise((1, width), dtype, spread=0.5)
        return inputs

    def _residual_dtype(self, x: Array) -> DType:
        return dtype_for(self.options.residual_dtype, x.dtype)

    def _adding(self, x: Array, residual: Array) -> Inputs:
        return self.from_values(x) | {"residual": residual.astype(self._residual_dtype(x))}

    def with_gain(self, plan: Plan, gain: Array | float) -> Inputs:
        """Plain random inputs, but for the gain."""
        inputs = self.from_values(rows.noise(plan.plain_shape(), plan.dtype))
        gamma = rows.gamma_of(gain, inputs["gamma"], self.options.zero_centered_gamma)
        return inputs | {"gamma": gamma}

    def cases(self, check: str, plan: Plan) -> Iterator[Case]:
        for label, x in rows.CASES[check](plan):
            inputs = self._adding(*rows.as_sum(x)) if self.options.residual else self.from_values(x)
            yield Case(label, inputs, is_narrow=plan.is_narrow(x))
        for label, x, residual in rows.hard_sums(check, plan) if self.options.residual else ():
            yield Case(label, self._adding(x, residual))
        for label, gain in rows.gains(check, plan.plain_shape()[1]):
            yield Case(label, self.with_gain(plan, gain))

    def typical_amax(self, x: Array) -> float:
        return math.e**2


@np.errstate(all="ignore")
def _sum(inputs: Inputs) -> Array:
    return np.asarray(inputs["x"].astype(np.float32) + inputs["residual"].astype(np.float32))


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

    @abstractmethod
    def stages(self, inputs: Inputs, observed: Observed) -> Iterator[Allowed]:
        """`allowed`, without the new residual or a mask."""

    def allowed(self, inputs: Inputs, observed: Observed) -> Iterator[Allowed]:
        if isinstance(self.step, Normalise) and self.options.residual:
            residual = self.step.new_residual(inputs)
            format = get_format(residual.dtype)
            if self.options.subnormals == "flushed":
                sums = flushing.sum_with_flushes(inputs["x"], inputs["residual"])
                yield Allowed.within("residual", format, sums)
            else:
                yield Allowed.exactly("residual", format, residual)
        if self.options.experts:
            yield from Mask(self.signature, inputs).allowed(self.stages, inputs, observed)
        else:
            yield from self.stages(inputs, observed)

    def statistics(self, inputs: Inputs) -> Statistics:
        statistics = self.step.statistics(self.step.summed(inputs))
        if self.options.subnormals == "flushed" and "mu" in statistics:
            return statistics | {"mu": flushing.with_flushes(statistics["mu"])}
        return statistics

    def values(self, inputs: Inputs, statistics: Statistics | None = None) -> Values:
        statistics = statistics or self.statistics(inputs)
        before = self.step.values(inputs, statistics)
        if self.options.subnormals == "flushed":
            before = flushing.with_flushes(before, *self.step.multipliers(inputs, statistics))
        dtype = self.rounds_to(inputs)
        after = before if dtype == np.float32 else before.rounded(dtype)
        return {"before_rounding": before, "after_rounding": after}

    @property
    def value_checks(self) -> tuple[str, ...]:
        return EDGE_CHECKS if isinstance(self.step, Normalise) else VALUE_CHECKS

    def magnitudes(self, dtype: DType) -> tuple[float, float]:
        return (2.0**-8, 2.0**6) if self.step.adds_bits else (2.0**-14, 2.0**14)
