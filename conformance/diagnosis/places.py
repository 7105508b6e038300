"""Naming mismatches by the part of a tensor that holds them all, such as its last tile."""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from bitparity.conformance.diagnosis.evidence import LOG_CHANCE, Finding
from bitparity.reference.base.arrays import Array, Shape

_TILES = [2**power for power in range(1, 14)]
_LANES = (2, 4, 8, 16, 32)
# A place that is mostly right does not say where the fault is.
_LEAST_WRONG = 1 / 200
_MOST_RIGHT_STRETCHES = 1 / 4


class Spots(NamedTuple):
    """One call's mismatches, and `along` each axis a mask of the positions that hold any."""

    mismatches: int
    is_ordinary: bool
    along: dict[str, Array]


class _Place(NamedTuple):
    """The positions `start:stop:step` along an axis, or those past its last whole `tile`."""

    id: str
    text: str
    axis: str
    start: int = 0
    stop: int | None = None
    step: int = 1
    tile: int = 0

    def part(self, length: int) -> slice:
        return slice(length - length % self.tile if self.tile else self.start, self.stop, self.step)

    def share_of(self, length: int) -> float:
        return len(range(length)[self.part(length)]) / max(length, 1)


def _extents(shape: Shape) -> dict[str, int]:
    rows, columns = (1, 1, *shape)[-2:]
    experts = math.prod(shape[:-2])
    return {"expert": experts, "row": rows, "column": columns, "element": math.prod(shape)}


def spots_of(shape: Shape, masks: Sequence[Array], is_ordinary: bool) -> Spots | None:
    """None unless each entry of `masks` stands for a block of elements in an array of `shape`."""
    marked, ends = np.zeros(shape, bool), np.zeros(shape, bool)
    for wrong in masks:
        if wrong.ndim != len(shape) or not marked.size or np.mod(shape, wrong.shape).any():
            return None
        cell = [n // m for n, m in zip(shape, wrong.shape, strict=True)]
        # As evidence, a wrong scale counts only for the first and the last of its block.
        ends[tuple(slice(0, None, n) for n in cell)] |= wrong
        ends[tuple(slice(n - 1, None, n) for n in cell)] |= wrong
        by_cell = marked.reshape([n for pair in zip(wrong.shape, cell, strict=True) for n in pair])
        by_cell |= np.expand_dims(wrong, tuple(range(1, by_cell.ndim, 2)))
    stack = marked.reshape(list(_extents(shape).values())[:3])
    others = {"expert": (1, 2), "row": (0, 2), "column": (0, 1), "element": ()}
    along = {axis: np.ravel(stack.any(axis=over)) for axis, over in others.items()}
    return Spots(int(np.count_nonzero(ends)), is_ordinary, along) if masks else None


def find_place(failing: Sequence[Spots], shapes: Sequence[Shape], experts: bool) -> Finding | None:
    """The smallest that holds every mismatch. `shapes` are those of all the ordinary calls."""
    ordinary = [spots for spots in failing if spots.is_ordinary]
    wrong, sizes = sum(spots.mismatches for spots in ordinary), {}
    for place in _places(failing[0], experts):
        marks = (spots.along[place.axis] for spots in failing)
        if any(np.count_nonzero(m[place.part(len(m))]) < np.count_nonzero(m) for m in marks):
            continue
        shares = ((s.mismatches, place.share_of(len(s.along[place.axis]))) for s in ordinary)
        by_luck = sum(count * math.log(share) for count, share in shares) >= LOG_CHANCE
        size = sum(place.share_of(_extents(s)[place.axis]) * math.prod(s) for s in shapes)
        if not (by_luck or wrong < _LEAST_WRONG * size or _is_right_later_too(place, ordinary)):
            sizes[place] = size
    best = min(sizes, key=sizes.__getitem__, default=None)
    return Finding(best.id, best.text) if best else None


def _is_right_later_too(place: _Place, ordinary: Sequence[Spots]) -> bool:
    """A right start says nothing if many stretches as long are right, as when odd rows fail."""
    if not place.id.startswith("later"):
        return False
    marks = (spots.along[place.axis] for spots in ordinary)
    wrong = [np.logical_or.reduceat(m, np.arange(place.start, len(m), place.start)) for m in marks]
    return bool(1 - np.concatenate(wrong).mean() > _MOST_RIGHT_STRETCHES)


def _places(first: Spots, experts: bool) -> Iterator[_Place]:
    """Those worth trying, given one call's mismatches."""
    for axis in ("row", "column", "element"):
        for tile in _TILES:
            text = f"only the last partial tile of {tile} {axis}s is wrong"
            yield _Place("partial-tile", text, axis, tile=tile)
        for count in (1, *_TILES[:7]):
            last = f"{axis} is" if count == 1 else f"{count} {axis}s are"
            yield _Place(f"last-{axis}s", f"only the last {last} wrong", axis, -count)
        for count in _TILES if axis == "element" else (1, *_TILES):
            text = f"only the first {count} {axis}(s) are right"
            yield _Place(f"later-{axis}s", text, axis, count)
    for axis in ("column", "row"):
        for period in _LANES:
            lane = int(first.along[axis].argmax()) % period
            text = f"only one lane is wrong: {axis}s at position {lane} of every {period}"
            yield _Place("one-lane", text, axis, lane, step=period)
    if experts:
        at = int(first.along["expert"].argmax())
        yield _Place("later-experts", "only the first expert is right", "expert", 1)
        yield _Place("one-expert", "only the last expert is wrong", "expert", -1)
        yield _Place("one-expert", f"only expert {at} is wrong", "expert", at, at + 1)
