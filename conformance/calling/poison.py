"""Poisoning and guarding the memory that a kernel allocates for itself.

Two layers. Allocations that pass through torch's dispatcher get poison and guard bands. Below
that, the allocators hand out poisoned memory, which reaches Inductor, NumPy and CuPy too.
"""

import ctypes
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from bitparity.conformance.calling.frameworks import as_integers
from bitparity.device.runtime import driver
from bitparity.reference.base.arrays import Array
from bitparity.reference.base.counting import counted

GUARD_BYTES = 4096
_M_PERTURB = -6
_UNINITIALISED = {"empty", "empty_like", "empty_strided", "new_empty", "new_empty_strided"}
_INITIALISED = {"zeros", "zeros_like", "new_zeros", "full", "full_like", "new_full", "ones"}


class Guarded:
    """A tensor like `model`, whose storage is a slice of a larger one filled with `poison`."""

    def __init__(self, model: torch.Tensor, poison: int, copy: bool) -> None:
        self.size, self.poison = model.untyped_storage().nbytes(), poison
        self.whole = torch.full(
            (self.size + 2 * GUARD_BYTES,), poison, dtype=torch.uint8, device=model.device
        )
        inner = self.whole.untyped_storage()[GUARD_BYTES : GUARD_BYTES + self.size]
        self.tensor = torch.empty(0, dtype=model.dtype, device=model.device)
        self.tensor.set_(inner, 0, model.shape, model.stride())
        if copy:
            as_integers(self.tensor).copy_(as_integers(model))

    def bands(self) -> torch.Tensor:
        """A copy of the one before it and of the one after it."""
        return self.whole.as_strided((2, GUARD_BYTES), (GUARD_BYTES + self.size, 1)).contiguous()

    def damage_in(self, bands: Array) -> str | None:
        before, after = (np.flatnonzero(band != self.poison) for band in bands)
        if after.size:
            return f"up to {counted(after[-1] + 1, 'byte')} past the end"
        if before.size:
            return f"up to {counted(GUARD_BYTES - before[0], 'byte')} before the start"
        return None


class GuardingMode(TorchDispatchMode):
    supports_higher_order_operators = True

    def __init__(self, poison: int) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.poison = poison
        self.guarded: list[Guarded] = []

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        # Without this, any dispatch mode silently turns torch.compile into eager.
        return True

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        # The default wraps the hook in a way that imports all of Dynamo, which takes seconds.
        return False

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if getattr(func, "namespace", "aten") != "aten" and (keys := _backend_keys(func, args)):
            # A custom operator allocates inside; calling it plainly would hide that from us.
            with self:
                returned = func.redispatch(keys, *args, **kwargs)
            # An undefined tensor in a `Tensor[]` arrives as None, which torch cannot take back.
            is_list = isinstance(returned, list) and str(func._schema).endswith("Tensor[]")
            return [torch.empty(0) if t is None else t for t in returned] if is_list else returned
        result = func(*args, **kwargs)
        name = str(getattr(func, "__name__", "")).partition(".")[0]
        allocates = name in _UNINITIALISED or name in _INITIALISED
        # An empty tensor is left alone, since `out=` must be able to grow it.
        if (
            not allocates
            or "out" in kwargs
            or type(result) is not torch.Tensor
            or not result.numel()
        ):
            return result
        if (
            result.device.type not in ("cpu", "cuda")
            or result.is_complex()
            or kwargs.get("pin_memory")
        ):
            return result
        self.guarded.append(Guarded(result, self.poison, copy=name in _INITIALISED))
        return self.guarded[-1].tensor


def _backend_keys(func: Any, args: Any) -> Any:
    tensors = [argument for argument in args if type(argument) is torch.Tensor]
    if not tensors or not hasattr(func, "redispatch"):
        return None
    keys = torch._C.DispatchKey
    return torch._C.DispatchKeySet(keys.CUDA if any(t.is_cuda for t in tensors) else keys.CPU)


@contextmanager
def _poisoned_malloc(poison: int) -> Iterator[None]:
    mallopt = getattr(ctypes.CDLL(None), "mallopt", None)
    if mallopt is None:
        yield
        return
    # glibc fills new memory with the complement of the byte that it is given.
    mallopt(_M_PERTURB, 0x100 | (poison ^ 0xFF))
    try:
        yield
    finally:
        mallopt(_M_PERTURB, 0)


@contextmanager
def _poisoned_numpy(poison: int) -> Iterator[None]:
    """NumPy keeps up to seven freed buffers of each size below 1 KiB, out of malloc's sight."""
    for size in range(16, 1024, 16):
        held = [np.full(size, poison, np.uint8) for _ in range(7)]
        held.clear()
    # glibc keeps seven of 1 KiB as well, and fills none of those. So they are taken away.
    held = [np.empty(1024, np.uint8) for _ in range(7)]
    yield


def _poison_cached_gpu_blocks(device: torch.device, poison: int) -> None:
    with torch.cuda.device(device):
        stream = torch.cuda.current_stream()
        for segment in torch.cuda.memory_snapshot():  # type: ignore[no-untyped-call]
            # A graph's private pool counts as free while the graph still relies on it.
            if segment["device"] != device.index or any(segment["segment_pool_id"]):
                continue
            address = segment["address"]
            for block in segment["blocks"]:
                if block["state"] == "inactive":
                    driver.fill(address, poison, block["size"], stream)
                address += block["size"]


@contextmanager
def _poisoned_cupy(poison: int) -> Iterator[None]:
    import cupy

    pool = cupy.get_default_memory_pool()

    def allocate(size: int) -> Any:
        memory = pool.malloc(size)
        memory.memset_async(poison, size)
        return memory

    with cupy.cuda.using_allocator(allocate):
        yield


@contextmanager
def poisoned_allocations(
    device: torch.device, framework: str, poison: int
) -> Iterator[list[Guarded]]:
    """Yields the list that collects guarded allocations.

    On a GPU, make the same call once beforehand, so that the blocks it needs are in torch's cache.
    Those are filled in the order of the current stream.
    """
    with ExitStack() as stack:
        if device.type == "cuda":
            _poison_cached_gpu_blocks(device, poison)
        if framework == "numpy":
            stack.enter_context(_poisoned_numpy(poison))
        if framework == "cupy":
            stack.enter_context(_poisoned_cupy(poison))
        stack.enter_context(_poisoned_malloc(poison))
        mode = GuardingMode(poison)
        stack.enter_context(mode)
        yield mode.guarded
