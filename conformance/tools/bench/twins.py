"""A kernel's twins: the installed libraries' claims to do the same work, in any arithmetic."""

from collections.abc import Iterator, Sequence
from functools import cached_property
from operator import le, mod

import torch

from bitparity.conformance.adapters.libraries.discovery import library_kernels, library_names
from bitparity.conformance.calling.caller import Caller
from bitparity.conformance.core.contract import Contract
from bitparity.conformance.core.kernel import Kernel
from bitparity.conformance.core.plan import Inputs
from bitparity.conformance.core.ports import Port
from bitparity.conformance.tools.bench.adapter_moves import MovesMadeOnce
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
    """The `chosen` ones, or else all that have kernels for a device. They are imported on use."""

    def __init__(self, device: str, chosen: Sequence[str] = ()) -> None:
        self.device, self.chosen = device, chosen
        self.missing: list[str] = []

    @cached_property
    def _claims(self) -> list[tuple[object, Kernel]]:
        kernels = []
        for name in self.chosen or library_names():
            try:
                kernels += library_kernels(name, self.device)
            except SetupError:
                if self.chosen:
                    raise
                self.missing.append(name)
        return [
            (work_of(kernel.contract), kernel)
            for kernel in kernels
            if (kernel.device, kernel.framework, kernel.batched) == (self.device, "torch", False)
        ]

    def claims_like(self, kernel: Kernel) -> list[Kernel]:
        if kernel.example is not None:
            return []
        work = work_of(kernel.contract)
        return [claim for its_work, claim in self._claims if its_work == work]

    def twins_of(self, kernel: Kernel, arguments: Arguments) -> Iterator["Twin"]:
        """Those that take these arguments' shape and dtype."""
        if not (alike := self.claims_like(kernel)):
            return
        signature = kernel.contract.signature
        repacks = any(_layouts(claim.contract) != _layouts(kernel.contract) for claim in alike)
        inputs = logical_inputs(kernel, arguments, shapes_suffice=not repacks)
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


def _layouts(contract: Contract) -> list[object]:
    return [port.layout for port in contract.signature.inputs]


class Twin:
    """A peer of a kernel that claims `beside`, on that kernel's logical `inputs`."""

    def __init__(self, kernel: Kernel, beside: Contract, inputs: Inputs) -> None:
        self._kernel, self._beside, self._inputs = kernel, beside, inputs
        self._has_moves = True
        is_same = kernel.contract.id == beside.id
        self.name = kernel.name if is_same else f"{kernel.name} as {kernel.contract.id}"

    def __call__(self, *arguments: torch.Tensor) -> Call:
        # Its own copy, since it may work in place.
        call = call_of(self._kernel, *cloned(self._repacked or arguments))
        if self._has_moves:
            with torch.compiler.set_stance("force_eager"):
                without_moves = MovesMadeOnce(call)
            self._has_moves = bool(without_moves.made)
        return without_moves if self._has_moves else call

    @cached_property
    def _repacked(self) -> Arguments:
        """The same numbers in its own layouts. Empty if those are the other kernel's."""
        if _layouts(self._kernel.contract) == _layouts(self._beside):
            return ()
        own, other = self._kernel.contract.signature, self._beside.signature
        inputs = dict(self._inputs)
        for port, given in zip(own.logical, other.logical, strict=True):
            if port.format and given.format and port.format.name != given.format.name:
                offset = port.format.code_range[0] - given.format.code_range[0]
                codes = inputs[port.name].astype("int16") + offset
                inputs[port.name] = codes.astype(port.format.code_dtype)
        return tuple(Caller(self._kernel).arguments(inputs))
