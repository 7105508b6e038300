"""What a file of jobs is written with."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch

from bitparity.conformance.core.kernel import Kernel
from bitparity.device.runtime.targets import Target

Arguments = tuple[Any, ...]
Call = Callable[[], object]
# Another way to do a job: it takes the job's arguments, and returns the call to time.
Peer = Callable[..., Call]

CHECKED_ROWS = 256
# Decoding alone and in a batch, and two prefills, at the hidden size of DeepSeek-V3.
_SERVING_SHAPES = tuple((rows, 7168) for rows in (1, 16, 256, 4096))


@dataclass(frozen=True)
class Workbench:
    """`size` is a multiple of 256. A job's main input is a square of it, unless it is `serving`."""

    target: Target
    size: int
    serving: tuple[int, int] | None = None

    @property
    def shape(self) -> tuple[int, int]:
        return self.serving or (self.size, self.size)

    @property
    def serving_shapes(self) -> list[tuple[int, int]]:
        """Those that are no larger than the square."""
        return [shape for shape in _SERVING_SHAPES if math.prod(shape) <= self.size**2]

    def gaussian(self, *shape: int, dtype: torch.dtype = torch.bfloat16) -> torch.Tensor:
        """The main input, unless a shape is given."""
        return torch.randn(shape or self.shape, dtype=dtype, device=self.target.device)

    def scalar(self, value: float) -> torch.Tensor:
        return torch.tensor(value, dtype=torch.float32, device=self.target.device)


def compiled(function: Callable[..., object]) -> Peer:
    """The peer for a torch function that takes the job's arguments as they are."""
    return lambda *arguments: partial(
        torch.compile(function, fullgraph=True, dynamic=False), *arguments
    )


def last_rows(arguments: Arguments) -> Arguments:
    """Cuts down every argument that has the first one's shape."""
    shape = arguments[0].shape
    return tuple(a[-CHECKED_ROWS:] if a.shape == shape else a for a in arguments)


def last_rows_of(output: torch.Tensor) -> torch.Tensor:
    """Size can decide how a kernel runs, so the timed call is judged where rows stand alone."""
    return output[-CHECKED_ROWS:]


def whole(arguments: Arguments) -> Arguments:
    return arguments


@dataclass(frozen=True, kw_only=True)
class Job:
    """A contract's kernel on one input. `arguments` is called only if the job is chosen."""

    contract: str
    arguments: Callable[[], Arguments]
    options: Mapping[str, Any] = field(default_factory=dict)
    peers: Mapping[str, Peer] = field(default_factory=dict)
    # Tells apart the jobs of one contract with the same options.
    label: str = ""
    # What its sizes, and those of the checked part, are multiples of on any workbench.
    shape_multiple: tuple[int, ...] = (CHECKED_ROWS, CHECKED_ROWS // 2)
    # The in-tree kernel, if None.
    kernel: Kernel | None = None
    # The part of the arguments on which the kernel is checked before it is timed.
    checked: Callable[[Arguments], Arguments] = last_rows
    # The part of the output that those arguments decide. With it, the timed call itself is judged.
    checked_output: Callable[[torch.Tensor], torch.Tensor] | None = None
    # The bytes read and written, if not all of every argument and output.
    bytes_moved: int = 0
    # Of a job that arithmetic limits: its floating-point operations.
    operations: int = 0
    # The float64 answer for the last rows of the output, to set every contender's result beside.
    exact: Callable[..., torch.Tensor] | None = None
