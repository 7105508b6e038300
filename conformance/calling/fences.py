"""Calls whose inputs border on memory that nothing may touch, which shows stray reads on a CPU.

A protected page would end the process at the first such read. An untouched page does as well and
survives it: the system brings a page into memory only when it is read, and tells which it has.
"""

import ctypes
import mmap
from collections.abc import Callable
from functools import cache

import numpy as np
import torch

from bitparity.conformance.calling.caller import Argument, Caller, Misbehaviour
from bitparity.conformance.calling.frameworks import as_integers
from bitparity.conformance.core.plan import Inputs
from bitparity.reference.base.arrays import Array, round_up

# Wide enough for a read that is a whole tile of long rows too far.
_FENCE_BYTES = 1 << 22
# A load within the last aligned vector cannot fault anywhere.
_VECTOR_BYTES = 16


class Fenced:
    """A copy of `model` whose end, or else whose start, is that of the pages that it lies in."""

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
        outputs = caller.with_room(arguments, inputs)
        caller.misbehaviours += [
            Misbehaviour("out-of-bounds-read", f"it reads {where} of its input {name}")
            for name, fence in fences.items()
            if (where := fence.touched())
        ]
        return outputs

    return call
