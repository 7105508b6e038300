"""`stats/tensor`: a tensor's statistics, and with a `format` what a scaled FP8 cast would lose."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Annotated

import numpy as np

from bitparity.conformance.core.allowed import Allowed, Observed, any_finite, any_zero
from bitparity.conformance.core.contract import EDGE_CHECKS, EVERYTHING, Contract, Section
from bitparity.conformance.core.options import Options, read_by
from bitparity.conformance.core.plan import (
    Case,
    Inputs,
    Labelled,
    Plan,
    fixed_generator,
    limits,
    narrow,
    repeated,
    with_element,
)
from bitparity.conformance.core.ports import ANY_SHAPE, FLOAT32, Port
from bitparity.conformance.core.registry import operation
from bitparity.conformance.core.signature import Signature
from bitparity.conformance.core.suspect import Suspect, suspects_for
from bitparity.conformance.inputs import elementwise
from bitparity.conformance.ops import wording
from bitparity.conformance.ops.suspects import changing, input_suspects
from bitparity.reference.base.arrays import Array, DType, Shape, round_up
from bitparity.reference.bounds.intervals import ROUNDOFF, Interval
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


@operation("stats", ["tensor"])
@dataclass(frozen=True, kw_only=True)
class Statistics(Contract):
    options: StatisticsOptions

    value_checks = EDGE_CHECKS
    reach = EVERYTHING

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
        return wording.explanation(arithmetic, edges, source=source)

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
        for label, values in _CASES[check](plan):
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
            yield allowed.also(may_overflow.get(name, False), _any_nonfinite)


def _any_nonfinite(format: Format, codes: Array) -> Array:
    return ~any_finite(format, codes)


# Fixed inputs. A call gives few numbers, so there are many small ones.


def _shapes(plan: Plan) -> tuple[Shape, Shape]:
    """One that fills some tiles, and one so short that a sum's order hides next to nothing."""
    return plan.plain_shape(), (plan.shape_multiple[0], round_up(64, plan.shape_multiple[1]))


def _boundaries(plan: Plan) -> Labelled:
    generator, (plain, short) = fixed_generator(), _shapes(plan)
    # More tiles than a grid has blocks, and still no sum past 2**24.
    for elements in (1, 1 << 16 if plan.profile.name == "quick" else 3 << 21):
        shape = plan.plain_shape(elements)
        yield "small integers, whose sums are exact", generator.integers(-2, 3, shape, np.int8)
    for shape in (plain, short):
        noise = generator.uniform(0.5, 1, shape)
        yield "all positive", noise
        yield "all negative", -noise
        yield "halves with different means", noise + 8 * (np.arange(shape[1]) < shape[1] // 2)
        yield "a constant", np.full(shape, 1000.1)
        for mean in (100, 3000, 50000):
            yield f"a small spread about {mean}", mean + noise
    zeros, noise = np.zeros(plain), generator.uniform(1, 2, plain)
    for position in (0, 1, 7, 31, 255, 2047, zeros.size // 2, zeros.size - 1):
        yield (
            f"one value at element {position}",
            with_element(zeros, position, 3 - position % 2 * 6),
        )
        yield f"the least magnitude at element {position}", with_element(noise, position, 2.0**-12)
    yield "squares past float16", noise * 1000
    yield "squares past float32", noise * 2.0**70
    yield "the largest values", np.sign(noise - 1.5) * limits(plan.dtype)[2]


def _tiny(plan: Plan) -> Labelled:
    smallest, smallest_normal, _ = limits(plan.dtype)
    for shape in _shapes(plan):
        noise = fixed_generator().uniform(-1, 1, shape)
        yield "all zeros", np.zeros(shape)
        yield "zeros of both signs", noise * 0
        yield "half zeros", np.maximum(noise, 0)
        yield "one subnormal", with_element(noise, noise.size - 2, -smallest)
        yield "subnormals", noise * smallest_normal
        yield "squares below float32", noise * max(2.0**-80, smallest_normal)
        yield "every binade", repeated(2.0 ** np.arange(-24, 16), shape) * np.sign(noise)


def _nonfinite(plan: Plan) -> Labelled:
    noise = fixed_generator().uniform(-1, 1, plan.plain_shape())
    for value in (np.nan, np.inf, -np.inf):
        for position in (0, 1001, noise.size - 1):
            yield f"{value} at element {position}", with_element(noise, position, value)
    yield "both infinities", with_element(with_element(noise, 5, np.inf), 3000, -np.inf)
    yield "nothing but NaN", noise * np.nan


_CASES = {"boundaries": _boundaries, "tiny": _tiny, "nonfinite": _nonfinite}


# Suspects: another definition of one statistic, or elements left out.

# From the right bounds and the flattened x to the bounds that a faulty kernel has in their place.
Mistake = Callable[[Bounds, Array], Bounds]

_TILES = (2, 4, 8, 16, 32, 64, 128, 256, 512, 1024)


@dataclass(frozen=True, kw_only=True)
class _Mistaken(Statistics):
    otherwise: Statistics
    mistake: Mistake

    def bounds(self, inputs: Inputs) -> Bounds:
        bounds = self.otherwise.bounds(inputs)
        return bounds.updated(self.mistake(bounds, inputs["x"].reshape(-1)))


def _exactly(**values: Array | float) -> Bounds:
    return Bounds({name: Interval.of(value) for name, value in values.items()}, {})


def _population_std(bounds: Bounds, x: Array) -> Bounds:
    if x.size == 1:
        return _exactly(std=0 * abs(float(x[0])))
    std = bounds.intervals["std"]
    return Bounds({"std": std - std.value * (1 - math.sqrt(1 - 1 / max(x.size, 1)))}, {})


def _cancelled_std(bounds: Bounds, x: Array) -> Bounds:
    std, mean, l2 = (bounds.intervals[name] for name in ("std", "mean", "l2_norm"))
    # Under a smaller mean, what cancels is within the slack of a sound method.
    if not abs(mean.value) > x.size * std.value:
        return Bounds({}, {"std": bounds.may_overflow.get("l2_norm", False)})
    return Bounds({"std": std.widened(l2.value * math.sqrt(4 * ROUNDOFF))}, {"std": True})


def _zeros_in_range(bounds: Bounds, x: Array) -> Bounds:
    amax = bounds.intervals["cur_amax"].value
    return _exactly() if x.all() else _exactly(dynamic_range=math.inf if amax > 0 else math.nan)


def _extremes_from_zero(bounds: Bounds, x: Array) -> Bounds:
    lowest, highest = bounds.intervals["min"].value, bounds.intervals["max"].value
    return _exactly(min=np.minimum(lowest, 0), max=np.maximum(highest, 0))


def _extremes_without_nan(bounds: Bounds, x: Array) -> Bounds:
    numbers = x[~np.isnan(x)].astype(np.float64)
    lowest, highest = numbers.min(initial=np.inf), numbers.max(initial=-np.inf)
    return _exactly(min=lowest, max=highest, cur_amax=np.abs(numbers).max(initial=0))


def _taken_from(name: str, other: str) -> Mistake:
    return lambda bounds, x: Bounds(
        {name: bounds.intervals[other]} if other in bounds.intervals else {}, {}
    )


_MISTAKES: dict[str, tuple[str, Mistake]] = {
    "population-std": ("std divides by n, not by n - 1", _population_std),
    "variance-cancels": (
        "std cancels under a large mean, as when it comes from sum(x**2) - n * mean**2",
        _cancelled_std,
    ),
    "zeros-in-range": ("dynamic_range takes the logarithm of a zero", _zeros_in_range),
    "extremes-from-zero": ("min and max start from 0", _extremes_from_zero),
    "extremes-skip-nan": ("min, max and cur_amax pass over a NaN", _extremes_without_nan),
    "signed-amax": (
        "cur_amax is the largest value, not the largest magnitude",
        _taken_from("cur_amax", "max"),
    ),
    "underflows-without-zeros": (
        "its underflows% is what bitparity calls nonzero_underflows%",
        _taken_from("underflows%", "nonzero_underflows%"),
    ),
}


@suspects_for.register
def _suspects(contract: Statistics) -> Iterator[Suspect]:
    for cause, (text, mistake) in _MISTAKES.items():
        mistaken = _Mistaken(
            name=contract.name, options=contract.options, otherwise=contract, mistake=mistake
        )
        yield Suspect(cause, cause, text, mistaken)
    yield from input_suspects(contract)
    for tile in _TILES:
        text = f"it leaves out the last partial tile of {tile} elements"
        whole = changing("x", partial(_whole_tiles, tile))
        yield Suspect("partial-tile", "tail", text, contract, whole)


def _whole_tiles(tile: int, x: Array) -> Array:
    return x.reshape(-1)[: x.size // tile * tile]
