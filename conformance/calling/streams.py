"""Calls on a side stream, and in a captured graph."""

import warnings
from collections.abc import Callable
from typing import TypeVar

import torch

from bitparity.conformance.calling.caller import Caller
from bitparity.conformance.calling.frameworks import as_integers
from bitparity.conformance.calling.memory import overwrite
from bitparity.conformance.core.plan import Inputs
from bitparity.device.runtime import driver
from bitparity.reference.base.arrays import Array

Returned = TypeVar("Returned")

# Far longer than it takes Python to reach the kernel's launch.
_DELAY_MICROSECONDS = 25_000


def _side_stream(device: torch.device) -> torch.cuda.Stream:
    """torch deals out 32 streams of each priority in turn, so a usual one may be the kernel's."""
    return torch.cuda.Stream(device, priority=-1)  # type: ignore[no-untyped-call]


def on_a_side_stream(caller: Caller, inputs: Inputs) -> dict[str, Array]:
    """A slow producer writes the inputs, and a consumer reads the outputs, on one side stream."""
    real, arguments = caller.arguments(inputs), caller.other_arguments(inputs)
    side = _side_stream(caller.device)
    torch.cuda.synchronize(caller.device)
    with torch.cuda.stream(side):
        # Allocating from the driver would wait for the delay, so fill this stream's cache first.
        caller.fetch(caller.invoke(arguments, inputs))
        driver.hold_up(side, _DELAY_MICROSECONDS)
        overwrite(arguments, real)
        outputs = caller.invoke(arguments, inputs)
        consumed = {name: as_integers(t).clone().view(t.dtype) for name, t in outputs.items()}
        return caller.fetch(consumed)


def in_a_graph(caller: Caller, inputs: Inputs) -> dict[str, Array]:
    """The call is captured on other data, and replayed on this."""
    real, arguments = caller.arguments(inputs), caller.other_arguments(inputs)
    caller.fetch(caller.invoke(arguments, inputs))
    graph, outputs = captured(lambda: caller.invoke(arguments, inputs), caller.device)
    overwrite(arguments, real)
    graph.replay()
    return caller.fetch(outputs)


def captured(
    call: Callable[[], Returned], device: torch.device
) -> tuple[torch.cuda.CUDAGraph, Returned]:
    graph, side = torch.cuda.CUDAGraph(), _side_stream(device)
    # A call that waits for the GPU would break the capture and leave torch's allocator in it.
    mode = torch.cuda.get_sync_debug_mode()
    with torch.cuda.stream(side):
        graph.capture_begin()
        try:
            with warnings.catch_warnings(action="ignore"):  # that the mode is a prototype
                torch.cuda.set_sync_debug_mode("error")
            returned = call()
        finally:
            torch.cuda.set_sync_debug_mode(mode)
            graph.capture_end()
    torch.cuda.synchronize(device)
    return graph, returned
