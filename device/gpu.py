"""The cuda target: launching on torch's current stream."""

from collections.abc import Sequence
from functools import cache
from typing import Any

import numpy as np
import torch

from bitparity.device.nvrtc import compile_for
from bitparity.device.program import Program


@cache
def architecture(index: int) -> str:
    """From Hopper on, the "a" variant, which alone has the chip's special instructions."""
    major, minor = torch.cuda.get_device_capability(index)
    return f"sm_{major}{minor}{'a' if major >= 9 else ''}"


def launch(
    program: Program,
    entry: str,
    grid: Sequence[int],
    block: Sequence[int],
    arguments: Sequence[np.generic],
    shared_bytes: int,
    index: int,
) -> None:
    from cuda import core

    with torch.cuda.device(index):
        # torch makes its context current lazily, and the driver API needs it now.
        core.Device(index).set_current()
        stream = core.Stream.from_handle(torch.cuda.current_stream().cuda_stream)
        config = core.LaunchConfig(grid=tuple(grid), block=tuple(block), shmem_size=shared_bytes)
        core.launch(stream, config, _kernel(program, entry, architecture(index)), *arguments)


@cache
def _kernel(program: Program, entry: str, target_architecture: str) -> Any:
    library, symbols = _library(program, target_architecture)
    return library.get_kernel(symbols[entry])


@cache
def _library(program: Program, target_architecture: str) -> tuple[Any, dict[str, str]]:
    from cuda import core

    compiled = compile_for(program, target_architecture)
    return core.ObjectCode.from_cubin(compiled.code), compiled.symbols
