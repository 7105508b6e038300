"""Starting a kernel on the target that holds its tensors."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch

from bitparity.device.runtime import gpu, host
from bitparity.device.runtime.program import KERNEL_FOLDER, Program
from bitparity.device.runtime.tensors import VALUE_TYPES
from bitparity.reference.base.arrays import ceil_div
from bitparity.reference.base.errors import InputError

THREADS, WIDENING_THREADS = 256, 128  # as in pieces.cuh
_LARGE = 1 << 22
_BUSY_THREADS = 512
_SOURCES = ContextVar("sources", default=KERNEL_FOLDER)

Argument = torch.Tensor | np.generic | int | None
Extent = int | Sequence[int]


@contextmanager
def kernels_from(folder: Path) -> Iterator[None]:
    """Has the launchers build from an edited copy of the in-tree sources. Also a decorator."""
    token = _SOURCES.set(folder)
    try:
        yield
    finally:
        _SOURCES.reset(token)


@dataclass(frozen=True)
class Entry:
    """The kernel `name` of an in-tree file, with the generated source that it needs.

    Starting the compiler costs more than a small kernel does, so `build` may list several entries,
    this one among them, to compile at once.
    """

    file: str
    name: str
    build: Sequence[str] = ()
    appendix: str = ""

    @classmethod
    def of_type(cls, file: str, template: str, value_type: str, appendix: str = "") -> "Entry":
        """`template` with the type for its "{0}", from one build for every value type."""
        build = [template.format(each) for each in VALUE_TYPES.values()]
        return cls(file, template.format(value_type), build, appendix)

    def launch(
        self,
        grid: Extent,
        arguments: Sequence[Argument],
        block: Extent = THREADS,
        shared_bytes: int = 0,
        *,
        starts_early: bool = False,
    ) -> None:
        entries = tuple(self.build) or (self.name,)
        program = Program(_SOURCES.get() / self.file, entries, self.appendix)
        launch(
            program,
            self.name,
            grid,
            arguments,
            block=block,
            shared_bytes=shared_bytes,
            starts_early=starts_early,
        )


def launch(
    program: Program,
    entry: str,
    grid: Extent,
    arguments: Sequence[Argument],
    *,
    block: Extent = THREADS,
    shared_bytes: int = 0,
    starts_early: bool = False,
) -> None:
    """Tensors go as pointers, None as a null pointer, and Python integers as 64 bits.

    A kernel that `starts_early` may begin while the one before it still runs, so it must call
    `await_earlier_kernels` of instructions.cuh before it touches memory.
    """
    device = device_of(arguments)
    grid_sizes, block_sizes = _three_sizes(grid), _three_sizes(block)
    if 0 in grid_sizes:
        return
    values = [_by_value(argument) for argument in arguments]
    if device.type == "cuda":
        sizes = grid_sizes, block_sizes
        gpu.launch(program, entry, *sizes, values, shared_bytes, device.index, starts_early)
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


def processors_of(device: torch.device) -> int:
    """The multiprocessors, for a kernel that launches just as many blocks as are resident."""
    if device.type != "cuda":
        return 1
    return int(torch.cuda.get_device_properties(device).multi_processor_count)


def blocks_for(count: int, each_thread: int = 1, threads: int = THREADS) -> int:
    return ceil_div(count, threads * each_thread)


def turns_for(pieces: int, most: int, device: torch.device) -> int:
    """How many pieces a thread takes: `most`, or fewer where that keeps more of the GPU busy."""
    return min(max(pieces // (processors_of(device) * _BUSY_THREADS), 1), most)


def inverse_of(divisor: int) -> int:
    """For `divide` in layouts.cuh."""
    return 2**63 // max(divisor, 1) + 1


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
