"""How many rows each expert has, where all are padded to the same number."""

from collections.abc import Callable
from functools import partial

import numpy as np

from bitparity.conformance.core.storage import WrongSignature
from bitparity.reference.base.arrays import Array

# Of the rows, for each expert. Among many, one is hot, and empty ones come first and in runs.
_SHARES = ((1, 0.9), (0.7, 0, 1, 0.01, 0), (0, 0.05, 0, 0, 1, 0.01, 0.1, 0))


def _in_whole_tiles(tile: int, counts: Array) -> Array:
    return np.asarray(counts // tile * tile)


# How a kernel may cut its counts short: a cause's id and text, and the counts that are left.
SHORT_COUNTS: list[tuple[str, str, Callable[[Array], Array]]] = [
    (
        "expert-last-row",
        "it leaves out each expert's last row",
        lambda counts: np.maximum(counts - 1, 0),
    ),
    (
        "first-expert-count",
        "it gives no expert more rows than the first has",
        lambda counts: np.minimum(counts, counts[:1]),
    ),
    *(
        (
            "expert-tail-rows",
            f"it leaves out each expert's rows past the last whole tile of {tile}",
            partial(_in_whole_tiles, tile),
        )
        for tile in (4, 8, 16, 32, 64, 128)
    ),
]


def uneven_counts(experts: int, most: int) -> Array:
    shares = next((each for each in _SHARES if experts <= len(each)), _SHARES[-1])
    return np.asarray(np.ceil(np.resize(shares, experts) * most), np.int32)


def own_rows(counts: Array, most: int) -> Array:
    """[experts, most]: whether a row counts."""
    return np.asarray(np.arange(most) < counts[:, None])


def require_counts(name: str, counts: Array, most: int) -> None:
    if ((counts < 0) | (counts > most)).any():
        raise WrongSignature(f"{name} is {counts.tolist()[:8]}, not whole numbers from 0 to {most}")
