"""Calls too large to leave the GPU."""

import math
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch
from filelock import FileLock

from bitparity.conformance.calling.caller import Argument, Caller, Tensors
from bitparity.conformance.calling.frameworks import as_integers
from bitparity.conformance.inputs.plan import Inputs
from bitparity.device.cache import lock_path
from bitparity.reference.arrays import Array

# Past 2**31 elements by enough that rows of 256 also outnumber 65,535 tiles of 128.
LARGE_ELEMENTS = 2**31 + 2**26
_COMPARED_AT_ONCE = 1 << 28
_REHEARSED_ELEMENTS = 1 << 23


@contextmanager
def gpu_to_ourselves(device: torch.device) -> Iterator[None]:
    """Parallel workers take turns with calls that need gigabytes."""
    with FileLock(lock_path(f"gpu-{torch.cuda.get_device_properties(device).uuid}")):
        try:
            yield
        finally:
            torch.cuda.empty_cache()


def copies_needed(inputs: Inputs, elements: int = LARGE_ELEMENTS) -> int:
    return -(-elements // next(iter(inputs.values())).size)


def rehearse(caller: Caller, inputs: Inputs) -> dict[str, Array]:
    """So that whatever a kernel compiles for big inputs is built while no other worker waits."""
    _call_stacked(caller, inputs, copies_needed(inputs, _REHEARSED_ELEMENTS))
    return caller.fetch({})


def _call_stacked(caller: Caller, inputs: Inputs, count: int) -> Tensors:
    contract = caller.kernel.contract

    def times(name: str) -> int:
        return 1 if contract.stacked_along.get(name, 0) is None else count

    shapes_only = {
        name: np.broadcast_to(np.zeros((), array.dtype), _stacked_shape(array.shape, times(name)))
        for name, array in inputs.items()
    }
    arguments = [
        _stacked(argument, times(port.name))
        for port, argument in zip(contract.input_ports, caller.arguments(inputs), strict=True)
    ]
    outputs = caller.invoke(arguments, shapes_only)
    return {name: output for name, output in outputs.items() if times(name) == count}


def stacked_past_2_to_31(caller: Caller, inputs: Inputs) -> dict[str, Array]:
    """The inputs are repeated along their first axis, and so must the outputs be.

    Returns the first copy of the outputs that differs from copy 0, or else copy 0.
    """
    count, contract = copies_needed(inputs), caller.kernel.contract
    outputs = _call_stacked(caller, inputs, count)
    torch.cuda.synchronize(caller.device)
    small, chosen = contract.storage(inputs), 0
    copies = {}
    for name, output in outputs.items():
        if shape := small[name].buffer_shape:
            axis = contract.stacked_along.get(name) or 0
            if output.ndim == len(small[name].shape) > 1 and not output.is_contiguous():
                # A view is judged by its strides, so each copy must keep them.
                split = torch.unflatten(as_integers(output), axis, (count, -1))
            else:
                flat = as_integers(output).reshape(-1)[: count * math.prod(shape)]
                split = flat.view(*shape[:axis], count, *shape[axis:])
            copies[name] = split.movedim(axis, 0)
            chosen = chosen or _first_unlike_copy_0(copies[name])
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
    step = max(_COMPARED_AT_ONCE // copies[0].numel(), 1)
    for start in range(0, len(copies), step):
        unlike = (copies[start : start + step] != copies[0]).flatten(1).any(dim=1).nonzero()
        if len(unlike):
            return start + int(unlike[0])
    return 0
