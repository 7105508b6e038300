"""What attention's wrong outputs show: a known fault, a gain, a further rounding, another key."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import combinations, islice
from typing import Any, NamedTuple

import numpy as np

from bitparity.conformance.core.codes import values_of
from bitparity.conformance.core.plan import Inputs, thinned
from bitparity.conformance.core.suspect import (
    Clues,
    OwnAxes,
    Suspect,
    ValueClass,
    axes_of,
    measured_suspects,
    value_classes,
)
from bitparity.conformance.judging.judge import Comparison
from bitparity.conformance.ops.attention.batch import Batch
from bitparity.conformance.ops.attention.contract import PagedAttention
from bitparity.conformance.ops.attention.options import FP8_FORMATS
from bitparity.conformance.ops.attention.suspects import LEAK, known_faults
from bitparity.conformance.ops.suspects import changing
from bitparity.reference.base.arrays import Array
from bitparity.reference.base.errors import InputError
from bitparity.reference.caches.attention import Attention

_ROWS_TRIED = 3
# The roundings that a kernel may declare. Each allows about as much as all before it.
_ROUNDINGS: dict[str, tuple[Any, str]] = {
    "v_scale_applied": ("output", "it multiplies the rounded output by v_scale"),
    "exp": ("polynomial", "its exponential is good to 13 bits only"),
    "normalize_weights": (True, "it divides the weights by their sum before it rounds them"),
    "split_dtype": ("input", "it rounds partial results to 16 bits"),
    "score_dtype": ("input", "it rounds its scores or its scaled queries to 16 bits"),
    "weight_format": ("e4m3fn", "it holds its weights in E4M3"),
}
# The rises of the running maximum that a kernel may put off, and all that show.
_RISES = ((0.5, 8), (2.0**-12, np.inf))
_FIRST_TILE = 16
# Beyond this, float32's exponential overflows or vanishes.
_FAR = 87
_LENGTHS = tuple(1 << power for power in range(5, 18))


class _Row(NamedTuple):
    """One head of one query that has a wrong output."""

    inputs: Inputs
    comparison: Comparison
    token: int
    head: int

    @property
    def codes(self) -> Array:
        return np.asarray(self.comparison.actual[self.token, self.head])

    @property
    def values(self) -> Array:
        return values_of(self.comparison.format, self.codes).astype(np.float64)

    @property
    def is_near(self) -> bool:
        """Whether its error is as small as roundings typically leave, even to FP8."""
        codes = self.comparison.expected[self.token, self.head]
        expected = values_of(self.comparison.format, codes).astype(np.float64)
        return bool(np.linalg.norm(self.values - expected) <= np.linalg.norm(expected) / 8)

    def is_explained_by(self, suspect: Suspect) -> bool:
        contract = suspect.contract
        assert isinstance(contract, PagedAttention)
        # A row of NaN would fit any suspect that lets a NaN through.
        if np.isnan(self.values).all() and suspect.id != LEAK:
            return False
        try:
            stages = contract.allowed_in_row(suspect.prepare(self.inputs), self.token, self.head)
            own = next(each for each in stages if each.output == self.comparison.output)
        except InputError:
            return False
        return own.unjudged is None and not own.rejects(self.codes).any()


def _wrong_rows(inputs: Inputs, comparison: Comparison) -> list[_Row]:
    wrong = comparison.wrong.reshape(*comparison.wrong.shape[:2], -1).any(axis=-1)
    return [_Row(inputs, comparison, *at) for at in np.argwhere(wrong).tolist()]


@measured_suspects.register
def _in_rows(contract: PagedAttention, clues: Clues) -> Iterator[Suspect]:
    """A whole call is dear to judge, so a suspect must first explain one wrong row."""
    calls = [_wrong_rows(*each) for each in islice(clues.failing, 2)]
    rows = [own[at] for own in calls for at in thinned(np.arange(len(own)), _ROWS_TRIED)]
    with np.errstate(all="ignore"):
        measured = {each.text: each for row in rows for each in _factors(contract, row)}
        suspects = (*known_faults(contract), *measured.values())
        likely = [each for each in suspects if any(row.is_explained_by(each) for row in rows)]
    yield from likely
    if rows and all(row.is_near for row in rows):
        yield from islice(_further_roundings(contract, rows, clues), 1)


def _further_roundings(
    contract: PagedAttention, rows: Sequence[_Row], clues: Clues
) -> Iterator[Suspect]:
    """The fewest and finest first. A looser rule proves little unless it passes every output."""

    def explains(suspect: Suspect) -> bool:
        return all(row.is_explained_by(suspect) for row in rows) and clues.explains_all(suspect)

    options = contract.options.values()
    names = [name for name, (value, _) in _ROUNDINGS.items() if options.get(name, value) != value]
    # With FP8 weights, either of these would leave only the selecting inputs sharp.
    in_fp8 = [name for name in names if name not in ("normalize_weights", "score_dtype")]
    in_16_bits = [name for name in names if name != "weight_format"]
    is_fp8 = options["q_format"] != "input" or options["weight_format"] in FP8_FORMATS
    for widest in [in_fp8] if is_fp8 else [in_16_bits, in_fp8]:
        if explains(_with_roundings(contract, widest)):
            subsets = (each for n in range(len(widest)) for each in combinations(widest, n + 1))
            yield from filter(explains, (_with_roundings(contract, each) for each in subsets))


def _with_roundings(contract: PagedAttention, names: Sequence[str]) -> Suspect:
    declare = {name: _ROUNDINGS[name][0] for name in names}
    cause = ",".join(f"{name}={value}".lower() for name, value in declare.items())
    text = f"{', and '.join(_ROUNDINGS[name][1] for name in names)}, or loses as much as that would"
    # FP8 weights leave a long row unjudged. `is_near` and the exact inputs stand in for that.
    looser = replace(contract.with_options(**declare), may_be_vague=True)
    return Suspect(cause, "roundings", text, looser, declare=declare)


def _factors(contract: PagedAttention, row: _Row) -> Iterator[Suspect]:
    """On the output, and on the scores. Each is read to two digits of its distance from 1."""
    if row.comparison.output != "out" or not np.isfinite(row.values).all():
        return
    attention = contract.row(Batch(contract.options, row.inputs), row.token, row.head)

    def mean(factor: float) -> Array:
        weights = replace(attention, scale=attention.scale * factor).weights()
        return np.asarray(weights[0, 0] @ attention.v.values[0])

    def nearest(factor: float) -> float:
        return 1 + float(f"{factor - 1:.2g}")

    def gained(gain: float, batch: Batch, sequence: int, given: Attention) -> Attention:
        return replace(given, v=given.v._replace(scales=given.v.scales * gain))

    exact, factor = mean(1), 1.0
    if np.isfinite(gain := nearest(row.values @ exact / (exact @ exact))) and gain != 1:
        louder = replace(contract, edits=(*contract.edits, partial(gained, gain)))
        yield Suspect("gain-error", "gain", f"every output is multiplied by {gain:.6g}", louder)
    # Newton's method, on each output's error as a share of that output.
    for _ in range(4):
        here = mean(factor)
        slope, error = (mean(factor + 1e-4) / here - 1) / 1e-4, row.values / here - 1
        factor += np.nansum(slope * error) / np.nansum(slope * slope)
    if np.isfinite(factor) and (factor := nearest(factor)) != 1:
        scaled = changing("softmax_scale", partial(np.multiply, np.float64(factor)))
        text = f"every score is multiplied by {factor:.6g}"
        yield Suspect("score-gain", "softmax_scale", text, contract, scaled)


@axes_of.register
def _by_token(contract: PagedAttention, output: str) -> OwnAxes:
    return OwnAxes(down=("token",), across=("head", "channel") if output == "out" else ("head",))


@value_classes.register
def _of_queries(contract: PagedAttention, inputs: Inputs) -> Iterator[ValueClass]:
    batch = Batch(contract.options, inputs)
    rises, tops, seen = _scores_of_rows(batch)
    counts = np.diff(batch.starts)
    queries, keys = (each.repeat(counts)[:, None] for each in (counts, inputs["kv_lengths"]))

    def of(id: str, text: str, members: Array) -> ValueClass:
        mask = np.broadcast_to(members[..., None], (*seen.shape, batch.geometry.head_dim))
        return ValueClass(id, f"it is wrong only where {text}", mask)

    for least, most in _RISES:
        text = "the largest score comes late, as when the maximum is stale or a sum is not rescaled"
        yield of("late-maximum", text, (rises > least) & (rises < most))
    text = "all of a query's scores are negative, as when the maximum starts at 0"
    yield of("negative-scores", text, np.isfinite(tops) & (tops < 0))
    text = "all of a query's scores are far from zero, as when no maximum is subtracted"
    yield of("large-scores", text, np.isfinite(tops) & (np.abs(tops) > _FAR))
    yield of("empty-rows", "a query sees no key", seen == 0)
    yield of("decoding", "a sequence has one query", queries == 1)
    text = "a sequence has several queries; for decoding alone, declare max_shape={'queries': 1}"
    yield of("several-queries", text, queries > 1)
    text = "a sequence has several queries after earlier keys"
    yield of("after-a-prefix", text, (queries > 1) & (keys > queries))
    for length in _LENGTHS:
        yield of("long-rows", f"a query sees more than {length:,} keys", seen > length)


def _scores_of_rows(batch: Batch) -> Array:
    """By token and head: how far the maximum rises after a first tile, where to, and the keys."""
    found, tile = np.zeros((3, *batch.inputs["q"].shape[:2])), np.arange(_FIRST_TILE)
    for sequence in (each for each in batch.with_queries() if batch.requests[each].keys):
        attention = batch.attention(sequence)
        scores, first, end = attention.scores(), attention.first, attention.end
        # A kernel begins at one end or the other.
        ends = np.clip([first[:, None] + tile, end[:, None] - 1 - tile], 0, scores.shape[-1] - 1)
        top, begun = (
            scores.max(-1),
            [np.take_along_axis(scores, at[None], -1).max(-1) for at in ends],
        )
        rows = top - np.minimum(*begun), top, np.broadcast_to(end - first, top.shape)
        found[:, batch.tokens(sequence)] = [batch.by_query(each) for each in rows]
    return found
