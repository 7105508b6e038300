"""The parts of a cache's inputs: slots, stale pages, tokens and RoPE's table."""

import math
from dataclasses import dataclass
from functools import cache, lru_cache

import numpy as np

from bitparity.conformance.core.plan import (
    Inputs,
    fixed_generator,
    narrow,
    ordinary_values,
    repeated,
)
from bitparity.conformance.ops.cache.signature import held_dtype
from bitparity.reference.base.arrays import Array, DType
from bitparity.reference.caches.record import CacheLayout, Geometry

_POOL_ELEMENTS, _LEAST_POOL = 1 << 16, 19
# Prime, so that no two pages hold the same.
_STALE_BYTES = 65521
_PADDING_SHARE = 1 / 8
_LAST_POSITION = 1 << 17


@dataclass(frozen=True, eq=False)
class Batch:
    """Token t is row `picks[t]` of each of `rows`: values by field, and perhaps positions."""

    rows: Inputs
    picks: Array

    def gathered(self) -> Inputs:
        return {name: rows[self.picks] for name, rows in self.rows.items()}


def ordinary_batch(layout: CacheLayout, tokens: int, geometry: Geometry, dtype: DType) -> Batch:
    """A large one repeats a few tokens, in no periodic order."""
    heads, generator = geometry.heads, fixed_generator()
    count = min(tokens, max(_POOL_ELEMENTS // (heads * geometry.head_dim), _LEAST_POOL))
    widths = [field.count(geometry.head_dim) for field in layout.values]
    x = ordinary_values((count * heads, sum(widths)), dtype).reshape(count, heads, sum(widths))
    # Neither two heads nor the two tensors then have the same scale.
    gains = (1 + np.arange(heads)[:, None] % 7 / 3) * np.repeat([1.0, 0.3][: len(widths)], widths)
    parts = np.split(narrow(x * gains, dtype), np.cumsum(widths)[:-1], axis=-1)
    rows = {field.name: part for field, part in zip(layout.values, parts, strict=True)}
    picks = np.arange(tokens)
    return Batch(rows, picks if count == tokens else generator.permutation(picks % count))


def serving_slots(
    tokens: int,
    geometry: Geometry,
    padding_slots: str,
    generator: np.random.Generator,
    padded: bool = True,
) -> Array:
    """A prefill that runs through shuffled pages, then decoded tokens, each anywhere.

    If `padded`, the prefill starts within a page, and some tokens are padding, the last among them.
    Otherwise it fills whole pages, for which a kernel may have a path of its own. The cache's first
    and last slots are used last, since those are where padding goes astray. Their neighbours are
    the first decoded tokens'.
    """
    pages, page_size, *_ = geometry
    shuffled = generator.permutation(pages)
    shuffled = shuffled[np.argsort(np.isin(shuffled, (0, pages - 1)), kind="stable")]
    order = (shuffled[:, None] * page_size + np.arange(page_size)).ravel()
    order = np.roll(order, -(page_size // 2 + 1) * padded)
    at_ends = (order == 0) | (order == order.size - 1)
    near_ends = ~at_ends & ((order == 1) | (order == order.size - 2)) & (tokens > 4)
    run, rest = np.split(order[~at_ends & ~near_ends], [min(tokens, order.size) // 2])
    ends = order[at_ends & ((order > 0) | (padding_slots != "slot_0"))]
    free = np.concatenate([run, order[near_ends], generator.permutation(rest), ends])
    is_padding = np.zeros(tokens, bool)
    if padded and padding_slots != "none" and tokens > 2:
        is_padding = generator.random(tokens) < _PADDING_SHARE
        is_padding[[0, -2, -1]] = False, False, True
    is_padding |= np.cumsum(~is_padding) > len(free)
    slots = np.full(tokens, padding_slot(padding_slots), np.int64)
    slots[~is_padding] = free[: tokens - is_padding.sum()]
    return slots


def padding_slot(padding_slots: str) -> int:
    return 0 if padding_slots == "slot_0" else -1


def filled_buffers(layout: CacheLayout, geometry: Geometry, byte: int | None = None) -> Inputs:
    """With that byte, or else with stale data that is finite and not zero in every format."""
    buffers, shapes = {}, layout.shapes(geometry)
    for number, buffer in enumerate(layout.buffers):
        dtype, shape = held_dtype(layout, buffer), shapes[buffer.name]
        source = _stale_bytes(number) if byte is None else np.full(_STALE_BYTES, byte, np.uint8)
        memory = repeated(source, (math.prod(shape) * dtype.itemsize,))
        buffers[buffer.name] = memory.view(dtype).reshape(shape)
    return buffers


@cache
def _stale_bytes(seed: int) -> Array:
    drawn = np.random.default_rng(seed).integers(0, 256, _STALE_BYTES, np.uint8)
    return np.asarray(drawn & 0xBF | 0x01)


@lru_cache(maxsize=32)
def rope_table(rows: int, rotary_dim: int, dtype: DType) -> Array:
    """Row 0 turns nothing. The others are those of positions up to 128k, so every pair turns."""
    places = np.append(0, fixed_generator().integers(1, _LAST_POSITION, rows - 1))
    angles = places[:, None] * 10000.0 ** -(np.arange(0, rotary_dim, 2) / rotary_dim)
    return narrow(np.hstack([np.cos(angles), np.sin(angles)]), dtype)


def some_positions(count: int, rows: int) -> Array:
    """The table's last row comes first."""
    drawn = fixed_generator().integers(0, rows, count)
    drawn[:1] = rows - 1
    return drawn
