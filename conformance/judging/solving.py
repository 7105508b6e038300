"""Reading a constant from a kernel's outputs, by bisection.

Between the reference's constant and the kernel's, each wrong output errs to the same side as before
and each right one stays right. Beyond the kernel's, none errs as before. A value that shows both
signs at once rules the constant out, which mostly takes only a few tries.
"""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cache, partial
from typing import NamedTuple

import numpy as np

from bitparity.conformance.core.allowed import Observed
from bitparity.conformance.core.codes import values_of
from bitparity.conformance.core.storage import WrongSignature
from bitparity.conformance.core.suspect import Clues, Probe, Suspect
from bitparity.conformance.judging.effort import affordable, cost_of_judging, spend
from bitparity.conformance.judging.judge import Comparison
from bitparity.reference.base.arrays import Array
from bitparity.reference.base.errors import InputError
from bitparity.reference.formats.table import Format

# Where the search starts for a constant that the reference lacks, such as a floor or a limit.
TINY, HUGE = 2.0**-140, 2.0**127

_STRIDES = (1 + 2.0**-6, 2.5, 2.0**8, 2.0**24, 2.0**270)
_MOST_ELEMENTS = 1 << 19
_FINEST, _NUDGE = 2.0**-26, 2.0**-21
# The share of the wrong outputs that may stay wrong: near-ties, or those of a second fault.
_SLACK = 1 / 8
# Any one output fits some constant. So few count only if they fix it tightly, at a round number.
_ENOUGH_OUTPUTS, _REPEATS_FOR_ONE, _ROUND_DIGITS = 4, 8, 3


class Solved(NamedTuple):
    """`spelt` is the number as a formula. `words` is that with how sure it is, as "about 1.7"."""

    value: float
    spelt: str
    words: str
    digits: int = 1


class Unknown(NamedTuple):
    """A suspect for each value of a positive constant. At `start` it changes nothing."""

    start: float
    suspect: Callable[[Solved], Suspect]


def solved_suspects(clues: Clues, unknowns: Iterable[Unknown]) -> Iterator[Suspect]:
    """From the first stage that goes wrong in each probe. Round numbers go before like ones."""
    by_aspect: dict[str, list[tuple[int, Suspect]]] = {}
    probes = [each for each in clues.probes if each.case.main.size <= _MOST_ELEMENTS]
    evidence = distinct_errors(each for probe in probes for each in probe.comparisons)
    for unknown in affordable(unknowns) if probes else ():
        # One probe rules most of them out.
        for chosen in (probes[:1], probes)[: len(probes)]:
            solved = solve(partial(_errors, unknown, chosen), unknown.start, evidence)
            if not solved:
                break
        else:
            assert solved
            suspect = unknown.suspect(solved)
            by_aspect.setdefault(suspect.aspect, []).append((solved.digits, suspect))
    for found in by_aspect.values():
        yield from (suspect for _, suspect in sorted(found, key=lambda each: each[0]))


@np.errstate(all="ignore")
def _errors(unknown: Unknown, probes: Sequence[Probe], value: float) -> Array:
    parts = []
    for case, outputs, comparisons in probes:
        first = next(each for each in comparisons if each.mismatches)
        codes = {each.output: each.actual for each in comparisons if each.output in outputs}
        # An output that is compared only through views is passed on as it came.
        codes = dict(outputs) | codes
        try:
            suspect = unknown.suspect(Solved(value, repr(value), ""))
            spend(cost_of_judging(suspect.contract, case.inputs, comparisons))
            stages = suspect.contract.allowed(suspect.prepare(case.inputs), Observed(codes))
            allowed = next(each for each in stages if (each.label or each.output) == first.output)
        except (InputError, WrongSignature, StopIteration):
            parts.append(np.full(first.wrong.size, 3, np.int8))
            continue
        side = np.zeros(first.wrong.size, np.int8)
        at = np.flatnonzero(allowed.rejects(first.actual))
        got, due = (
            numbers_of(first.format, c.reshape(-1)[at]) for c in (first.actual, allowed.expected)
        )
        # The two zeros differ, but to neither side.
        side[at] = np.where(got == due, 2, sides(got, due, due))
        parts.append(side)
    return np.concatenate(parts)


def numbers_of(format: Format, codes: Array) -> Array:
    with np.errstate(invalid="ignore"):
        return np.asarray(
            codes if format.bits > 8 and format.kind == "integer" else values_of(format, codes),
            np.float64,
        )


def sides(actual: Array, low: Array, high: Array) -> Array:
    """-1 below the range, 1 above it and 0 within. 2 where just one of the two is NaN."""
    side = (actual > high).astype(np.int8) - (actual < low)
    return np.where(np.isnan(actual) != np.isnan(low), np.int8(2), side)


def distinct_errors(comparisons: Iterable[Comparison]) -> int:
    """Up to a few hundred. The same wrong code in place of the same right one counts for little."""
    pairs = [
        list(zip(c.actual[c.wrong][:256], c.expected[c.wrong], strict=False)) for c in comparisons
    ]
    return sum(len(set(each)) + len(each) // _REPEATS_FOR_ONE for each in pairs)


def solve(errors: Callable[[float], Array], start: float, evidence: int) -> Solved | None:
    """The simplest positive number that clears `errors`, which gives the `sides` of each output.

    `evidence` is the number of `distinct_errors`.
    """
    before = errors(start)
    was_wrong = before != 0
    count = int(np.count_nonzero(was_wrong))

    @cache
    def tally(value: float) -> tuple[int, int]:
        """How many outputs err as before, and how many in another way."""
        now = errors(value)
        short = int(np.count_nonzero(was_wrong & (now == before)))
        return short, int(np.count_nonzero(now)) - short

    def leaves_at_most(most: int, value: float) -> bool:
        return sum(tally(value)) <= most

    for direction in (1, -1) if count else ():
        best = min(_tried(tally, start, direction, count), key=lambda v: sum(tally(v)), default=0)
        if best and (left := sum(tally(best))) <= _SLACK * count:
            # The best value may have been fitted to a near-tie or two.
            most = 2 * left + (count > 200)
            return _simplest(best, start, evidence, partial(leaves_at_most, most))
    return None


def _tried(
    tally: Callable[[float], tuple[int, int]], start: float, direction: int, count: int
) -> Iterator[float]:
    """Strides outward until it has gone too far, and then halves what lies between."""
    near, far, strides = start, None, iter(_STRIDES)
    many = max(2 * _SLACK * count, 1)
    while True:
        if far is None:
            value = min(max(start * next(strides, 0) ** direction, TINY), HUGE)
        else:
            value = _between(near, far)
        if abs(value / near - 1) < _FINEST:
            return
        yield value
        short, beyond = tally(value)
        is_beyond = beyond >= short or beyond > many
        near, far = (near, value) if is_beyond else (value, far)
        # Far from the answer, an output may well turn back, as one of SiLU does.
        is_mixed = min(short, beyond) > many and far and 0.8 < far / near < 1.25
        if is_mixed or not short + beyond:
            return
        if far is None and value in (TINY, HUGE):
            return


def _between(one: float, other: float) -> float:
    """A round number near the middle, since that is likeliest to end the search."""
    middle, reach = math.sqrt(one * other), abs(math.log(other / one)) / 4
    numbers = (each[0] for each in _spellings(middle))
    return next((each for each in numbers if abs(math.log(each / middle)) < reach), middle)


def _simplest(
    value: float, start: float, evidence: int, fits: Callable[[float], bool]
) -> Solved | None:
    if fits(start * (1 + math.copysign(_NUDGE, value - start))):
        # Then it is ties that go the other way, whatever the constant.
        return None
    number, spelt, digits = next(
        (each for each in _spellings(value) if each[0] != start and fits(each[0])),
        (value, spelling(value), 9),
    )
    step = 10.0 ** -max(digits, _ROUND_DIGITS)
    is_loose = fits(number * (1 + step)) or fits(number * (1 - step))
    if (is_loose or digits > _ROUND_DIGITS) and evidence < _ENOUGH_OUTPUTS:
        return None
    if is_loose and (fits(number / 16) or fits(number * 16)):
        # Then the outputs show only that some constant differs, and not that one was added.
        words = f"{spelt} or {'less' if fits(number / 16) else 'more'}"
        return None if start in (TINY, HUGE) else Solved(number, spelt, words, digits)
    return Solved(number, spelt, f"about {spelt}" if is_loose else spelt, digits)


def _spellings(value: float) -> Iterator[tuple[float, str, int]]:
    """Numbers near it, from the fewest digits on."""
    yield (ten := 10.0 ** round(math.log10(value))), spelling(ten), 1
    for digits in range(1, 9):
        yield (number := float(f"{value:.{digits}g}")), spelling(number), digits
        if digits == 1:
            power = round(math.log2(value))
            yield 2.0**power, spelling(2.0**power), 1
        if digits == _ROUND_DIGITS and 1e-6 < value < 0.4:
            yield 1 / round(1 / value), f"1/{round(1 / value)}", digits


def spelling(number: float) -> str:
    """As a formula, and without the "+" that joins causes."""
    mantissa, exponent = math.frexp(abs(number := float(number)))
    if mantissa == 0.5 and not -3 < exponent < 18:
        return f"{'-' * (number < 0)}2**{exponent - 1}"
    digits, _, power = np.format_float_scientific(np.float32(number), trim="-").partition("e")
    if not power or (-2 if digits == "1" else -3) < int(power) < 6:
        return np.format_float_positional(np.float32(number), trim="-")
    return f"{digits}e{int(power)}"
