"""Inputs of production sizes, gathered from a small pool of rows.

A large input holds few distinct rows, in no periodic order, so the reference has little to judge
although every output is compared. Hard values come from the contract's own edge cases, as tiles.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cached_property

import numpy as np

from bitparity.conformance.core.contract import EDGE_CHECKS, Contract
from bitparity.conformance.core.keeping import kept
from bitparity.conformance.core.plan import (
    Case,
    Inputs,
    Plan,
    fixed_generator,
    gaussian,
    take_bands,
    thinned,
)
from bitparity.conformance.core.settings import PROFILES
from bitparity.reference.base.arrays import Array, DType, Shape, ceil_div

_POOL_ELEMENTS = 1 << 17
_LEAST_POOL_BANDS = 3
# Beyond one call for each edge check, a shape gets this many more, or as many as hold so much.
_MORE_CALLS, _MORE_ELEMENTS = 4, 1 << 17
# So few rows add up to a sum in which each of them shows, even in 16 bits.
_SUMMED_ROWS = 64
_CANCELLING_ROWS = 256
_NONFINITE_TURNS = 4


class Pools:
    """Makes the large cases of one contract in one dtype."""

    def __init__(self, contract: Contract, plan: Plan) -> None:
        self.contract, self.plan = contract, plan
        self.signature, self.reach = contract.signature, contract.reach
        self.rows = int(self.signature.experts)
        # The inputs that have a part for each band of rows, unlike a gain for each column.
        self.along_rows = self.signature.along(self.rows)

    def cases(self, shape: Shape) -> Iterator[Case]:
        *experts, rows, columns = shape
        band = self.reach.band
        pool_bands = max(_POOL_ELEMENTS // (math.prod(experts) * band * columns), _LEAST_POOL_BANDS)
        pool_rows = rows if self.reach.in_order else min(rows, pool_bands * band)
        ordinary = self.contract.from_values(
            _with_peaks((*experts, pool_rows, columns), self.plan.dtype)
        )
        label = f"values of shape {list(shape)}"
        yield Case(f"ordinary {label}", self._gathered(ordinary, rows), is_ordinary=True)
        for group in self._groups(shape, pool_rows):
            inputs = self._gathered(self._tiled(group, ordinary), rows)
            if group[0].sums_exactly:
                inputs = _in_few_rows(inputs)
            yield Case(f"{'hard values' if group[1:] else group[0].label}, in {shape}", inputs)

    @cached_property
    def _hard(self) -> list[tuple[Case, bool]]:
        """Each edge case that can be tiled, and whether every shape must meet it."""
        plan, hard = replace(self.plan, profile=PROFILES["quick"]), []
        width = plan.plain_shape()[-1]
        for check in EDGE_CHECKS:
            if check not in self.contract.value_checks or (
                check == "nonfinite" and not plan.nonfinite
            ):
                continue
            usable = [
                replace(
                    case, inputs=self.signature.cropped(case.inputs, self.rows + 1, slice(width))
                )
                for case in self.contract.cases(check, plan)
                if not (case.is_narrow or case.main.shape[-2] % self.reach.band)
                and not self.contract.refuses(case.inputs)
            ]
            exact = next((case for case in usable if case.sums_exactly), None)
            hard += [(case, case is usable[0] or case is exact) for case in usable]
        return hard

    @cached_property
    def _finite(self) -> set[Case]:
        with np.errstate(invalid="ignore"):
            return {case for case, _ in self._hard if np.isfinite(case.main).all()}

    def _groups(self, shape: Shape, pool_rows: int) -> list[list[Case]]:
        """The cases that share each call. They agree in whatever does not run along the rows."""
        tiles = 1 if self.reach.whole_rows else max(shape[-1] // self.plan.plain_shape()[-1], 1)
        room = 1 if self.reach.all_rows else ceil_div(pool_rows, self.reach.band) * tiles
        alike: dict[object, list[Case]] = {}
        for case, _ in self._hard:
            shared = [a.tobytes() for n, a in case.inputs.items() if n not in self.along_rows]
            alike.setdefault((case.main.shape[-1], *shared), []).append(case)
        groups = [
            cases[at : at + room] for cases in alike.values() for at in range(0, len(cases), room)
        ]
        needed = {case for case, is_needed in self._hard if is_needed}
        others = [group for group in groups if needed.isdisjoint(group)]
        count = min(_MORE_CALLS, _MORE_ELEMENTS // math.prod(shape), len(others))
        chosen = np.random.default_rng(shape).choice(len(others), count, replace=False)
        return [*(g for g in groups if not needed.isdisjoint(g)), *(others[n] for n in chosen)]

    def _tiled(self, group: Sequence[Case], like: Inputs) -> Inputs:
        """Inputs in the shapes of `like`, from bands of the cases."""
        band = self.reach.band
        *experts, rows, columns = next(iter(like.values())).shape
        bands, tiles = ceil_div(rows, band), ceil_div(columns, group[0].main.shape[-1])
        is_finite = [case in self._finite for case in group]
        picks = _dealt(group, is_finite, band, bands * (1 if self.reach.whole_rows else tiles))
        picks = np.broadcast_to(picks.reshape(bands, -1), (bands, tiles))
        inputs = {}
        for name, wanted in like.items():
            array = group[0].inputs[name]
            if array.ndim == group[0].main.ndim:
                stack = np.concatenate([self._in_bands(case, name) for case in group], axis=-3)
                tiled = stack.take(picks, axis=-3).swapaxes(-3, -2)
                tiled = tiled.reshape(*array.shape[:-2], bands * stack.shape[-2], -1)
                array = tiled[..., : wanted.shape[-2], : wanted.shape[-1]]
            if experts and array.ndim:
                array = array.take(range(experts[0]), axis=0, mode="wrap")
            inputs[name] = np.array(array, order="C")
        return inputs

    def _in_bands(self, case: Case, name: str) -> Array:
        """[bands, rows of a band, columns], after any experts."""
        array, bands = case.inputs[name], case.main.shape[-2] // self.reach.band
        if name in self.along_rows:
            return array.reshape(*array.shape[:-2], bands, -1, array.shape[-1])
        return np.repeat(array[..., None, :, :], bands, axis=-3)

    def _gathered(self, pool: Inputs, rows: int) -> Inputs:
        """The pool's last band comes only at the end, so that its peak is found only there."""
        main, band = next(iter(pool.values())), self.reach.band
        if main.shape[-2] == rows:
            return pool
        bands, count = main.shape[-2] // band, ceil_div(rows, band)
        picks = fixed_generator().permutation(np.resize(np.arange(bands - 1), count - 1))
        gathered = pool | {
            name: take_bands(pool[name], at, bands, np.append(picks, bands - 1))
            for name, (at, _) in self.along_rows.items()
        }
        return self.signature.cropped(gathered, self.rows, slice(rows)) if rows % band else gathered


def _dealt(group: Sequence[Case], is_finite: Sequence[bool], band: int, count: int) -> Array:
    """So many bands, numbered through all the cases, which take turns.

    Cases with NaN or inf soon drop out, since those leave whole blocks of the output open.
    """
    generator, sizes = fixed_generator(), [case.main.shape[-2] // band for case in group]
    turns = np.empty((count, len(group)), np.intp)
    for number, size in enumerate(sizes):
        # A case's first band may be the one that pins its tensor's amax.
        order = np.concatenate([[0], 1 + generator.permutation(size - 1)])
        turns[:, number] = sum(sizes[:number]) + np.resize(order, count)
    stays = np.array(is_finite)
    later = turns[_NONFINITE_TURNS:, stays | ~stays.any()]
    return generator.permutation(np.append(turns[:_NONFINITE_TURNS], later)[:count])


@kept
def _with_peaks(shape: Shape, dtype: DType) -> Array:
    """Each row's amax stands alone, so a reduction that skips any part of a long row shows."""
    x = gaussian(shape, dtype).astype(np.float32, copy=False)
    rows = x.reshape(-1, shape[-1])
    places = fixed_generator().integers(0, shape[-1], len(rows))
    places[:2], places[-1] = [shape[-1] - 1, 0][: len(rows)], shape[-1] - 1
    peaks = np.abs(rows).max(axis=1) * 1.7
    peaks[-1] = -1.7 * peaks.max()
    rows[np.arange(len(rows)), places] = peaks
    return x.astype(dtype, copy=False)


def _in_few_rows(inputs: Inputs) -> Inputs:
    """Two runs of rows cancel, so that a partial sum needs more bits than the total."""
    name, main = next(iter(inputs.items()))
    summed = thinned(np.arange(len(main)), _SUMMED_ROWS)
    sparse = np.zeros_like(main)
    sparse[summed] = main[summed]
    run = np.abs(main[: min(_CANCELLING_ROWS, len(main) // 4)])
    sparse[1:][: len(run)], sparse[len(main) * 3 // 5 :][: len(run)] = run, -run
    return inputs | {name: sparse}
