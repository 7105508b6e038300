"""Naming mismatches that no suspect reproduces, by what they all have in common.

A pattern counts only if it holds every such mismatch, and chance could not have put them there.
"""

import math
from collections.abc import Sequence
from dataclasses import replace
from itertools import combinations

import numpy as np

from bitparity.conformance.core.suspect import blocks_of, own_pattern
from bitparity.conformance.diagnosis.depth import miscounted_depth
from bitparity.conformance.diagnosis.evidence import LOG_CHANCE, Finding
from bitparity.conformance.diagnosis.excerpts import excerpt_around
from bitparity.conformance.diagnosis.leftovers import Leftover
from bitparity.conformance.diagnosis.permutations import misplaced
from bitparity.conformance.diagnosis.places import find_place
from bitparity.conformance.diagnosis.relations import find_relation
from bitparity.conformance.diagnosis.search import Theory

_NEARLY_ALL = 0.9
_BROAD, _RARE = 0.6, 1e-3
_MOST_CLASSES = 5


@np.errstate(all="ignore")
def find_patterns(theory: Theory, calls: Sequence[Leftover]) -> list[Finding]:
    """The findings that hold the check's own mismatches; nothing unless all mismatches are held."""
    if own := own_pattern(theory.contract, [call.probe for call in calls]):
        return [Finding(*own)]
    failing = [call for call in calls if call.wrong]
    finite = [each for call in failing if (each := call.in_finite_blocks()).wrong]
    for find in (misplaced, _scale_offset, _amax_position, miscounted_depth):
        if finite and (finding := find(finite)):
            return [finding]
    relation = find_relation(calls)
    where = _in_one_place(calls, failing) or _on_some_values(theory, calls, failing)
    if where and relation:
        *first, last = where
        return [*first, replace(last, text=f"{last.text}; there {relation.text}")]
    return where or ([relation] if relation and relation.is_whole else [])


def is_one_patch(calls: Sequence[Leftover]) -> bool:
    """Whether the mismatches fill a part of some rows and of some columns, and lie nowhere else."""
    places = _in_one_place(calls, [call for call in calls if call.wrong])
    return any(p.id == "one-patch" and "rows" in p.text and "columns" in p.text for p in places)


def _in_one_place(calls: Sequence[Leftover], failing: Sequence[Leftover]) -> list[Finding]:
    located = [spots for call in failing if (spots := call.spots())]
    if len(located) < len(failing):
        return []
    shapes = [call.shape for call in calls if call.is_ordinary]
    place = find_place(located, shapes, calls[0].contract.signature.experts)
    return [place] if place else []


def _on_some_values(
    theory: Theory, calls: Sequence[Leftover], failing: Sequence[Leftover]
) -> list[Finding]:
    # The classes of a large call cost much, and a small one often shows that they would not do.
    by_size = sorted(failing, key=lambda call: math.prod(call.shape))
    plain = (call for call in by_size if call.is_ordinary)
    if any(m.size >= 256 and m.mean() > _BROAD for call in plain for m in call.wrong.values()):
        return []
    for call in failing:
        part = excerpt_around(call.contract, call.call, call.wrong)
        # Under another scale than the whole's, other values would be ties or overflow.
        is_alike = part and not (part.left_out and blocks_of(call.contract, call.shape))
        if part and is_alike and not _is_in_classes(Leftover.of(theory, part)):
            return []
    return _in_value_classes(calls, failing) if all(map(_is_in_classes, by_size)) else []


def _scale_offset(failing: Sequence[Leftover]) -> Finding | None:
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
    return Finding("scale-offset", f"every scale code is off by {offset:+d}, {text}", is_whole=True)


def _amax_position(failing: Sequence[Leftover]) -> Finding | None:
    """Whether the largest value of every wrong block stands at one of a few positions."""
    positions, ordinary_blocks, size = set(), 0, 1
    for call in failing:
        if set(call.wrong) != {"scales"} or not (blocks := blocks_of(call.contract, call.shape)):
            return None
        wrong = blocks.split(call.values)[call.wrong["scales"].ravel()]
        positions |= set(np.abs(wrong.astype(np.float64)).argmax(axis=1).tolist())
        ordinary_blocks += len(wrong) * call.is_ordinary
        size = max(size, blocks.size)
    count, first, last = len(positions), min(positions), max(positions)
    if math.log(math.comb(size, count)) + ordinary_blocks * math.log(count / size) > LOG_CHANCE:
        return None
    is_a_run = count == last - first + 1 > 2
    listed = f"{first} to {last}" if is_a_run else ", ".join(map(str, sorted(positions)))
    text = f"amax overlooks position {listed} of each block"
    return Finding("partial-amax", text, is_whole=True)


def _is_in_classes(call: Leftover) -> bool:
    every = range(len(call.classes))
    return bool(every) and all(call.in_classes(every, n)[m].all() for n, m in call.wrong.items())


def _in_value_classes(calls: Sequence[Leftover], failing: Sequence[Leftover]) -> list[Finding]:
    """The fewest classes that hold every mismatch, and of those the smallest."""
    classes = failing[0].classes
    every = range(len(classes))
    # Each mismatch as a bit set of the classes that it is in, and whether it is the check's own.
    memberships = set()
    for call in failing:
        for output, wrong in call.wrong.items():
            at = np.flatnonzero(wrong)
            bits = sum(call.in_classes([i], output).take(at).astype(np.uint32) << i for i in every)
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


def _beats_chance(chosen: Sequence[int], calls: Sequence[Leftover]) -> bool:
    """Whether these classes are so narrow that holding every mismatch means something."""
    log_chance = 0.0
    for output in {name for call in calls for name in call.wrong}:
        masks = {c: c.in_classes(chosen, output) for c in calls if output in c.comparisons}
        if any(c.is_ordinary and m.size >= 256 and m.mean() > _BROAD for c, m in masks.items()):
            return False
        share = sum(map(np.count_nonzero, masks.values())) / sum(m.size for m in masks.values())
        log_chance += math.log(share) * sum(np.count_nonzero(c.wrong.get(output, 0)) for c in calls)
    return log_chance < LOG_CHANCE
