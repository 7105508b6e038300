"""Judging a product: by its declared model, by one that is found, or else by the bound."""

import math
from collections.abc import Mapping
from dataclasses import replace
from functools import cached_property

import numpy as np

from bitparity.conformance.judging.judge import Comparison
from bitparity.conformance.ops.gemm.sums import finding
from bitparity.conformance.ops.gemm.sums.bias import BIASED, narrowed_by_bias
from bitparity.conformance.ops.gemm.sums.finding import Places, top_places
from bitparity.conformance.ops.gemm.sums.fitting import declaration
from bitparity.conformance.ops.gemm.sums.product import Product
from bitparity.conformance.ops.gemm.sums.ranges import Range, Ranges, ranges_of
from bitparity.conformance.ops.gemm.sums.summation import Summation
from bitparity.conformance.ops.gemm.sums.survey import Survey, survey
from bitparity.reference.base.arrays import Array
from bitparity.reports.views.text import options_text

# The multiplications that a model computes in about a second.
MODEL_PRODUCTS = 1 << 26

_SEARCHES = 3
_COUNTEREXAMPLES = 4
_CERTAIN_OUTPUTS, _CERTAIN_SHARE = 32, 0.9
_FARTHEST, _LARGEST = (8, 48), 8
# No order of summing lies so many times farther from the exact sums than the model does.
_FAR_BEYOND = 4
_NOWHERE: Places = (np.zeros(0, np.intp), np.zeros(0, np.intp))
_OTHER_ORDER = 'If it splits K otherwise for some outputs, as stream-K does, declare split_k="any".'


def compare(product: Product, actual: Mapping[str, Array]) -> list[Comparison]:
    return _Judgement(product, actual).comparisons()


class _Judgement:
    def __init__(self, product: Product, actual: Mapping[str, Array]) -> None:
        self.product, self.actual = product, actual
        self.d = product.representatives(actual["d"]) if "d" in actual else None
        self.is_small = math.prod(product.distinct_shape) * product.shape[2] <= MODEL_PRODUCTS

    def comparisons(self) -> list[Comparison]:
        product = self.product
        if product.has_model and (self.is_small or self.d is not None):
            how = product.summation.describe(product.operands)
            note = f"Sums must equal the declared model's, bit for bit: {how}."
            return _noted(self._by_model(product.ranges(*self._patch)), note)
        return self._by_found_model() or self._by_bound()

    @cached_property
    def survey(self) -> Survey:
        is_compared = self.product.has_model or finding.can_find(self.product)
        return survey(self.product, self.d if is_compared else None)

    def _judged(self, ranges: Ranges) -> list[Comparison]:
        spread = self.product.spread
        return [ranges[n].compared(n, codes, spread) for n, codes in self.actual.items()]

    def _by_found_model(self) -> list[Comparison] | None:
        """One that gives every output, or else a certain one, with the orders that it allows."""
        product, d = self.product, self.d
        if d is None or not finding.can_find(product):
            return None
        bound = self.survey.bound["d"]
        if not bound.is_open.any() or 2 * np.count_nonzero(bound.refuses(d)) > d.size:
            return None
        tried: dict[Summation, bool] = {}
        besides = _NOWHERE
        while len(tried) < _SEARCHES:
            found = finding.find_model(product, self.survey, d, besides)
            if found is None or found in tried:
                break
            ranges = product.under(found).ranges(*self._patch)
            tried[found] = self._is_certain(ranges["d"])
            comparisons = self._by_model(ranges)
            if not any(each.mismatches for each in comparisons):
                return self._as_found(comparisons, found if tried[found] else None)
            wrong = product.representatives(_product_among(comparisons).wrong)
            more = top_places(np.where(wrong, -self.survey.size, -np.inf), _COUNTEREXAMPLES)
            besides = np.append(besides[0], more[0]), np.append(besides[1], more[1])
        found = next((each for each, is_certain in tried.items() if is_certain), None)
        return None if found is None else self._in_any_order(found)

    def _is_certain(self, modelled: Range) -> bool:
        """Whether a model gives so many of the outputs that exact sums do not, as no other could.

        Another order of the same instruction gives up to three in four of them. Outputs that lie
        far beyond what the model loses are faults, and say nothing about the order.
        """
        assert self.d is not None
        where = np.ix_(*self._patch)
        deviates, distance = self.survey.deviates[where], self.survey.distance[where]
        given = deviates & ~modelled.refuses(self.d[where])
        counted = deviates & (distance <= _FAR_BEYOND * distance[given].max(initial=0))
        return bool(given.sum() >= max(_CERTAIN_OUTPUTS, _CERTAIN_SHARE * counted.sum()))

    def _in_any_order(self, found: Summation) -> list[Comparison]:
        """Some outputs leave the model. A kernel may join whole chains otherwise in some tiles."""
        declared = self.product.summation
        if not finding.is_coarse(found, self.product.operands):
            by_its_bound = replace(declared, accumulation=found.accumulation, split_k=None)
            return compare(self.product.under(by_its_bound), self.actual)
        found = replace(found, scale_order=declared.scale_order)
        product = self.product.under(found)
        problem = product.part(*self._patch)
        sums = finding.sums_joined_anyhow(found, problem)
        comparisons = self._by_model(ranges_of(product.allowed(problem, sums)))
        if any(each.mismatches for each in comparisons):
            comparisons = _noted(comparisons, _OTHER_ORDER)
        return self._as_found(comparisons, found)

    def _as_found(self, comparisons: list[Comparison], named: Summation | None) -> list[Comparison]:
        declared = f": {options_text(declaration(named, self.product.summation))}" if named else ""
        note = f"Sums must equal those of the model that the outputs show{declared}."
        return [replace(each, by_found_model=True) for each in _noted(comparisons, note)]

    def _by_model(self, ranges: Ranges) -> list[Comparison]:
        return self._judged(ranges) if self.is_small else self._beyond_patch(ranges)

    @cached_property
    def _farthest(self) -> tuple[Places, Places]:
        """From the exact sums: of the outputs that the bound leaves vague, and of the rest."""
        vague, distance = self.survey.vague, self.survey.distance
        count = int(np.clip(math.isqrt(MODEL_PRODUCTS // self.product.shape[2]) // 2, *_FARTHEST))
        first, second = (top_places(np.where(m, distance, -np.inf), count) for m in (vague, ~vague))
        return first, second

    @cached_property
    def _patch(self) -> Places:
        """What the model computes: all, or the farthest outputs and those that may set an amax."""
        if self.is_small:
            return np.arange(self.product.distinct_shape[0]), np.arange(
                self.product.distinct_shape[1]
            )
        places = list(self._farthest)
        if "amax" in self.actual:
            bound = self.survey.bound["d"]
            magnitudes = (bound.middle & (bound.format.sign_bit - 1)).astype(np.float32)
            places.append(top_places(magnitudes + self.survey.size, _LARGEST))
        rows, columns = (np.unique(np.concatenate(each)) for each in zip(*places, strict=True))
        return rows, columns

    def _beyond_patch(self, modelled: Ranges) -> list[Comparison]:
        """For a product too large for its model. Other outputs are nearer than those it gave."""
        assert self.d is not None
        where, ranges = np.ix_(*self._patch), dict(self.survey.bound)
        for name, each in modelled.items():
            if each.low.ndim == 2:
                ranges[name] = ranges[name].with_part(where, each)
            elif name == "amax":
                ranges[name] = ranges[name].at_least(each)
        distance = self.survey.distance
        vague = self.survey.vague.copy()
        vague[where] = False
        comparisons = self._judged(ranges)
        is_right = ~modelled["d"].refuses(self.d[where])
        if is_right.any() and not is_right.all():
            beyond = self.product.spread(distance > _FAR_BEYOND * distance[where][is_right].max())
            comparisons = [
                replace(each, wrong=each.wrong | beyond) if each.output == "d" else each
                for each in comparisons
            ]
        # Half a typical size is still short of zero.
        is_settled = distance[self._farthest[0]].min(initial=np.inf) < 0.5
        settled = {"amax", *(("d", "pre_activation") if is_settled else ())}
        note = (
            "At M, N, K = {}, {}, {} the model judged the outputs farthest from the float64 "
            "product. All others are nearer, and within the bound."
        ).format(*self.product.shape)
        return _noted(
            [c if c.output in settled else self._with_unjudged(c, vague) for c in comparisons], note
        )

    def _by_bound(self) -> list[Comparison]:
        product, ranges = self.product, dict(self.survey.bound)
        if product.operands == np.int8:
            return _noted(self._judged(ranges), "Sums must be exact.")
        how = product.summation.describe(product.operands)
        notes = [f"Sums must be exact where any order is, and elsewhere within the bound of {how}."]
        # Partial sums in 16 bits lose too much for a lean to mean anything.
        can_lean = product.summation.split_k_dtype == "float32"
        if self.d is not None and can_lean:
            narrowed = narrowed_by_bias(product, ranges["d"], self.d)
            ranges["d"], notes = narrowed or ranges["d"], notes + [BIASED] * bool(narrowed)
        comparisons = [self._with_unjudged(c, self.survey.vague) for c in self._judged(ranges)]
        return _noted(comparisons, *notes)

    def _with_unjudged(self, comparison: Comparison, vague: Array) -> Comparison:
        if not vague.any():
            return comparison
        spread, name = self.product.spread, comparison.output
        # An output that sums over others is as vague as any of them.
        vague = np.asarray(vague.any(axis=tuple(range(2 - comparison.actual.ndim))))
        is_far = self.survey.near[name].refuses(comparison.actual, spread)
        return replace(comparison, unjudged=np.asarray(spread(vague) & is_far & ~comparison.wrong))


def _product_among(comparisons: list[Comparison]) -> Comparison:
    return next(each for each in comparisons if each.output == "d")


def _noted(comparisons: list[Comparison], *notes: str) -> list[Comparison]:
    return [replace(each, notes=(*notes, *each.notes)) for each in comparisons]
