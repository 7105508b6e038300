"""A window of a large call, on which a suspect costs little to try.

An excerpt only guides the search. Whatever is reported is first confirmed on the whole call.
"""

import math
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace

import numpy as np

from bitparity.conformance.calling.examination import Observation
from bitparity.conformance.core.contract import Contract
from bitparity.conformance.core.plan import Inputs
from bitparity.conformance.core.storage import Storage, WrongSignature
from bitparity.conformance.diagnosis.evidence import Exhibit, Masks
from bitparity.conformance.judging.judge import Comparison, judge
from bitparity.reference.base.arrays import Array, Shape, ceil_div, first_index, round_up
from bitparity.reference.base.errors import InputError

_LARGE_ELEMENTS = 1 << 19
_WANTED_ELEMENTS = 1 << 16
_TILE = (128, 256)
_LARGE_PRODUCTS, _PRODUCT_SIDE = 1 << 24, 64

Window = tuple[slice, ...]


@dataclass(eq=False, kw_only=True)
class Excerpt(Exhibit):
    """`left_out` are the outputs that depend on more than the window, such as an amax."""

    whole: Observation
    window: Window
    shapes_up_to_its_end: Inputs
    left_out: set[str] = field(default_factory=set)
    _stored: dict[tuple[str, Storage, Storage], Array] = field(default_factory=dict)

    def judged(
        self, contract: Contract, prepared: Callable[[Inputs], Inputs], by_element: bool = True
    ) -> list[Comparison]:
        """Unless `prepared` works `by_element`, it may draw on what lies outside the window."""
        inputs = (
            prepared(self.observation.case.inputs)
            if by_element
            else _cropped(contract, prepared(self.whole.case.inputs), self.window)
        )
        # Which bytes belong to the window depends on the layout that the contract assumes.
        whole, part = (
            contract.signature.storage(self.whole.case.inputs),
            contract.signature.storage(inputs),
        )
        outputs = {}
        for name, returned in self.whole.outputs.items():
            key = name, whole[name], part[name]
            if key not in self._stored:
                codes = whole[name].read(name, returned)[0][self.place_of(contract, name)]
                self._stored[key] = part[name].write(np.array(codes))
            outputs[name] = self._stored[key]
        return [c for c in judge(contract, inputs, outputs) if c.output not in self.left_out]

    def place_of(self, contract: Contract, output: str) -> Window:
        """The window in an output, which may be transposed or have one entry for each block."""
        ends = contract.signature.storage(self.shapes_up_to_its_end)[output].shape
        lengths = contract.signature.storage(self.observation.case.inputs)[output].shape
        return tuple(slice(end - n, end) for end, n in zip(ends, lengths, strict=True))


def has_depth(contract: Contract) -> bool:
    """Whether a last dimension is summed over, besides the outputs' rows and columns."""
    return len(contract.signature.multiples) > 2


def is_large(contract: Contract, exhibit: Exhibit) -> bool:
    case = exhibit.observation.case
    if has_depth(contract):
        return (
            not contract.signature.experts
            and math.prod(contract.signature.shape_of(case.inputs)) > _LARGE_PRODUCTS
        )
    return case.main.size > _LARGE_ELEMENTS


def excerpt_around(contract: Contract, exhibit: Exhibit, wrong: Masks) -> Excerpt | None:
    """Around the first of `wrong`, or at the start. None if no window shows any of `wrong`."""
    excerpts = []
    for window in _windows(contract, exhibit.observation.case.inputs, wrong):
        with suppress(WrongSignature, InputError):
            excerpts.append(_excerpt(contract, exhibit, window))
    best = min(excerpts, key=lambda each: len(each.left_out), default=None)
    shown = {each.output for each in best.observation.comparisons} if best else set()
    return best if not wrong or wrong.keys() & shown else None


def _windows(contract: Contract, inputs: Inputs, wrong: Masks) -> list[Window]:
    shape = contract.signature.shape_of(inputs)
    if has_depth(contract):
        units = contract.signature.steps(shape)[:2]
        lengths = [round_up(_PRODUCT_SIDE, unit) for unit in units]
        return [_around(_first_place(contract, shape[:2], wrong), lengths, shape[:2])]
    place = _first_place(contract, shape, wrong)
    # Many operations reduce along rows, and so need them whole.
    counts = range(len(shape), max(len(shape) - 2, 0), -1)
    return [_window(contract, shape, place, axes) for axes in counts]


def _excerpt(contract: Contract, exhibit: Exhibit, window: Window) -> Excerpt:
    whole = exhibit.observation
    case = replace(whole.case, inputs=_cropped(contract, whole.case.inputs, window))
    up_to_end = _cropped(contract, whole.case.inputs, tuple(slice(each.stop) for each in window))
    excerpt = Excerpt(
        replace(whole, case=case),
        exhibit.own,
        whole=whole,
        window=window,
        shapes_up_to_its_end={
            name: np.broadcast_to(np.zeros((), a.dtype), a.shape) for name, a in up_to_end.items()
        },
    )
    in_whole, kept = {each.output: each for each in whole.comparisons}, []
    for each in excerpt.judged(contract, lambda inputs: inputs):
        name = each.output
        place = excerpt.place_of(contract, name) if name in whole.outputs else None
        # A model may judge a window of a product in full, and the whole only in part.
        is_product = has_depth(contract) and each.wrong.ndim == 2
        if place and is_product and each.unjudged is not None:
            each = replace(each, wrong=each.wrong | each.unjudged & in_whole[name].wrong[place])
        if place is None or not (is_product or _agree(each, in_whole[name], place)):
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
        mask = contract.signature.as_matrix(name, stored)
        if mask.ndim == len(shape) and not name.startswith("padding"):
            sizes = zip(first_index(mask), shape, mask.shape, strict=True)
            return tuple(at * whole // own for at, whole, own in sizes)
    return (0,) * len(shape)


def _window(contract: Contract, shape: Shape, place: Shape, axes: int) -> Window:
    """Cuts the first `axes` axes, at the edges of every layout's tiles."""
    units = (*[1] * len(shape), *map(math.lcm, _TILE, contract.signature.shape_multiple))[
        -len(shape) :
    ]
    lengths = list(shape)
    for axis in range(axes):
        others = math.prod(lengths) // lengths[axis]
        lengths[axis] = min(round_up(ceil_div(_WANTED_ELEMENTS, others), units[axis]), shape[axis])
    return _around(place, lengths, shape)


def _around(place: Shape, lengths: Sequence[int], shape: Shape) -> Window:
    starts = (at - at % length for at, length in zip(place, lengths, strict=True))
    return tuple(
        slice(start, min(start + length, size))
        for start, length, size in zip(starts, lengths, shape, strict=True)
    )


def _cropped(contract: Contract, inputs: Inputs, window: Window) -> Inputs:
    for dim, part in enumerate(window):
        inputs = contract.signature.cropped(inputs, dim, part)
    return inputs
