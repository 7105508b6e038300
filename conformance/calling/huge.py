"""Calls too large to leave the GPU."""

import math
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import numpy as np
import torch
from filelock import FileLock

from bitparity.conformance.calling.caller import Argument, Caller, Tensors
from bitparity.conformance.calling.frameworks import as_integers
from bitparity.conformance.core.plan import Inputs
from bitparity.conformance.judging.judge import judge
from bitparity.device.runtime.cache import lock_path
from bitparity.reference.base.arrays import Array, ceil_div

# Past 2**31 elements by enough that rows of 256 also outnumber 65,535 tiles of 128.
LARGE_ELEMENTS = 2**31 + 2**26
_COMPARED_AT_ONCE = 1 << 28
_REHEARSED_ELEMENTS = 1 << 23
_POLL_SECONDS = 0.002


@contextmanager
def gpu_to_ourselves(device: torch.device) -> Iterator[None]:
    """Parallel workers take turns with calls that need gigabytes."""
    lock = FileLock(lock_path(f"gpu-{torch.cuda.get_device_properties(device).uuid}"))
    with lock.acquire(poll_interval=_POLL_SECONDS):
        try:
            yield
        finally:
            # In a poisoned context this raises too, and would hide the crash that is on its way.
            with suppress(RuntimeError):
                torch.cuda.empty_cache()


def copies_needed(caller: Caller, inputs: Inputs, elements: int = LARGE_ELEMENTS) -> int:
    name = caller.kernel.contract.signature.large_input or next(iter(inputs))
    return ceil_div(elements, inputs[name].size)


def rehearse(caller: Caller, inputs: Inputs) -> dict[str, Array]:
    """So that whatever a kernel compiles for big inputs is built while no other worker waits."""
    _call_stacked(caller, inputs, copies_needed(caller, inputs, _REHEARSED_ELEMENTS))
    return caller.fetch({})


def _call_stacked(caller: Caller, inputs: Inputs, count: int) -> Tensors:
    signature = caller.kernel.contract.signature

    def times(name: str) -> int:
        return 1 if signature.repeat_axis(name) is None else count

    shapes_only = dict(inputs)
    for name, (at, _) in signature.along(0).items():
        shape = [n * count if axis == at else n for axis, n in enumerate(inputs[name].shape)]
        shapes_only[name] = np.broadcast_to(np.zeros((), inputs[name].dtype), shape)
    arguments = [
        _stacked(argument, times(name), signature.repeat_axis(name) or 0)
        for name, argument in signature.by_name(caller.arguments(inputs)).items()
    ]
    for name, argument in signature.by_name(arguments).items():
        if (step := signature.index_step(name, inputs)) and isinstance(argument, torch.Tensor):
            # Indices that are not repeated themselves point into the last copy.
            copies, numbers = argument.view(times(name), -1), torch.arange(count)[-times(name) :]
            copies += (copies >= 0) * numbers.to(caller.device)[:, None] * step
    outputs = caller.invoke(arguments, shapes_only)
    is_lookup = caller.kernel.contract.reach.looks_up
    return {name: output for name, output in outputs.items() if is_lookup or times(name) == count}


def stacked_past_2_to_31(caller: Caller, inputs: Inputs) -> dict[str, Array]:
    """The inputs are repeated along their first axis, and so must the outputs be.

    Each distinct copy of the outputs is judged. Returns the first wrong one, or else the last.
    """
    count, contract = copies_needed(caller, inputs), caller.kernel.contract
    outputs = _call_stacked(caller, inputs, count)
    if contract.reach.looks_up:
        return caller.fetch(outputs)
    caller.wait_for_other_streams()
    small, copies = contract.signature.storage(inputs), {}
    for name, output in outputs.items():
        if shape := small[name].buffer_shape:
            axis = contract.signature.repeat_axis(name) or 0
            if output.ndim == len(small[name].shape) > 1 and not output.is_contiguous():
                # A view is judged by its strides, so each copy must keep them.
                split = torch.unflatten(as_integers(output), axis, (count, -1))
            else:
                flat = as_integers(output).reshape(-1)[: count * math.prod(shape)]
                split = flat.view(*shape[:axis], count, *shape[axis:])
            copies[name] = split.movedim(axis, 0)
    unseen = np.ones(count, bool)
    while True:
        chosen = int(unseen.argmax())
        one = {
            name: copies[name][chosen].view(output.dtype) if name in copies else output
            for name, output in outputs.items()
        }
        unlike = torch.zeros(count, dtype=torch.bool, device=caller.device)
        for each in copies.values():
            unlike |= _unlike(each, chosen)
        fetched = caller.fetch(one | {"unlike copies": unlike})
        unseen &= fetched.pop("unlike copies")
        if not unseen.any() or any(each.mismatches for each in judge(contract, inputs, fetched)):
            return fetched


def _stacked(argument: Argument, count: int, axis: int) -> Argument:
    if isinstance(argument, tuple):
        return (argument[0] * count, *argument[1:])
    if argument.ndim == 0:
        return argument
    repeats = [count if each == axis else 1 for each in range(argument.ndim)]
    return _in_words(as_integers(argument)).repeat(repeats).view(argument.dtype)


def _in_words(tensor: torch.Tensor) -> torch.Tensor:
    """With 8 bytes to an element, if its rows allow. That is several times faster to go through."""
    starts = tensor.storage_offset(), *tensor.stride()[:-1], tensor.shape[-1]
    are_whole = not any(start * tensor.element_size() % 8 for start in starts)
    fits = tensor.ndim > 1 and tensor.stride(-1) == 1 and are_whole
    return tensor.view(torch.int64) if fits else tensor


def _unlike(copies: torch.Tensor, chosen: int) -> torch.Tensor:
    copies = _in_words(copies)
    parts = copies.split(max(_COMPARED_AT_ONCE // copies[0].numel(), 1))  # type: ignore[no-untyped-call]
    return torch.cat([(part != copies[chosen]).flatten(1).any(dim=1) for part in parts])
