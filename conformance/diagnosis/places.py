"""Parts of a tensor in which kernels go wrong. Each is a mask over the first input."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np

from bitparity.conformance.diagnosis.finding import Finding
from bitparity.reference.arrays import Array, Shape

_TILES = [2**power for power in range(1, 14)]
_LANES = (2, 4, 8, 16, 32)


@dataclass(frozen=True)
class Spots:
    """Elements of an array of `shape`, by flat index."""

    shape: Shape
    flat: Array

    @property
    def extents(self) -> dict[str, int]:
        rows, columns = (1, 1, *self.shape)[-2:]
        return {
            "expert": math.prod(self.shape[:-2]),
            "row": rows,
            "column": columns,
            "element": math.prod(self.shape),
        }

    def along(self, axis: str) -> Array:
        extents = self.extents
        weight = {"expert": extents["row"] * extents["column"], "row": extents["column"]}.get(
            axis, 1
        )
        return np.asarray(self.flat // weight % extents[axis])


@dataclass(frozen=True)
class Place:
    """`holds` takes positions along `axis`, and that axis's length."""

    finding: Finding
    axis: str
    holds: Callable[[Array, int], Array]

    def contains(self, spots: Spots) -> Array:
        return self.holds(spots.along(self.axis), spots.extents[self.axis])

    def share_of(self, shape: Shape) -> float:
        length = Spots(shape, np.zeros(0, int)).extents[self.axis]
        return float(self.holds(np.arange(length), length).mean()) if length else 0.0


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
            lane = int(first.along(axis)[0]) % period
            text = f"only one lane is wrong: {axis}s at position {lane} of every {period}"
            yield place("one-lane", text, axis, lambda at, n, p=period, c=lane: at % p == c)
    yield place("later-experts", "only the first expert is right", "expert", lambda at, n: at > 0)
    yield place("one-expert", "only the last expert is wrong", "expert", lambda at, n: at == n - 1)
    expert = int(first.along("expert")[0])
    yield place(
        "one-expert", f"only expert {expert} is wrong", "expert", lambda at, n: at == expert
    )
