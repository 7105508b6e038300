"""Naming mismatches that no suspect reproduces, by what they all have in common.

A pattern counts only if it holds every such mismatch, and chance could not have put them there.
"""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property, reduce

import numpy as np

from bitparity.conformance.core.contract import Contract
from bitparity.conformance.core.plan import Inputs
from bitparity.conformance.core.suspect import ValueClass, blocks_of, value_classes
from bitparity.conformance.diagnosis.excerpts import has_depth
from bitparity.conformance.diagnosis.finding import Finding
from bitparity.conformance.diagnosis.places import Spots, places
from bitparity.conformance.judging.judge import Comparison
from bitparity.reference.base.arrays import Array, Shape

# These predict every wrong output, where the others only describe the wrong ones.
WHOLE_PATTERNS = ("scale-offset",)

_CHANCE = 1e-6
_NEARLY_ALL = 0.9
_BROAD, _RARE = 0.6, 1e-3
_MOST_CLASSES = 5


@dataclass(frozen=True, eq=False)
class Leftover:
    """One call under the best theory. `wrong` holds only outputs that still have mismatches."""

    contract: Contract
    inputs: Inputs
    comparisons: dict[str, Comparison]
    wrong: dict[str, Array]
    own: bool
    is_ordinary: bool
    # A part of a large call, to be looked at first.
    excerpt: "Leftover | None" = None

    @property
    def shape(self) -> Shape:
        """That of the array in which places are looked for."""
        shape = self.contract.signature.shape_of(self.inputs)
        return shape[:-1] if has_depth(self.contract) else shape

    @cached_property
    def classes(self) -> dict[str, ValueClass]:
        with np.errstate(all="ignore"):
            return {each.id: each for each in value_classes(self.contract, self.inputs)}

    def over(self, output: str, mask: Array) -> Array:
        """A mask over the first input, over an output: a scale is in it if any of its block is."""
        shape = self.comparisons[output].wrong.shape
        reached = np.zeros(shape, bool)
        lying = self.contract.signature.as_matrix(output, reached)
        if lying.shape != shape or not lying.flags.c_contiguous:
            across = tuple(axis for axis, size in enumerate(lying.shape) if size == 1)
            lying[...] = mask.any(axis=across, keepdims=True)
            return reached
        if shape == mask.shape:
            return mask
        blocks = blocks_of(self.contract, mask.shape)
        if blocks and len(shape) == mask.ndim and not output.startswith("padding"):
            return np.asarray(blocks.split(mask).any(axis=1)).reshape(shape)
        if len(shape) < mask.ndim:
            return np.asarray(mask.any(axis=tuple(range(len(shape), mask.ndim))))
        return reached


def find_patterns(calls: Sequence[Leftover]) -> list[Finding]:
    """The findings that hold the check's own mismatches; nothing unless all mismatches are held."""
    failing = [call for call in calls if call.wrong]
    plain = [each for call in failing if (each := _without_nonfinite_blocks(call)).wrong]
    for find in (_misplaced, _scale_offset, _amax_position):
        if plain and (finding := find(calls, plain)):
            return [finding]
    if finding := _in_one_place(calls, failing):
        return [finding]
    return _in_value_classes(calls, failing)


def _without_nonfinite_blocks(call: Leftover) -> Leftover:
    """In a block with NaN or inf, a wrong scale shows as wrong codes, hiding its pattern."""
    blocking = blocks_of(call.contract, call.shape)
    if "codes" not in call.wrong or not blocking:
        return call
    with np.errstate(invalid="ignore"):
        finite = np.isfinite(call.inputs["x"])
    if finite.all():
        return call
    codes = call.wrong["codes"] & blocking.spread(np.asarray(blocking.split(finite).all(axis=1)))
    return replace(
        call,
        wrong={name: mask for name, mask in (call.wrong | {"codes": codes}).items() if mask.any()},
    )


def _only_output(failing: Sequence[Leftover]) -> str | None:
    names = {name.removeprefix("padding of ") for call in failing for name in call.wrong}
    return names.pop() if len(names) == 1 else None


def _misplaced(calls: Sequence[Leftover], failing: Sequence[Leftover]) -> Finding | None:
    name = _only_output(failing)
    # With padding, a misplaced element may have gone into it.
    whole = [
        c
        for c in failing
        if c.is_ordinary and name in c.wrong and f"padding of {name}" not in c.comparisons
    ]
    compared = [call.comparisons[str(name)] for call in whole if call.wrong[str(name)].sum() >= 32]
    if compared and all(np.array_equal(_sorted(c.actual), _sorted(c.expected)) for c in compared):
        text = (
            f"the {name} hold the right values in the wrong places, in no layout that "
            f"bitparity knows"
        )
        return Finding("unknown-layout", "fault", text)
    return None


def _sorted(codes: Array) -> Array:
    # For codes of up to 16 bits, the stable sort takes linear time.
    return np.sort(codes, None, kind="stable")


def _scale_offset(calls: Sequence[Leftover], failing: Sequence[Leftover]) -> Finding | None:
    if _only_output(failing) != "scales" or any("scales" not in call.wrong for call in failing):
        return None
    ordinary = [call.comparisons["scales"] for call in failing if call.is_ordinary]
    if not ordinary or ordinary[0].format.bits != 8 or ordinary[0].wrong.size < 8:
        return None
    offsets = np.concatenate([(c.actual.astype(int) - c.expected).ravel() for c in ordinary])
    offset = int(np.median(offsets))
    if offset == 0 or (offsets == offset).mean() < _NEARLY_ALL:
        return None
    for call in failing:
        scales = call.comparisons["scales"]
        shifted = scales.expected.astype(int) + offset
        at_a_limit = (np.minimum(shifted, scales.expected) <= 0) | (
            shifted >= scales.format.max_code
        )
        if (call.wrong["scales"] & (scales.actual != shifted) & ~at_a_limit).any():
            return None
    text = (
        f"every scale code is off by {offset:+d}, as when an exponent offset is applied "
        f"twice or left out"
    )
    return Finding("scale-offset", "fault", text)


def _amax_position(calls: Sequence[Leftover], failing: Sequence[Leftover]) -> Finding | None:
    positions, ordinary_count, size = set(), 0, 1
    for call in failing:
        blocking = blocks_of(call.contract, call.shape)
        if not blocking or set(call.wrong) != {"scales"}:
            return None
        blocks = blocking.split(call.inputs["x"])[call.wrong["scales"].ravel()]
        with np.errstate(invalid="ignore"):
            positions |= set(np.abs(blocks.astype(np.float64)).argmax(axis=1).tolist())
        ordinary_count, size = ordinary_count + len(blocks) * call.is_ordinary, blocks.shape[1]
    if (
        not positions
        or math.comb(size, len(positions)) * (len(positions) / size) ** min(ordinary_count, 2000)
        > _CHANCE
    ):
        return None
    first, last = min(positions), max(positions)
    is_a_run = len(positions) == last - first + 1 > 2
    listed = f"{first} to {last}" if is_a_run else ", ".join(map(str, sorted(positions)))
    return Finding("partial-amax", "fault", f"amax overlooks position {listed} of each block")


def _spots(call: Leftover) -> Spots | None:
    """The elements that the mismatches stand for, if they have a place at all. As evidence, a
    mismatch counts only for its first and its last."""
    marked, ends = np.zeros(call.shape, bool), np.zeros(call.shape, bool)
    for name, stored in call.wrong.items():
        # One number for the whole call has no place, but goes wrong with the parts that have one.
        if name.startswith("padding") or (call.shape and not stored.ndim):
            continue
        wrong = call.contract.signature.as_matrix(name, stored)
        if wrong.ndim != len(call.shape) or any(
            n % m or not n for n, m in zip(call.shape, wrong.shape, strict=True)
        ):
            return None
        cell = [n // m for n, m in zip(call.shape, wrong.shape, strict=True)]
        if 0 in cell:
            return None
        ends[tuple(slice(0, None, n) for n in cell)] |= wrong
        ends[tuple(slice(n - 1, None, n) for n in cell)] |= wrong
        by_cell = marked.reshape([n for pair in zip(wrong.shape, cell, strict=True) for n in pair])
        by_cell |= np.expand_dims(wrong, tuple(range(1, by_cell.ndim, 2)))
    return Spots.of(marked, int(np.count_nonzero(ends))) if marked.any() else None


def _in_one_place(calls: Sequence[Leftover], failing: Sequence[Leftover]) -> Finding | None:
    located = [(call, spots) for call in failing if (spots := _spots(call))]
    if len(located) < len(failing) or not any(call.is_ordinary for call in failing):
        return None
    ordinary = [call.shape for call in calls if call.is_ordinary]
    best, least = None, math.inf
    for place in places(located[0][1]):
        if place.axis == "expert" and not failing[0].contract.signature.experts:
            continue
        if not all(place.contains(spots) for _, spots in located):
            continue
        log_chance = sum(
            spots.count * math.log(place.share_of(call.shape))
            for call, spots in located
            if call.is_ordinary
        )
        size = sum(place.share_of(shape) * math.prod(shape) for shape in ordinary)
        wrong = sum(spots.count for call, spots in located if call.is_ordinary)
        # A place that is mostly right does not say where the fault is.
        if log_chance < math.log(_CHANCE) and size < least and 200 * wrong >= size:
            best, least = place.finding, size
    return best


def _in_value_classes(calls: Sequence[Leftover], failing: Sequence[Leftover]) -> list[Finding]:
    """The fewest classes that hold every mismatch, and of those the smallest."""
    parts = (call.excerpt for call in failing if call.excerpt)
    by_size = sorted((*parts, *failing), key=lambda call: math.prod(call.shape))
    if not all(map(_has_a_class_for_each, by_size)):
        return []
    names = list(failing[0].classes)
    # Each mismatch as a bit set of the classes that it is in.
    memberships: dict[bool, set[int]] = {True: set(), False: set()}
    for call in failing:
        for output, wrong in call.wrong.items():
            bits = sum(
                call.over(output, call.classes[n].members)[wrong].astype(np.uint32) << i
                for i, n in enumerate(names)
            )
            memberships[call.own] |= set(np.unique(bits).tolist())
    every = memberships[True] | memberships[False]
    sizes = [sum(np.count_nonzero(call.classes[name].members) for call in calls) for name in names]
    # Enough common classes would hold anything, so only rare ones may be many.
    ordinary = [call for call in calls if call.is_ordinary]
    rare = [
        i
        for i, name in enumerate(names)
        if all(
            call.classes[name].members.mean() < _RARE
            for call in ordinary
            if call.classes[name].members.size
        )
    ]
    for how_many in range(1, _MOST_CLASSES + 1):
        allowed = range(len(names)) if how_many <= 2 else rare
        covers = [
            chosen
            for chosen in itertools.combinations(allowed, how_many)
            if all(any(bits >> i & 1 for i in chosen) for bits in every)
        ]
        if covers:
            chosen = min(covers, key=lambda each: sum(sizes[i] for i in each))
            if not _is_telling([names[i] for i in chosen], calls, failing):
                return []
            needed = [i for i in chosen if any(bits >> i & 1 for bits in memberships[True])]
            return [Finding(names[i], "fault", failing[0].classes[names[i]].text) for i in needed]
    return []


def _has_a_class_for_each(call: Leftover) -> bool:
    if not call.classes:
        return False
    in_any = reduce(np.logical_or, (each.members for each in call.classes.values()))
    return all(call.over(output, in_any)[wrong].all() for output, wrong in call.wrong.items())


def _is_telling(
    names: Sequence[str], calls: Sequence[Leftover], failing: Sequence[Leftover]
) -> bool:
    """Whether these classes are so narrow that holding every mismatch means something."""
    log_chance = 0.0
    for output in {name for call in failing for name in call.wrong}:
        members = [
            (
                call,
                call.over(
                    output, np.logical_or.reduce([call.classes[name].members for name in names])
                ),
            )
            for call in calls
            if output in call.comparisons
        ]
        if any(
            call.is_ordinary and mask.size >= 256 and mask.mean() > _BROAD for call, mask in members
        ):
            return False
        share = sum(np.count_nonzero(mask) for _, mask in members) / sum(
            mask.size for _, mask in members
        )
        log_chance += math.log(share) * sum(
            np.count_nonzero(call.wrong.get(output, 0)) for call in failing
        )
    return log_chance < math.log(_CHANCE)
