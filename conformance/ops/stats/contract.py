"""`stats/tensor`: a tensor's statistics, and with a `format` what a scaled FP8 cast would lose."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Annotated

import numpy as np

from bitparity.conformance.core.allowed import Allowed, Observed, any_finite, any_zero
from bitparity.conformance.core.contract import EDGE_CHECKS, EVERYTHING, Contract, Section
from bitparity.conformance.core.options import Options, read_by
from bitparity.conformance.core.plan import Case, Inputs, Plan, narrow
from bitparity.conformance.core.ports import ANY_SHAPE, FLOAT32, Port
from bitparity.conformance.core.signature import Signature
from bitparity.conformance.inputs import elementwise
from bitparity.conformance.ops import wording
from bitparity.conformance.ops.stats.cases import CASES
from bitparity.reference.base.arrays import Array, DType
from bitparity.reference.base.evidence import Evidence
from bitparity.reference.bounds.statistics import Bounds, loss_bounds, value_bounds
from bitparity.reference.formats.table import Format, get_format
from bitparity.reference.recipes.quantized import Quantized
from bitparity.reference.recipes.quantizer import scaled_cast
from bitparity.reference.recipes.statistics import (
    LOSS_STATISTICS,
    VALUE_STATISTICS,
    given_scale_recipe,
    loss_moments,
    value_moments,
)
from bitparity.reference.recipes.tensor_scale_rules import fp8_format

# The sign of their zero depends on the order of the elements. No sound method gives the others -0.
_EITHER_ZERO = ("min", "max", "cur_amax", "mean")


class StatisticsOptions(Options):
    format: Annotated[
        str | None, read_by(lambda name, value: None if value is None else fp8_format(value).name)
    ] = None


@dataclass(frozen=True, kw_only=True)
class Statistics(Contract):
    options: StatisticsOptions

    value_checks = EDGE_CHECKS
    reach = EVERYTHING

    @staticmethod
    def names() -> list[str]:
        return ["stats/tensor"]

    @property
    def format(self) -> Format | None:
        return get_format(self.options.format) if self.options.format else None

    @cached_property
    def signature(self) -> Signature:
        scale = [Port("scale", (), FLOAT32, "by which the cast multiplies")] if self.format else []
        defined = VALUE_STATISTICS | (LOSS_STATISTICS if self.format else {})
        return Signature(
            inputs=(Port("x", ANY_SHAPE), *scale),
            outputs=tuple(Port(name, (), FLOAT32, text) for name, text in defined.items()),
            returns_dict=True,
        )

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

    def bounds(self, inputs: Inputs) -> Bounds:
        x = inputs["x"].reshape(1, -1)
        moments = value_moments(x)
        bounds = value_bounds(x, moments)
        if self.format:
            codes, _, scale_inv = scaled_cast(x, inputs["scale"], 0.0, format=self.format)
            recipe = given_scale_recipe(self.format.name)
            cast = Quantized(codes, scale_inv, recipe, encode_scale=inputs["scale"])
            bounds = bounds.updated(loss_bounds(moments + loss_moments(x, cast)))
        return bounds

    def allowed(self, inputs: Inputs, observed: Observed) -> Iterator[Allowed]:
        intervals, may_overflow = self.bounds(inputs)
        for name, interval in intervals.items():
            allowed = Allowed.within(name, FLOAT32, interval)
            if name in _EITHER_ZERO:
                allowed = allowed.also(interval.rounded().smallest == 0, any_zero, opens=False)
            yield allowed.also(may_overflow.get(name, False), _nonfinite)


def _nonfinite(format: Format, codes: Array) -> Array:
    return ~any_finite(format, codes)
