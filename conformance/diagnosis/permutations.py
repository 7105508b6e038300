"""The right values in the wrong places, and the index arithmetic that puts them there.

Tiles, interleaves, transposes and XOR swizzles all make each bit of the new index an XOR of bits of
the old one. The Walsh-Hadamard transform of the array then has the same coefficients in another
order, and where those of the single bits turn up gives the whole map. No value need be unique.
"""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import reduce
from itertools import groupby

import numpy as np

from bitparity.conformance.calling.examination import Examination
from bitparity.conformance.core.storage import WrongSignature
from bitparity.conformance.diagnosis.evidence import Finding, observe_all
from bitparity.conformance.diagnosis.leftovers import Leftover
from bitparity.conformance.diagnosis.relations import subject
from bitparity.conformance.judging.judge import Comparison, judge
from bitparity.conformance.judging.solving import numbers_of
from bitparity.reference.base.arrays import Array, Shape, bits_of

_LEAST_MOVED, _MOST_ELEMENTS = 32, 1 << 20
_SHIFTS, _STRETCH = (1, -1, 2, -2), 24


@dataclass(frozen=True)
class Permutation:
    """Bit n of an element's new index is the XOR of the old one's bits in `masks[n]`, and of bit n
    of `flips`. Higher bits stay."""

    masks: tuple[int, ...]
    flips: int

    def places(self, size: int) -> Array:
        old = np.arange(size)
        new = old >> len(self.masks) << len(self.masks)
        for bit, mask in enumerate(self.masks):
            new |= reduce(np.bitwise_xor, (old >> at & 1 for at in _bits_in(mask))) << bit
        return np.asarray(new ^ self.flips)

    def text(self, shape: Shape, as_offset: bool) -> str:
        """Where an element goes, as Python."""
        size, bits, columns = int(np.prod(shape)), len(self.masks), shape[-1].bit_length() - 1
        if size > 1 << bits or len(shape) != 2:
            rest = f" + i // {1 << bits} * {1 << bits}" * (size > 1 << bits)
            within = self._formula(range(bits), {"i": range(bits + 1)})
            return f"element i lies at {f'({within})' if rest else within}{rest}"
        old = {"col": range(columns), "row": range(columns, bits)}
        if as_offset:
            return f"element [row, col] lies at offset {self._formula(range(bits), old)}"
        row, col = (self._formula(old[name], old) for name in ("row", "col"))
        return f"element [row, col] lies at [{row}, {col}]"

    def _formula(self, new: range, old: dict[str, range]) -> str:
        """Bits that move together make one term."""
        moves = sorted(
            (name, bit - at, at)
            for bit in new
            for at in _bits_in(self.masks[bit])
            for name in old
            if at in old[name]
        )
        terms = []
        for (name, by, _), run in groupby(enumerate(moves), lambda m: (*m[1][:2], m[1][2] - m[0])):
            sources = [move[2] for _, move in run]
            low, to = sources[0] - old[name].start, sources[0] + by - new.start
            term = name + f" // {1 << low}" * (low > 0)
            term += f" % {1 << len(sources)}" * (sources[-1] < old[name][-1])
            terms.append((to, term + f" * {1 << to}" * (to > 0)))
        flips = self.flips >> new.start & (1 << len(new)) - 1
        ordered = [term for _, term in sorted(terms, reverse=True)]
        if flips or len(moves) > len(new):
            return " ^ ".join([*ordered, *[str(flips)] * (flips > 0)])
        return " + ".join(ordered) or "0"


def _bits_in(mask: int) -> list[int]:
    return [at for at in range(mask.bit_length()) if mask >> at & 1]


def recover(right: Array, moved: Array) -> Permutation | None:
    """Of two flat arrays of codes."""
    bits = (right.size & -right.size).bit_length() - 1
    if not 0 < right.size == moved.size <= _MOST_ELEMENTS:
        return None
    before, after = (_spectrum(each, bits) for each in (right, moved))
    masks, flips = [], 0
    for bit in range(bits):
        found = np.flatnonzero((before == after[1 << bit]) | (before == -after[1 << bit]))
        if len(found) != 1 or not found[0]:
            return None
        masks.append(int(found[0]))
        flips |= int(before[found[0]] != after[1 << bit]) << bit
    permutation = Permutation(tuple(masks), flips)
    return permutation if np.array_equal(moved[permutation.places(right.size)], right) else None


def _spectrum(codes: Array, bits: int) -> Array:
    """Of a hash of the codes, in integers that wrap."""
    mixed = bits_of(codes).astype(np.uint64) + np.uint64(1)
    for _ in range(2):
        mixed = (mixed ^ mixed >> 29) * np.uint64(0x9E3779B97F4A7C15)
    sums = mixed.view(np.int64).reshape(-1, 1 << bits).sum(axis=0)
    for bit in range(bits):
        low, high = sums.reshape(-1, 2, 1 << bit).swapaxes(0, 1)
        sums = np.stack([low + high, low - high], axis=1).reshape(-1)
    return np.asarray(sums)


def misplaced(failing: Sequence[Leftover]) -> Finding | None:
    name, *others = {name.removeprefix("padding of ") for call in failing for name in call.wrong}
    # With padding, a misplaced element may have gone into it.
    whole = [c for c in failing if c.is_ordinary and f"padding of {name}" not in c.comparisons]
    moved = [
        c
        for c in whole or failing[: len(failing) == 1]
        if np.sum(c.wrong.get(name, 0)) >= _LEAST_MOVED
    ]
    if others or not moved:
        return None
    if shift := _shift(moved, name):
        return shift
    # For codes of up to 16 bits, the stable sort takes linear time.
    compared = [call.comparisons[name] for call in moved]
    both = ([np.sort(a, None, kind="stable") for a in (c.actual, c.expected)] for c in compared)
    is_shuffled = all(np.array_equal(got, wanted) for got, wanted in both)
    if not is_shuffled:
        return None
    # The plainest shape that shows every bit: the largest power of two that is not huge.
    moved.sort(key=lambda call: -((size := call.wrong[name].size) & -size) % (_MOST_ELEMENTS >> 3))
    moved.sort(key=lambda call: not _is_plain(call.wrong[name].shape))
    how = next(filter(None, (_arithmetic(call, name) for call in moved[:3])), None)
    text = f"{subject(name)} right, but in the wrong places"
    ending = f": {how}" if how else ", in no layout that bitparity knows"
    return Finding("unknown-layout", text + ending, is_whole=True)


def _is_plain(shape: Shape) -> bool:
    return len(shape) == 2 and all(n > 1 and n & n - 1 == 0 for n in shape)


def _arithmetic(call: Leftover, name: str) -> str | None:
    each = call.comparisons[name]
    layout = call.contract.signature.port(name).layout
    # Whoever writes a layout thinks in offsets, and not in the places that those would stand for.
    buffer = np.asarray(call.call.observation.outputs[name])
    is_laid_out = bool(layout and layout.name != "row_major" and not layout.bits)
    as_offset = is_laid_out and buffer.flags.c_contiguous and buffer.nbytes == each.actual.nbytes
    stored = buffer.view(each.actual.dtype) if as_offset else each.actual
    found = recover(each.expected.reshape(-1), stored.reshape(-1))
    shape = each.wrong.shape
    return f"in shape {list(shape)}, {found.text(shape, as_offset)}" if found else None


def _shift(calls: Sequence[Leftover], name: str) -> Finding | None:
    """Every row the same as the first, or all moved along. At the edge, anything may come in."""
    compared = [call.comparisons[name] for call in calls]
    for axis, noun in ((-1, "columns"), (-2, "rows")):
        long = [c for c in compared if c.actual.ndim >= -axis and c.actual.shape[axis] >= _STRETCH]
        for by in (None, *_SHIFTS) if long else ():
            if all(_is_shifted(each, axis, by) for each in long):
                if by is None:
                    text = f"all {noun} of {name} repeat the first"
                    return Finding(f"repeated-{noun}", text, is_whole=True)
                text = f"{subject(name)} right, but shifted by {by:+d} along the {noun}"
                return Finding("shifted", text, is_whole=True)
    return None


def _is_shifted(each: Comparison, axis: int, by: int | None) -> bool:
    """In a stretch near the start. A sum need only be close."""
    places = np.arange(max(_SHIFTS), _STRETCH - max(_SHIFTS))
    got = numbers_of(each.format, each.actual.take(places, axis))

    def fits(sources: Array) -> bool:
        due = numbers_of(each.format, each.expected.take(sources, axis))
        slack = 2.0**-7 * (np.abs(due) + np.median(np.abs(due))) if each.open else 0
        return len(np.unique(due)) > 2 and bool((np.abs(got - due) <= slack).all())

    # Where neighbours are that close, the outputs fit unshifted too, and show nothing.
    return fits(0 * places if by is None else places - by) and not fits(places)


def misread(examination: Examination, failing: Sequence[Leftover]) -> Finding | None:
    """The first input is read in another order, which its scales hide until they are all equal."""
    plain = (
        c for c in failing if c.is_ordinary and _is_plain(c.values.shape) and len(c.wrong) == 1
    )
    call = min(plain, key=lambda each: abs(each.values.size - (1 << 15)), default=None)
    if call is None or call.values.size > _MOST_ELEMENTS or len(call.inputs) < 2:
        return None
    (first, *others), (output,), values = call.inputs, call.wrong, call.values
    if call.wrong[output].mean() < 1 / 4:
        return None
    if call.wrong[output].shape != values.shape or not all(call.inputs[n].size for n in others):
        return None
    even = {name: np.full_like(call.inputs[name], call.inputs[name].flat[0]) for name in others}
    for seen in observe_all(examination, [replace(call.call.case, inputs=call.inputs | even)]):
        each = next(each for each in seen.comparisons if each.output == output)
        found = each.mismatches and recover(each.expected.reshape(-1), each.actual.reshape(-1))
        if not found:
            continue
        as_read = np.empty(values.size, values.dtype)
        as_read[found.places(values.size)] = values.reshape(-1)
        inputs = call.inputs | {first: as_read.reshape(values.shape)}
        with suppress(WrongSignature):
            if not any(
                c.mismatches for c in judge(call.contract, inputs, call.call.observation.outputs)
            ):
                how = found.text(values.shape, as_offset=False).replace("lies at", "is taken for")
                text = f"it reads {first} in another order: in shape {list(values.shape)}, {how}"
                return Finding("unknown-layout", text, is_whole=True)
    return None
