"""A window of a large call, on which a suspect costs little to try.

An excerpt only guides the search. Whatever is reported is first confirmed on the whole call.
"""

import math
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np

from bitparity.conformance.acceptance import Comparison
from bitparity.conformance.contracts.base import Contract
from bitparity.conformance.contracts.gemm.base import Gemm
from bitparity.conformance.contracts.ports import Storage, WrongSignature
from bitparity.conformance.diagnosis.evidence import Exhibit, Masks
from bitparity.conformance.examination import Observation
from bitparity.conformance.inputs.plan import Inputs
from bitparity.conformance.shrinking import cropped
from bitparity.reference.arrays import Array, Shape, first_index, round_up
from bitparity.reference.errors import InputError

_LARGE_ELEMENTS = 1 << 19
_WANTED_ELEMENTS = 1 << 16
_TILE = (128, 256)

Window = tuple[slice, ...]


@dataclass(eq=False, kw_only=True)
class Excerpt(Exhibit):
    """`left_out` are the outputs that depend on more than the window, such as an amax."""

    whole: Observation
    window: Window
    left_out: set[str] = field(default_factory=set)
    _stored: dict[tuple[str, Storage, Storage], Array] = field(default_factory=dict)

    def judged(
        self, contract: Contract, prepared: Callable[[Inputs], Inputs], by_element: bool = True
    ) -> list[Comparison]:
        """Unless `prepared` works `by_element`, it may draw on what lies outside the window."""
        inputs = (
            prepared(self.observation.case.inputs)
            if by_element
            else _cropped(prepared(self.whole.case.inputs), self.window)
        )
        # Which bytes belong to the window depends on the layout that the contract assumes.
        whole, part = contract.storage(self.whole.case.inputs), contract.storage(inputs)
        outputs = {}
        for name, returned in self.whole.outputs.items():
            key = name, whole[name], part[name]
            if key not in self._stored:
                codes = whole[name].read(name, returned)[0][self.place_of(contract, name)]
                self._stored[key] = part[name].write(np.array(codes))
            outputs[name] = self._stored[key]
        return [c for c in contract.judge(inputs, outputs) if c.output not in self.left_out]

    def place_of(self, contract: Contract, output: str) -> Window:
        """The window in an output, which may be transposed or have one entry for each block."""
        ends = contract.storage(self._shapes_up_to_its_end)[output].shape
        lengths = contract.storage(self.observation.case.inputs)[output].shape
        return tuple(slice(end - n, end) for end, n in zip(ends, lengths, strict=True))

    @cached_property
    def _shapes_up_to_its_end(self) -> Inputs:
        inputs = _cropped(self.whole.case.inputs, tuple(slice(each.stop) for each in self.window))
        return {n: np.broadcast_to(np.zeros((), a.dtype), a.shape) for n, a in inputs.items()}


def is_large(contract: Contract, exhibit: Exhibit) -> bool:
    # A GEMM's judge takes a sample of its own.
    return exhibit.observation.case.main.size > _LARGE_ELEMENTS and not isinstance(contract, Gemm)


def excerpt_around(contract: Contract, exhibit: Exhibit, wrong: Masks) -> Excerpt | None:
    """Around the first of `wrong`, or at the start. None if no window shows any of `wrong`."""
    shape = exhibit.observation.case.main.shape
    place, excerpts = _first_place(contract, shape, wrong), []
    # Many operations reduce along rows, and so need them whole.
    for axes in range(len(shape), max(len(shape) - 2, 0), -1):
        with suppress(WrongSignature, InputError):
            excerpts.append(_excerpt(contract, exhibit, _window(contract, shape, place, axes)))
    best = min(excerpts, key=lambda each: len(each.left_out), default=None)
    shown = {each.output for each in best.observation.comparisons} if best else set()
    return best if not wrong or wrong.keys() & shown else None


def _excerpt(contract: Contract, exhibit: Exhibit, window: Window) -> Excerpt:
    whole = exhibit.observation
    case = replace(whole.case, inputs=_cropped(whole.case.inputs, window))
    excerpt = Excerpt(replace(whole, case=case), exhibit.own, whole=whole, window=window)
    in_whole, kept = {each.output: each for each in whole.comparisons}, []
    for each in excerpt.judged(contract, lambda inputs: inputs):
        name = each.output
        place = excerpt.place_of(contract, name) if name in whole.outputs else None
        if place is None or not _agree(each, in_whole[name], place):
            excerpt.left_out.add(name)
            continue
        kept.append(each)
        if name in exhibit.excused:
            excerpt.excused[name] = exhibit.excused[name][place]
    excerpt.observation = replace(excerpt.observation, comparisons=kept)
    return excerpt


def _agree(part: Comparison, whole: Comparison, place: Window) -> bool:
    return np.array_equal(part.expected, whole.expected[place]) and np.array_equal(
        part.wrong, whole.wrong[place]
    )


def _first_place(contract: Contract, shape: Shape, wrong: Masks) -> Shape:
    for name, stored in wrong.items():
        mask = contract.as_matrix(name, stored)
        if mask.ndim == len(shape) and not name.startswith("padding"):
            sizes = zip(first_index(mask), shape, mask.shape, strict=True)
            return tuple(at * whole // own for at, whole, own in sizes)
    return (0,) * len(shape)


def _window(contract: Contract, shape: Shape, place: Shape, axes: int) -> Window:
    """Cuts the first `axes` axes, at the edges of every layout's tiles."""
    units = (*[1] * len(shape), *map(math.lcm, _TILE, contract.grain))[-len(shape) :]
    lengths = list(shape)
    for axis in range(axes):
        others = math.prod(lengths) // lengths[axis]
        lengths[axis] = min(round_up(-(-_WANTED_ELEMENTS // others), units[axis]), shape[axis])
    starts = (at - at % length for at, length in zip(place, lengths, strict=True))
    return tuple(
        slice(start, min(start + length, size))
        for start, length, size in zip(starts, lengths, shape, strict=True)
    )


def _cropped(inputs: Inputs, window: Window) -> Inputs:
    for axis, part in enumerate(window):
        inputs = cropped(inputs, axis, part)
    return inputs
