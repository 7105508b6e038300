"""Judging a product: by its declared model, by one that is found, or else by the bound."""

import math
from collections.abc import Mapping
from dataclasses import replace
from functools import cached_property

import numpy as np

from bitparity.conformance.core.allowed import Allowed, any_nan
from bitparity.conformance.core.plan import thinned
from bitparity.conformance.ops.gemm.sums import finding
from bitparity.conformance.ops.gemm.sums.epilogue import as_values
from bitparity.conformance.ops.gemm.sums.finding import Places, declaration, top_places
from bitparity.conformance.ops.gemm.sums.problem import Problem
from bitparity.conformance.ops.gemm.sums.product import Product, Survey, survey
from bitparity.conformance.ops.gemm.sums.summation import Summation
from bitparity.reference.base.arrays import Array
from bitparity.reference.bounds.intervals import Interval
from bitparity.reference.bounds.sums import error_in, paired_terms
from bitparity.reference.gemm.accumulations import Accumulation
from bitparity.reference.gemm.chains import run_chains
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

_BIASED = (
    "Its errors lean one way: over a quarter of the sums are off in one direction, by more than "
    "four times what the accumulator loses on these operands."
)
_MARGIN = 4
_BIASED_SHARE = 0.25
_LEAST_SUMS = 256
_SIMULATED = 12
_MOST_ROWS = 512
# Scaled elements are aligned by their own exponents, however small.
_NO_EMIN = -500


def allowed_for(product: Product, actual: Mapping[str, Array]) -> list[Allowed]:
    """For each of the kernel's outputs, or for every output if there is no kernel."""
    if actual:
        return _Judgement(product, actual).allowed()
    everywhere = product.allowed(*map(np.arange, product.distinct_shape))
    return [each.map(product.spread) for each in everywhere.values()]


class _Judgement:
    def __init__(self, product: Product, actual: Mapping[str, Array]) -> None:
        self.product, self.actual = product, actual
        self.d = product.representatives(actual["d"]) if "d" in actual else None
        self.is_small = math.prod(product.distinct_shape) * product.depth <= MODEL_PRODUCTS
        self.has_model = product.summation.fixes_bits(product.operands)

    def allowed(self) -> list[Allowed]:
        product = self.product
        if self.has_model and (self.is_small or self.d is not None):
            how = product.summation.describe(product.operands)
            note = f"Sums must equal the declared model's, bit for bit: {how}."
            return self._by_model(product.allowed(*self._patch), note)
        return self._by_found_model() or self._by_bound()

    @cached_property
    def survey(self) -> Survey:
        is_compared = self.has_model or finding.can_find(self.product)
        return survey(self.product, self.d if is_compared else None)

    @cached_property
    def _clear(self) -> Array:
        return finding.clear_of_faults(self.product, self.survey)

    def _in_full(self, distinct: Mapping[str, Allowed], *notes: str) -> list[Allowed]:
        """For the kernel's outputs, at all their rows and columns."""
        return [replace(distinct[n].map(self.product.spread), notes=notes) for n in self.actual]

    def _by_found_model(self) -> list[Allowed] | None:
        """One that gives every output, or else a certain one, with the orders that it allows."""
        product, d = self.product, self.d
        if d is None or not finding.can_find(product):
            return None
        bound = self.survey.bound["d"]
        if not bound.open or 2 * np.count_nonzero(bound.rejects(d)) > d.size:
            return None
        tried: dict[Summation, bool] = {}
        besides = _NOWHERE
        while len(tried) < _SEARCHES:
            found = finding.find_model(product, self.survey, self.actual["d"], self._clear, besides)
            if found is None or found in tried:
                break
            modelled = replace(product, summation=found).allowed(*self._patch)
            given, counted = self._agreement(modelled["d"])
            agrees = given >= _CERTAIN_SHARE * counted
            tried[found] = agrees and given >= _CERTAIN_OUTPUTS
            outputs = self._as_found(modelled, found if tried[found] else None)
            if not self._rejects_any(outputs):
                return outputs
            (rejected,) = (each.rejects(self.actual["d"]) for each in outputs if each.output == "d")
            # No other model gives a gross error, or two outputs for the same inputs.
            wrong = product.representatives(rejected)
            is_uneven = (product.spread(wrong) != rejected).any()
            if agrees and (is_uneven or not self._clear.all()):
                break
            scores = np.where(wrong & self._clear, -self.survey.size, -np.inf)
            more = top_places(scores, _COUNTEREXAMPLES)
            besides = np.append(besides[0], more[0]), np.append(besides[1], more[1])
        found = next((each for each, is_certain in tried.items() if is_certain), None)
        return None if found is None else self._in_any_order(found)

    def _rejects_any(self, outputs: list[Allowed]) -> bool:
        return any(each.rejects(self.actual[each.output]).any() for each in outputs)

    def _agreement(self, modelled: Allowed) -> tuple[int, int]:
        """Of the outputs that exact sums do not give: how many a model gives, and how many count.

        Another order of the same instruction gives up to three in four of them. Outputs that lie
        far beyond what the model loses are faults, and say nothing about the order.
        """
        assert self.d is not None
        where = np.ix_(*self._patch)
        deviates, distance = self.survey.deviates[where], self.survey.distance[where]
        given = deviates & ~modelled.rejects(self.d[where])
        counted = deviates & (distance <= _FAR_BEYOND * distance[given].max(initial=0))
        return int(given.sum()), int(counted.sum())

    def _in_any_order(self, found: Summation) -> list[Allowed]:
        """Some outputs leave the model. A kernel may join whole chains otherwise in some tiles."""
        product, declared = self.product, self.product.summation
        if not found.is_coarse(product.operands):
            by_its_bound = replace(declared, accumulation=found.accumulation, split_k=None)
            return allowed_for(replace(product, summation=by_its_bound), self.actual)
        found = replace(found, scale_order=declared.scale_order)
        problem = replace(product, summation=found).part(*self._patch)
        sums = finding.sums_joined_anyhow(found, problem)
        outputs = self._as_found(product.epilogue.apply(sums, problem, found.scale_order), found)
        if self._rejects_any(outputs) and self._passes_in_any_order():
            return [replace(o, notes=(o.notes[0], _OTHER_ORDER, *o.notes[1:])) for o in outputs]
        return outputs

    def _passes_in_any_order(self) -> bool:
        anyhow = replace(self.product, summation=replace(self.product.summation, split_k=None))
        outputs = allowed_for(anyhow, self.actual)
        is_vague = any(each.unjudged is not None and each.unjudged.any() for each in outputs)
        return not (is_vague or self._rejects_any(outputs))

    def _as_found(self, modelled: dict[str, Allowed], named: Summation | None) -> list[Allowed]:
        declared = f": {options_text(declaration(named, self.product.summation))}" if named else ""
        note = f"Sums must equal those of the model that the outputs show{declared}."
        return [replace(each, by_found_model=True) for each in self._by_model(modelled, note)]

    @cached_property
    def _farthest(self) -> tuple[Places, Places]:
        """From the exact sums: of the outputs that the bound leaves vague, and of the rest."""
        vague, distance = self.survey.vague, self.survey.distance
        count = int(np.clip(math.isqrt(MODEL_PRODUCTS // self.product.depth) // 2, *_FARTHEST))
        first, second = (top_places(np.where(m, distance, -np.inf), count) for m in (vague, ~vague))
        return first, second

    @cached_property
    def _patch(self) -> Places:
        """What the model computes: all, or the farthest outputs, and any that may set an amax."""
        if self.is_small:
            rows, columns = map(np.arange, self.product.distinct_shape)
            return rows, columns
        places = list(self._farthest)
        if not self.has_model:
            # If the farthest are all faults, only others can show that a model is the kernel's.
            places.append(finding.witnesses_in(self.survey, _CERTAIN_OUTPUTS, self._clear))
        if "amax" in self.actual:
            bound = self.survey.bound["d"]
            magnitudes = (bound.expected & (bound.format.sign_bit - 1)).astype(np.float32)
            places.append(top_places(magnitudes + self.survey.size, _LARGEST))
        rows, columns = (np.unique(np.concatenate(each)) for each in zip(*places, strict=True))
        return rows, columns

    def _by_model(self, modelled: dict[str, Allowed], note: str) -> list[Allowed]:
        """If it computed only a patch, the other outputs must be nearer than those it gave."""
        if self.is_small:
            return self._in_full(modelled, note)
        assert self.d is not None
        where, allowed = np.ix_(*self._patch), dict(self.survey.bound)
        for name, each in modelled.items():
            if each.expected.ndim == 2:
                allowed[name] = allowed[name].with_parts((where, each))
            elif name == "amax":
                allowed[name] = _at_least(each, allowed[name])
        distance, vague = self.survey.distance, self.survey.vague.copy()
        vague[where] = False
        is_right = ~modelled["d"].rejects(self.d[where])
        if is_right.any() and not is_right.all():
            farthest = distance[where][is_right].max()
            allowed["d"] = allowed["d"].refusing(distance > _FAR_BEYOND * farthest)
        is_settled = distance[self._farthest[0]].min(initial=np.inf) < finding.GROSS_ERROR
        settled = {"amax", *(("d", "pre_activation") if is_settled else ())}
        how = (
            "At M, N, K = {}, {}, {} the model judged the outputs farthest from the float64 "
            "product. All others are nearer, and within the bound."
        ).format(*self.actual["d"].shape, self.product.depth)
        outputs = self._in_full(allowed, note, how)
        return [o if o.output in settled else self._with_unjudged(o, vague) for o in outputs]

    def _by_bound(self) -> list[Allowed]:
        product, allowed = self.product, dict(self.survey.bound)
        if product.operands == np.int8:
            return self._in_full(allowed, "Sums must be exact.")
        how = product.summation.describe(product.operands)
        notes = [f"Sums must be exact where any order is, and elsewhere within the bound of {how}."]
        # Partial sums in 16 bits lose too much for a lean to mean anything.
        d = self.d if product.summation.split_k_dtype == "float32" else None
        if d is not None and (narrowed := _narrowed_by_bias(product, allowed["d"], d)):
            allowed["d"] = narrowed
            notes.append(_BIASED)
        return [self._with_unjudged(o, self.survey.vague) for o in self._in_full(allowed, *notes)]

    def _with_unjudged(self, allowed: Allowed, vague: Array) -> Allowed:
        if not vague.any():
            return allowed
        spread, codes = self.product.spread, self.actual[allowed.output]
        # An output that sums over others is as vague as any of them.
        vague = np.asarray(vague.any(axis=tuple(range(2 - codes.ndim))))
        is_far = self.survey.near[allowed.output].map(spread).rejects(codes)
        unjudged = spread(vague) & is_far & ~allowed.rejects(codes)
        return replace(allowed, unjudged=np.asarray(unjudged))


def _at_least(modelled: Allowed, bound: Allowed) -> Allowed:
    """For an amax: outputs that the model did not compute can only raise it."""
    (low, _), (_, high) = (each.ends or (each.expected,) * 2 for each in (modelled, bound))
    rules = (*modelled.rules, *(rule for rule in bound.rules if rule.kind is any_nan))
    return replace(bound, expected=modelled.expected, ends=(low, high), rules=rules)


@np.errstate(all="ignore")
def _narrowed_by_bias(product: Product, allowed: Allowed, d: Array) -> Allowed | None:
    """If errors lean one way further than truncation explains, a range that excludes them."""
    rows, columns = (thinned(np.arange(count), _MOST_ROWS) for count in d.shape)
    where = np.ix_(rows, columns)
    codes, part = d[where], allowed.map(lambda array: array[where])
    got, middle = as_values(codes, part.format), as_values(part.expected, part.format)
    outward = np.where(middle < 0, -1, 1)
    signs = np.sign(np.nan_to_num(got - middle)) * outward
    if abs(signs.sum()) <= _BIASED_SHARE * _LEAST_SUMS or part.rejects(codes).any():
        return None
    problem, summation = product.part(rows, columns), product.summation
    bound = summation.bound(problem)
    inexact = (bound.low < bound.high) & ~bound.is_open
    if not _lean(signs[inexact], bound.value[inexact]):
        return None
    usual = _usual_loss(problem, summation.weakest(product.operands), bound, inexact)
    sums = Interval.around(bound.value, usual)
    narrow = product.epilogue.apply(sums, problem, summation.scale_order)["d"]
    is_low = got < as_values(narrow.expected, part.format)
    excess = narrow.rejects(codes) * np.where(is_low, -1, 1) * outward
    if not (direction := _lean(excess[inexact], bound.value[inexact])):
        return None
    at = np.nonzero(inexact & (excess == direction))
    return allowed.with_parts(((rows[at[0]], columns[at[1]]), narrow.map(lambda array: array[at])))


def _lean(outward: Array, exact: Array) -> int:
    """1 if errors lean away from zero, -1 if toward it, else 0. `outward` holds their signs."""
    balance = int(outward.sum())
    if abs(balance) <= _BIASED_SHARE * outward.size:
        return 0
    # Equal sums have equal errors, and so count as one.
    return int(np.sign(balance)) if len(np.unique(exact)) >= _LEAST_SUMS else 0


def _usual_loss(problem: Problem, model: Accumulation, bound: Interval, inexact: Array) -> Array:
    """A margin over what `model` loses on a few outputs, in the worse of two orders of K."""
    left, right = (
        np.where(np.isfinite(terms), terms, 0) for terms, _ in paired_terms(problem.a, problem.b)
    )
    size = np.abs(left @ right.T) + np.sqrt(left**2 @ right.T**2)
    rows, columns = (thinned(np.flatnonzero(inexact.any(axis=axis)), _SIMULATED) for axis in (1, 0))
    few = np.ix_(rows, columns)
    a_emin, b_emin = (x.emin if x.scales is None else _NO_EMIN for x in (problem.a, problem.b))
    # The second order lets partial sums grow as far as structure in the data allows.
    orders = np.arange(left.shape[1]), np.argsort(left.sum(axis=0) * right.sum(axis=0))
    sums = [
        run_chains(left[rows][:, k], right[columns][:, k], model, len(k), (a_emin, b_emin))[0]
        for k in orders
    ]
    counted = inexact[few]
    losses = np.abs(np.array(sums) - bound.value[few]).max(axis=0)[counted] / size[few][counted]
    share = _MARGIN * np.quantile(losses, 0.9) if losses.size else 1
    # Even rounding to nearest can err the same way K times, if the same products keep coming.
    share += (left.shape[1] + 2) * 2.0**-24
    return np.asarray(np.fmin(error_in(bound), share * size + problem.operand_error))
