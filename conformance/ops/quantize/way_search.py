"""Finding the way in which a kernel evaluates a family's recipe."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from bitparity.conformance.core.codes import values_of
from bitparity.conformance.core.contract import Outputs
from bitparity.conformance.ops.quantize.stages import Call
from bitparity.reference.base.arrays import Array
from bitparity.reference.bounds.intervals import Interval
from bitparity.reference.recipes.blocking import Blocking
from bitparity.reference.recipes.formulas import is_approximate, names_in, substituted
from bitparity.reference.recipes.record import NAN_RESULTS, Recipe, Ways

# What a sample takes of one call, at most.
_BLOCKS, _ELEMENTS = 256, 64
_DECIDING = 3
# Floors that cannot be read off the outputs, since a tensor-wide scale hides them.
_USUAL_FLOORS = (1e-12, 1e-10, 1e-8, 2.0**-23, 1e-6, 1e-5, 1e-4)
_LARGEST_TENSOR_FLOOR = 2.0**-9
_ROUNDS = 8
# Among the fixed fields of a kernel's remaining ways, which differ only in their arithmetic.
_EDGES = "edges"


@dataclass(frozen=True, eq=False)
class Sample:
    """A few elements of a few blocks from many calls, on which a recipe costs little to try.

    Each block is an expert of one row, so that it can have its own tensor-wide scale. Its first
    `_DECIDING` elements give its amax. A sample of whole tensors has only `tensor_scale`.
    """

    values: Interval
    actual: dict[str, Array]

    @staticmethod
    def of(call: Call, recipe: Recipe, wrong: Outputs) -> "Sample":
        """The first blocks and the least one, or else those that are `wrong`."""
        blocking = Blocking.of(recipe, call.values.value.shape)
        values = call.values.map(blocking.split)
        marked = blocking.split(wrong.get("codes", np.zeros(blocking.shape, bool)))
        if wrong:
            is_wrong = marked.any(axis=1) | np.ravel(wrong.get("scales", False))
            blocks = np.flatnonzero(is_wrong)[:_BLOCKS]
        else:
            least = np.argsort(values.largest.max(axis=1), kind="stable")[:1]
            blocks = np.union1d(np.arange(min(len(marked), _BLOCKS)), least)
        values = values[blocks]
        places = _deciding_places(values)
        actual = {"scales": call.observed["scales"].reshape(-1, 1, 1)[blocks]}
        if "codes" in call.observed:
            others = np.argsort(~marked[blocks], axis=1, kind="stable")[:, :_ELEMENTS]
            places = np.concatenate([places, others], axis=1)
            actual["codes"] = _taken(blocking.split(call.observed["codes"])[blocks], places)
        if recipe.tensor_scale:
            own = call.observed.get(recipe.tensor_scale)
            scale = np.asarray(call.given_scale) if own is None else own.view(np.float32)
            per_block = np.broadcast_to(blocking.per_block(scale), (len(marked), 1))
            actual["tensor_scale"] = per_block[blocks, 0]
        return Sample(values.map(lambda end: _taken(end, places)), actual)

    @staticmethod
    def of_tensors(call: Call, recipe: Recipe) -> "Sample":
        scales = call.observed[str(recipe.tensor_scale)].reshape(-1)
        values = call.values.map(lambda end: end.reshape(len(scales), -1))
        places = _deciding_places(values)
        return Sample(values.map(lambda end: _taken(end, places)), {"tensor_scale": scales})

    @staticmethod
    def joined(samples: Sequence["Sample"]) -> "Sample":
        def stacked(arrays: list[Array]) -> Array:
            if arrays[0].ndim > 1:
                # A short row repeats its last element.
                places = range(max(each.shape[-1] for each in arrays))
                arrays = [each.take(places, axis=-1, mode="clip") for each in arrays]
            return np.concatenate(arrays)

        actual = {name: stacked([s.actual[name] for s in samples]) for name in samples[0].actual}
        value, low, high = (
            stacked([getattr(each.values, end) for each in samples])
            for end in ("value", "low", "high")
        )
        are_points = all(each.values.is_point for each in samples)
        return Sample(Interval.of(value) if are_points else Interval(value, low, high), actual)

    def where(self, kept: Array) -> "Sample":
        return Sample(self.values[kept], {name: each[kept] for name, each in self.actual.items()})

    @cached_property
    def amax(self) -> Array:
        return np.asarray(np.abs(self.values.value).max(axis=(1, 2)))

    def scales(self, recipe: Recipe) -> Array:
        return values_of(recipe.scale_type, self.actual["scales"]).ravel()

    def misses(self, recipe: Recipe, output: str) -> int:
        """The mismatches in "tensor_scale", "scales" or "codes", each given those before it."""
        if output not in self.actual or not len(self.amax):
            return 0
        values, scale = self.values, self.actual.get("tensor_scale")
        observed = {name: self.actual[name] for name in {"scales", output} & self.actual.keys()}
        if output == "scales":
            values = values[..., :_DECIDING]
        if output == "tensor_scale":
            output, scale = str(recipe.tensor_scale), None
            observed = {output: self.actual["tensor_scale"]}
        with np.errstate(all="ignore"):
            x = values.value.astype(np.float32)
        call = Call(x, observed, None if values.is_point else values, scale)
        stages = call.allowed(replace(recipe, block="axis", axis=-1))
        allowed = next(each for each in stages if each.output == output)
        return int(np.count_nonzero(allowed.rejects(observed[output])))

    def fits(self, recipe: Recipe) -> bool:
        return not (self.misses(recipe, "scales") or self.misses(recipe, "codes"))

    @cached_property
    def is_steady(self) -> bool:
        """Whether equal blocks have equal scales, and equal values in them equal codes."""
        blocks = np.stack([self.amax, self.actual.get("tensor_scale", self.amax)], axis=1)
        kinds = np.unique(blocks, axis=0, return_inverse=True)[1].reshape(-1, 1, 1).astype(np.int64)
        elements = kinds << 32 | self.values.value.astype(np.float32).view(np.uint32)
        for name, keys in (("scales", kinds), ("codes", elements)):
            if name in self.actual:
                _, first, inverse = np.unique(keys.ravel(), return_index=True, return_inverse=True)
                if (self.actual[name].flat[first[inverse]] != self.actual[name].ravel()).any():
                    return False
        return True


def _deciding_places(values: Interval) -> Array:
    """In each row: the ends of its amax without NaN, and a NaN or a value with no bounds."""
    unknown = np.isnan(values.value) | values.is_open
    sizes = (np.fmax(each, -1) for each in (values.smallest, values.largest))
    return np.stack([each.argmax(axis=1) for each in (*sizes, unknown)], axis=1)


def _taken(rows: Array, places: Array) -> Array:
    return np.take_along_axis(rows, places, axis=1)[:, None]


# Ways to vary a recipe, as the fields that change.
Changes = Iterator[dict[str, Any]]
Vary = Callable[[Recipe, Sample], Changes]


@dataclass(frozen=True)
class Fit:
    """The way that fits best. Its `ways` are any others that fit as well."""

    way: Recipe
    is_exact: bool
    sample: Sample


def fit(
    family: Recipe, calls: Sequence[Call], *, decisive: bool = False, or_nearest: bool = True
) -> Fit:
    """Ways are tried on a sample, which grows by whatever the best of them gets wrong.

    An approximate way's range holds the exact ones, and any mixture of them. On `decisive` calls
    it is therefore kept only if no exact way fits, and the kernel is steady.
    Without `or_nearest`, the search stops as soon as it is clear that no way fits.
    """
    computed = [call for call in calls if family.tensor_scale in call.observed]
    tensors = Sample.joined([Sample.of_tensors(c, family) for c in computed]) if computed else None
    parts = [Sample.of(call, family, {}) for call in calls]
    for _ in range(_ROUNDS):
        sample = Sample.joined(parts)
        if (scale := sample.actual.get("tensor_scale")) is not None:
            # A tensor-wide scale of 0, inf or NaN makes its blocks meaningless.
            sample = sample.where(np.isfinite(scale) & (scale > 0))
        way = _Search(family, sample, decisive).best(tensors, or_nearest)
        if not sample.fits(way) or (tensors and tensors.misses(way, "tensor_scale")):
            break
        more = [Sample.of(call, family, wrong) for call in calls if (wrong := call.mismatches(way))]
        if not more:
            return Fit(way, True, sample)
        parts += more
    return Fit(way, False, sample)


def ordinary_part(sample: Sample, family: Recipe) -> Sample:
    """The finite blocks that no floor reaches."""
    scale = sample.actual.get("tensor_scale", 1)
    with np.errstate(all="ignore"):
        size = sample.amax * (scale if family.tensor_scale == "encode_scale" else 1 / scale)
    return sample.where(np.isfinite(size) & (size > _ways_of(family).largest_floor))


def _ways_of(recipe: Recipe) -> Ways:
    assert recipe.ways is not None
    return recipe.ways


class _Search:
    """Settles one aspect after another, and keeps every candidate that does as well as the best."""

    def __init__(self, family: Recipe, sample: Sample, decisive: bool) -> None:
        self.ways, self.sample, self.decisive = _ways_of(family), sample, decisive
        self.ordinary, self.candidates = ordinary_part(sample, family), [family]

    def best(self, tensors: Sample | None, or_nearest: bool) -> Recipe:
        has_rule = self._choose(_scale_rules, self.ordinary, "scales")
        if not has_rule and not or_nearest:
            return self.candidates[0]
        self._amend((_nonfinite_rules, _flushed_scale, _floors, _scales_for_zero), "scales")
        if not has_rule:
            # A floor of amax was read through the wrong rule; one of the scale needs no rule.
            self.candidates.sort(key=lambda way: way.amax_min)
        # Codes are judged under the kernel's own scales, so the rule for those does not matter.
        by_edges: dict[object, list[Recipe]] = {}
        for way in self.candidates:
            by_edges.setdefault(_scale_edges(way), []).append(way)
        self.candidates = [alike[0] for alike in by_edges.values()]
        if not self._choose(_scalings, self.ordinary, "codes") and not or_nearest:
            return self.candidates[0]
        self._amend((_nan_results, _flushed_values, _symmetric_limit), "codes")
        first = self.candidates[0]
        alike = [w for w in self.candidates if _edges_of(w) == _edges_of(first)]
        self.candidates = [first]
        if tensors:
            self._choose(_tensor_scale_rules, tensors.where(tensors.amax > 1), "tensor_scale")
            self._amend((_tensor_floors,), "tensor_scale", tensors)
        tensor_rules = (way.tensor_scale_rule for way in self.candidates)
        left = replace(
            self.ways,
            scale_rules=tuple(dict.fromkeys(w.scale_rule for w in by_edges[_scale_edges(first)])),
            scalings=tuple(dict.fromkeys((w.factor, w.scaled) for w in alike)),
            tensor_scale_rules=tuple(dict.fromkeys(filter(None, tensor_rules))),
            fixed=self.ways.fixed | {_EDGES},
        )
        return replace(self.candidates[0], ways=left)

    def _choose(self, vary: Vary, sample: Sample, output: str) -> bool:
        """The arithmetic of one step. False if none fits."""
        varied = (replace(way, **each) for way in self.candidates for each in vary(way, sample))
        misses = {way: sample.misses(way, output) for way in varied}
        exact = {way: count for way, count in misses.items() if _is_exact(way, output)}
        if self.decisive and exact:
            only_approximate_fits = min(misses.values()) == 0 < min(exact.values())
            misses = misses if only_approximate_fits and sample.is_steady else exact
        self.candidates = _fewest(misses)
        return not min(misses.values())

    def _amend(self, aspects: Iterable[Vary], output: str, sample: Sample | None = None) -> None:
        """What shows only at the edges. A change is made only where it helps."""
        sample = sample or self.sample
        misses = {way: sample.misses(way, output) for way in self.candidates}
        for vary in () if _EDGES in self.ways.fixed else aspects:
            amended: dict[Recipe, int] = {}
            for way, count in misses.items():
                tried = (replace(way, **each) for each in (vary(way, sample) if count else ()))
                counts = {other: sample.misses(other, output) for other in tried}
                better = [other for other in _fewest(counts) if counts[other] < count]
                amended |= {other: counts[other] for other in better} or {way: count}
            misses = amended
        self.candidates = _fewest(misses)


def _fewest(misses: dict[Recipe, int]) -> list[Recipe]:
    least = min(misses.values(), default=0)
    return [way for way, count in misses.items() if count == least]


def _scale_edges(way: Recipe) -> tuple[object, ...]:
    return way.amax_min, way.scale_min, way.nonfinite


def _edges_of(way: Recipe) -> tuple[object, ...]:
    return *_scale_edges(way), way.nan_becomes, way.limit


def _is_exact(way: Recipe, output: str) -> bool:
    formulas = (way.factor, way.scaled) if output == "codes" else (way.scale_rule,)
    return not is_approximate(*formulas)


def _is_open(way: Recipe, *fields: str) -> bool:
    return _ways_of(way).fixed.isdisjoint(fields)


def _scale_rules(way: Recipe, sample: Sample) -> Changes:
    rules = _ways_of(way).scale_rules if _is_open(way, "scale_rule") else [way.scale_rule]
    return ({"scale_rule": rule} for rule in rules)


def _scalings(way: Recipe, sample: Sample) -> Changes:
    # Codes that come from amax would not decode under a scale that does not.
    follows_amax = not (way.scale_min or "if flush" in way.scale_rule)
    for factor, scaled in _ways_of(way).scalings:
        if "amax" not in names_in(factor) or (follows_amax and _is_open(way, "scale_rule")):
            yield {"factor": factor, "scaled": scaled}


def _tensor_scale_rules(way: Recipe, sample: Sample) -> Changes:
    return ({"tensor_scale_rule": rule} for rule in _ways_of(way).tensor_scale_rules)


def _nonfinite_rules(way: Recipe, sample: Sample) -> Changes:
    if _is_open(way, "nonfinite"):
        yield from ({"nonfinite": rule} for rule in ("skip", "skip_unless_all"))


def _flushed_scale(way: Recipe, sample: Sample) -> Changes:
    if _is_open(way, "scale_rule"):
        yield {"scale_rule": f"flush({way.scale_rule})"}


def _floors(way: Recipe, sample: Sample) -> Changes:
    """The least scale that the kernel gave, as a floor of the scale or of amax."""
    if not _is_open(way, "amax_min", "scale_min"):
        return
    scales, largest = sample.scales(way), _ways_of(way).largest_floor
    least, top = scales[scales > 0].min(initial=np.inf), way.element_type.max_value
    floors = [("amax_min", floor) for floor in _USUAL_FLOORS] if way.tensor_scale else []
    if least <= np.float32(largest / top):
        floors.append(("scale_min", _plainest(float(least), float(np.spacing(least)) / 4)))
    if not way.tensor_scale and least < largest:
        error = 4 * float(np.spacing(least)) * top
        floors.append(("amax_min", _plainest(float(least) * top, error)))
    # Either may fit. The plainer number is likelier the one that was written.
    for field, floor in sorted(floors, key=lambda each: _digits(each[1])):
        if floor <= largest:
            yield {field: floor}


def _digits(floor: float) -> int:
    return 0 if np.log2(floor).is_integer() else len(f"{floor:.8e}".partition("e")[0].rstrip("0"))


def _plainest(value: float, error: float) -> float:
    """A power of two within `error` of the value, or else the decimal with the fewest digits."""
    rounded = [2.0 ** round(np.log2(value)), *(float(f"{value:.{n}g}") for n in range(1, 18))]
    return float(next(each for each in rounded if abs(each - value) <= error))


def _scales_for_zero(way: Recipe, sample: Sample) -> Changes:
    """Any scale may stand in for one that would be zero."""
    given, rule = sample.scales(way)[np.argsort(sample.amax)[0]], way.scale_rule
    if _is_open(way, "scale_rule") and 0 < given < np.inf:
        tests = ["amax == 0", f"({rule}) == 0", f"flush({rule}) == 0"]
        tests += [f"({rule}) <= 1 / 1024"] if way.scale_format == "e4m3fn" else []
        yield from ({"scale_rule": f"{given!s} if {test} else ({rule})"} for test in tests)


def _nan_results(way: Recipe, sample: Sample) -> Changes:
    if _is_open(way, "nan_becomes") and way.element_type.nan_code is not None:
        yield from ({"nan_becomes": result} for result in NAN_RESULTS)


def _flushed_values(way: Recipe, sample: Sample) -> Changes:
    yield {"scaled": substituted(way.scaled, "x", "flush(x)")}


def _symmetric_limit(way: Recipe, sample: Sample) -> Changes:
    if way.element_type.kind == "integer":
        yield {"limit": way.element_type.max_value}


def _tensor_floors(way: Recipe, sample: Sample) -> Changes:
    rule = str(way.tensor_scale_rule)
    for floor in _USUAL_FLOORS:
        floored = f"clamp(tensor_amax, {floor!r}, inf)"
        yield {"tensor_scale_rule": substituted(rule, "tensor_amax", floored)}
        if way.tensor_scale == "decode_scale" and floor * way.full_range <= _LARGEST_TENSOR_FLOOR:
            yield {"tensor_scale_rule": f"clamp({rule}, {floor!r}, inf)"}
    # As TransformerEngine does, where no finite scale would be right.
    yield {"tensor_scale_rule": f"({rule}) if tensor_amax != inf else 1"}
