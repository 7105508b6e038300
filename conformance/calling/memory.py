"""Calls that watch what a kernel does to memory."""

import itertools
import operator
from collections.abc import Sequence

import numpy as np
import torch

from bitparity.conformance.calling.caller import HELD_CALLS, Argument, Caller, Misbehaviour
from bitparity.conformance.calling.poison import Guarded, first_damage, poisoned_allocations
from bitparity.conformance.core.plan import Inputs
from bitparity.reference.base.arrays import Array

# A new byte for every call: with few, recycled memory looks like fresh poison. Both nibbles change
# each time. Read as floats they are all large, so a value from beyond an input changes the amax.
POISONS = map(
    operator.or_,
    itertools.cycle((0x60, 0x70, 0xE0, 0xF0)),
    itertools.cycle((1, 2, 3, 4, 5, 8, 9, 10, 11)),
)


def poisoned(caller: Caller, inputs: Inputs, byte: int | None = None) -> dict[str, Array]:
    """Every allocation starts as poison and, like every input, lies between guard bands."""
    # The first call compiles and fills caches, which should not happen under the guard.
    if caller.kernel.target != "host":
        caller.plainly(inputs)
    caller.poison = poison = byte or next(POISONS)
    originals = caller.kernel.contract.signature.by_name(caller.arguments(inputs))
    # Inputs get another byte, so that a value read from beyond one does not look unwritten.
    guarded = {
        name: Guarded(argument, poison ^ 0x06, copy=True)
        for name, argument in originals.items()
        if isinstance(argument, torch.Tensor)
    }
    arguments: list[Argument] = [
        guarded[name].tensor if name in guarded else a for name, a in originals.items()
    ]
    with poisoned_allocations(caller.device, caller.kernel.framework, poison) as allocations:
        outputs = caller.invoke(arguments, inputs)
    fetched = caller.fetch(outputs)

    names = {
        tensor.untyped_storage().data_ptr(): name
        for name, tensor in outputs.items()
        if tensor.numel()
    }
    described = [
        *(
            names.get(each.tensor.data_ptr(), f"a buffer of {each.size} bytes")
            for each in allocations
        ),
        *(f"its input {name}" for name in guarded),
    ]
    if damage := first_damage([*allocations, *guarded.values()]):
        number, where = damage
        text = f"it writes {where} of {described[number]}"
        caller.misbehaviours.append(Misbehaviour("out-of-bounds-write", text))
    return fetched


def before_another_call(caller: Caller, inputs: Inputs) -> dict[str, Array]:
    """The outputs are read only after more calls on other data."""
    outputs, others = caller.invoke(caller.arguments(inputs), inputs), other_inputs(inputs)
    for _ in range(HELD_CALLS):
        caller.plainly(others)
    return caller.fetch(outputs)


def refilled(caller: Caller, inputs: Inputs) -> dict[str, Array]:
    """The same tensors held other data in the call before, as weights and scales do in training."""
    arguments = caller.arguments(other_inputs(inputs))
    caller.with_room(arguments, inputs)
    overwrite(arguments, caller.arguments(inputs))
    return caller.with_room(arguments, inputs)


def other_inputs(inputs: Inputs) -> Inputs:
    """Other valid inputs of the same shapes."""

    def other(array: Array) -> Array:
        is_scalar = array.size == 1 and array.dtype == np.float32
        return np.asarray(array / np.float32(2)) if is_scalar else np.flip(array).copy()

    return {name: other(array) for name, array in inputs.items()}


def overwrite(arguments: Sequence[Argument], sources: Sequence[Argument]) -> None:
    for argument, source in zip(arguments, sources, strict=True):
        if isinstance(argument, torch.Tensor) and isinstance(source, torch.Tensor):
            argument.copy_(source)
