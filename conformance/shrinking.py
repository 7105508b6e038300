"""Cutting a failing input down: first its shape, then its values."""

import time
from collections.abc import Callable, Iterator

import numpy as np

from bitparity.conformance.inputs.plan import Inputs
from bitparity.reference.arrays import bits_of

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


def shrink(inputs: Inputs, grain: tuple[int, int], still_fails: Callable[[Inputs], bool]) -> Inputs:
    calls, deadline = 0, time.monotonic() + _MOST_SECONDS

    def accepts(candidate: Inputs) -> bool:
        nonlocal calls
        calls += 1
        return calls <= _MOST_CALLS and time.monotonic() < deadline and still_fails(candidate)

    name, main = next(iter(inputs.items()))
    for axis, unit in enumerate((1,) * (main.ndim - 2) + grain[-main.ndim :] if main.ndim else ()):
        while smaller := next(filter(accepts, _shorter(inputs, name, axis, unit)), None):
            inputs = smaller
    return _with_zeros(inputs, name, accepts)


def _shorter(inputs: Inputs, name: str, axis: int, unit: int) -> Iterator[Inputs]:
    """The inputs with a half, a quarter, ... of an axis dropped from either end."""
    count = inputs[name].shape[axis] // unit
    dropped = count // 2
    while dropped:
        yield cropped(inputs, axis, slice((count - dropped) * unit))
        yield cropped(inputs, axis, slice(dropped * unit, None))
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
