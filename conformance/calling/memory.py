"""Calls that watch what a kernel does to memory."""

import ctypes
import itertools
import mmap
import operator
from collections.abc import Callable, Sequence
from functools import cache

import numpy as np
import torch

from bitparity.conformance.calling.caller import HELD_CALLS, Argument, Caller, Misbehaviour
from bitparity.conformance.calling.frameworks import as_integers
from bitparity.conformance.calling.poison import Guarded, poisoned_allocations
from bitparity.conformance.core.plan import Inputs
from bitparity.reference.base.arrays import Array, round_up

# A new byte for every call: with few, recycled memory looks like fresh poison. Both nibbles change
# each time. Read as floats they are all large, so a value from beyond an input changes the amax.
POISONS = map(
    operator.or_,
    itertools.cycle((0x60, 0x70, 0xE0, 0xF0)),
    itertools.cycle((1, 2, 3, 4, 5, 8, 9, 10, 11)),
)


def poisoned(caller: Caller, inputs: Inputs, byte: int | None = None) -> dict[str, Array]:
    """Every allocation starts as poison and, like every input, lies between guard bands."""
    poison = byte or next(POISONS)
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
    # The first call compiles and fills caches, which should not happen under the guard.
    if caller.kernel.target != "host":
        caller.wait_for_other_streams()
        caller.with_room(list(originals.values()), inputs)
    caller.poison = poison
    with poisoned_allocations(caller.device, caller.kernel.framework, poison) as allocations:
        caller.wait_for_other_streams()
        outputs = caller.invoke(arguments, inputs)
    caller.wait_for_other_streams()
    watched = [*allocations, *guarded.values()]
    bands = {f"bands {number}": each.bands() for number, each in enumerate(watched)}
    fetched = caller.fetch(outputs | bands)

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
    for each, key, what in zip(watched, bands, described, strict=True):
        if where := each.damage_in(fetched[key]):
            text = f"it writes {where} of {what}"
            caller.misbehaviours.append(Misbehaviour("out-of-bounds-write", text))
            break
    return {name: fetched[name] for name in outputs}


def before_another_call(caller: Caller, inputs: Inputs) -> dict[str, Array]:
    """The outputs are read only after more calls on other data."""
    outputs = caller.invoke(caller.arguments(inputs), inputs)
    others = caller.kernel.contract.other_inputs(inputs)
    for _ in range(HELD_CALLS):
        caller.with_room(caller.arguments(others), others)
    return caller.fetch(outputs)


def refilled(caller: Caller, inputs: Inputs) -> dict[str, Array]:
    """The same tensors held other data in the call before, as weights and scales do in training."""
    arguments = caller.other_arguments(inputs)
    caller.with_room(arguments, inputs)
    overwrite(arguments, caller.arguments(inputs))
    return caller.fetch(caller.with_room(arguments, inputs))


def overwrite(arguments: Sequence[Argument], sources: Sequence[Argument]) -> None:
    for argument, source in zip(arguments, sources, strict=True):
        if isinstance(argument, torch.Tensor) and isinstance(source, torch.Tensor):
            argument.copy_(source)


# Wide enough for a read that is a whole tile of long rows too far.
_FENCE_BYTES = 1 << 22
# A load within the last aligned vector cannot fault anywhere.
_VECTOR_BYTES = 16


class Fenced:
    """A copy of `model` whose end, or else whose start, is that of the pages that it lies in.

    That shows stray reads on a CPU. A protected page beside it would end the process at the first.
    An untouched page does as well and survives: the system brings a page into memory only when it
    is read, and tells which it has.
    """

    def __init__(self, model: torch.Tensor, alignment: int, at_end: bool) -> None:
        self._inner = round_up(model.nbytes, mmap.PAGESIZE)
        # Unlike private memory, a shared mapping is not filled in by huge pages.
        self._bytes = np.frombuffer(mmap.mmap(-1, self._inner + 2 * _FENCE_BYTES), np.uint8)
        slack = self._inner - round_up(model.nbytes, max(alignment, _VECTOR_BYTES))
        own = self._bytes[_FENCE_BYTES + slack * at_end :][: model.nbytes]
        self.tensor = torch.from_numpy(own).view(model.dtype).view(model.shape)
        as_integers(self.tensor).copy_(as_integers(model))

    def touched(self) -> str | None:
        """On which side a fence was touched, if one was."""
        present = np.zeros(self._bytes.size // mmap.PAGESIZE, np.uint8)
        ctypes.CDLL(None).mincore(
            self._bytes.ctypes, ctypes.c_size_t(self._bytes.size), present.ctypes
        )
        pages = _FENCE_BYTES // mmap.PAGESIZE
        if (present[-pages:] & 1).any():
            return "past the end"
        return "before the start" if (present[:pages] & 1).any() else None


@cache
def can_fence() -> bool:
    """Some sandboxes call every page present."""
    return Fenced(torch.zeros(1), 1, at_end=True).touched() is None


def fenced(at_end: bool) -> Callable[[Caller, Inputs], dict[str, Array]]:
    def call(caller: Caller, inputs: Inputs) -> dict[str, Array]:
        given = caller.kernel.contract.signature.by_name(caller.arguments(inputs))
        fences = {
            name: Fenced(argument, caller.kernel.alignment, at_end)
            for name, argument in given.items()
            if isinstance(argument, torch.Tensor) and argument.numel()
        }
        arguments: list[Argument] = [
            fences[name].tensor if name in fences else argument for name, argument in given.items()
        ]
        outputs = caller.fetch(caller.with_room(arguments, inputs))
        caller.misbehaviours += [
            Misbehaviour("out-of-bounds-read", f"it reads {where} of its input {name}")
            for name, fence in fences.items()
            if (where := fence.touched())
        ]
        return outputs

    return call
