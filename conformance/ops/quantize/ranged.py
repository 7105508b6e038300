"""Judging a quantiser whose input is itself known only as an interval."""

from dataclasses import replace
from functools import reduce
from itertools import product

import numpy as np

from bitparity.conformance.core.codes import outside, rank_of
from bitparity.conformance.core.contract import Outputs
from bitparity.conformance.judging.judge import Comparison
from bitparity.conformance.ops.quantize.staged import StagedJudge, codes_of
from bitparity.reference.base.arrays import FLOAT_DTYPES, Array, DType, bits_of
from bitparity.reference.bounds.intervals import Interval, total
from bitparity.reference.formats.table import Format, get_format
from bitparity.reference.recipes.arithmetic import Side
from bitparity.reference.recipes.hadamard import POINTS, transform_matrix
from bitparity.reference.recipes.quantizer import computed_tensor_scale, run_recipe
from bitparity.reference.recipes.record import Recipe


class RangedJudge(StagedJudge):
    """Runs the recipe at the extremes of each block's statistics, and at each element's ends.

    Scales and codes rise or fall with both, so those runs enclose every other.
    """

    def __init__(
        self,
        values: Interval,
        dtype: DType,
        recipe: Recipe,
        tensor_scale: Array | None,
        dither: Array | None,
    ) -> None:
        if recipe.hadamard_signs is not None:
            values, dtype = _transformed(values, recipe.hadamard_signs), FLOAT_DTYPES["bfloat16"]
            recipe = replace(recipe, hadamard_signs=None)
        self.unbounded = values.is_open
        known = values.where(~self.unbounded, values.value)
        x, self.low, self.high = (end.astype(dtype) for end in (known.value, known.low, known.high))
        super().__init__(x, recipe, tensor_scale, dither)
        self.by_sign = not recipe.quantizer_names.isdisjoint({"lowest", "highest", "peak"})
        self.samples = self._samples()
        self.vague = self._vague_blocks(known)
        self._latest_ends: tuple[Outputs, Outputs] = ({}, {})

    def _per_block(self, reducing: np.ufunc, elements: Array) -> Array:
        return np.asarray(reducing.reduce(self.blocking.split(elements), axis=1))

    def _samples(self) -> list[Array]:
        """Inputs that push the lower and the upper part of each block either way."""
        wide = Interval.of(self.x).value
        middle: Array | float = 0.0
        corners = [(self.low, self.high), (self.high, self.low)]
        if self.by_sign:
            extremes = self._per_block(np.fmin, wide) + self._per_block(np.fmax, wide)
            middle = self.blocking.spread(extremes / 2)
            corners += [(self.low, self.low), (self.high, self.high)]
        return [np.where(wide < middle, lower, upper) for lower, upper in corners]

    def _vague_blocks(self, values: Interval) -> Array:
        """Those whose size is not known to a factor of two, and may meet a rule's case for zero."""
        least, most = (self._per_block(np.fmax, each) for each in (values.smallest, values.largest))
        vague = (2 * least < most) | self._per_block(np.logical_or, self.unbounded)
        if self.by_sign:
            narrowest, widest = (
                self._per_block(np.fmax, upper) - self._per_block(np.fmin, lower)
                for lower, upper in ((values.high, values.low), (values.low, values.high))
            )
            vague |= (2 * narrowest < widest) & (self.blocking.size > 1)
        return np.asarray(vague.reshape(self.blocking.grid) & (not self.recipe.static))

    def compare(self, actual: Outputs) -> list[Comparison]:
        free = {"codes": self.blocking.spread(self.vague) | self.unbounded}
        comparisons = []
        for each in super().compare(actual):
            mask = free.get(each.output, self.vague)
            if each.output != self.recipe.tensor_scale and mask.any():
                left_open = min(each.open + int(np.count_nonzero(mask)), mask.size)
                each = replace(each, wrong=each.wrong & ~mask, open=left_open)
            comparisons.append(each)
        return comparisons

    def _ends(self, middle: Outputs, scales: Array | None) -> tuple[Outputs, Outputs]:
        recipe = self.recipe
        sides: tuple[Side, ...] = (-1, 1) if recipe.approximate else (0,)
        runs = [
            codes_of(
                run_recipe(
                    x,
                    recipe,
                    self.tensor_scale,
                    dither=self.dither,
                    scales=scales,
                    side=side,
                    sample=sample,
                )
            )
            for x, sample, side in product((self.low, self.high), self.samples, sides)
        ]
        formats = {"codes": recipe.element_type, "scales": recipe.scale_type}
        formats["zero_points"] = get_format(recipe.zero_point_format or "uint8")
        lowest, highest = (
            {**middle}
            | {name: _extreme(formats[name], [run[name] for run in runs], sign) for name in runs[0]}
            for sign in (-1, 1)
        )
        self._latest_ends = lowest, highest
        return self._latest_ends

    def _zero_point_stage(self, own: Outputs, actual: Array) -> Comparison:
        ends = self._latest_ends[0]["zero_points"], self._latest_ends[1]["zero_points"]
        return _widened(super()._zero_point_stage(own, actual), ends)

    def _tensor_scale_stage(self, actual: Array) -> Comparison:
        low, high = (bits_of(computed_tensor_scale(s, self.recipe)[1]) for s in self.samples[:2])
        comparison = _widened(super()._tensor_scale_stage(actual), (low, high))
        is_free = self.unbounded.any() or (self.vague | (self.amax == 0)).all() & self.vague.any()
        return replace(comparison, wrong=np.asarray(comparison.wrong & ~is_free))


def _widened(comparison: Comparison, ends: tuple[Array, Array]) -> Comparison:
    wrong = comparison.wrong & outside(comparison.format, ends, comparison.actual)
    left_open = max(comparison.open, int(np.count_nonzero(ends[0] != ends[1])))
    return replace(comparison, wrong=np.asarray(wrong), open=left_open, ends=ends)


def _extreme(format: Format, candidates: list[Array], sign: int) -> Array:
    def further(first: Array, second: Array) -> Array:
        differing = np.nonzero(first != second)
        beyond = sign * rank_of(format, second[differing]) > sign * rank_of(
            format, first[differing]
        )
        chosen = first.copy()
        chosen[differing] = np.where(beyond, second[differing], first[differing])
        return chosen

    return reduce(further, candidates)


def _transformed(values: Interval, signs: int) -> Interval:
    terms = values.map(lambda end: end.reshape(-1, POINTS, 1)) * transform_matrix(signs)
    sums = total(terms, axis=1).map(lambda end: end.reshape(values.value.shape))
    return sums.rounded(FLOAT_DTYPES["bfloat16"])
