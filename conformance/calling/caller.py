"""One call of a kernel: arguments onto the device, the call, and named outputs back."""

import inspect
from collections import deque
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import nullcontext

import numpy as np
import torch
from torch.utils._mode_utils import no_dispatch

from bitparity.conformance.calling.batches import as_rows, batch_and_seq, in_batches
from bitparity.conformance.calling.frameworks import (
    FRAMEWORKS,
    any_tensor,
    as_integers,
    outputs_from,
    tensor_from,
)
from bitparity.conformance.calling.poison import GuardingMode
from bitparity.conformance.core.contract import Outputs
from bitparity.conformance.core.kernel import Kernel
from bitparity.conformance.core.plan import Inputs
from bitparity.conformance.core.storage import WrongSignature
from bitparity.device.runtime.targets import require_gpu
from bitparity.reference.base.arrays import Array, Shape
from bitparity.reference.base.counting import counted

Argument = torch.Tensor | Shape
Tensors = dict[str, torch.Tensor]

# So many later calls must leave an output alone.
HELD_CALLS = 4
_MOST_HELD_BYTES = 1 << 26


class Misbehaviour(Exception):
    """The kernel did something wrong that no comparison of its outputs would show."""

    def __init__(self, cause: str, text: str) -> None:
        super().__init__(text)
        self.cause = cause


def require_setup(kernel: Kernel) -> None:
    device = torch.device(kernel.device)
    if device.type == "cuda":
        require_gpu("device", kernel.device, device.index, "cpu")
    FRAMEWORKS[kernel.framework].require()


class Caller:
    def __init__(self, kernel: Kernel) -> None:
        self.kernel = kernel
        self.device = torch.device(kernel.device)
        self.framework = FRAMEWORKS[kernel.framework]
        self.on_gpu = self.device.type == "cuda"
        # A CUDA source is launched by us, on the current stream, and so needs no waits to keep it
        # in order. On a GPU that other workers share, each wait costs more than a small call.
        self._keeps_our_order = kernel.is_cuda_source
        self.poison = 0xA5
        ports = kernel.contract.signature.inputs
        self._updatable = {port.name for port in ports if port.in_place or port.updated}
        # Of the latest call. They do not keep its outputs from being judged.
        self.misbehaviours: list[Misbehaviour] = []
        self._changed: list[tuple[str, torch.Tensor]] = []
        self._held: deque[Tensors] = deque(maxlen=HELD_CALLS)
        # Whether an output has come back in the memory of an earlier one.
        self.reuses_outputs = False

    def forget_earlier_calls(self) -> None:
        self.misbehaviours, self._changed = [], []

    def check_arity(self) -> None:
        count = len(self.kernel.contract.signature.inputs)
        count += len(self.kernel.returned_names) if self.kernel.fills_outputs else 0
        given, keywords = self.kernel.call_arguments([None] * count)
        try:
            signature = inspect.signature(self.kernel.function, follow_wrapped=False)
        except (TypeError, ValueError):
            return
        try:
            signature.bind(*given, **keywords)
        except TypeError:
            named = f" and {', '.join(keywords)} by name" if keywords else ""
            how = f"it takes {signature}, and is given {counted(len(given), 'argument')}{named}"
            if len(signature.parameters) > len(given) and not self.kernel.fills_outputs:
                how += (
                    ". If it writes into outputs that follow its inputs, declare "
                    "fills_outputs=True; for any other order or argument, wrap it in a function"
                )
            raise WrongSignature(how) from None

    def arguments(self, inputs: Inputs) -> list[Argument]:
        """Fresh copies, so that a kernel that writes to them spoils nothing."""
        return [
            given if isinstance(given, tuple) else self._uploaded(given)
            for given in self.kernel.contract.signature.arguments(inputs)
        ]

    def _uploaded(self, array: Array) -> torch.Tensor:
        return tensor_from(array).to(self.device, non_blocking=self._keeps_our_order)

    def other_arguments(self, inputs: Inputs) -> list[Argument]:
        return self.arguments(self.kernel.contract.other_inputs(inputs))

    def invoke(
        self,
        arguments: Sequence[Argument],
        inputs: Inputs,
        place: Callable[[Argument], Argument] = lambda argument: argument,
    ) -> Tensors:
        """Calls the kernel and does not wait for it. Of `inputs`, only the shapes are read.

        `place` may move each argument in memory, once it has the shape that the kernel takes.
        """
        contract = self.kernel.contract
        buffers = self.buffers(inputs) if self.kernel.fills_outputs else {}
        if not self.kernel.batched:
            return self._invoke(list(map(place, arguments)), buffers)
        leading = batch_and_seq(contract, inputs)
        given = [
            each if isinstance(each, tuple) else in_batches(each, name, contract, leading)
            for name, each in contract.signature.by_name(arguments).items()
        ]
        buffers = {
            name: in_batches(each, name, contract, leading) for name, each in buffers.items()
        }
        return as_rows(self._invoke(list(map(place, given)), buffers), leading)

    def _invoke(self, arguments: Sequence[Argument], buffers: Tensors) -> Tensors:
        kernel, signature = self.kernel, self.kernel.contract.signature
        # A mode that guards the kernel's allocations would slow down each of our own operations.
        with no_dispatch():
            read_only = {
                name: (argument, as_integers(argument).clone())
                for name, argument in signature.by_name(arguments).items()
                if isinstance(argument, torch.Tensor) and name not in self._updatable
            }
        with (
            torch.cuda.device(self.device) if self.on_gpu else nullcontext(),
            self.framework.scope(),
        ):
            given = [
                a if isinstance(a, tuple) else self.framework.wrap(a)
                for a in (*arguments, *buffers.values())
            ]
            positional, keywords = kernel.call_arguments(given)
            with kernel.float_mode.applied():
                returned = kernel.function(*positional, **keywords)
            with no_dispatch():
                self._changed += [(name, _differs(*pair)) for name, pair in read_only.items()]
            return outputs_of(kernel, buffers if kernel.fills_outputs else returned, arguments)

    def wait_for_other_streams(self) -> None:
        """That leaves a kernel's wrong stream to the `streams` check alone."""
        if self.on_gpu and not self._keeps_our_order:
            torch.cuda.synchronize(self.device)

    def fetch(self, outputs: Tensors) -> dict[str, Array]:
        """Waits for the calls so far, and notes any input that they changed."""
        self.wait_for_other_streams()
        changed, self._changed = self._changed, []
        flags = {f"change {number}": flag for number, (_, flag) in enumerate(changed)}
        fetched = outputs_from(outputs | flags)
        if self.on_gpu:
            # A fault belongs to this call even if there was nothing to copy.
            torch.cuda.synchronize(self.device)
        self.misbehaviours += [
            Misbehaviour("input-modified", f"it changes its input {name}")
            for (name, _), key in zip(changed, flags, strict=True)
            if fetched.pop(key)
        ]
        return fetched

    def plainly(self, inputs: Inputs) -> dict[str, Array]:
        return self.fetch(self.with_room(self.arguments(inputs), inputs))

    def with_room(self, arguments: Sequence[Argument], inputs: Inputs) -> Tensors:
        """Raw pointers on a CPU can corrupt this process, so their stray writes are given room."""
        uses_pointers = self.kernel.is_cuda_source or self.kernel.fills_outputs
        with GuardingMode(self.poison) if uses_pointers and not self.on_gpu else nullcontext():
            outputs = self.invoke(arguments, inputs)
        self._hold(outputs)
        self.wait_for_other_streams()
        return outputs

    def _hold(self, outputs: Tensors) -> None:
        """While an output is held, no allocator hands out its memory again."""
        places = {each.data_ptr() for each in outputs.values() if each.numel()}
        held = (each.data_ptr() for earlier in self._held for each in earlier.values())
        self.reuses_outputs |= not places.isdisjoint(held)
        if sum(each.nbytes for each in outputs.values()) <= _MOST_HELD_BYTES:
            self._held.append(outputs)

    def rerunning(self, inputs: Inputs, earlier: Outputs) -> Callable[[], Outputs]:
        """A plain call that returns `earlier` itself if it gives the same bits again.

        On a GPU, the inputs and the comparison stay there.
        """
        if not self.on_gpu:
            return lambda: _unless_same(self.plainly(inputs), earlier)
        given = self.arguments(inputs)
        wanted = {name: as_integers(self._uploaded(each)) for name, each in earlier.items()}

        def call() -> Outputs:
            outputs = self.invoke([a if isinstance(a, tuple) else a.clone() for a in given], inputs)
            self.wait_for_other_streams()
            differences = {
                name: _differs(each.detach().resolve_neg().to(self.device), wanted[name])
                for name, each in outputs.items()
            }
            is_same = not any(self.fetch(differences).values())
            return earlier if is_same else _unless_same(self.fetch(outputs), earlier)

        return call

    def context_error(self) -> str | None:
        """The error that has made the CUDA context unusable, if one has."""
        if not self.on_gpu:
            return None
        try:
            torch.cuda.synchronize(self.device)
        except RuntimeError as error:
            # An error that is not sticky is cleared by being reported.
            try:
                torch.cuda.synchronize(self.device)
            except RuntimeError:
                return str(error).splitlines()[0]
        return None

    def buffers(self, inputs: Inputs) -> Tensors:
        storage = self.kernel.contract.signature.storage(inputs)
        buffers = {}
        for name in self.kernel.returned_names:
            dtype = getattr(torch, storage[name].dtype.name)
            buffers[name] = torch.empty(storage[name].buffer_shape, dtype=dtype, device=self.device)
            fill_bytes(buffers[name], self.poison)
        return buffers


def _differs(tensor: torch.Tensor, before: torch.Tensor) -> torch.Tensor:
    """The answer stays on the device, since neither a side stream nor a graph may be waited for."""
    now = as_integers(tensor)
    if now.is_cpu:
        # Many times faster than torch's comparison on a CPU.
        return torch.tensor(not np.array_equal(now.detach().numpy(), before.numpy()))
    if now.shape != before.shape or not now.is_cuda:
        return torch.tensor(not torch.equal(now, before))
    return (now != before).any()


def _unless_same(again: Outputs, earlier: Outputs) -> Outputs:
    is_same = all(again[name].tobytes() == earlier[name].tobytes() for name in again)
    return earlier if is_same else again


def fill_bytes(tensor: torch.Tensor, byte: int) -> None:
    size = tensor.element_size()
    as_integers(tensor).fill_(int.from_bytes([byte] * size, "little", signed=size > 1))


def outputs_of(kernel: Kernel, returned: object, arguments: Sequence[Argument]) -> Tensors:
    """What a call returned, and the arguments that it has updated."""
    named = kernel.contract.signature.by_name(arguments)
    read_back = () if kernel.framework == "jax" else kernel.contract.signature.updated
    updated = {name: any_tensor(named[name]) for name in read_back}
    outputs = name_outputs(returned, kernel.returned_names, updated.values()) | updated
    return {name: outputs[name] for name in kernel.output_names}


def name_outputs(
    returned: object, names: Sequence[str], updated: Collection[torch.Tensor] = ()
) -> Tensors:
    """A kernel may also return None, and the arguments that it has `updated`."""
    if isinstance(returned, Mapping):
        if missing := [name for name in names if name not in returned]:
            raise WrongSignature(f"it returned a dict without {', '.join(missing)}")
        return {name: any_tensor(returned[name]) for name in names}
    values = list(_leaves(returned))
    if len(values) > len(names):
        places = {(each.data_ptr(), each.shape) for each in updated}
        tensors = (any_tensor(each) for each in values if each is not None)
        values = [each for each in tensors if (each.data_ptr(), each.shape) not in places]
    if len(values) != len(names):
        also = ", besides the arguments that it must update in place" if updated else ""
        raise WrongSignature(
            f"it returned {counted(len(values), 'output')}, not {len(names)}{also}"
        )
    return {name: any_tensor(value) for name, value in zip(names, values, strict=True)}


def _leaves(returned: object) -> Iterator[object]:
    if isinstance(returned, tuple | list):
        for each in returned:
            yield from _leaves(each)
    else:
        yield returned
