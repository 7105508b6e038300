"""Naming mismatches by the part of a tensor that holds them all, such as its last tile."""

import math
from collections.abc import Iterator, Mapping, Sequence
from types import MappingProxyType
from typing import NamedTuple

import numpy as np

from bitparity.conformance.diagnosis.evidence import LOG_CHANCE, Finding
from bitparity.reference.base.arrays import Array, Shape

_TILES = [2**power for power in range(1, 14)]
_LONGEST_LANES = 32
# A place that is mostly right does not say where the fault is.
_LEAST_WRONG, _LEAST_WRONG_IN_A_GIVEN_CALL = 1 / 200, 3 / 4
_MOST_RIGHT_STRETCHES = 1 / 4
# A patch is given by its exact edges, so it must be small and nearly solid.
_LEAST_WRONG_IN_A_PATCH, _LARGEST_PATCH, _LEAST_IN_A_PATCH = 1 / 2, 1 / 4, 8


class Spots(NamedTuple):
    """One call's mismatches, and `along` each axis a mask of the positions that hold any."""

    mismatches: int
    is_ordinary: bool
    along: dict[str, Array]
    shape: Shape
    # The operation's own words for "expert", "row" and "column".
    nouns: Mapping[str, str] = MappingProxyType({})


class _Place(NamedTuple):
    """`start:stop` along an axis or within each `period`; or what is past the last whole `tile`."""

    id: str
    text: str
    axis: str
    start: int = 0
    stop: int | None = None
    period: int = 0
    tile: int = 0

    def holds(self, marks: Array) -> bool:
        if self.period:
            residues = np.flatnonzero(marks) % self.period
            return bool(((self.start <= residues) & (residues < (self.stop or 0))).all())
        return bool(np.count_nonzero(marks[self._part(len(marks))]) == np.count_nonzero(marks))

    def _part(self, length: int) -> slice:
        return slice(length - length % self.tile if self.tile else self.start, self.stop)

    def share_of(self, length: int) -> float:
        periods, rest = divmod(length, self.period or length + 1)
        inside = periods * len(range(self.period)[self._part(self.period)])
        return (inside + len(range(rest)[self._part(rest)])) / max(length, 1)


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
    return Spots(int(np.count_nonzero(ends)), is_ordinary, along, shape) if masks else None


def find_place(failing: Sequence[Spots], shapes: Sequence[Shape], experts: bool) -> Finding | None:
    """The smallest that holds every mismatch. `shapes` are those of all the ordinary calls."""
    ordinary = [spots for spots in failing if spots.is_ordinary] or _alone(failing, shapes)
    # In a user's call the values may have a pattern of their own, so a place must be solid.
    least = _LEAST_WRONG if shapes else _LEAST_WRONG_IN_A_GIVEN_CALL
    shapes = shapes or [spots.shape for spots in ordinary]
    wrong, sizes = sum(spots.mismatches for spots in ordinary), dict[tuple[str, str], float]()
    for place in _places(failing, experts):
        if not all(place.holds(spots.along[place.axis]) for spots in failing):
            continue
        by_luck = sum(_log_chance(place, spots) for spots in ordinary) >= LOG_CHANCE
        size = sum(place.share_of(_extents(s)[place.axis]) * math.prod(s) for s in shapes)
        if not (by_luck or wrong < least * size) and _is_filled(place, ordinary):
            sizes.setdefault((place.id, place.text), size)
    best = min(sizes, key=sizes.__getitem__, default=None)
    is_loose = not best or wrong < _LEAST_WRONG_IN_A_PATCH * sizes[best]
    return (is_loose and _patch(failing, ordinary)) or (Finding(*best) if best else None)


def _log_chance(place: _Place, spots: Spots) -> float:
    """Of the many runs and periods, one may fit a few wrong lines, however long those are."""
    marks = spots.along[place.axis]
    count = int(marks.sum()) if place.id.startswith("periodic") else spots.mismatches
    return count * math.log(place.share_of(len(marks)))


def _alone(failing: Sequence[Spots], shapes: Sequence[Shape]) -> Sequence[Spots]:
    """A user's one call has to stand for ordinary ones."""
    return failing if len(failing) == 1 and not shapes else ()


def _is_filled(place: _Place, ordinary: Sequence[Spots]) -> bool:
    """Whether the mismatches reach through the place, as its words would be taken to say."""
    marks = [spots.along[place.axis] for spots in ordinary]
    if place.period:
        stretches = np.concatenate([_by_stretch(each, 0, place.period) for each in marks])
        return len(stretches) > len(marks) and bool(stretches.mean() > 1 / 2)
    if place.id.startswith("later") and place.axis != "expert":
        # A right start says nothing if many stretches as long are right, as when odd rows fail.
        stretches = np.concatenate([_by_stretch(each, place.start, place.start) for each in marks])
        begins_there = min(each.argmax() for each in marks) <= place.start * 5 // 4
        return bool(begins_there and 1 - stretches.mean() <= _MOST_RIGHT_STRETCHES)
    return True


def _by_stretch(marks: Array, start: int, length: int) -> Array:
    return np.logical_or.reduceat(marks, np.arange(start, len(marks), length))


def _plural(noun: str) -> str:
    return noun.replace("position", "positions") if " along " in noun else f"{noun}s"


def _places(failing: Sequence[Spots], experts: bool) -> Iterator[_Place]:
    """Those worth trying, given the mismatches."""
    nouns = {axis: axis for axis in ("row", "column", "element")}
    if all(len(spots.shape) > 2 + experts for spots in failing):
        nouns["row"] = f"position along axis {len(failing[0].shape) - 2}"
    nouns |= failing[0].nouns
    for axis, noun in nouns.items():
        for tile in _TILES:
            text = f"only the last partial tile of {tile} {_plural(noun)} is wrong"
            yield _Place("partial-tile", text, axis, tile=tile)
        for count in (1, *_TILES[:7]):
            few = f"{noun} is" if count == 1 else f"{count} {_plural(noun)} are"
            yield _Place(f"last-{axis}s", f"only the last {few} wrong", axis, -count)
            yield _Place(f"first-{axis}s", f"only the first {few} wrong", axis, 0, count)
        marks = [spots.along[axis] for spots in failing]
        first = min(int(each.argmax()) for each in marks)
        solid = [first] if first and all(each[first:].all() for each in marks) else []
        for count in (*(_TILES if axis == "element" else (1, *_TILES)), *solid):
            few = f"{noun} is" if count == 1 else f"{count:,} {_plural(noun)} are"
            yield _Place(f"later-{axis}s", f"only the first {few} right", axis, count)
    for axis in ("column", "row"):
        yield from _periods(failing, axis, nouns[axis])
    if experts:
        at = int(failing[0].along["expert"].argmax())
        yield _Place("later-experts", "only the first expert is right", "expert", 1)
        yield _Place("one-expert", "only the last expert is wrong", "expert", -1)
        yield _Place("one-expert", f"only expert {at} is wrong", "expert", at, at + 1)


def _periods(failing: Sequence[Spots], axis: str, noun: str) -> Iterator[_Place]:
    """For each period, the run within it that holds the mismatches."""
    wrong = np.unique(np.concatenate([np.flatnonzero(spots.along[axis]) for spots in failing]))
    for period in (*_TILES, 3, 6, 12, 24, 48, 96, 192):
        residues = np.unique(wrong % period)
        start, count = int(residues[0]), len(residues)
        if count == 1 and period <= _LONGEST_LANES:
            text = f"only one lane is wrong: {_plural(noun)} at position {start} of every {period}"
            yield _Place("one-lane", text, axis, start, start + 1, period)
        elif count < period and residues[-1] == start + count - 1:
            ends = {period - count: f"the last {count}", 0: f"the first {count}"}
            run = f"positions {start} to {start + count - 1}" if count > 1 else f"position {start}"
            part = ends.get(start, run)
            verb = "are" if count > 1 else "is"
            text = f"only {part} of every {period} {_plural(noun)} {verb} wrong"
            yield _Place(f"periodic-{axis}s", text, axis, start, start + count, period)


def span_of(spots: Sequence[Spots], axis: str) -> range:
    ends = [np.flatnonzero(each.along[axis])[[0, -1]] for each in spots]
    return range(np.min(ends), np.max(ends) + 1)


def spans_text(spots: Sequence[Spots]) -> str:
    """As "rows 8 to 15 and column 3", without the axes that they fill."""
    parts = []
    is_deep = all(len(each.shape) > 2 for each in spots)
    nouns = {"expert": "matrix", "row": "row", "column": "column"} | dict(spots[0].nouns)
    for axis, noun in list(nouns.items())[not is_deep :]:
        span, plural = span_of(spots, axis), noun.replace("x", "ce")
        if len(span) < max(len(each.along[axis]) for each in spots):
            parts.append(f"{plural}s {span[0]} to {span[-1]}" if span[1:] else f"{noun} {span[0]}")
    return ", ".join(parts)


def _patch(failing: Sequence[Spots], ordinary: Sequence[Spots]) -> Finding | None:
    spans = {axis: span_of(failing, axis) for axis in ("expert", "row", "column")}
    if any(span_of([each], axis) != spans[axis] for each in failing for axis in spans):
        return None
    area = math.prod(map(len, spans.values())) * len(ordinary)
    wrong, whole = sum(s.mismatches for s in ordinary), sum(math.prod(s.shape) for s in ordinary)
    is_solid = wrong >= max(_LEAST_WRONG_IN_A_PATCH * area, _LEAST_IN_A_PATCH)
    if not is_solid or area > _LARGEST_PATCH * whole:
        return None
    return Finding("one-patch", f"only one patch is wrong: {spans_text(failing)}")
