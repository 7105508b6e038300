"""Parts of a tensor in which kernels go wrong. Each is a mask over the first input."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np

from bitparity.conformance.diagnosis.finding import Finding
from bitparity.reference.base.arrays import Array, Shape, chunks

_TILES = [2**power for power in range(1, 14)]
_LANES = (2, 4, 8, 16, 32)


def _extents(shape: Shape) -> dict[str, int]:
    rows, columns = (1, 1, *shape)[-2:]
    experts = math.prod(shape[:-2])
    return {"expert": experts, "row": rows, "column": columns, "element": math.prod(shape)}


@dataclass(frozen=True)
class Spots:
    """`count` wrong elements in an array of `shape`, and the positions that they take `along` each
    axis. Of flat positions only the first is kept, since every such place runs to the end."""

    shape: Shape
    count: int
    along: dict[str, Array]

    @classmethod
    def of(cls, marked: Array, count: int) -> "Spots":
        experts, rows, columns, _ = _extents(marked.shape).values()
        stacked = marked.reshape(experts, rows, columns)
        by_row = np.asarray(stacked.any(axis=2))
        along = {
            "expert": np.flatnonzero(by_row.any(axis=1)),
            "row": np.flatnonzero(by_row.any(axis=0)),
            "column": np.flatnonzero(stacked.any(axis=(0, 1))),
            "element": np.atleast_1d(marked.argmax()),
        }
        return cls(marked.shape, count, along)


@dataclass(frozen=True)
class Place:
    """`holds` takes positions along `axis`, and that axis's length."""

    finding: Finding
    axis: str
    holds: Callable[[Array, int], Array]

    def contains(self, spots: Spots) -> bool:
        at, length = spots.along[self.axis], _extents(spots.shape)[self.axis]
        # Most places fail on the first, which spares a pass over millions.
        return bool(self.holds(at[:1], length).all() and self.holds(at, length).all())

    def share_of(self, shape: Shape) -> float:
        length = _extents(shape)[self.axis]
        parts = (np.arange(part.start, part.stop) for part in chunks(length))
        return sum(np.count_nonzero(self.holds(at, length)) for at in parts) / max(length, 1)


def places(first: Spots) -> Iterator[Place]:
    """Those worth trying, given some wrong elements."""

    def place(cause: str, text: str, axis: str, holds: Callable[..., Array]) -> Place:
        return Place(Finding(cause, "fault", text), axis, holds)

    for axis in ("row", "column", "element"):
        for tile in _TILES:
            text = f"only the last partial tile of {tile} {axis}s is wrong"
            yield place("partial-tile", text, axis, lambda at, n, t=tile: at >= n // t * t)
        for count in (1, *_TILES[:7]):
            last = f"{axis} is" if count == 1 else f"{count} {axis}s are"
            yield place(
                f"last-{axis}s",
                f"only the last {last} wrong",
                axis,
                lambda at, n, c=count: at >= n - c,
            )
        for limit in (1, *_TILES):
            if axis != "element" or limit > 1:
                text = f"only the first {limit} {axis}(s) are right"
                yield place(f"later-{axis}s", text, axis, lambda at, n, c=limit: at >= c)
    for axis in ("column", "row"):
        for period in _LANES:
            lane = int(first.along[axis][0]) % period
            text = f"only one lane is wrong: {axis}s at position {lane} of every {period}"
            yield place("one-lane", text, axis, lambda at, n, p=period, c=lane: at % p == c)
    yield place("later-experts", "only the first expert is right", "expert", lambda at, n: at > 0)
    yield place("one-expert", "only the last expert is wrong", "expert", lambda at, n: at == n - 1)
    expert = int(first.along["expert"][0])
    yield place(
        "one-expert", f"only expert {expert} is wrong", "expert", lambda at, n: at == expert
    )
