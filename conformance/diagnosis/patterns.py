"""Naming mismatches that no suspect reproduces, by what they all have in common.

A pattern counts only if it holds every such mismatch, and chance could not have put them there.
"""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, reduce
from itertools import combinations

import numpy as np

from bitparity.conformance.core.contract import Contract
from bitparity.conformance.core.plan import Inputs
from bitparity.conformance.core.suspect import ValueClass, blocks_of, value_classes
from bitparity.conformance.diagnosis.evidence import LOG_CHANCE, Call, Finding, Masks, without
from bitparity.conformance.diagnosis.excerpts import excerpt_around, has_depth
from bitparity.conformance.diagnosis.places import Spots, find_place, spots_of
from bitparity.conformance.diagnosis.search import Theory
from bitparity.conformance.judging.judge import Comparison
from bitparity.reference.base.arrays import Array, Shape

# These predict every wrong output, where the others only describe the wrong ones.
WHOLE_PATTERNS = ("scale-offset",)

_NEARLY_ALL = 0.9
_BROAD, _RARE = 0.6, 1e-3
_MOST_CLASSES = 5


@dataclass(frozen=True, eq=False)
class _Leftover:
    """One call under the best theory. `wrong` holds only outputs that still have mismatches."""

    call: Call
    contract: Contract
    inputs: Inputs
    comparisons: dict[str, Comparison]
    wrong: Masks
    is_ordinary: bool

    @staticmethod
    def of(theory: Theory, call: Call) -> "_Leftover":
        inputs, wrong = theory.prepared(call.case.inputs), theory.wrong(call)
        by_name = {each.output: each for each in theory.compare(call)}
        return _Leftover(call, theory.contract, inputs, by_name, wrong, call.case.is_ordinary)

    @property
    def shape(self) -> Shape:
        """That of the array in which places and classes of values are looked for."""
        shape = self.contract.signature.shape_of(self.inputs)
        return shape[:-1] if has_depth(self.contract) else shape

    @property
    def values(self) -> Array:
        return next(iter(self.inputs.values()))

    @cached_property
    def classes(self) -> list[ValueClass]:
        return list(value_classes(self.contract, self.inputs))

    def in_classes(self, chosen: Iterable[int], output: str) -> Array:
        """A mask over an output. A scale is in a class if any value of its block is."""
        mask = reduce(np.logical_or, (self.classes[each].members for each in chosen))
        reached = np.zeros(self.comparisons[output].wrong.shape, bool)
        lying = self.contract.signature.as_matrix(output, reached)
        if lying.shape != reached.shape or not lying.flags.c_contiguous:
            across = tuple(axis for axis, size in enumerate(lying.shape) if size == 1)
            lying[...] = mask.any(axis=across, keepdims=True)
        elif reached.shape == mask.shape:
            return mask
        elif reached.ndim < mask.ndim:
            return np.asarray(mask.any(axis=tuple(range(reached.ndim, mask.ndim))))
        elif "padding" not in output and (blocks := blocks_of(self.contract, mask.shape)):
            return np.reshape(blocks.split(mask).any(axis=1), reached.shape)
        return reached

    def spots(self) -> Spots | None:
        # One number for the whole call has no place, but goes wrong with the parts that have one.
        placed = {n: m for n, m in self.wrong.items() if m.ndim and "padding" not in n}
        masks = [self.contract.signature.as_matrix(name, mask) for name, mask in placed.items()]
        return spots_of(self.shape, masks, self.is_ordinary)

    def in_finite_blocks(self) -> "_Leftover":
        """In a block with NaN or inf, a wrong scale shows as wrong codes, hiding its pattern."""
        if "codes" not in self.wrong or not (blocks := blocks_of(self.contract, self.shape)):
            return self
        nonfinite = np.any(blocks.split(~np.isfinite(self.values)), axis=1)
        return replace(self, wrong=without(self.wrong, {"codes": blocks.spread(nonfinite)}))


@np.errstate(all="ignore")
def find_patterns(contract: Contract, theory: Theory, judged: Sequence[Call]) -> list[Finding]:
    """The findings that hold the check's own mismatches; nothing unless all mismatches are held."""
    calls = [_Leftover.of(theory, call) for call in judged]
    failing = [call for call in calls if call.wrong]
    finite = [each for call in failing if (each := call.in_finite_blocks()).wrong]
    for find in (_misplaced, _scale_offset, _amax_position):
        if finite and (finding := find(finite)):
            return [finding]
    located = [spots for call in failing if (spots := call.spots())]
    if len(located) == len(failing):
        shapes = [call.shape for call in calls if call.is_ordinary]
        if finding := find_place(located, shapes, contract.signature.experts):
            return [finding]
    # The classes of a large call cost much, and an excerpt often shows that they would not do.
    for call in failing:
        part = excerpt_around(contract, call.call, call.wrong)
        # Under another scale than the whole's, other values would be ties or overflow.
        is_alike = part and not (part.left_out and blocks_of(contract, call.shape))
        if part and is_alike and not _is_in_classes(_Leftover.of(theory, part)):
            return []
    by_size = sorted(failing, key=lambda call: math.prod(call.shape))
    return _in_value_classes(calls, failing) if all(map(_is_in_classes, by_size)) else []


def _misplaced(failing: Sequence[_Leftover]) -> Finding | None:
    name, *others = {name.removeprefix("padding of ") for call in failing for name in call.wrong}
    # With padding, a misplaced element may have gone into it.
    whole = [c for c in failing if c.is_ordinary and f"padding of {name}" not in c.comparisons]
    compared = [c.comparisons[name] for c in whole if np.sum(c.wrong.get(name, 0)) >= 32]
    # For codes of up to 16 bits, the stable sort takes linear time.
    both = ([np.sort(a, None, kind="stable") for a in (c.actual, c.expected)] for c in compared)
    if others or not compared or not all(np.array_equal(got, wanted) for got, wanted in both):
        return None
    text = "hold the right values in the wrong places, in no layout that bitparity knows"
    return Finding("unknown-layout", f"the {name} {text}")


def _scale_offset(failing: Sequence[_Leftover]) -> Finding | None:
    if any(call.wrong.keys() - {"padding of scales"} != {"scales"} for call in failing):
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
        in_range = (np.minimum(shifted, scales.expected) > 0) & (shifted < scales.format.max_code)
        if (call.wrong["scales"] & (scales.actual != shifted) & in_range).any():
            return None
    text = "as when an exponent offset is applied twice or left out"
    return Finding("scale-offset", f"every scale code is off by {offset:+d}, {text}")


def _amax_position(failing: Sequence[_Leftover]) -> Finding | None:
    """Whether the largest value of every wrong block stands at one of a few positions."""
    positions, ordinary_blocks, size = set(), 0, 1
    for call in failing:
        if set(call.wrong) != {"scales"} or not (blocks := blocks_of(call.contract, call.shape)):
            return None
        wrong = blocks.split(call.values)[call.wrong["scales"].ravel()]
        positions |= set(np.abs(wrong.astype(np.float64)).argmax(axis=1).tolist())
        ordinary_blocks, size = ordinary_blocks + len(wrong) * call.is_ordinary, blocks.size
    count, first, last = len(positions), min(positions), max(positions)
    if math.log(math.comb(size, count)) + ordinary_blocks * math.log(count / size) > LOG_CHANCE:
        return None
    is_a_run = count == last - first + 1 > 2
    listed = f"{first} to {last}" if is_a_run else ", ".join(map(str, sorted(positions)))
    return Finding("partial-amax", f"amax overlooks position {listed} of each block")


def _is_in_classes(call: _Leftover) -> bool:
    every = range(len(call.classes))
    return bool(every) and all(call.in_classes(every, n)[m].all() for n, m in call.wrong.items())


def _in_value_classes(calls: Sequence[_Leftover], failing: Sequence[_Leftover]) -> list[Finding]:
    """The fewest classes that hold every mismatch, and of those the smallest."""
    classes = failing[0].classes
    every = range(len(classes))
    # Each mismatch as a bit set of the classes that it is in, and whether it is the check's own.
    memberships = set()
    for call in failing:
        for output, wrong in call.wrong.items():
            bits = sum(call.in_classes([i], output)[wrong].astype(np.uint32) << i for i in every)
            memberships |= {(each, call.call.own) for each in np.unique(bits).tolist()}
    sizes = [sum(np.count_nonzero(call.classes[i].members) for call in calls) for i in every]
    # Enough common classes would hold anything, so only rare ones may be many.
    ordinary = [call.classes for call in calls if call.is_ordinary and all(call.shape)]
    rare = [i for i in every if all(each[i].members.mean() < _RARE for each in ordinary)]
    for count in range(1, _MOST_CLASSES + 1):
        choices = combinations(every if count <= 2 else rare, count)
        covers = (c for c in choices if all(any(b >> i & 1 for i in c) for b, _ in memberships))
        if chosen := min(covers, key=lambda each: sum(sizes[i] for i in each), default=()):
            needed = (i for i in chosen if any(own and bits >> i & 1 for bits, own in memberships))
            findings = [Finding(classes[i].id, classes[i].text) for i in needed]
            return findings if _beats_chance(chosen, calls) else []
    return []


def _beats_chance(chosen: Sequence[int], calls: Sequence[_Leftover]) -> bool:
    """Whether these classes are so narrow that holding every mismatch means something."""
    log_chance = 0.0
    for output in {name for call in calls for name in call.wrong}:
        masks = {c: c.in_classes(chosen, output) for c in calls if output in c.comparisons}
        if any(c.is_ordinary and m.size >= 256 and m.mean() > _BROAD for c, m in masks.items()):
            return False
        share = sum(map(np.count_nonzero, masks.values())) / sum(m.size for m in masks.values())
        log_chance += math.log(share) * sum(np.count_nonzero(c.wrong.get(output, 0)) for c in calls)
    return log_chance < LOG_CHANCE
