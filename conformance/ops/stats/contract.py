"""`stats/tensor`: a tensor's statistics, and with a `format` what a scaled FP8 cast would lose."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

from bitparity.conformance.core.contract import Outputs, Section
from bitparity.conformance.core.legacy import Contract, Port
from bitparity.conformance.core.legacy_options import Options
from bitparity.conformance.core.plan import Case, Inputs, Plan, narrow
from bitparity.conformance.core.storage import Storage
from bitparity.conformance.inputs import elementwise
from bitparity.conformance.judging.judge import Comparison
from bitparity.conformance.ops import wording
from bitparity.conformance.ops.stats.cases import CASES
from bitparity.reference.base.arrays import Array, DType, bits_of
from bitparity.reference.base.evidence import Evidence
from bitparity.reference.bounds.statistics import Bound, loss_bounds, value_bounds
from bitparity.reference.formats.table import Format, get_format
from bitparity.reference.recipes.quantized import Quantized, as_tensor_wide
from bitparity.reference.recipes.scaled_cast import scaled_cast
from bitparity.reference.recipes.statistics import (
    LOSS_STATISTICS,
    VALUE_STATISTICS,
    given_scale_recipe,
    loss_moments,
    value_moments,
)
from bitparity.reference.recipes.tensor_scale_rules import fp8_format

Bounds = dict[str, Bound]
# What a faulty kernel gives in place of some of the right bounds, for this x.
Mistake = Callable[[Bounds, Array], Bounds]

_FLOAT32 = get_format("fp32")


@dataclass(frozen=True, kw_only=True)
class Statistics(Contract):
    format: Format | None
    # Only the diagnosis sets these.
    mistakes: tuple[Mistake, ...] = ()

    elementwise: ClassVar[bool] = True

    @staticmethod
    def fields_from(subject: str, options: Options) -> dict[str, Any]:
        name = options.take("format", None, lambda v: None if v is None else fp8_format(v).name)
        return {"format": name and get_format(name)}

    @property
    def value_checks(self) -> tuple[str, ...]:
        return tuple(CASES)

    @property
    def rows_are_independent(self) -> bool:
        return False

    @property
    def stacks(self) -> bool:
        return False

    @property
    def input_ports(self) -> tuple[Port, ...]:
        scale = (Port("scale", "0-d float32, by which the cast multiplies"),) if self.format else ()
        return Port("x", "values of any shape"), *scale

    @property
    def output_ports(self) -> tuple[Port, ...]:
        defined = VALUE_STATISTICS | (LOSS_STATISTICS if self.format else {})
        return tuple(Port(name, f"0-d float32: {text}") for name, text in defined.items())

    def explain(self) -> list[Section]:
        arithmetic = [
            "Extremes are exact, with either sign of zero. With u = 2**-24, float32 may move",
            "a sum of n terms by n u times their magnitudes, or not at all if no order rounds;",
            "the mean by (2 n + 8) u l1_norm / n, which covers a running mean;",
            "each deviation by as much as the mean, which sum(x**2) - n mean**2 exceeds.",
        ]
        if self.format:
            arithmetic += [
                "The losses are those of saturate(x * scale) * (1 / scale), in float32.",
                wording.format_facts(self.format),
            ]
        edges = [
            "A NaN makes every statistic NaN but the shares, in which it counts as nothing.",
            "Where a float32 sum could overflow, a result that is not finite passes too.",
            "All zeros have a dynamic_range of 0, and one element a std of NaN.",
            "An empty x has min inf, max -inf, and NaN for whatever divides by n.",
        ]
        source = "NVIDIA/TransformerEngine debug/features/utils/stats_computation.py @b6b3abc"
        return [
            ("Arithmetic", arithmetic),
            ("Edge rules", edges),
            ("Source", [source]),
            ("Evidence", [Evidence.SOURCE]),
        ]

    def magnitudes(self, dtype: DType) -> tuple[float, float]:
        return (2.0**-12, 2.0**14) if dtype == np.float16 else (2.0**-30, 2.0**30)

    def from_values(self, x: Array) -> Inputs:
        if self.format is None:
            return {"x": x}
        # As in delayed scaling, the scale comes from an amax that is close but not current.
        with np.errstate(invalid="ignore"):
            earlier = 0.7 * float(np.abs(x.astype(np.float32)).max(initial=0))
        scale = self.format.max_value / (earlier if 2.0**-100 < earlier < 2.0**100 else 1.0)
        return {"x": x, "scale": np.asarray(scale, np.float32)}

    def cases(self, check: str, plan: Plan) -> Iterator[Case]:
        for label, values in CASES[check](plan):
            yield Case(label, self.from_values(narrow(values, plan.dtype)))
        if self.format is None or check == "nonfinite":
            return
        for scale in (1.0, 3.3):
            for label, x in elementwise.CASES[check](self.format, plan, scale):
                yield Case(f"{label}, scale {scale}", {"x": x, "scale": np.asarray(scale, "f4")})

    def inputs_from(self, arguments: Sequence[Any]) -> Inputs:
        inputs = super().inputs_from(arguments)
        scale = {"scale": as_tensor_wide("scale", inputs["scale"], ())} if self.format else {}
        return inputs | scale

    def storage(self, inputs: Inputs) -> dict[str, Storage]:
        return {port.name: Storage(_FLOAT32, (), of_values=True) for port in self.output_ports}

    def bounds(self, inputs: Inputs) -> Bounds:
        x = inputs["x"].reshape(1, -1)
        moments = value_moments(x)
        bounds = value_bounds(x, moments)
        if self.format:
            codes, _, scale_inv = scaled_cast(x, inputs["scale"], 0.0, format=self.format)
            recipe = given_scale_recipe(self.format.name)
            cast = Quantized(codes, scale_inv, recipe, encode_scale=inputs["scale"])
            bounds |= loss_bounds(moments + loss_moments(x, cast))
        for mistake in self.mistakes:
            bounds |= mistake(bounds, x)
        return bounds

    def expected(self, inputs: Inputs) -> dict[str, Array]:
        return {name: bits_of(_rounded(each.value)) for name, each in self.bounds(inputs).items()}

    def compare(self, inputs: Inputs, actual: Outputs) -> list[Comparison]:
        bounds = self.bounds(inputs)
        return [_within(name, bounds[name], codes) for name, codes in actual.items()]


def _within(name: str, bound: Bound, actual: Array) -> Comparison:
    expected, got = _rounded(bound.value), actual.view(np.float32)
    low, high = _rounded(bound.value - bound.slack), _rounded(bound.value + bound.slack)
    accepted = (
        low <= got <= high
        or (np.isnan(expected) and np.isnan(got))
        or (bound.may_overflow and not np.isfinite(got))
    )
    return Comparison(
        name,
        _FLOAT32,
        bits_of(expected),
        actual,
        np.asarray(not accepted),
        open=int(low < high or bound.may_overflow),
        ends=(bits_of(low), bits_of(high)),
    )


def _rounded(value: float) -> Array:
    with np.errstate(over="ignore"):
        return np.asarray(value, np.float32)
