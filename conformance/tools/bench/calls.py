"""A kernel's bare call, without the copies and the poison that checking adds."""

from collections.abc import Callable

import torch

from bitparity.conformance.calling.caller import Caller
from bitparity.conformance.calling.frameworks import array_from
from bitparity.conformance.core.kernel import Kernel
from bitparity.conformance.core.plan import Inputs
from bitparity.conformance.tools.bench.job import Arguments, Call


def call_of(kernel: Kernel, *arguments: torch.Tensor) -> Call:
    caller = Caller(kernel)
    buffers = caller.buffers(logical_inputs(kernel, arguments)) if kernel.fills_outputs else {}
    wrap: Callable[[torch.Tensor], object] = caller.framework.wrap
    given, keywords = kernel.call_arguments(
        [a if isinstance(a, tuple) else wrap(a) for a in (*arguments, *buffers.values())]
    )

    def call() -> object:
        with caller.framework.scope():
            returned = kernel.function(*given, **keywords)
        return buffers or returned

    return call


def logical_inputs(kernel: Kernel, arguments: Arguments) -> Inputs:
    arrays = [a if isinstance(a, tuple) else array_from(a) for a in arguments]
    return kernel.contract.signature.inputs_from(arrays)


def cloned(arguments: Arguments) -> Arguments:
    return tuple(a.clone() if isinstance(a, torch.Tensor) else a for a in arguments)
