"""What attention's wrong outputs show: a known fault, a gain, a further rounding, another key."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import islice
from typing import Any, NamedTuple

import numpy as np

from bitparity.conformance.core.codes import values_of
from bitparity.conformance.core.plan import Inputs, thinned
from bitparity.conformance.core.suspect import (
    Clues,
    Suspect,
    ValueClass,
    measured_suspects,
    value_classes,
)
from bitparity.conformance.judging.judge import Comparison
from bitparity.conformance.ops.attention.batch import Batch
from bitparity.conformance.ops.attention.contract import PagedAttention
from bitparity.conformance.ops.attention.suspects import LEAK, known_faults
from bitparity.conformance.ops.suspects import changing
from bitparity.reference.base.arrays import Array
from bitparity.reference.base.errors import InputError
from bitparity.reference.caches.attention import Attention

_ROWS_TRIED = 3
# The roundings that a kernel may declare, the grossest first.
_ROUNDINGS: dict[str, tuple[Any, str]] = {
    "weight_format": ("e4m3fn", "it holds its weights in E4M3"),
    "score_dtype": ("input", "it rounds its scores or its scaled queries to 16 bits"),
    "split_dtype": ("input", "it rounds partial results to 16 bits"),
    "normalize_weights": (True, "it divides the weights by their sum before it rounds them"),
    "v_scale_applied": ("output", "it multiplies the rounded output by v_scale"),
    "exp": ("polynomial", "its exponential is good to 13 bits only"),
}
# FP8 weights that fill their format overflow if the maximum lags by a power of two.
_RISE, _FIRST_TILE = 0.5, 16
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
        looser = _with_roundings(contract, _open_roundings(contract))
        may_round = bool(rows) and all(row.is_explained_by(looser) for row in rows)
    yield from likely
    if may_round and clues.explains_all(looser):
        needed = list(looser.declare)
        for name in looser.declare:
            others = [each for each in needed if each != name]
            if others and clues.explains_all(_with_roundings(contract, others)):
                needed = others
        yield _with_roundings(contract, needed)


def _open_roundings(contract: PagedAttention) -> list[str]:
    options = contract.options.values()
    return [name for name, (value, _) in _ROUNDINGS.items() if options.get(name, value) != value]


def _with_roundings(contract: PagedAttention, names: Sequence[str]) -> Suspect:
    declare = {name: _ROUNDINGS[name][0] for name in names}
    cause = ",".join(f"{name}={value}".lower() for name, value in declare.items())
    text = f"{', and '.join(_ROUNDINGS[name][1] for name in names)}, or loses as much as that would"
    return Suspect(cause, "roundings", text, contract.with_options(**declare), declare=declare)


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


@value_classes.register
def _of_queries(contract: PagedAttention, inputs: Inputs) -> Iterator[ValueClass]:
    batch = Batch(contract.options, inputs)
    rises, tops, seen = np.zeros((3, *inputs["q"].shape[:2]))
    for sequence in batch.with_queries():
        attention, own = batch.attention(sequence), batch.tokens(sequence)
        scores = attention.scores()
        top = scores.max(-1, initial=-np.inf)
        # A kernel begins at one end or the other.
        tile = np.arange(_FIRST_TILE)
        ends = (
            np.take_along_axis(scores, at.clip(0, scores.shape[-1] - 1)[None], -1).max(-1)
            for at in (attention.first[:, None] + tile, attention.end[:, None] - 1 - tile)
            if scores.size
        )
        rises[own] = batch.by_query(top - np.min([top, *ends], axis=0))
        tops[own] = batch.by_query(top)
        seen[own] = (attention.end - attention.first)[:: batch.group, None]
    queries = np.diff(batch.starts)
    queries, lengths = (each.repeat(queries)[:, None] for each in (queries, inputs["kv_lengths"]))
    classes = {
        ("late-maximum", "largest score comes after smaller ones, as when the running maximum is "
         "stale or a sum is not rescaled"): rises > _RISE,
        ("large-scores", "scores are all far from zero, as when the maximum is not subtracted or "
         "does not start at -inf"): np.isfinite(tops) & (np.abs(tops) > _FAR),
        ("empty-rows", "mask leaves them no key"): seen == 0,
        ("decoding", "sequence has one query"): queries == 1,
        ("after-a-prefix", "sequence has several queries after earlier keys"):
            (queries > 1) & (lengths > queries),
        **{("long-rows", f"mask leaves them more than {n:,} keys"): seen > n for n in _LENGTHS},
    }  # fmt: skip
    shape = (*seen.shape, batch.geometry.head_dim)
    for (id, text), members in classes.items():
        mask = np.broadcast_to(members[..., None], shape)
        yield ValueClass(id, f"it is wrong only for queries whose {text}", mask)
