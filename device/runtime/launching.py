"""Starting a kernel on the target that holds its tensors."""

from collections.abc import Sequence

import numpy as np
import torch

from bitparity.device.runtime import gpu, host
from bitparity.device.runtime.program import Program
from bitparity.reference.base.errors import InputError

THREADS, WIDENING_THREADS = 256, 128  # as in pieces.cuh
_LARGE = 1 << 22

Argument = torch.Tensor | np.generic | int | None
Extent = int | Sequence[int]


def launch(
    program: Program,
    entry: str,
    grid: Extent,
    arguments: Sequence[Argument],
    *,
    block: Extent = THREADS,
    shared_bytes: int = 0,
) -> None:
    """Tensors go as pointers, None as a null pointer, and Python integers as 64 bits."""
    device = device_of(arguments)
    grid_sizes, block_sizes = _three_sizes(grid), _three_sizes(block)
    if 0 in grid_sizes:
        return
    values = [_by_value(argument) for argument in arguments]
    if device.type == "cuda":
        gpu.launch(program, entry, grid_sizes, block_sizes, values, shared_bytes, device.index)
    elif device.type == "cpu":
        host.launch(program, entry, grid_sizes, block_sizes, values, shared_bytes)
    else:
        raise InputError(f"the tensors are on {device}; move them to 'cuda' or 'cpu'.")


def device_of(arguments: Sequence[Argument]) -> torch.device:
    devices = {argument.device for argument in arguments if isinstance(argument, torch.Tensor)}
    if len(devices) != 1:
        found = ", ".join(sorted(map(str, devices))) or "no device"
        raise InputError(f"the tensors are on {found}; move them all to one device.")
    return devices.pop()


def processors_of(device: torch.device, on_the_host: int) -> int:
    """The multiprocessors, for a kernel that launches just as many blocks as are resident."""
    if device.type != "cuda":
        return on_the_host
    return int(torch.cuda.get_device_properties(device).multi_processor_count)


def blocks_for(count: int, each_thread: int = 1, threads: int = THREADS) -> int:
    return -(-count // (threads * each_thread))


def is_large(elements: int) -> bool:
    """Whether an array is worth compiling a kernel for, where a general one would also do."""
    return elements >= _LARGE


def _three_sizes(extent: Extent) -> tuple[int, ...]:
    sizes = tuple(extent) if isinstance(extent, Sequence) else (extent,)
    return (*map(int, sizes), 1, 1)[:3]


def _by_value(argument: Argument) -> np.generic:
    if isinstance(argument, torch.Tensor):
        return np.uint64(argument.data_ptr())
    if isinstance(argument, np.generic):
        return argument
    return np.uint64((argument or 0) % 2**64)
