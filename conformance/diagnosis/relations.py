"""What the wrong outputs are, in terms of the right ones: zero, clamped, inverted, scaled."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import NamedTuple

import ml_dtypes
import numpy as np

from bitparity.conformance.diagnosis.evidence import Finding
from bitparity.conformance.diagnosis.leftovers import Leftover
from bitparity.conformance.judging.solving import numbers_of, spelling
from bitparity.reference.base.arrays import FLOAT_DTYPES, Array
from bitparity.reference.formats.table import Format

_SAMPLE = 1 << 12
# A gain or a limit is fitted to the outputs, so it takes more than a few different ones.
_ENOUGH_VALUES = 4
# The share of crafted outputs that may depart from a relation, which overflow and NaN disturb.
_STRAYS = 1 / 16


class Pairs(NamedTuple):
    """A sample of one output's elements."""

    expected: Array
    actual: Array
    is_ordinary: Array

    @staticmethod
    def of(calls: Sequence[Leftover], output: str, wrong: bool = True) -> "Pairs":
        parts = [(np.zeros(0), np.zeros(0), np.zeros(0, bool))]
        for call in (call for call in calls if output in call.comparisons):
            each = call.comparisons[output]
            mask = call.wrong.get(output, np.zeros((), bool)) if wrong else ~each.wrong
            if not wrong and each.wrong.size > _SAMPLE << 5:
                continue
            at = np.flatnonzero(mask)
            at = at[:: len(at) // _SAMPLE + 1 | 1]
            expected, actual = (
                numbers_of(each.format, c.reshape(-1)[at]) for c in (each.expected, each.actual)
            )
            parts.append((expected, actual, np.full(len(at), call.is_ordinary)))
        return Pairs(*map(np.concatenate, zip(*parts, strict=True)))


class _Relation(NamedTuple):
    """`gives` the kernel's value from the right one, to within a share `error` of it."""

    id: str
    text: str
    gives: Callable[[Array], Array]
    error: float = 0.0


def subject(output: str) -> str:
    return f"the {output} are" if output.endswith("s") else f"{output} is"


def first_wrong_output(calls: Sequence[Leftover]) -> str:
    """In the order of the judge's stages."""
    names = dict.fromkeys(name for call in calls for name in call.comparisons)
    return next(name for name in names if any(name in call.wrong for call in calls))


@np.errstate(all="ignore")
def find_relation(calls: Sequence[Leftover]) -> Finding | None:
    """One that every mismatch obeys. It is whole if it would change no output that is right."""
    output, *others = {name for call in calls for name in call.wrong}
    if others or "padding" in output:
        return None
    format = next(call.comparisons[output].format for call in calls if output in call.wrong)
    wrong = Pairs.of(calls, output)
    if finding := _in_special_values(wrong, output):
        return finding
    for relation in _relations(wrong, format, output):
        obeys = _obeys(relation, wrong.expected, wrong.actual, format)
        may_stray = (
            relation.error
            and wrong.is_ordinary.any()
            and obeys[wrong.is_ordinary].mean() > 1 - _STRAYS / 8
        )
        if obeys.all() or (may_stray and obeys.mean() > 1 - _STRAYS):
            right = Pairs.of(calls, output, wrong=False)
            spared = ~_obeys(relation, right.actual, right.actual, format)
            is_whole = np.count_nonzero(spared) <= _STRAYS * len(obeys) * bool(relation.error)
            return Finding(relation.id, relation.text, is_whole=bool(is_whole))
    return None


def _in_special_values(wrong: Pairs, output: str) -> Finding | None:
    expected, actual, _ = wrong

    def few(values: Array) -> str:
        distinct = np.unique(values)
        return " or ".join(f"{each:.7g}" for each in distinct) if len(distinct) < 3 else "a number"

    if (
        (expected == 0).all()
        and (actual == 0).all()
        and (np.signbit(expected) != np.signbit(actual)).all()
    ):
        return Finding("zero-sign", f"only the sign of zero differs in {output}", is_whole=True)
    if np.isnan(expected).all() and not np.isnan(actual).any():
        text = f"only NaN differs: {subject(output)} {few(actual)} where NaN is due"
        return Finding("nan-lost", text, is_whole=True)
    if np.isnan(actual).all() and not np.isnan(expected).any():
        text = f"only NaN differs: {subject(output)} NaN where {few(expected)} is due"
        return Finding("nan-made", text, is_whole=not wrong.is_ordinary.any())
    return None


def _obeys(relation: _Relation, expected: Array, actual: Array, format: Format) -> Array:
    due = relation.gives(expected)
    if format.bits <= 8:
        due = np.where(
            np.isfinite(due),
            due.clip(-format.max_value - (format.kind == "integer"), format.max_value),
            due,
        )
    # Both values have been rounded, which among the subnormals is no share of them.
    least = 1.0 if format.kind == "integer" else 2.0 ** (format.emin - format.mantissa_bits)
    radius = relation.error and relation.error * np.abs(due) + (
        least + np.abs(relation.gives(expected + least) - due)
    ) / 2 * (relation.id == "gain")
    return np.asarray(
        (actual == due) | (np.abs(actual - due) <= radius) | (np.isnan(actual) & np.isnan(due))
    )


def _held_in(dtype: str, values: Array) -> Array:
    return values.astype(FLOAT_DTYPES[dtype]).astype(values.dtype)


def _relations(wrong: Pairs, format: Format, output: str) -> Iterator[_Relation]:
    """The likely ones, with their constants fitted."""
    expected, actual, _ = wrong
    it, first, sizes = subject(output), actual[0], np.abs(expected[np.isfinite(expected)])
    if len(np.unique(expected)) < _ENOUGH_VALUES:
        if (actual == first).all():
            yield _Relation("constant", f"{it} {first:.7g}", lambda v: np.full_like(v, first))
        return
    limit, least = abs(first), sizes.max(initial=0)
    if limit:
        text = f"{it} clamped at a magnitude of {spelling(limit)}"
        yield _Relation("clamped", text, lambda v: v.clip(-limit, limit))
    if first > 0:
        text = f"{it} never below {spelling(first)}"
        yield _Relation("floored", text, lambda v: np.maximum(v, first))
    if format.kind == "float" and least <= 2.0**format.emin:
        text = f"{it} flushed to zero among the subnormals"
        yield _Relation("flushed", text, lambda v: v * (np.abs(v) > least))
    yield _Relation("constant", f"{it} {first:.7g}", lambda v: np.full_like(v, first))
    yield _Relation("sign-lost", f"{it} without a sign", np.abs)
    yield _Relation("negated", f"{it} negated", np.negative)
    if format.kind == "integer":
        offset = first - expected[0]
        yield _Relation("offset", f"{it} off by {offset:+g}", lambda v: v + offset)
    for dtype in ("bfloat16", "float16") if format.bits == 32 and format.kind == "float" else ():
        if np.array_equal(actual.astype(FLOAT_DTYPES[dtype]), actual, equal_nan=True):
            step = float(ml_dtypes.finfo(FLOAT_DTYPES[dtype]).eps)
            yield _Relation("coarse", f"{it} held in {dtype}", partial(_held_in, dtype), step)
    error = 2.0**-18 if format.kind != "float" else max(2.0**-format.mantissa_bits, 2.0**-18)
    text = f"{it} inverted: 1 over the right value"
    yield _Relation("inverted", text, np.reciprocal, error)
    large = np.isfinite(actual / expected) & (
        np.abs(expected) >= np.median(sizes if len(sizes) else 0)
    )
    gain = float(np.median((actual / expected)[large])) if large.any() else 1.0
    # Within a few roundings of 1, a gain fits any small error.
    if gain and abs(gain - 1) > 3 * error:
        digits = max(2, min(int(-np.log10(error)), 4), 1 - int(np.log10(abs(gain - 1))))
        text = f"{it} {gain:.{digits}g} times the right value"
        yield _Relation("gain", text, lambda v: v * gain, error)
