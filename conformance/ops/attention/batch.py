"""One call's inputs, read sequence by sequence."""

from collections.abc import Iterator
from functools import cached_property
from typing import NamedTuple

import numpy as np

from bitparity.conformance.core.plan import Inputs
from bitparity.conformance.ops.attention.options import AttentionOptions
from bitparity.reference.base.arrays import FLOAT_DTYPES, Array, DType
from bitparity.reference.caches.attention import Attention, Stored
from bitparity.reference.caches.paging import Cache
from bitparity.reference.caches.record import Field
from bitparity.reference.formats.casts import decode
from bitparity.reference.formats.table import get_format


class Request(NamedTuple):
    """One sequence's sizes. Its queries are its last tokens."""

    queries: int
    keys: int

    @property
    def positions(self) -> Array:
        return np.arange(self.keys - self.queries, self.keys)

    def span(self, options: AttentionOptions) -> tuple[Array, Array]:
        """For each query, the first key that it sees and the one after its last."""
        end = (
            np.maximum(self.positions + 1, 0)
            if options.causal
            else np.full(self.queries, self.keys)
        )
        return np.maximum(end - (options.window or self.keys), 0), end


def activations_of(options: AttentionOptions, q: DType) -> DType:
    """The dtype of `out`."""
    return q if options.q_format == "input" else FLOAT_DTYPES[options.out_dtype]


class Batch:
    def __init__(self, options: AttentionOptions, inputs: Inputs) -> None:
        self.options, self.inputs = options, inputs
        self.activations = activations_of(options, inputs["q"].dtype)
        self.layout = options.cache_layout(self.activations)
        self.geometry = self.layout.geometry_of({name: a.shape for name, a in inputs.items()})
        self.heads = inputs["q"].shape[1]
        self.group = self.heads // self.geometry.heads
        self.starts = inputs["query_starts"]

    @cached_property
    def requests(self) -> list[Request]:
        return list(map(Request, np.diff(self.starts).tolist(), self.inputs["kv_lengths"].tolist()))

    @cached_property
    def cache(self) -> Cache:
        return Cache(self.layout, self.inputs)

    def with_queries(self) -> Iterator[int]:
        return (number for number, each in enumerate(self.requests) if each.queries)

    def tokens(self, sequence: int) -> slice:
        return slice(int(self.starts[sequence]), int(self.starts[sequence + 1]))

    def sequence_of(self, token: int) -> int:
        return int(np.searchsorted(self.starts, token, side="right")) - 1

    def slots(self, sequence: int, keys: int | None = None) -> Array:
        """Where its keys lie, or so many from its first on."""
        positions = np.arange(self.requests[sequence].keys if keys is None else keys)
        place, offset = np.divmod(positions, self.geometry.page_size)
        pages = self.inputs["block_table"][sequence, place].astype(np.int64)
        return np.asarray(pages * self.geometry.page_size + offset)

    def place_of(self, slot: int) -> str:
        page, offset = divmod(slot, self.geometry.page_size)
        return f"at offset {offset} of page {page}"

    def attention(self, sequence: int, keys: int | None = None) -> Attention:
        """A row is a query and a head of its group, the head the faster."""
        options, inputs, kv_heads = self.options, self.inputs, self.geometry.heads
        request, q = self.requests[sequence], inputs["q"][self.tokens(sequence)]
        format = get_format(q.dtype)
        rows = self.by_kv_head(decode(q, format).astype(np.float64), kv_heads)
        k, v = self.keys_and_values(self.slots(sequence, keys))
        first, end = (each.repeat(self.group) for each in request.span(options))
        sinks = None
        if options.sinks:
            sinks = np.tile(inputs["sinks"].reshape(kv_heads, -1).astype(float), request.queries)
        return Attention(
            q=Stored(rows, self._scale("q_scale"), format),
            k=k,
            v=v,
            first=first,
            end=end,
            scale=float(inputs["softmax_scale"]),
            softcap=options.softcap,
            sinks=sinks,
        )

    def keys_and_values(self, slots: Array) -> tuple[Stored, Stored]:
        names = self.options.scale_names or ("",)
        first, second = self.layout.values
        if not self.options.is_mla:
            return self._stored(first, slots, names[0]), self._stored(second, slots, names[-1])
        latent, rope = (self._stored(field, slots, names[0]) for field in (first, second))
        numbers, scales = np.concatenate([latent.numbers, rope.numbers], -1), latent.scales
        if self.layout.scales_of(first):
            scales = np.concatenate([scales, np.ones_like(rope.numbers)], -1)
        return Stored(numbers, scales, latent.format), latent

    @staticmethod
    def by_kv_head(array: Array, kv_heads: int) -> Array:
        """From [queries, heads, ...] to [kv_heads, rows, ...]."""
        queries, heads, *rest = array.shape
        grouped = array.reshape(queries, kv_heads, heads // kv_heads, *rest).swapaxes(0, 1)
        return grouped.reshape(kv_heads, -1, *rest)

    def by_query(self, array: Array) -> Array:
        """The inverse of `by_kv_head`."""
        kv_heads, _, *rest = array.shape
        grouped = array.reshape(kv_heads, -1, self.heads // kv_heads, *rest).swapaxes(0, 1)
        return grouped.reshape(-1, self.heads, *rest)

    def _stored(self, field: Field, slots: Array, scale: str) -> Stored:
        numbers, scales = self._read(field, slots), self._scale(scale)
        if inside := self.layout.scales_of(field):
            scales = self._read(inside, slots).repeat(inside.block or 1, -1)
        return Stored(numbers, scales, field.format, self.options.scales == "token")

    def _read(self, field: Field, slots: Array) -> Array:
        values = decode(self.cache.read(field.name, slots), field.format)
        return values.swapaxes(0, 1).astype(np.float64, order="C")

    def _scale(self, name: str) -> Array:
        return np.reshape(self.inputs.get(name, 1), (-1, 1, 1)).astype(np.float64)
