"""A faulty encoder: the code follows from the value that is cast, and is wrong in some ranges.

FP4 and FP6 are mostly encoded by hand, with thresholds or bit tricks that no suspect can list.
"""

from collections.abc import Sequence

import numpy as np

from bitparity.conformance.core.suspect import before_cast
from bitparity.conformance.diagnosis.evidence import Finding
from bitparity.conformance.diagnosis.leftovers import Leftover
from bitparity.conformance.judging.solving import numbers_of
from bitparity.reference.base.arrays import Array
from bitparity.reference.base.counting import counted
from bitparity.reference.formats.casts import encode
from bitparity.reference.formats.table import FORMATS, Format

_MOST_ELEMENTS = 1 << 19
# Any few mismatches lie in as few ranges, so a range has to stand for many.
_MISMATCHES_FOR_A_RANGE, _LEAST_MISMATCHES = 8, 64
_RANGES_SHOWN = 3


@np.errstate(all="ignore")
def miscast(calls: Sequence[Leftover]) -> Finding | None:
    """Whether the mismatches fill whole ranges of the value that is cast, with one code in each."""
    failing = [call for call in calls if call.wrong]
    if any(set(c.wrong) != {"codes"} or c.wrong["codes"].size > _MOST_ELEMENTS for c in failing):
        return None
    parts = [_elements(call) for call in calls]
    if any(part is None for part, call in zip(parts, calls, strict=True) if call.wrong):
        return None
    values, wrong, expected, actual = map(np.concatenate, zip(*filter(None, parts), strict=True))
    if np.isnan(values[wrong]).any():
        return None
    # -0 is a value of its own, and comes just before +0.
    order = np.lexsort((~np.signbit(values), values))
    values, wrong, expected, actual = (each[order] for each in (values, wrong, expected, actual))
    given = np.where(wrong, actual.astype(np.int64), np.iinfo(np.int64).min)
    changes = given[1:] != given[:-1]
    is_same_value = (values[1:] == values[:-1]) & ~np.diff(np.signbit(values))
    if (changes & is_same_value).any():
        return None
    starts = np.flatnonzero(np.append(True, changes | (expected[1:] != expected[:-1])))
    ranges = [(a, b) for a, b in zip(starts, [*starts[1:], len(values)], strict=True) if wrong[a]]
    if wrong.sum() < max(_LEAST_MISMATCHES, _MISMATCHES_FOR_A_RANGE * len(ranges)):
        return None
    format = failing[0].comparisons["codes"].format
    if other := _other_format(format, values[wrong], actual[wrong]):
        text = f"the values are encoded as {other.name}, not as {format.name}"
        return Finding("wrong-encoding", text, is_whole=True)
    largest = sorted(ranges, key=lambda each: (values[each[0]] < 0, each[0] - each[1]))
    shown = [
        _spelt(format, values[a], values[b - 1], expected[a], actual[a])
        for a, b in sorted(largest[:_RANGES_SHOWN])
    ]
    if rest := len(ranges) - len(shown):
        shown.append(f"and {counted(rest, 'more range is', 'more ranges are')} wrong")
    text = f"the step from a value to its {format.name} code is wrong, wherever the value lies"
    return Finding("wrong-encoding", f"{text}: {'; '.join(shown)}", is_whole=True)


def _elements(call: Leftover) -> tuple[Array, ...] | None:
    """The values that are cast, which of their codes are wrong, and both codes."""
    codes = call.comparisons.get("codes")
    if codes is None or codes.wrong.size > _MOST_ELEMENTS or codes.format.bits > 8:
        return None
    values = before_cast(call.contract, call.inputs)
    if values is None or values.shape != codes.wrong.shape:
        return None
    wrong = call.wrong.get("codes", np.zeros(values.shape, bool))
    # Where several codes pass, as under a NaN scale, a match says nothing of the encoder.
    is_telling = wrong | (codes.actual == codes.expected)
    return tuple(x[is_telling] for x in (values.astype(float), wrong, codes.expected, codes.actual))


def _other_format(format: Format, values: Array, codes: Array) -> Format | None:
    alike = (f for f in FORMATS.values() if (f.kind, f.bits) == ("float", format.bits))
    return next((f for f in alike if (encode(values, f, overflow="saturate") == codes).all()), None)


def _spelt(format: Format, first: float, last: float, expected: Array, actual: Array) -> str:
    due, got = (numbers_of(format, np.asarray(code)) for code in (expected, actual))
    where = f"{first:.4g} becomes" if first == last else f"{first:.4g} to {last:.4g} become"
    return f"{where} {got:g}, not {due:g}"
