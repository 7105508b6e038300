"""Queries, keys and values for one KV head, on most of which every correct kernel agrees.

Each pattern's products of q and k are scores in powers of two, but for `gaussian`. All its numbers
fit every 8-bit format, the keys even when multiplied by four.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from typing import NamedTuple

import numpy as np

from bitparity.conformance.core.plan import fixed_generator
from bitparity.reference.base.arrays import Array, ceil_div
from bitparity.reference.formats.casts import decode
from bitparity.reference.formats.table import Format

# A key that differs from the wanted one in one bit of its position weighs 2**-256.
_SPELLING_Q, _SPELLING_K = -64, 4
_OFFSET_Q, _OFFSET_K = (12, -12, 24, -24), 16
_LEVEL_CHANNELS = 16
# A kernel may let its maximum lag by 2**4 or 2**8, and float32 loses a weight of 2**-160.
_STEPS, _PEAKS = (1, 2, 3, 4), (3, 5, 8, 160)
# So many keys in a row share two channels of the values, and a channel has about so many at most.
_RUN, _MOST_COUNTED = 64, 72
_DRAWS = 1 << 12
# A row takes the best of so many columns of scores.
_TRIES = 5
# A channel's value is one of these, with a sign and a power of two. Each has so many of its own
# lowest bit, of which a sum of FP8 products holds fewer than `_EXACT_SUM`.
_VALUES, _UNITS, _EXACT_SUM = np.array([4, 6, 5, 7]), np.array([1, 3, 5, 7]), 2048


@dataclass(frozen=True)
class Head:
    """What a pattern fills. Row r sees the keys from `first[r]` to before `end[r]`.

    `is_near_tie` marks the means of values that correct kernels could round either way.
    """

    generator: np.random.Generator
    keys: int
    first: Array
    end: Array
    key_width: int
    value_width: int
    format: Format
    is_near_tie: Callable[[Array], Array]

    @property
    def rows(self) -> int:
        return len(self.first)

    def channels(self, count: int) -> Array:
        """In any order. The last is always among them, since a tail is what kernels drop."""
        others = self.generator.permutation(self.key_width - 1)[: count - 1]
        return self.generator.permutation(np.append(others, self.key_width - 1))

    def drawn_from(self, table: Array, *shape: int) -> Array:
        return np.asarray(
            table.take(self.generator.integers(len(table), size=shape, dtype=np.uint16))
        )


class Filled(NamedTuple):
    """`q` [rows, c] and `k` [keys, c] lie in `channels`; elsewhere q is zero. `v` is whole."""

    channels: Array
    q: Array
    k: Array
    v: Array


Pattern = Callable[[Head], Filled]


def selecting(head: Head) -> Filled:
    """Keys spell their positions, and each query picks one, so its output is that key's values."""
    generator, seen = head.generator, np.maximum(head.end - head.first, 1)
    bits = min(max(head.keys - 1, 1).bit_length(), head.key_width // 2 - 1)
    anywhere = head.first + generator.integers(seen)
    wanted = np.choose(
        generator.integers(5, size=head.rows), [head.end - 1, head.first, *[anywhere] * 3]
    )
    # Another head's or sequence's key spells the same position differently.
    disguise = generator.integers(1 << bits)

    def spelt(positions: Array) -> Array:
        ones = ((positions ^ disguise)[:, None] >> np.arange(bits) & 1).astype(np.float32)
        return np.hstack([ones, 1 - ones])

    q, k = _SPELLING_Q * (1 - spelt(wanted)), _SPELLING_K * spelt(np.arange(head.keys))
    v = head.drawn_from(_any_values(head.format), head.keys, head.value_width)
    return Filled(head.channels(2 * bits), q, k, v)


def large_scores(head: Head, times: int = 1) -> Filled:
    """As `selecting`, with all of a row's scores far from zero, where a bare exponential fails."""
    _, q, k, v = selecting(head)
    offsets = head.generator.choice(_OFFSET_Q, (head.rows, 1)) * times
    k = np.hstack([k, np.full((head.keys, 1), _OFFSET_K)])
    return Filled(head.channels(k.shape[1]), np.hstack([q, offsets]), k, v)


def uniform(head: Head) -> Filled:
    """q is zero, so an output counts the keys that were seen."""
    _, v = _counters(head, np.zeros((head.keys, 1)), np.zeros((1, head.rows), int))
    return Filled(np.zeros(0, int), np.zeros((head.rows, 0)), np.zeros((head.keys, 0)), v)


def dyadic(head: Head) -> Filled:
    """Every weight is 1, 1/2, 1/4 or 1/8 of the largest."""
    k = -head.generator.integers(4, size=(head.keys, _LEVEL_CHANNELS), dtype=np.int8)
    tries = head.generator.integers(_LEVEL_CHANNELS, size=(_TRIES, head.rows))
    columns, v = _counters(head, k, tries)
    return Filled(head.channels(_LEVEL_CHANNELS), np.eye(_LEVEL_CHANNELS)[columns], k, v)


def late_maximum(head: Head) -> Filled:
    """The scores step up, step down or peak at one key, so that any order meets a rise."""
    positions, forms = np.arange(head.keys)[:, None], np.arange(_LEVEL_CHANNELS) % 3
    steps = head.generator.integers(head.keys // 3, max(head.keys, 1), _LEVEL_CHANNELS)
    # Wherever many keys share the weight, their scores are zero, which no scale rounds.
    is_apart = [positions < steps, positions >= head.keys - steps, positions == steps]
    k = np.choose(forms, is_apart) * np.where(forms == 2, 1, -1).astype(np.int8)
    rises = (head.generator.choice(each, _LEVEL_CHANNELS) for each in (_PEAKS, _STEPS))
    gains = np.where(forms == 2, *rises)
    # All of a row's tries have one form, so that no form loses rows for being harder to judge.
    tries = 3 * head.generator.integers(_LEVEL_CHANNELS // 3, size=(_TRIES, head.rows))
    tries += head.generator.integers(3, size=head.rows)
    columns, v = _counters(head, k * gains, tries)
    return Filled(head.channels(_LEVEL_CHANNELS), np.diag(gains)[columns], k, v)


def gaussian(head: Head) -> Filled:
    """Standard values in every channel. Some queries are larger, so that few keys stand out."""
    q = head.drawn_from(standard_draws(), head.rows, head.key_width)
    q = q * head.generator.choice([0.5, 1, 1, 2], (head.rows, 1))
    k = head.drawn_from(standard_draws(), head.keys, head.key_width)
    v = head.drawn_from(standard_draws(), head.keys, head.value_width)
    return Filled(np.arange(head.key_width), q, k, v)


@cache
def standard_draws() -> Array:
    return fixed_generator().standard_normal(_DRAWS, np.float32)


def _counters(head: Head, scores: Array, tries: Array) -> tuple[Array, Array]:
    """Each row's column of `scores`, and values in which a key has one that is not zero.

    An output is a quotient, so it could lie anywhere between two codes. Each row takes the first
    of its `tries`, and then each channel the first of `_VALUES`, that leaves the fewest outputs
    near a tie.
    """
    positions, channels = _counted_keys(head)
    weights = np.exp2(scores - scores.max(0, initial=0), dtype=np.float32).astype(np.float64)
    shares = _shares(head, weights, tries, positions, channels)
    best, rows = head.is_near_tie(shares).sum(-1).argmin(0), np.arange(head.rows)
    ties = head.is_near_tie(np.multiply.outer(_VALUES, shares[best, rows])).sum(1)

    sums = np.zeros((head.value_width, weights.shape[1]))
    np.add.at(sums, channels, weights[positions] / weights.min(0, where=weights > 0, initial=1))
    is_exact = np.multiply.outer(_UNITS, sums.max(1)) < _EXACT_SUM
    values = _VALUES[np.where(is_exact, ties, np.inf).argmin(0)]
    values = values * head.generator.choice([1, -2, 4, -8], head.value_width)
    v = np.zeros((head.keys, head.value_width), np.float32)
    v[positions, channels] = values[channels]
    return tries[best, rows], v


def _counted_keys(head: Head) -> tuple[Array, Array]:
    """The keys that have a value, and its channel. Few share a channel, so each of them shows.

    In a very long sequence only some pairs of keys have one, so that an FP8 sum stays exact.
    """
    generator, width = head.generator, head.value_width
    positions = np.arange(head.keys)
    positions = positions[positions // 2 % max(ceil_div(head.keys, width * _MOST_COUNTED), 1) == 0]
    # Without a period, since an index that wraps would find the same channels.
    order = np.append(generator.permutation(width), generator.integers(width, size=head.keys // 16))
    return positions, order[positions // _RUN * 2 + positions % 2]


def _shares(head: Head, weights: Array, tries: Array, positions: Array, channels: Array) -> Array:
    """[tries, rows, channels]: the share of a row's weight that falls on each channel's keys."""
    first, end = (each.clip(0, head.keys)[:, None] for each in (head.first, head.end))

    def between(order: Array, start: Array, stop: Array) -> Array:
        running = np.pad(weights[order].cumsum(0), ((1, 0), (0, 0)))
        return np.asarray(running[stop, tries[..., None]] - running[start, tries[..., None]])

    # With the keys sorted by channel, those that a row sees of each channel are neighbours.
    places = channels * head.keys + positions
    order, origins = places.argsort(), np.arange(head.value_width) * head.keys
    start, stop = (np.searchsorted(places[order], origins + each) for each in (first, end))
    total = between(np.arange(head.keys), first, end)
    return np.asarray(between(positions[order], start, stop) / np.where(total > 0, total, np.inf))


@cache
def _any_values(format: Format) -> Array:
    """Every finite code of an 8-bit format but zero, or values of many sizes."""
    if format.bits > 8:
        return np.ldexp(standard_draws(), np.arange(_DRAWS) % 9 - 4)
    values = decode(np.arange(256, dtype=np.uint8).view(format.code_dtype), format)
    return np.asarray(values[np.isfinite(values) & (values != 0)])
