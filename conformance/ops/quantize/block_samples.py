"""A few elements of a few blocks from many calls, on which a recipe costs little to try."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from bitparity.conformance.core.codes import values_of
from bitparity.conformance.core.contract import Outputs
from bitparity.conformance.judging.judge import Comparison
from bitparity.conformance.ops.quantize.ranged import RangedJudge
from bitparity.conformance.ops.quantize.staged import StagedJudge
from bitparity.reference.base.arrays import Array
from bitparity.reference.bounds.intervals import Interval
from bitparity.reference.recipes.blocking import Blocking
from bitparity.reference.recipes.quantizer import computed_tensor_scale
from bitparity.reference.recipes.record import Recipe

_BLOCKS, _ELEMENTS = 256, 64
_DECIDING = 3
_FLOAT32 = np.dtype(np.float32)


@dataclass(frozen=True, eq=False)
class Call:
    """What a quantiser was given and what it gave. `compare` judges that by any recipe."""

    find_values: Callable[[], Interval]
    given_scale: Array | None
    actual: Outputs
    compare: Callable[[Recipe], list[Comparison]]

    @cached_property
    def values(self) -> Interval:
        return self.find_values()


@dataclass(frozen=True, eq=False)
class Sample:
    """Each block is an expert of one row, so that it can have its own tensor-wide scale.

    Its first `_DECIDING` elements give its amax. A sample of whole tensors has only `tensor_scale`.
    """

    values: Interval
    actual: dict[str, Array]

    @staticmethod
    def of(call: Call, recipe: Recipe, wrong: Sequence[Comparison] = ()) -> "Sample":
        """The first blocks and the least one, or else those that are `wrong`."""
        blocking = Blocking.of(recipe, call.values.value.shape)
        values = call.values.map(blocking.split)
        masks = {each.output: each.wrong for each in wrong}
        marked = blocking.split(masks.get("codes", np.zeros(blocking.shape, bool)))
        if wrong:
            blocks = np.flatnonzero(marked.any(axis=1) | masks["scales"].ravel())[:_BLOCKS]
        else:
            least = np.argsort(values.largest.max(axis=1), kind="stable")[:1]
            blocks = np.union1d(np.arange(min(len(marked), _BLOCKS)), least)
        values = values.map(lambda end: end[blocks])
        places = _deciding_places(values)
        if "codes" in call.actual:
            others = np.argsort(~marked[blocks], axis=1, kind="stable")[:, :_ELEMENTS]
            places = np.concatenate([places, others], axis=1)
        actual = {"scales": call.actual["scales"].reshape(-1, 1, 1)[blocks]}
        if "codes" in call.actual:
            actual["codes"] = _taken(blocking.split(call.actual["codes"])[blocks], places)
        if recipe.tensor_scale:
            own = call.actual.get(recipe.tensor_scale)
            scale = np.asarray(call.given_scale) if own is None else own.view(np.float32)
            per_block = np.broadcast_to(blocking.per_block(scale), (len(marked), 1))
            actual["tensor_scale"] = per_block[blocks, 0]
        return Sample(values.map(lambda end: _taken(end, places)), actual)

    @staticmethod
    def of_tensors(call: Call, recipe: Recipe) -> "Sample":
        scales = call.actual[str(recipe.tensor_scale)].reshape(-1)
        values = call.values.map(lambda end: end.reshape(len(scales), -1))
        places = _deciding_places(values)
        return Sample(values.map(lambda end: _taken(end, places)), {"tensor_scale": scales})

    @staticmethod
    def joined(samples: Sequence["Sample"]) -> "Sample":
        width = max(each.values.value.shape[-1] for each in samples)

        def stacked(arrays: Sequence[Array]) -> Array:
            widened = (a.take(range(width), axis=-1, mode="clip") for a in arrays)
            return np.concatenate(list(widened))

        value, low, high = (
            stacked([getattr(each.values, end) for each in samples])
            for end in ("value", "low", "high")
        )
        are_points = all(each.values.is_point for each in samples)
        actual = {
            name: (stacked if name == "codes" else np.concatenate)(
                [s.actual[name] for s in samples]
            )
            for name in samples[0].actual
        }
        return Sample(Interval.of(value) if are_points else Interval(value, low, high), actual)

    def where(self, kept: Array) -> "Sample":
        actual = {name: array[kept] for name, array in self.actual.items()}
        return Sample(self.values.map(lambda end: end[kept]), actual)

    @cached_property
    def amax(self) -> Array:
        return np.asarray(np.abs(self.values.value).max(axis=(1, 2)))

    def scales(self, recipe: Recipe) -> Array:
        return values_of(recipe.scale_type, self.actual["scales"]).ravel()

    def misses(self, recipe: Recipe, output: str) -> int:
        """The mismatches in "tensor_scale", "scales" or "codes", each given those before it."""
        if output not in self.actual or not len(self.amax):
            return 0
        recipe = replace(recipe, block="axis", axis=-1)
        values, scale = self.values, self.actual.get("tensor_scale")
        actual = {name: self.actual[name] for name in {"scales", output} & self.actual.keys()}
        if output == "scales":
            values = values.map(lambda end: end[..., :_DECIDING])
        with np.errstate(all="ignore"):
            x = values.value.astype(np.float32)
            if output == "tensor_scale":
                output, scale = str(recipe.tensor_scale), computed_tensor_scale(x, recipe)[1]
                actual = {output: self.actual["tensor_scale"]}
            judge = (
                StagedJudge(x, recipe, scale, None)
                if values.is_point
                else RangedJudge(values, _FLOAT32, recipe, scale, None)
            )
            return sum(each.mismatches for each in judge.compare(actual) if each.output == output)

    @cached_property
    def is_steady(self) -> bool:
        """Whether equal blocks have equal scales, and equal values in them equal codes."""
        blocks = np.stack([self.amax, self.actual.get("tensor_scale", self.amax)], axis=1)
        kinds = np.unique(blocks, axis=0, return_inverse=True)[1].reshape(-1, 1, 1).astype(np.int64)
        elements = kinds << 32 | self.values.value.astype(np.float32).view(np.uint32)
        keyed = {"scales": kinds, "codes": elements}
        return all(
            _is_function(keys.ravel(), self.actual[name].ravel())
            for name, keys in keyed.items()
            if name in self.actual
        )


def _deciding_places(values: Interval) -> Array:
    """In each row: the ends of its amax without NaN, and a NaN or a value with no bounds."""
    unknown = np.isnan(values.value) | values.is_open
    sizes = (np.fmax(each, -1) for each in (values.smallest, values.largest))
    return np.stack([each.argmax(axis=1) for each in (*sizes, unknown)], axis=1)


def _taken(rows: Array, places: Array) -> Array:
    return np.take_along_axis(rows, places, axis=1)[:, None]


def _is_function(keys: Array, results: Array) -> bool:
    _, first, inverse = np.unique(keys, return_index=True, return_inverse=True)
    return bool((results[first][inverse] == results).all())
