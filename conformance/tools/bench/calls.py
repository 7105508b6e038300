"""A kernel's bare call, without the copies and the poison that checking adds."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from bitparity.conformance.calling.caller import Caller
from bitparity.conformance.calling.frameworks import array_from, numpy_dtype
from bitparity.conformance.core.kernel import Kernel
from bitparity.conformance.core.plan import Inputs
from bitparity.conformance.core.ports import Port
from bitparity.conformance.tools.bench.job import Arguments, Call


def call_of(kernel: Kernel, *arguments: torch.Tensor) -> Call:
    caller = Caller(kernel)
    buffers = {}
    if kernel.fills_outputs:
        buffers = caller.buffers(logical_inputs(kernel, arguments, shapes_suffice=True))
    wrap: Callable[[torch.Tensor], object] = caller.framework.wrap
    given, keywords = kernel.call_arguments(
        [a if isinstance(a, tuple) else wrap(a) for a in (*arguments, *buffers.values())]
    )

    def call() -> object:
        with caller.framework.scope():
            returned = kernel.function(*given, **keywords)
        return buffers or returned

    return call


def logical_inputs(kernel: Kernel, arguments: Arguments, shapes_suffice: bool = False) -> Inputs:
    """If `shapes_suffice`, zeros stand for the values, which spares copying them from a GPU."""

    def fetched(port: Port, given: Any) -> Any:
        if isinstance(given, tuple):
            return given
        if shapes_suffice and port.format is None:
            return np.broadcast_to(np.zeros((), numpy_dtype(given.dtype)), given.shape)
        return array_from(given)

    signature = kernel.contract.signature
    return signature.inputs_from(list(map(fetched, signature.inputs, arguments)))


def cloned(arguments: Arguments) -> Arguments:
    return tuple(a.clone() if isinstance(a, torch.Tensor) else a for a in arguments)
