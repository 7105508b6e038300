"""One plain run of a function: what it takes and gives, and how much work it does."""

import math
import warnings
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from bitparity.conformance.calling.frameworks import as_integers
from bitparity.conformance.tracing.examples.arguments import Function, Template, Tensors, called
from bitparity.reference.base.arrays import Shape

_PRODUCTS = ("mm", "bmm", "addmm", "baddbmm", "_scaled_mm", "_int_mm")
# So many terms of a matrix product cost as much to judge as one element of another step.
_TERMS_FOR_AN_ELEMENT = 64
# A fused attention never holds its scores, but its trace does, in about this many steps.
_STEPS_OF_SCORES = 8


class Outline(NamedTuple):
    """A tensor without its values."""

    shape: Shape
    dtype: torch.dtype
    device: torch.device
    # Its axes as they lie in memory, outermost first.
    order: Shape

    @staticmethod
    def of(tensor: torch.Tensor) -> "Outline":
        order = tuple(sorted(range(tensor.ndim), key=lambda axis: -tensor.stride()[axis]))
        is_permuted = not tensor.is_contiguous() and tensor.permute(order).is_contiguous()
        plain = tuple(range(tensor.ndim))
        return Outline(
            tuple(tensor.shape), tensor.dtype, tensor.device, order if is_permuted else plain
        )

    @property
    def size(self) -> int:
        return math.prod(self.shape)


@dataclass(frozen=True, eq=False)
class Sketch:
    """`outputs` are what it returns, and then the arguments that it changes.

    `steps` has the elements that each operator makes.
    """

    template: Template
    inputs: dict[str, Outline]
    outputs: dict[str, Outline]
    steps: list[int]

    @property
    def tensors(self) -> dict[str, Outline]:
        return self.inputs | self.outputs


def run(function: Function, template: Template, tensors: Tensors) -> Tensors:
    """Its outputs, for copies of `tensors`."""
    with torch.inference_mode(False), warnings.catch_warnings(action="ignore"):
        given = {name: each.clone() for name, each in tensors.items()}
        versions = {name: each._version for name, each in given.items()}
        results = called(function, template, given)
    changed = {
        name: each
        for name, each in given.items()
        # A raw kernel writes without torch's knowing.
        if each._version != versions[name]
        or not torch.equal(as_integers(each), as_integers(tensors[name]))
    }
    returned = {n: x for n, x in results.items() if not any(x is y for y in changed.values())}
    return {name: each.detach() for name, each in (returned | changed).items()}


def sketched(
    function: Function, template: Template, tensors: Tensors, counts_steps: bool
) -> tuple[Sketch, Tensors]:
    counter = _Steps()
    with counter if counts_steps else nullcontext():
        outputs = run(function, template, tensors)
    taken, made = ({n: Outline.of(x) for n, x in each.items()} for each in (tensors, outputs))
    steps = [each.size for each in (taken | made).values()] + counter.elements
    return Sketch(template, taken, made, steps), outputs


class _Steps(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.elements: list[int] = []

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs or {})
        first = result[0] if isinstance(result, tuple | list) and result else result
        if not isinstance(first, torch.Tensor) or func.is_view:
            self.elements.append(0)
        else:
            self.elements.append(first.numel())
            if (name := func.overloadpacket.__name__) in _PRODUCTS:
                depth = args[1 if "add" in name else 0].shape[-1]
                self.elements.append(first.numel() * depth // _TERMS_FOR_AN_ELEMENT)
            elif name.startswith("_scaled_dot_product"):
                queries, keys = args[0].shape[:-1].numel(), args[1].shape[-2]
                self.elements.append(_STEPS_OF_SCORES * queries * keys)
        return result
