"""Suspects that need no knowledge of the operation, since they only change its inputs."""

from collections.abc import Callable, Iterator
from functools import partial
from itertools import combinations

import numpy as np

from bitparity.conformance.core.contract import Contract
from bitparity.conformance.core.plan import Inputs
from bitparity.conformance.core.suspect import Clues, Suspect, blocks_of
from bitparity.conformance.diagnosis.excerpts import has_depth
from bitparity.conformance.inputs.far_scales import LARGE_SCALE
from bitparity.conformance.judging.effort import affordable
from bitparity.conformance.judging.solving import HUGE, TINY, Solved, Unknown, solved_suspects
from bitparity.reference.base.arrays import FLOAT_DTYPES, Array

Change = Callable[[Array], Array]

_MOST_ELEMENTS, _LEAST_MISMATCHES, _PRODUCTS = 1 << 19, 8, 16
# A bound on an input: its id and text, the value at which it does nothing, and what it does.
_BOUNDS = (
    ("floor", "{0} is never below {1}", TINY, np.maximum),
    ("epsilon", "{1} is added to {0}", TINY, np.add),
    ("limit", "{0} is never above {1}", HUGE, np.minimum),
)


def misreadings(contract: Contract, clues: Clues) -> Iterator[Suspect]:
    """Many faults look like one of these in part, so each must explain every mismatch."""
    is_small = clues.probes[0].case.main.size <= _MOST_ELEMENTS
    if sum(each.mismatches for _, each in clues.failing) < _LEAST_MISMATCHES:
        return iter(())
    return filter(clues.explains_all, affordable(_candidates(contract, clues) if is_small else ()))


def _candidates(contract: Contract, clues: Clues) -> Iterator[Suspect]:
    def changed(name: str, cause: str, text: str, change: Change) -> Suspect:
        def prepare(inputs: Inputs) -> Inputs:
            with np.errstate(all="ignore"):
                return inputs | {name: np.asarray(change(inputs[name]), inputs[name].dtype)}

        return Suspect(f"{name}-{cause}", name, text, contract, prepare)

    def with_gain(name: str, gain: Solved) -> Suspect:
        text = f"it works as if {name} were multiplied by {gain.words}"
        return changed(
            name,
            f"gain={gain.spelt}",
            text,
            lambda x: x.astype(np.float32) * np.float32(gain.value),
        )

    def gains(name: str) -> Iterator[Suspect]:
        # An operation with products has a gain of its own, which is read off in fewer tries.
        work = contract.signature.work_in(contract.signature.shape_of(inputs))
        has_products = has_depth(contract) or work > _PRODUCTS * clues.probes[0].case.main.size
        unknowns = [] if has_products else [Unknown(1.0, partial(with_gain, name))]
        return solved_suspects(clues, unknowns)

    def bounded(name: str, cause: str, text: str, apply: np.ufunc, bound: Solved) -> Suspect:
        def change(scale: Array) -> Array:
            return np.asarray(apply(scale.astype(np.float32), np.float32(bound.value)))

        return changed(name, f"{cause}={bound.spelt}", text.format(name, bound.words), change)

    def bounds(name: str) -> Iterator[Suspect]:
        unknowns = (
            Unknown(start, partial(bounded, name, cause, text, apply))
            for cause, text, start, apply in _BOUNDS
        )
        return solved_suspects(clues, unknowns)

    inputs = clues.probes[0].case.inputs
    floats = [name for name, array in inputs.items() if array.dtype in FLOAT_DTYPES.values()]
    for first, second in combinations(floats, 2):
        if _are_alike(inputs[first], inputs[second]):
            text = f"it takes {first} for {second}, and the reverse"
            yield Suspect(
                f"{first}-and-{second}-swapped",
                first,
                text,
                contract,
                partial(_swapped, first, second),
            )
    for name in floats:
        for dtype in ("bfloat16", "float16") if inputs[name].itemsize > 2 else ():
            narrowed = partial(np.asarray, dtype=FLOAT_DTYPES[dtype])
            yield changed(name, f"rounded-to-{dtype}", f"{name} is rounded to {dtype}", narrowed)
        yield changed(name, "negated", f"it works as if {name} were negated", np.negative)
        yield changed(name, "inverted", f"it takes {name} for its reciprocal", lambda x: 1 / x)
        if inputs[name] is clues.probes[0].case.main:
            # Under a scale for each block, the outputs themselves say more of a gain.
            if not blocks_of(contract, inputs[name].shape):
                yield from gains(name)
            continue
        yield changed(name, "ignored", f"it works as if {name} were 1", np.ones_like)
        yield changed(name, "ignored", f"it works as if {name} were 0", np.zeros_like)
        yield from gains(name)
        if "scale" in name and _is_far_from_one(inputs[name]):
            yield from bounds(name)
    # Along these the outputs may as well have been stored elsewhere: rows, and a product's columns.
    as_outputs = {(next(iter(inputs)), 0)}
    if has_depth(contract) and len(columns := contract.signature.along(1)) == 1:
        as_outputs |= {(name, axis) for name, (axis, _) in columns.items()}
    # Indices and counts would not stay valid.
    for name in (
        p.name
        for p in contract.signature.logical
        if p.name in floats or (p.format and p.format.bits <= 8)
    ):
        axes = [axis for axis, length in enumerate(inputs[name].shape) if length > 1]
        for axis in (axis for axis in axes if (name, axis) not in as_outputs):
            for which, by in {"next": 1, "previous": -1, "first": None}.items():
                text = f"it reads {name} at the {which} index along axis {axis}"
                yield changed(name, f"{which}-along-{axis}", text, partial(_read_from, by, axis))


def _is_far_from_one(scales: Array) -> bool:
    """Nearer to one, a scale that is bounded looks like one with any other wrong factor."""
    sizes = np.abs(scales.astype(np.float32))
    return bool(((sizes < 1 / LARGE_SCALE) | (sizes > LARGE_SCALE)).any())


def _read_from(by: int | None, axis: int, array: Array) -> Array:
    if array.ndim <= axis:
        return array
    places = np.arange(array.shape[axis])
    return array.take(0 * places if by is None else places + by, axis, mode="wrap")


def _are_alike(first: Array, second: Array) -> bool:
    return (first.shape, first.dtype) == (second.shape, second.dtype)


def _swapped(first: str, second: str, inputs: Inputs) -> Inputs:
    is_alike = _are_alike(inputs[first], inputs[second])
    return inputs | {first: inputs[second], second: inputs[first]} if is_alike else inputs
