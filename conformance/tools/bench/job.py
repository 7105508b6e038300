"""What a file of jobs is written with."""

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


@dataclass(frozen=True)
class Workbench:
    """`size` is the rows and columns of a job's main input, and a multiple of 256."""

    target: Target
    size: int

    def gaussian(self, *shape: int, dtype: torch.dtype = torch.bfloat16) -> torch.Tensor:
        """Of `size` rows and columns, unless a shape is given."""
        return torch.randn(shape or (self.size,) * 2, dtype=dtype, device=self.target.device)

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
