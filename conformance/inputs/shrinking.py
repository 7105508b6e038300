"""Cutting a failing input down: first its shape, then its values."""

import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from bitparity.conformance.core.plan import Inputs
from bitparity.reference.base.arrays import bits_of

_MOST_CALLS = 250
_MOST_SECONDS = 20.0


def cropped(inputs: Inputs, axis: int, part: slice) -> Inputs:
    """The inputs for a part of the first one. Per-block and per-expert inputs follow it."""
    main = next(iter(inputs.values()))
    start, stop, _ = part.indices(main.shape[axis])
    result = {}
    for name, array in inputs.items():
        if array.ndim <= axis or array.ndim not in (main.ndim, main.ndim - 2):
            result[name] = array
            continue
        each = -(-main.shape[axis] // max(array.shape[axis], 1))
        result[name] = array[
            (slice(None),) * axis + (slice(start // each, -(-stop // each)),)
        ].copy()
    return result


@dataclass(frozen=True)
class Cut:
    """One direction in which inputs can be shortened, by multiples of `unit`."""

    length: Callable[[Inputs], int]
    unit: int
    crop: Callable[[Inputs, slice], Inputs]


def cuts_of_first(inputs: Inputs, grain: tuple[int, int]) -> list[Cut]:
    """One for each axis of the first input."""
    name, main = next(iter(inputs.items()))

    def cut(axis: int, unit: int) -> Cut:
        return Cut(
            lambda given: given[name].shape[axis],
            unit,
            lambda given, part: cropped(given, axis, part),
        )

    units = (1,) * (main.ndim - 2) + grain[-main.ndim :] if main.ndim else ()
    return [cut(axis, unit) for axis, unit in enumerate(units)]


def shrink(
    inputs: Inputs, cuts: Sequence[Cut], still_fails: Callable[[Inputs], bool], zeroed: int = 1
) -> Inputs:
    """After the cuts, the first `zeroed` inputs lose as many of their values as they can."""
    calls, deadline = 0, time.monotonic() + _MOST_SECONDS

    def accepts(candidate: Inputs) -> bool:
        nonlocal calls
        calls += 1
        return calls <= _MOST_CALLS and time.monotonic() < deadline and still_fails(candidate)

    for cut in cuts:
        while smaller := next(filter(accepts, _shorter(inputs, cut)), None):
            inputs = smaller
    for name in list(inputs)[:zeroed]:
        inputs = _with_zeros(inputs, name, accepts)
    return inputs


def _shorter(inputs: Inputs, cut: Cut) -> Iterator[Inputs]:
    """The inputs with a half, a quarter, ... of an axis dropped from either end."""
    count = cut.length(inputs) // cut.unit
    dropped = count // 2
    while dropped:
        yield cut.crop(inputs, slice((count - dropped) * cut.unit))
        yield cut.crop(inputs, slice(dropped * cut.unit, None))
        dropped //= 2


def _with_zeros(inputs: Inputs, name: str, accepts: Callable[[Inputs], bool]) -> Inputs:
    """Zeroes ever smaller runs of the elements that are left."""
    pending = [np.flatnonzero(bits_of(inputs[name]))]
    while pending:
        places = pending.pop(0)
        if not places.size:
            continue
        zeroed = inputs[name].copy()
        zeroed.reshape(-1)[places] = 0
        if accepts(inputs | {name: zeroed}):
            inputs = inputs | {name: zeroed}
        elif (
            places.size > 1 and len(pending) < _MOST_CALLS and places.size * len(pending) < 1 << 22
        ):
            pending += np.array_split(places, 2)
    return inputs
