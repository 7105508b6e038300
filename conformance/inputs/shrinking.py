"""Cutting a failing input down: first its shape, then its values."""

import math
import time
from collections.abc import Callable, Iterator
from contextlib import suppress

import numpy as np

from bitparity.conformance.core.plan import Inputs
from bitparity.conformance.core.signature import Signature
from bitparity.reference.base.arrays import Shape, bits_of

_MOST_CALLS = 250
_MOST_SECONDS = 20.0
# Halving the largest input takes less. It ends the tries on a fault that needs its size.
_MOST_ELEMENTS = 1 << 28
# A larger problem is only halved, or a dimension that cannot be cut would take all the time.
_HUGE_ELEMENTS = 1 << 24


class _OutOfBudget(Exception):
    pass


def shrink(
    signature: Signature, inputs: Inputs, multiples: Shape, still_fails: Callable[[Inputs], bool]
) -> Inputs:
    """`multiples` are what the kernel needs the last dimensions to be multiples of."""
    calls, elements, deadline = 0, 0, time.monotonic() + _MOST_SECONDS

    def accepts(candidate: Inputs) -> bool:
        nonlocal calls, elements, inputs
        if candidate is inputs:
            return False
        calls += 1
        elements += max(array.size for array in candidate.values())
        if calls > _MOST_CALLS or elements > _MOST_ELEMENTS or time.monotonic() > deadline:
            # Even to make a candidate is slow if the input is large.
            raise _OutOfBudget
        if fails := still_fails(candidate):
            inputs = candidate
        return fails

    steps = signature.steps(signature.shape_of(inputs))
    needed = (*[1] * len(steps), *multiples)[len(multiples) :]
    with suppress(_OutOfBudget):
        for dim, step in enumerate(map(math.lcm, steps, needed)):
            while any(map(accepts, _shorter(signature, inputs, dim, step))):
                pass
        for name in signature.zeroable(inputs):
            inputs = _with_zeros(inputs, name, accepts)
    return inputs


def _shorter(signature: Signature, inputs: Inputs, dim: int, step: int) -> Iterator[Inputs]:
    """The inputs with a half, a quarter, ... of a dimension dropped from either end."""
    shape = signature.shape_of(inputs)
    count = shape[dim] // step
    dropped = count // 2
    while dropped:
        yield signature.cropped(inputs, dim, slice((count - dropped) * step))
        yield signature.cropped(inputs, dim, slice(dropped * step, None))
        dropped = dropped // 2 if signature.elements_in(shape) <= _HUGE_ELEMENTS else 0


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
