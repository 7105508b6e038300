"""Calls too large to leave the GPU."""

import math
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch
from filelock import FileLock

from bitparity.conformance.calling.caller import Argument, Caller
from bitparity.conformance.calling.frameworks import as_integers
from bitparity.conformance.inputs.plan import Inputs
from bitparity.device.cache import lock_path
from bitparity.reference.arrays import Array

# Past 2**31 elements by enough that rows of 256 also outnumber 65,535 tiles of 128.
LARGE_ELEMENTS = 2**31 + 2**26
_COMPARED_AT_ONCE = 1 << 28


@contextmanager
def gpu_to_ourselves(device: torch.device) -> Iterator[None]:
    """Parallel workers take turns with calls that need gigabytes."""
    with FileLock(lock_path(f"gpu-{torch.cuda.get_device_properties(device).uuid}")):
        try:
            yield
        finally:
            torch.cuda.empty_cache()


def copies_needed(inputs: Inputs) -> int:
    return -(-LARGE_ELEMENTS // next(iter(inputs.values())).size)


def stacked_past_2_to_31(caller: Caller, inputs: Inputs) -> dict[str, Array]:
    """The inputs are repeated along their first axis, and so must the outputs be.

    Returns the first copy of the outputs that differs from copy 0, or else copy 0.
    """
    count, contract = copies_needed(inputs), caller.kernel.contract
    shapes_only = {
        name: np.broadcast_to(np.zeros((), array.dtype), _stacked_shape(array.shape, count))
        for name, array in inputs.items()
    }
    arguments = [_stacked(argument, count) for argument in caller.arguments(inputs)]
    outputs = caller.invoke(arguments, shapes_only)
    torch.cuda.synchronize(caller.device)
    del arguments
    small, chosen = contract.storage(inputs), 0
    copies = {}
    for name, output in outputs.items():
        shape = small[name].buffer_shape
        if shape:
            copies[name] = (
                as_integers(output).reshape(-1)[: count * math.prod(shape)].view(count, *shape)
            )
            chosen = chosen or _first_unlike_copy_0(copies[name].flatten(1))
    one = {
        name: copies[name][chosen].view(t.dtype) if name in copies else t
        for name, t in outputs.items()
    }
    return caller.fetch(one)


def _stacked_shape(shape: tuple[int, ...], count: int) -> tuple[int, ...]:
    return (shape[0] * count, *shape[1:]) if shape else ()


def _stacked(argument: Argument, count: int) -> Argument:
    if isinstance(argument, tuple):
        return _stacked_shape(argument, count)
    if argument.ndim == 0:
        return argument
    return as_integers(argument).repeat(count, *[1] * (argument.ndim - 1)).view(argument.dtype)


def _first_unlike_copy_0(copies: torch.Tensor) -> int:
    step = max(_COMPARED_AT_ONCE // copies.shape[1], 1)
    for start in range(0, len(copies), step):
        unlike = (copies[start : start + step] != copies[0]).any(dim=1).nonzero()
        if len(unlike):
            return start + int(unlike[0])
    return 0
