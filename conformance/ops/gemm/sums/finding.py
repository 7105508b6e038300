"""Which accumulation gives the bits that a kernel gave?"""

import itertools
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from bitparity.conformance.ops.gemm.options import read_accumulation
from bitparity.conformance.ops.gemm.sums.epilogue import Epilogue
from bitparity.conformance.ops.gemm.sums.problem import SCALE_ORDERS, Problem, ends_of, hull
from bitparity.conformance.ops.gemm.sums.product import Product, Survey
from bitparity.conformance.ops.gemm.sums.summation import Summation, tensor_cores_of
from bitparity.reference.base.arrays import Array, ceil_div, first_index
from bitparity.reference.base.errors import InputError
from bitparity.reference.bounds.intervals import Interval
from bitparity.reference.bounds.sums import paired_terms
from bitparity.reference.gemm.accumulations import ACCUMULATIONS, Accumulation, operand_kind
from bitparity.reference.gemm.products import Order, chain_sums

Places = tuple[Array, Array]

# What is tried on every call, the likeliest first.
_INTERVALS = (128, None, 32, 64, 256, 512, 1024)
_SPLITS = (*range(2, 17), 20, 24, 28, 32, 48, 64)
_SPLIT_TILES = (128, 64)
# What `identify` and the diagnosis try, on every model.
_EVERY_INTERVAL = (None, 16, 32, 64, 128, 256, 512, 1024)
_LIKELY_SPLITS = (2, 3, 4, 5, 6, 7, 8, 16)
_PRODUCTS, _FRACTION_BITS = (32, 16, 8, 4, 64), range(8, 29)

# In typical sizes. Anything less is still short of zero in place of a typical value.
GROSS_ERROR = 0.5
_WITNESSES = 16
_IN_ORDER = "float32.in_order"
_MARGIN = 4


@dataclass(frozen=True, eq=False)
class Sample:
    """A few outputs of one call, on which a candidate is quick to try."""

    epilogue: Epilogue
    problem: Problem
    codes: Array

    @staticmethod
    def at(product: Product, d: Array, rows: Array, columns: Array) -> "Sample":
        """`d`, `rows` and `columns` are of the whole product, with any repeats."""
        problem = product.problem_of(rows, columns, _any_model(product))
        return Sample(product.epilogue, problem, d[np.ix_(rows, columns)])

    def matches(self, summation: Summation) -> Array:
        """Which outputs the summation gives."""
        if self.problem.b.offsets is None and _suits(summation, self.problem):
            with suppress(InputError):
                sums = summation.modelled(self.problem)
                allowed = self.epilogue.apply(sums, self.problem, summation.scale_order)
                return ~allowed["d"].rejects(self.codes)
        return np.zeros(self.codes.shape, bool)


def known_summations(like: Summation, operands: object, split: bool = False) -> Iterator[Summation]:
    """Each named model at each interval: in one run of K, or else in each likely `split`."""
    kind = operand_kind(operands)
    names = [name for name, models in ACCUMULATIONS.items() if kind in models and name != "float32"]
    return _varied(like, names, _LIKELY_SPLITS if split else (1,))


def unnamed_summations(like: Summation) -> Iterator[Summation]:
    models = (
        Accumulation(products=products, fraction_bits=bits, result_bits=min(bits, 23))
        for products, bits in itertools.product(_PRODUCTS, _FRACTION_BITS)
    )
    return _varied(like, list(models), (1,))


def _varied(
    like: Summation, models: Sequence[str | Accumulation], splits: Sequence[int]
) -> Iterator[Summation]:
    for model, interval, split in itertools.product(models, _EVERY_INTERVAL, splits):
        yield replace(like, accumulation=model, promote_every=interval, split_k=split)


def fitting(candidates: Iterable[Summation], samples: Sequence[Sample]) -> list[Summation]:
    """Those that give every sample, without a promotion that makes no difference to them."""
    found = [each for each in candidates if all(s.matches(each).all() for s in samples)]
    return [s for s in found if not s.promote_every or replace(s, promote_every=None) not in found]


def declaration(summation: Summation, instead_of: Summation) -> dict[str, Any]:
    """The options that turn one into the other."""
    declared: dict[str, Any] = {"accumulation": read_accumulation(summation.accumulation)}
    for name in ("promote_every", "split_k", "split_k_tile"):
        if getattr(summation, name) != getattr(instead_of, name):
            declared[name] = getattr(summation, name)
    return declared


def can_find(product: Product) -> bool:
    """A CPU has no tensor core, and a kernel that declares a loose order has no one model."""
    declared = product.summation
    return (
        product.operands != np.int8
        and declared.device != "cpu"
        and declared.accumulation is None
        and declared.split_k is not None
        and declared.split_k_dtype == "float32"
    )


def top_places(scores: Array, count: int) -> Places:
    """Where the highest scores are, but for any of -inf."""
    flat = scores.ravel()
    top = np.argpartition(flat, -count)[-count:] if flat.size > count else np.arange(flat.size)
    rows, columns = np.unravel_index(np.sort(top[flat[top] > -np.inf]), scores.shape)
    return rows, columns


def witnesses_in(survey: Survey, count: int, among: Array) -> Places:
    """Outputs that exact sums do not give.

    Those nearest to zero are taken: even in a narrow type they show an accumulator's last bits.
    """
    return top_places(np.where(survey.deviates & among, -survey.size, -np.inf), count)


def clear_of_faults(product: Product, survey: Survey) -> Array:
    """Where to look for a model: everywhere, unless an output is farther off than any could be.

    Then it is the rows or the columns without a gross error, since no model would fit a
    sample with a fault in it, and to try them all is slow.
    """
    if (distance := survey.distance.max(initial=0)) >= GROSS_ERROR:
        farthest = top_places(survey.distance, 1)
        problem = replace(product, summation=_any_model(product)).part(*farthest)
        if not _that_lose(float(distance), _chains_for(product, problem), problem):
            lines = (survey.distance.max(axis, keepdims=True) < GROSS_ERROR for axis in (1, 0))
            clear = max(lines, key=lambda each: np.count_nonzero(survey.deviates & each))
            if np.count_nonzero(survey.deviates & clear) >= _WITNESSES:
                return np.asarray(clear)
    return np.ones((1, 1), bool)


def _any_model(product: Product) -> Summation:
    """It only makes the contract set out a problem as it does for a model."""
    return replace(product.summation, accumulation=_IN_ORDER, split_k=1)


def find_model(
    product: Product, survey: Survey, d: Array, among: Array, besides: Places
) -> Summation | None:
    """The model that gives the witnesses and `besides`, or else one that gives most witnesses."""
    witnesses = witnesses_in(survey, _WITNESSES, among)
    count = len(witnesses[0])
    rows, columns = map(np.hstack, zip(witnesses, besides, first_index(among), strict=True))
    rows, columns = product.rows.firsts[rows], product.columns.firsts[columns]
    sample, half = Sample.at(product, d, rows, columns), ceil_div(count, 2)
    screen = Sample.at(product, d, rows[:half], columns[:half])
    matches: dict[Summation, Array] = {}

    def first_that_fits(candidates: Iterable[Summation]) -> Summation | None:
        for candidate in candidates:
            # One that gives none of half the witnesses cannot give most, and costs a quarter.
            is_out = count and not np.diagonal(screen.matches(candidate)).any()
            matches[candidate] = np.zeros((len(rows),) * 2) if is_out else sample.matches(candidate)
            if matches[candidate].all():
                return candidate
        return None

    def witnessed(summation: Summation) -> int:
        return int(np.diagonal(matches[summation])[:count].sum())

    def best() -> Summation:
        return max(matches, key=lambda each: (witnessed(each), matches[each].sum()))

    chains = every_chain = _chains_for(product, sample.problem)
    if count:
        chains = _that_lose(float(np.median(survey.distance[witnesses])), chains, sample.problem)
    found = first_that_fits(_promotions_of(chains, product))
    if found is None and matches:
        # Splitting a promoted sum changes few outputs, and splitting one chain nearly all.
        bases = [best()] if 2 * witnessed(best()) > count else []
        bases += [chains[0]] if chains[0] == every_chain[0] else []
        found = first_that_fits(_splits_of(dict.fromkeys(bases), product.depth)) or best()
    if found is None:
        return None
    if not matches[found].all():
        return found if 2 * witnessed(found) > count else None
    orders = (replace(found, scale_order=order) for order in SCALE_ORDERS if order != "any")
    return (found.scale_order == "any" and first_that_fits(orders)) or found


def _chains_for(product: Product, problem: Problem) -> list[Summation]:
    """One chain of each arithmetic that the device may have, the coarsest first."""
    models = tensor_cores_of(product.summation.device, operand_kind(product.operands))
    names: dict[Accumulation, str] = {}
    # Where several generations share an arithmetic, Hopper's was matched on hardware.
    for model in sorted(models, key=lambda model: not model.name.startswith("hopper.")):
        names.setdefault(model.unnamed(), model.name)
    ordered = [names[model] for model in sorted(names, key=lambda model: model.fraction_bits)]
    chains = (replace(product.summation, accumulation=name) for name in (*ordered, _IN_ORDER))
    return [chain for chain in chains if _suits(chain, problem)]


def _suits(chain: Summation, problem: Problem) -> bool:
    """An instruction that applies block scales itself takes only some of them."""
    b = problem.b
    try:
        chain.require_fit(operand_kind(b.values.dtype), 0 if b.scales is None else b.block)
    except InputError:
        return False
    return True


@np.errstate(all="ignore")
def _that_lose(loss: float, chains: list[Summation], problem: Problem) -> list[Summation]:
    """Those that may lose about so much, in typical sizes. It saves trying all the others."""
    if not chains or problem.b.offsets is not None:
        return []
    (left, _), (right, _) = paired_terms(problem.a, problem.b)
    errors = chains[0].modelled(problem).low - left @ right.T
    losses = np.abs(errors) / np.sqrt(np.square(left) @ np.square(right).T)
    most = losses[np.isfinite(losses)].max(initial=0)
    if loss > _MARGIN * most + 2.0**-20:
        return []
    operands = problem.a.values.dtype
    if not chains[0].is_coarse(operands):
        return chains
    # What float32 loses is a thousandth of that, and an output's last rounding may hide any loss.
    return chains if loss < most / 256 else [each for each in chains if each.is_coarse(operands)]


def _promotions_of(chains: Sequence[Summation], product: Product) -> Iterator[Summation]:
    for chain in chains:
        intervals = _INTERVALS if chain.is_coarse(product.operands) else _INTERVALS[:2]
        for interval in intervals:
            if (interval or 0) < product.depth:
                yield replace(chain, promote_every=interval)


def _splits_of(bases: Iterable[Summation], depth: int) -> Iterator[Summation]:
    for base in bases:
        seen = {depth}
        for tile in _SPLIT_TILES:
            for count in _SPLITS:
                width = min(Order(split_k=count, split_k_tile=tile).runs(depth)[0].stop, depth)
                if width not in seen:
                    seen.add(width)
                    yield replace(base, split_k=count, split_k_tile=tile)


@np.errstate(all="ignore")
def sums_joined_anyhow(summation: Summation, problem: Problem) -> Interval:
    """The model's sums, and those of its chains in any other order, as under stream-K."""
    a, b, modelled = problem.a, problem.b, summation.modelled(problem)
    length = summation.promote_every or (0 if b.scales is None else b.block)
    if not length:
        return modelled
    model = summation.weakest(a.values.dtype)
    chains = chain_sums(a.values, b.values, model, length).astype(np.float64)
    blocks = np.arange(len(chains)) * length // max(b.block, 1)
    if a.scales is not None:
        chains *= a.scales.T[blocks, :, None]
    if b.scales is not None:
        chains *= b.scales.T[blocks, None, :]
    # Each chain is added, and may be rounded by two scales.
    radius = np.expm1((len(chains) + 2) * 2.0**-24) * np.abs(chains).sum(axis=0)
    radius = np.where(np.isfinite(radius), radius, 0)
    return hull(*ends_of(modelled), chains.sum(axis=0) - radius, chains.sum(axis=0) + radius)
