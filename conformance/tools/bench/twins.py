"""A kernel's twins: the installed libraries' claims to do the same work, in any arithmetic."""

import inspect
import traceback
from collections.abc import Callable, Iterator
from functools import cached_property
from operator import le, mod
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from bitparity.conformance.adapters import libraries
from bitparity.conformance.adapters.libraries.discovery import library_kernels, library_names
from bitparity.conformance.calling.caller import Caller
from bitparity.conformance.core.contract import Contract
from bitparity.conformance.core.kernel import Kernel
from bitparity.conformance.core.plan import Inputs
from bitparity.conformance.core.ports import Port
from bitparity.conformance.tools.bench.calls import call_of, cloned, logical_inputs
from bitparity.conformance.tools.bench.job import Arguments, Call
from bitparity.reference.base.errors import SetupError
from bitparity.reference.recipes.table import RECIPES

# Options that say how a kernel rounds or treats extremes, and not what it takes or gives.
_OF_ARITHMETIC = {
    *("accumulation", "promote_every", "scale_order", "scale_applied", "bias_applied"),
    *("split_k", "split_k_tile", "split_k_dtype", "math", "subnormals", "chain"),
    *("intermediate_dtype", "factor_dtype", "amax_taken", "residual_taken", "up_offset"),
    *("division", "rope_rounding", "overflow", "nan_becomes", "amax_max", "zero_centered_gamma"),
}
# Whatever these change of the work shows in the ports.
_OF_PORTS = {"recipe", "block", "layout", "code_layout", "scale_layout", "zero_layout", "padding"}
_MOVES_DATA = {"clone", "contiguous", "pad", "stack", "cat", "new_zeros", "new_full"}


def interface_of(contract: Contract) -> tuple[str, dict[str, object]]:
    """The same for contracts whose kernels take the same arguments and do the same work."""
    options = contract.options.changed()
    return contract.name, {name: v for name, v in options.items() if name not in _OF_ARITHMETIC}


def work_of(contract: Contract) -> object:
    """The same for twins, which may also differ in their recipes and layouts."""
    name, options = interface_of(contract)
    operation, _, subject = name.partition("/")
    signature = contract.signature
    return (
        operation if subject in RECIPES else name,
        {name: value for name, value in options.items() if name not in _OF_PORTS},
        [_contents(port) for port in (*signature.inputs, *signature.outputs)],
    )


def _contents(port: Port) -> object:
    """Packed integers may be signed in one layout, and offset in another."""
    format = port.format
    is_packed = format and format.kind == "integer" and port.layout and port.layout.bits
    return port.name, port.axes, format and (format.bits if is_packed else format.name)


class Libraries:
    """Those that are installed, and have kernels for a device. They are imported on first use."""

    def __init__(self, device: str) -> None:
        self.device = device
        self.missing: list[str] = []

    @cached_property
    def _claims(self) -> list[tuple[object, Kernel]]:
        kernels = []
        for name in library_names():
            try:
                kernels += library_kernels(name, self.device)
            except SetupError:
                self.missing.append(name)
        return [
            (work_of(kernel.contract), kernel)
            for kernel in kernels
            if (kernel.device, kernel.framework, kernel.batched) == (self.device, "torch", False)
        ]

    def twins_of(self, kernel: Kernel, arguments: Arguments) -> Iterator["Twin"]:
        """Those that take these arguments' shape and dtype."""
        if kernel.example is not None:
            return
        signature, work = kernel.contract.signature, work_of(kernel.contract)
        if not (alike := [claim for its_work, claim in self._claims if its_work == work]):
            return
        inputs = logical_inputs(kernel, arguments)
        # The sizes that a kernel's declarations speak of, last first.
        sizes = signature.shape_of(inputs)[::-1]
        dtype = inputs[signature.logical[0].name].dtype.name
        for claim in alike:
            multiples = (claim.multiple_of, tuple(claim.contract.signature.multiples.values()))
            if (
                (dtype in claim.dtypes or not signature.takes_values)
                and not any(any(map(mod, sizes, each[::-1])) for each in multiples)
                and all(map(le, sizes, claim.max_shape[::-1]))
            ):
                yield Twin(claim, kernel.contract, inputs)


class Twin:
    """A peer of a kernel that claims `beside`, on that kernel's logical `inputs`."""

    def __init__(self, kernel: Kernel, beside: Contract, inputs: Inputs) -> None:
        self._kernel, self._beside, self._inputs = kernel, beside, inputs
        is_same = kernel.contract.id == beside.id
        self.name = kernel.name if is_same else f"{kernel.name} as {kernel.contract.id}"

    def __call__(self, *arguments: torch.Tensor) -> Call:
        return call_of(self._kernel, *(cloned(self._repacked) or arguments))

    @cached_property
    def _repacked(self) -> Arguments:
        """The same numbers in its own layouts. Empty if those are the other kernel's."""
        own, other = self._kernel.contract.signature, self._beside.signature
        if [port.layout for port in own.inputs] == [port.layout for port in other.inputs]:
            return ()
        inputs = dict(self._inputs)
        for port, given in zip(own.logical, other.logical, strict=True):
            if port.format and given.format and port.format.name != given.format.name:
                offset = port.format.code_range[0] - given.format.code_range[0]
                codes = inputs[port.name].astype("int16") + offset
                inputs[port.name] = codes.astype(port.format.code_dtype)
        return tuple(Caller(self._kernel).arguments(inputs))


def added_by_adapter(call: Call) -> list[str]:
    """The copies and fills that a shipped adapter makes in a call, which the library would not."""
    with torch.compiler.set_stance("force_eager"), _Watcher() as watcher:
        call()
    return sorted(watcher.seen)


class _Watcher(TorchFunctionMode):
    def __init__(self) -> None:
        super().__init__()
        self.seen: set[str] = set()

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if (name := getattr(func, "__name__", "")) in _MOVES_DATA:
            frames = traceback.walk_stack(inspect.currentframe())
            modules = (frame.f_globals.get("__name__", "") for frame, _ in frames)
            caller = next(m for m in modules if m != __name__ and not m.startswith("torch."))
            if caller.startswith(libraries.__name__):
                self.seen.add(name)
        return func(*args, **(kwargs or {}))
