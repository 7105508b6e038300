"""How far a wrong code is from the right one: a number line for one, a histogram for all."""

import math
from collections import Counter
from collections.abc import Sequence
from itertools import pairwise

import numpy as np

from bitparity.conformance.core.codes import is_code, is_nan, rank_of
from bitparity.conformance.judging.display import code_line, is_placed_on_grid
from bitparity.conformance.judging.judge import Comparison
from bitparity.reference.base.arrays import Array, Shape
from bitparity.reference.formats.table import Format
from bitparity.reports.model.figures import Bar, Distances, NumberLine, Tick
from bitparity.reports.model.record import Line

_MOST_COUNTED = 1 << 20
# Each bar of the histogram, by the least distance in it.
_BARS = {-math.inf: "≤ -9", -8: "-8 to -3", -2: "-2", -1: "-1", 0: "0"}
_BARS |= {1: "+1", 2: "+2", 3: "+3 to +8", 9: "≥ +9"}


def _steps(format: Format, codes: Array) -> Array:
    """Consecutive integers in the order of the codes' values, even in a format without -0."""
    ranks = rank_of(format, codes)
    return ranks + (ranks < 0) if format.specials == "fnuz" else ranks


def _code_at(format: Format, step: int) -> int | None:
    if format.kind == "table":
        return format.levels[step][0] if 0 <= step < len(format.levels) else None
    negative = format.sign_bit - (format.specials != "fnuz") - step
    code = np.asarray(negative if step < 0 and format.sign_bit else step)
    return int(code) if _is_number(format, code) and _steps(format, code) == step else None


def _is_number(format: Format, codes: Array) -> Array:
    return np.asarray(is_code(format, codes) & ~is_nan(format, codes))


def number_line(comparison: Comparison, index: Shape, lines: Sequence[Line]) -> NumberLine | None:
    """None where a code is NaN or no code at all, and for an index or a count."""
    format = comparison.format
    if format.kind == "integer" and format.bits >= 32:
        return None
    sides = (comparison.actual, comparison.expected, *(comparison.ends or ()))
    codes = np.array([int(side[index]) for side in sides])
    if not _is_number(format, codes).all():
        return None
    actual, *accepted = _steps(format, codes).tolist()
    low, high = min(accepted), max(accepted)
    wanted = {low - 1, *accepted, high + 1, actual}
    # A gap of one code is better filled than marked.
    wanted |= {step + 1 for step in wanted if step + 2 in wanted}
    ticks = []
    for step in sorted(wanted):
        if (code := _code_at(format, step)) is not None:
            line = code_line("", format, np.asarray(code))
            marks = {"accepted": low <= step <= high, "actual": step == actual}
            ticks.append(Tick(at=step, value=line.value, code=line.code, **marks))
    if len(ticks) < 2:
        return None
    exact = _before_rounding([line for line in lines if line.label not in ("expected", "actual")])
    at = _place_among(ticks, float(exact)) if exact else None
    # A number that does not round to an accepted code belongs to some other step.
    if at is not None and not low - 1 <= at <= high + 1:
        at = None
    return NumberLine(ticks=ticks, exact="" if at is None else exact, exact_at=at)


def _before_rounding(trace: Sequence[Line]) -> str:
    floats = [line for line in trace if line.bits]
    if floats and floats[-1].note.startswith("may be "):
        return floats[-1].value
    return next((line.value for line in reversed(trace) if is_placed_on_grid(line)), "")


def _place_among(ticks: Sequence[Tick], exact: float) -> float | None:
    places = [(tick.at, float(tick.value)) for tick in ticks]
    for at, value in places:
        if value == exact and math.copysign(1, value) == math.copysign(1, exact):
            return at
    for (at, below), (next_at, above) in pairwise(places):
        if below < exact < above:
            share = (exact - below) / (above - below) if math.isfinite(above - below) else 0.5
            return at + share if next_at == at + 1 else at + 0.5
    # Past the largest code, as when a value saturates.
    if exact > places[-1][1] and ticks[-1].accepted:
        return places[-1][0] + 0.4
    return places[0][0] - 0.4 if exact < places[0][1] and ticks[0].accepted else None


def distances(comparisons: Sequence[Comparison]) -> Distances:
    """Of one output over several calls, each in its own format. Floats go by magnitude."""
    # An odd stride does not stay in one lane.
    stride = sum(each.mismatches for each in comparisons) // _MOST_COUNTED | 1
    counts: Counter[str] = Counter()
    for each in comparisons:
        arrays = each.wrong, each.expected, each.actual
        wrong, expected, actual = (np.reshape(array, -1)[::stride] for array in arrays)
        counts.update(_count(each.format, expected[wrong], actual[wrong]))
    labels = [label for label in _BARS.values() if label != "0" or counts[label]]
    labels += [label for label in counts if label not in _BARS.values() and counts[label]]
    return Distances(
        output=comparisons[0].output,
        of_magnitude=bool(comparisons[0].format.sign_bit),
        sampled=stride > 1,
        bars=[Bar(label=label, count=counts[label]) for label in labels],
    )


def _count(format: Format, expected: Array, actual: Array) -> dict[str, int]:
    are_codes = is_code(format, actual)
    are_numbers = _is_number(format, actual) & _is_number(format, expected)
    expected, actual = (codes[are_numbers].astype(np.int64) for codes in (expected, actual))
    # A zero in place of a sizeable value is lost or unwritten, whatever its sign and distance.
    magnitude = format.sign_bit - 1
    zeroed = (actual & magnitude == 0) & (expected & magnitude > 2) & bool(format.sign_bit)
    flipped = ((expected ^ actual) & format.sign_bit != 0) & ~zeroed
    if not format.sign_bit:
        expected, actual = _steps(format, expected), _steps(format, actual)
    bars = np.searchsorted(list(_BARS), (actual - expected)[~flipped & ~zeroed], side="right") - 1
    return {
        **dict(zip(_BARS.values(), np.bincount(bars, minlength=len(_BARS)).tolist(), strict=True)),
        "became 0": int(zeroed.sum()),
        "other sign": int(flipped.sum()),
        "NaN": int((are_codes & ~are_numbers).sum()),
        "no code": int((~are_codes).sum()),
    }
