"""Judging a huge call a few rows at a time, on all cores."""

from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

import numpy as np
import torch

from bitparity.reference.base.arrays import LEAST_CHUNK, Array

Result = TypeVar("Result")

# More threads than these only wait for the GIL.
_MOST_THREADS = 8
_CHUNK_FOR_EACH_THREAD = 1 << 16


def in_threads(work: Callable[[slice], Result], parts: Iterable[slice]) -> Iterator[Result]:
    """In order. Each thread starts in the floating-point mode of this one."""
    threads = min(torch.get_num_threads(), _MOST_THREADS)
    least = threads * _CHUNK_FOR_EACH_THREAD if threads > 1 else 0
    pool = ThreadPoolExecutor(threads, initializer=LEAST_CHUNK.set, initargs=(least,))
    try:
        yield from pool.map(np.errstate(**np.geterr())(work), parts)
    finally:
        pool.shutdown(cancel_futures=True)


class Joined:
    """The verdict on one output, put together from those on its pieces.

    The expected codes get memory of their own only once they differ from the actual ones, and the
    ends of their ranges only once there are any.
    """

    def __init__(self, actual: Array) -> None:
        self.actual = self.expected = actual
        self.ends: tuple[Array, Array] | None = None
        self.wrong = np.zeros(actual.shape, bool)

    def put(
        self, at: tuple[slice, ...], expected: Array, ends: tuple[Array, Array] | None, wrong: Array
    ) -> None:
        if wrong.any():
            self.wrong[at] = wrong
        if not np.array_equal(expected, self.actual[at]):
            if self.expected is self.actual:
                self.expected = self.actual.copy()
            self.expected[at] = expected
        ends = ends or (expected, expected)
        if self.ends is None and any(end is not expected for end in ends):
            self.ends = self.expected.copy(), self.expected.copy()
        if self.ends:
            self.ends[0][at], self.ends[1][at] = ends
