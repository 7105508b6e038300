"""A window of a large call, on which a suspect costs little to try.

An excerpt only guides the search. Whatever is reported is first confirmed on the whole call.
"""

import math
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field, replace

import numpy as np

from bitparity.conformance.calling.examination import Observation
from bitparity.conformance.core.contract import Contract
from bitparity.conformance.core.plan import Inputs
from bitparity.conformance.core.storage import Storage, WrongSignature
from bitparity.conformance.diagnosis.evidence import Call, Masks
from bitparity.conformance.judging.judge import Comparison, judge
from bitparity.reference.base.arrays import Array, Shape, ceil_div, first_index, round_up
from bitparity.reference.base.errors import InputError

_LARGE_ELEMENTS = 1 << 19
_WANTED_ELEMENTS = 1 << 16
_TILE = (128, 256)
_LARGE_PRODUCTS, _PRODUCT_SIDE = 1 << 24, 64

Window = tuple[slice, ...]


@dataclass(eq=False, kw_only=True)
class Excerpt(Call):
    """`left_out` are the outputs that depend on more than the window, such as an amax."""

    whole: Observation
    window: Window
    # Inputs in the shapes that reach from the call's start to the window's end.
    up_to_end: Inputs
    left_out: set[str] = field(default_factory=set)
    _stored: dict[tuple[str, Storage, Storage], Array] = field(default_factory=dict)

    def judged(self, contract: Contract, inputs: Inputs) -> list[Comparison]:
        # Which bytes belong to the window depends on the layout that the contract assumes.
        whole, part = map(contract.signature.storage, (self.whole.case.inputs, inputs))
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
        ends = contract.signature.storage(self.up_to_end)[output].shape
        lengths = contract.signature.storage(self.case.inputs)[output].shape
        return tuple(slice(end - n, end) for end, n in zip(ends, lengths, strict=True))


def has_depth(contract: Contract) -> bool:
    """Whether a last dimension is summed over, besides the outputs' rows and columns."""
    signature = contract.signature
    return len(signature.multiples) == 3 and signature.outputs[0].dims == [*signature.dims][:-1]


def is_matrix(contract: Contract) -> bool:
    """Whether the problem's shape is that of its first input, along which its outputs lie."""
    signature, first = contract.signature, contract.signature.logical[0]
    if signature.any_rank:
        return signature.outputs[0].axes == first.axes
    return len(signature.multiples) == 2 and first.dims == [*signature.dims]


def is_large(contract: Contract, call: Call) -> bool:
    size = math.prod(contract.signature.shape_of(call.case.inputs))
    if has_depth(contract):
        return size > _LARGE_PRODUCTS and not contract.signature.experts
    return is_matrix(contract) and size > _LARGE_ELEMENTS


def excerpt_around(contract: Contract, call: Call, wrong: Masks) -> Excerpt | None:
    """Around the first of `wrong`, if any. None for a small call, or if no window shows any."""
    if not is_large(contract, call):
        return None
    excerpts = []
    for window in _windows(contract, contract.signature.shape_of(call.case.inputs), wrong):
        with suppress(WrongSignature, InputError):
            excerpts.append(_excerpt(contract, call, window))
    best = min(excerpts, key=lambda each: len(each.left_out), default=None)
    shown = {each.output for each in best.observation.comparisons} if best else set()
    return best if not wrong or wrong.keys() & shown else None


def _windows(contract: Contract, shape: Shape, wrong: Masks) -> Iterator[Window]:
    signature = contract.signature
    if has_depth(contract):
        shape, steps = shape[:2], signature.steps(shape)[:2]
        choices = [[round_up(_PRODUCT_SIDE, step) for step in steps]]
    else:
        # Cuts fall on the edges of every layout's tiles.
        steps = (*[1] * len(shape), *map(math.lcm, _TILE, signature.shape_multiple))[-len(shape) :]
        lengths = list(shape)
        for axis, step in enumerate(steps):
            others = math.prod(lengths) // shape[axis]
            lengths[axis] = min(round_up(ceil_div(_WANTED_ELEMENTS, others), step), shape[axis])
        # Many operations reduce along rows, and so need them whole.
        choices = [lengths, [*lengths[:-1], shape[-1]]][: len(shape)]
    masks = (signature.as_matrix(n, mask) for n, mask in wrong.items() if "padding" not in n)
    mask = next((each for each in masks if each.ndim == len(shape)), np.ones([1] * len(shape)))
    first = np.multiply(first_index(mask), shape) // mask.shape
    for lengths in choices:
        starts = first - first % lengths
        yield tuple(map(slice, starts.tolist(), np.minimum(starts + lengths, shape).tolist()))


def _excerpt(contract: Contract, call: Call, window: Window) -> Excerpt:
    whole = call.observation
    case = replace(whole.case, inputs=cropped(contract, whole.case.inputs, window))
    longer = cropped(contract, whole.case.inputs, tuple(slice(each.stop) for each in window))
    blank = {name: np.broadcast_to(np.zeros((), a.dtype), a.shape) for name, a in longer.items()}
    observation = replace(whole, case=case, comparisons=[])
    excerpt = Excerpt(observation, call.own, whole=whole, window=window, up_to_end=blank)
    in_whole = {each.output: each for each in whole.comparisons}
    for each in excerpt.judged(contract, case.inputs):
        name = each.output
        place = excerpt.place_of(contract, name) if name in whole.outputs else None
        # A model may judge a window of a product in full, and the whole only in part.
        is_product = has_depth(contract) and each.wrong.ndim == 2
        if place is None or not (is_product or _agree(each, in_whole[name], place)):
            excerpt.left_out.add(name)
            continue
        if is_product and each.unjudged is not None:
            each = replace(each, wrong=each.wrong | each.unjudged & in_whole[name].wrong[place])
        observation.comparisons.append(each)
        if name in call.explained:
            excerpt.explained[name] = call.explained[name][place]
    return excerpt


def _agree(part: Comparison, whole: Comparison, place: Window) -> bool:
    expects_the_same = np.array_equal(part.expected, whole.expected[place])
    return expects_the_same and np.array_equal(part.wrong, whole.wrong[place])


def cropped(contract: Contract, inputs: Inputs, window: Window) -> Inputs:
    for dim, part in enumerate(window):
        inputs = contract.signature.cropped(inputs, dim, part)
    return inputs
