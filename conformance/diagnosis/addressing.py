"""The index arithmetic of a kernel that only moves elements, even if it overwrites some.

A few calls spell each element's number in codes, which shows where every survivor came from. The
layout's offset is a sum of terms, one for each digit of the row and the column. The kernel's
offsets are then fitted with one term changed, or with other strides.
"""

import math
from collections.abc import Iterator, Sequence
from itertools import product
from typing import NamedTuple

import numpy as np

from bitparity.conformance.calling.examination import Examination
from bitparity.conformance.core.plan import Case
from bitparity.conformance.diagnosis.evidence import Finding, observe_all
from bitparity.conformance.diagnosis.leftovers import Leftover
from bitparity.reference.base.arrays import Array, Shape
from bitparity.reference.layouts.record import Layout

_LEAST_ELEMENTS, _MOST_ELEMENTS, _MOST_CODES = 64, 1 << 17, 255
_POWERS = [2**power for power in range(10)]
_NAMES = ("row", "col")


class _Term(NamedTuple):
    """`(index + shift) // weight % size * stride`. The index wraps around at `length`."""

    axis: int
    length: int
    weight: int
    size: int | None
    stride: int
    shift: int = 0

    def digit(self, places: Array) -> Array:
        digit = (places[self.axis] + self.shift) % self.length // self.weight
        return np.asarray(digit % self.size if self.size else digit)

    def __str__(self) -> str:
        text = _NAMES[self.axis]
        text = (
            f"({text} {'+' if self.shift > 0 else '-'} 1) % {self.length}" if self.shift else text
        )
        text += f" // {self.weight}" * (self.weight > 1) + f" % {self.size}" * bool(self.size)
        return text + f" * {self.stride}" * (self.stride != 1)


class _Moves(NamedTuple):
    """Elements at `places` [2, count] of the array met the buffer at `offsets`."""

    places: Array
    offsets: Array
    shape: Shape
    buffer_size: int

    def residual(self, terms: Sequence[_Term]) -> Array:
        return np.asarray((self.offsets - _offsets(terms, self.places)) % self.buffer_size)

    def signed(self, offset: int) -> int:
        return (int(offset) + self.buffer_size // 2) % self.buffer_size - self.buffer_size // 2


def _offsets(terms: Sequence[_Term], places: Array) -> Array:
    return sum((each.digit(places) * each.stride for each in terms), 0 * places[0])


def _terms_of(layout: Layout, shape: Shape) -> list[_Term]:
    sizes, stride, terms = layout.digit_sizes(shape), 1, []
    for name in reversed(layout.memory_order):
        digit = layout.digits[name]
        length = layout.padded(shape)[digit.axis]
        terms.append(_Term(digit.axis, length, digit.weight, digit.size, stride))
        stride *= sizes[name]
    return terms[::-1]


def misaddressed(examination: Examination, calls: Sequence[Leftover]) -> Finding | None:
    signature = calls[0].contract.signature
    if len(signature.logical) > 1 or len(signature.outputs) > 1 or signature.experts:
        return None
    source, target = signature.logical[0], signature.outputs[0]
    layout = target.layout or source.layout
    failing = [call for call in calls if call.is_ordinary and target.name in call.wrong]
    failing = [c for c in failing if _LEAST_ELEMENTS <= c.values.size <= _MOST_ELEMENTS]
    if not (layout and failing and source.format == target.format):
        return None

    def shows(call: Leftover) -> tuple[bool, int, int]:
        """Without padding no element is lost from sight, and every digit should vary."""
        shape = call.values.shape
        varying = sum(size > 1 for size in layout.digit_sizes(shape).values())
        return layout.padded(shape) == shape, varying, call.values.size

    call = max(failing, key=shows)
    if (sources := _sources(examination, call, target.name)) is None:
        return None
    shape, terms = call.values.shape, _terms_of(layout, call.values.shape)
    here, there = np.argwhere(sources >= 0).T, np.stack(np.divmod(sources[sources >= 0], shape[1]))
    places, met = (there, here) if target.layout else (here, there)
    moves = _Moves(places, _offsets(terms, met), shape, math.prod(layout.padded(shape)))
    if not moves.residual(terms).any():
        return None
    verb, lies = ("stores", "lies at") if target.layout else ("reads", "is read from")
    text = f"it {verb} elements at the wrong offsets"
    if target.layout and (lost := call.values.size - len(np.unique(sources[sources >= 0]))):
        text += f", so that {lost:,} of {call.values.size:,} are lost"
    fitting = (each for each in _formulas(terms, moves) if _reaches_no_others(each, moves))
    how = _fitted_text(terms, next(fitting, None), moves, lies)
    return Finding("unknown-layout", f"{text}: in shape {list(shape)}, {how}", is_whole=True)


def _sources(examination: Examination, call: Leftover, output: str) -> Array | None:
    """For each place of the output, the number of the element that came there, or -1."""
    (name, values), seen = *call.inputs.items(), call.comparisons[output].actual
    codes = np.unique(values[values != 0])[:_MOST_CODES]
    if len(codes) < 2 or seen.shape != values.shape:
        return None
    numbers, sources = np.arange(values.size).reshape(values.shape), np.zeros(seen.shape, np.int64)
    is_found = np.ones(seen.shape, bool)
    for weight in (len(codes) ** n for n in range(math.ceil(math.log(values.size, len(codes))))):
        spelt = Case("numbered elements", {name: codes[numbers // weight % len(codes)]})
        if not (answers := observe_all(examination, [spelt])):
            return None
        got = next(each.actual for each in answers[0].comparisons if each.output == output)
        digits = np.searchsorted(codes, got).clip(max=len(codes) - 1)
        is_found &= codes[digits] == got
        sources += weight * digits
    # The failing call must bear the map out, and all other places must be blank.
    is_found &= (sources < values.size) & (values.take(sources, mode="clip") == seen)
    is_a_move = is_found.any() and len(np.unique(seen[~is_found])) <= 1
    return np.where(is_found, sources, -1) if is_a_move else None


def _formulas(terms: list[_Term], moves: _Moves) -> Iterator[list[_Term]]:
    """Those that give every observed offset but for a constant, the least changed first."""

    def fits(candidate: list[_Term]) -> bool:
        return bool(np.ptp(moves.residual(candidate)) == 0)

    candidates = [terms]
    for at, own in enumerate(terms):
        others = terms[:at] + terms[at + 1 :]
        # A term sees only one axis, so one element for each index along it will do.
        _, few, same = np.unique(moves.places[own.axis], return_index=True, return_inverse=True)
        if np.array_equal((rest := moves.residual(others))[few][same], rest):
            sample = moves._replace(places=moves.places[:, few], offsets=moves.offsets[few])
            for term in _variants(own):
                for each in (term, _measured(term, others, sample)):
                    if np.ptp(sample.residual([*others, each])) == 0:
                        candidates.append([*terms[:at], each, *terms[at + 1 :]])
    candidates.sort(key=lambda each: _distance(terms, each))
    candidates.append([term._replace(stride=_stride(term, moves)) for term in terms])
    return filter(fits, candidates)


def _variants(own: _Term) -> Iterator[_Term]:
    def near(number: int | None) -> list[int]:
        return [n for n in ((number - 1, number + 1) if number else ()) if n]

    weights, sizes = [own.weight, *near(own.weight)], [own.size, None, *near(own.size)]
    yield from (own._replace(shift=shift) for shift in (1, -1))
    for weight, size in product(weights + _POWERS, sizes + _POWERS[1:]):
        if weight < own.length and (size == own.size or weight * (size or 0) < own.length):
            yield own._replace(weight=weight, size=size)


def _measured(term: _Term, others: list[_Term], moves: _Moves) -> _Term:
    """With the stride between two neighbouring values of its digit."""
    rest = dict(
        zip(term.digit(moves.places).tolist(), moves.residual(others).tolist(), strict=True)
    )
    steps = (rest[at + 1] - rest[at] for at in rest if at + 1 in rest)
    return term._replace(stride=moves.signed(next(steps, 0)))


def _strides(term: _Term, moves: _Moves) -> Array:
    """From each element to the one whose digit is higher by one, where both were seen."""
    found = np.full(moves.shape, -1)
    found[tuple(moves.places)] = moves.offsets
    further = moves.places + term.weight * (np.arange(2) == term.axis)[:, None]
    is_next = term.digit(further) == term.digit(moves.places) + 1
    is_next &= further[term.axis] < moves.shape[term.axis]
    offsets = found[tuple(further[:, is_next])]
    return np.unique((offsets - moves.offsets[is_next])[offsets >= 0] % moves.buffer_size)


def _stride(term: _Term, moves: _Moves) -> int:
    """If no two neighbours survive, one has overwritten the other."""
    strides = _strides(term, moves)
    return moves.signed(strides[0]) if strides.size else term.stride * (term.length <= term.weight)


def _distance(own: list[_Term], other: list[_Term]) -> int:
    return sum(
        a != b for one, two in zip(own, other, strict=True) for a, b in zip(one, two, strict=True)
    )


def _reaches_no_others(terms: list[_Term], moves: _Moves) -> bool:
    """What the lost elements show: each went to an offset at which another was found."""
    every = _offsets(terms, np.indices(moves.shape).reshape(2, -1)) + moves.residual(terms)[0]
    has_padding = moves.buffer_size > math.prod(moves.shape)
    return has_padding or bool(np.isin(every % moves.buffer_size, moves.offsets).all())


def _fitted_text(own: list[_Term], fitted: list[_Term] | None, moves: _Moves, lies: str) -> str:
    if fitted is None:
        first = int(np.flatnonzero(moves.residual(own))[0])
        due = _offsets(own, moves.places)[first]
        wrong = (t for t in own if (_strides(t, moves) != t.stride % moves.buffer_size).any())
        digits = " and ".join(f"`{term}`" for term in wrong)
        return (
            f"element {moves.places[:, first].tolist()} {lies} offset {moves.offsets[first]} in "
            f"place of {due}" + f", and it does not follow the layout's {digits}" * bool(digits)
        )
    changes = [
        f"`{new}` in place of `{old}`" if new.stride else f"no `{old}`"
        for old, new in zip(own, fitted, strict=True)
        if old != new
    ]
    constant = moves.signed(moves.residual(fitted)[0])
    changes += [f"{constant} added"] * bool(constant)
    parts = [str(each) for each in fitted if each.stride and each.weight < each.length]
    formula = " + ".join([*parts, *[str(constant)] * bool(constant)]) or "0"
    offsets = _offsets(fitted, np.indices(moves.shape).reshape(2, -1)) + constant
    if offsets.min() < 0 or offsets.max() >= moves.buffer_size:
        formula = f"({formula}) % {moves.buffer_size}"
    return f"the offset has {' and '.join(changes)}, so element [row, col] {lies} offset {formula}"
