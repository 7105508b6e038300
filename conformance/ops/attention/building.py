"""Making a call's inputs: patterns for its heads, put into shuffled pages among poison."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

from bitparity.conformance.core.plan import Inputs, fixed_generator
from bitparity.conformance.ops.attention import patterns
from bitparity.conformance.ops.attention.batch import Request, activations_of
from bitparity.conformance.ops.attention.options import AttentionOptions
from bitparity.conformance.ops.attention.patterns import Head, Pattern
from bitparity.reference.base.arrays import Array, DType, bits_of, ceil_div
from bitparity.reference.caches.paging import Cache
from bitparity.reference.caches.record import CacheLayout, Geometry
from bitparity.reference.caches.table import ROPE_DIM
from bitparity.reference.formats.table import Format, get_format

# With three significant bits, so that dequantising to 16 bits rounds nothing.
_Q_SCALE, _K_SCALE, _V_SCALE = 7 / 128, 3 / 64, 5 / 128
_POISON_K, _POISON_V = 16, 112
_UNUSED_PAGES = 2
# About how far, relative to an output of the exact patterns, the bound reaches with FP8 weights and
# with wider ones. This only steers the choice of inputs.
_REACH_OF_FP8, _REACH = 2.0**-11, 2.0**-14.5
# Values of bfloat16, in which some kernels take them.
_SINKS = (-0.5, 0, -1.75, 2.5, -3, -0.125, 1.25)


@dataclass(frozen=True, kw_only=True, eq=False)
class Builder:
    """KV head h of sequence b gets pattern b + h, counted round. Ordinary ones go alone.

    The last of three or more sequences shares its first pages with the longest. Unless the scales
    are `long`, they have few bits. Unused slots hold NaN if `nan` says so, and else large values.
    `v_gain` is a power of two, which goes into the values' scale if they have one.
    """

    options: AttentionOptions
    dtype: DType
    requests: Sequence[Request]
    kv_heads: int
    group: int
    head_dim: int
    page_size: int
    patterns: Sequence[Pattern]
    generator: np.random.Generator = field(default_factory=fixed_generator)
    is_ordinary: bool = False
    long_scales: bool = False
    nan: bool = False
    v_gain: float = 1.0

    def inputs(self) -> Inputs:
        options, starts = self.options, np.cumsum([0, *(each.queries for each in self.requests)])
        slots, width = self._pages * self.page_size, self._key_width
        q = np.zeros((starts[-1], self.kv_heads, self.group, width), np.float32)
        k = np.empty((slots, self.kv_heads, width), np.float32)
        v = k[..., : self.head_dim] if options.is_mla else np.empty_like(k)
        halvings = self._halvings(slots)
        is_unused = np.ones(slots, bool)
        for family in self._families:
            for kv_head in range(self.kv_heads):
                self._fill(family, kv_head, starts, q, k, v, halvings)
            for member in family:
                is_unused[self._slots(member)] = False
        if self._format.bits > 8:
            v[~is_unused] *= self.v_gain
        signs = self.generator.choice([-1, 1], (np.count_nonzero(is_unused), 1, 1))
        is_nan = self.nan and self._format.nan_code is not None
        v[is_unused] = np.nan if is_nan else signs * _POISON_V
        k[is_unused] = np.nan if is_nan else signs * _POISON_K

        q_scale, k_scale, v_scale = self._scales
        q_dtype = self.dtype if options.q_format == "input" else get_format(options.q_format).dtype
        inputs = {"q": _held_in(q.reshape(len(q), self.kv_heads * self.group, width), q_dtype)}
        inputs |= self._cache(k, v, halvings, is_unused).buffers
        inputs |= {
            "block_table": self._table,
            "query_starts": starts.astype(np.int32),
            "kv_lengths": np.array([each.keys for each in self.requests], np.int32),
        }
        by_head = halvings[0, :, 0] if options.scales == "head" else np.array(0)
        scales: Inputs = (
            {"q_scale": np.full(by_head.shape, q_scale)} if options.q_format != "input" else {}
        )
        given = (k_scale * 0.5**by_head, v_scale * 0.5 ** np.roll(by_head, 1))
        scales |= dict(zip(options.scale_names, given, strict=False))
        scales["softmax_scale"] = np.array(
            width**-0.5 if self.is_ordinary else math.log(2) / (q_scale * k_scale)
        )
        if options.sinks:
            scales["sinks"] = np.resize(_SINKS, self.kv_heads * self.group)
        return inputs | {name: np.asarray(each, np.float32) for name, each in scales.items()}

    @cached_property
    def _layout(self) -> CacheLayout:
        return self.options.cache_layout(activations_of(self.options, self.dtype))

    @property
    def _format(self) -> Format:
        return self._layout.values[0].format

    @property
    def _key_width(self) -> int:
        return self.head_dim + ROPE_DIM * self.options.is_mla

    @cached_property
    def _scales(self) -> tuple[float, float, float]:
        q_scale = 1.0 if self.options.q_format == "input" else _Q_SCALE
        if self._format.bits > 8:
            return q_scale, 1.0, 1.0
        stretch = self.generator.uniform(0.9, 1.1, 2) if self.long_scales else (1, 1)
        k_scale, v_scale = np.multiply((_K_SCALE, _V_SCALE), stretch).astype(np.float32).tolist()
        return q_scale, k_scale, k_scale if self.options.is_mla else v_scale * self.v_gain

    @cached_property
    def _block(self) -> int:
        """How many of a key's values share a scale."""
        return next((each.block for each in self._layout.fields if each.block), self._key_width)

    def _halvings(self, slots: int) -> Array:
        """How often the keys' scale is halved, for each slot, head and block."""
        shape = slots, self.kv_heads, ceil_div(self._key_width, self._block)
        if self.options.scales == "token" or self.options.is_packed:
            return self.generator.integers(3, size=shape)
        by_head = (np.arange(self.kv_heads) + 1) % 3 * (self.options.scales == "head")
        return np.broadcast_to(by_head[:, None], shape)

    @cached_property
    def _families(self) -> list[list[int]]:
        """The sequences that have the same keys and values, the longest first."""
        families = [[number] for number in range(len(self.requests))]
        if len(families) >= 3:
            longest = max(range(len(families) - 1), key=lambda at: self.requests[at].keys)
            if self.requests[-1].keys <= self.requests[longest].keys:
                families[longest] += families.pop()
        return families

    @cached_property
    def _pages(self) -> int:
        return sum(ceil_div(each.keys, self.page_size) for each in self.requests) + _UNUSED_PAGES

    @cached_property
    def _table(self) -> Array:
        """Its entries past a sequence's end name a page that nobody uses."""
        counts = np.array([ceil_div(each.keys, self.page_size) for each in self.requests], int)
        pages = self.generator.permutation(self._pages)
        is_used = np.arange(counts.max(initial=0)) < counts[:, None]
        table = np.full(is_used.shape, pages[-1], np.int32)
        table[is_used] = pages[: counts.sum()]
        for owner, *sharers in self._families:
            for sharer in sharers:
                queries, keys = self.requests[sharer]
                shared = slice(max(keys - queries, 0) // self.page_size)
                table[sharer, shared] = table[owner, shared]
        return table

    def _slots(self, sequence: int) -> Array:
        place, offset = np.divmod(np.arange(self.requests[sequence].keys), self.page_size)
        return np.asarray(self._table[sequence, place] * self.page_size + offset)

    def _is_near_tie(self, means: Array) -> Array:
        precision = self.options.precision(activations_of(self.options, self.dtype))
        reach = _REACH_OF_FP8 if precision.weights.bits == 8 else _REACH
        # In steps of the output's format, so that the ties lie at the halves.
        steps = np.frexp(means * self._scales[2])[0] * 2 ** (precision.output.mantissa_bits + 1)
        return np.asarray(np.abs(steps - np.floor(steps) - 0.5) < reach * steps)

    def _fill(self, family: list[int], kv_head: int, starts: Array, *arrays: Array) -> None:
        q, k, v, halvings = arrays
        spans = np.hstack([self.requests[member].span(self.options) for member in family])
        first, end = spans.repeat(self.group, axis=1)
        sizes = self._key_width, self.head_dim, self._format, self._is_near_tie
        head = Head(self.generator, self.requests[family[0]].keys, first, end, *sizes)
        filled = self.patterns[(family[0] + kv_head) % len(self.patterns)](head)
        q_scale, k_scale, v_scale = self._scales if self.is_ordinary else (1, 1, 1)
        tokens = np.hstack([np.arange(*starts[member : member + 2]) for member in family])
        rows = np.zeros((head.rows, self._key_width), np.float32)
        rows[:, filled.channels] = filled.q / q_scale
        q[tokens, kv_head] = rows.reshape(len(tokens), self.group, self._key_width)
        # Where q is zero, the keys must not matter.
        keys = head.drawn_from(patterns.standard_draws(), head.keys, self._key_width)
        values = filled.v / np.float32(v_scale) if self.is_ordinary else filled.v
        if self.options.is_mla:
            keys[:, : self.head_dim] = values
        for member in family:
            slots = self._slots(member)
            own = keys[: len(slots)]
            # A key is stored as much larger as its scale is smaller.
            gains = 2.0 ** halvings[slots, kv_head] / k_scale
            if gains.shape[1] > 1:
                gains = gains[:, filled.channels // self._block]
            own[:, filled.channels] = filled.k[: len(slots)] * gains
            k[slots, kv_head] = own
            if not self.options.is_mla:
                v[slots, kv_head] = values[: len(slots)]

    def _cache(self, k: Array, v: Array, halvings: Array, is_unused: Array) -> Cache:
        layout, (_, k_scale, v_scale) = self._layout, self._scales
        geometry = Geometry(self._pages, self.page_size, self.kv_heads, self.head_dim)
        cache = Cache.zeros(layout, geometry)
        factors = 0.5**halvings
        scales = (k_scale * factors, v_scale * np.roll(factors, 1, axis=0))
        numbers = (v, k[..., self.head_dim :]) if self.options.is_mla else (k, v)
        if self.options.is_packed:
            numbers = (v, numbers[1] * scales[0][..., -1:])
        for each, array, scale in zip(layout.values, numbers, scales, strict=True):
            cache.write(each.name, bits_of(_held_in(array, each.format.dtype)))
            if inside := layout.scales_of(each):
                scale = np.where(self.nan & is_unused[:, None, None], np.nan, scale)
                scale = scale[..., : inside.count(self.head_dim)].astype(np.float32)
                cache.write(inside.name, bits_of(scale))
        return cache


def _held_in(numbers: Array, dtype: DType | None) -> Array:
    """The nearest that `dtype` has."""
    assert dtype is not None
    if dtype.kind == "i":
        return np.asarray(np.rint(numbers).clip(-128, 127).astype(dtype))
    largest = get_format(dtype).max_value
    return np.asarray(numbers.clip(-largest, largest).astype(dtype))
