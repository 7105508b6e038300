"""The tables that say which queries and which pages belong to each sequence of a batch."""

import numpy as np

from bitparity.reference.base.arrays import Array, first_index, subscript
from bitparity.reference.base.counting import counted
from bitparity.reference.base.errors import InputError
from bitparity.reference.caches.record import Geometry


def require_heads(heads: int, kv_heads: int) -> None:
    if kv_heads < 1 or heads % kv_heads:
        raise InputError(
            f"q has {counted(heads, 'head')}, which is no multiple of the cache's {kv_heads}; "
            "check the cache's layout."
        )


def require_starts(name: str, starts: Array, total: int | None = None, of: str = "") -> None:
    """Offsets that rise from 0, and end at the `total` number `of` something if that is given."""
    if starts.ndim != 1 or not starts.size or starts[0] != 0:
        raise InputError(f"{name} must be [sequences + 1] and start with 0.")
    if (falls := np.diff(starts) < 0).any():
        at = first_index(falls)[0]
        raise InputError(f"{name} falls from {starts[at]} to {starts[at + 1]} at {name}[{at + 1}].")
    if total is not None and starts[-1] != total:
        raise InputError(f"{name} ends at {starts[-1]}, but there are {total} {of}.")


def require_pages(block_table: Array, kv_lengths: Array, geometry: Geometry) -> None:
    """Each sequence's keys must fit in its row of the table, and its pages lie in the cache."""
    room = block_table.shape[1] * geometry.page_size
    if (unfit := (kv_lengths < 0) | (kv_lengths > room)).any():
        at = first_index(unfit)
        raise InputError(
            f"{subscript('kv_lengths', at)} is {kv_lengths[at]}, but a row of block_table holds "
            f"from 0 to {room} keys, in pages of {geometry.page_size}."
        )
    is_used = np.arange(block_table.shape[1]) * geometry.page_size < kv_lengths[:, None]
    if (outside := is_used & ((block_table < 0) | (block_table >= geometry.pages))).any():
        sequence, place = at = first_index(outside)
        raise InputError(
            f"page {place} of sequence {sequence} is {block_table[at]}, but the cache has pages "
            f"0 to {geometry.pages - 1}."
        )


def require_keys(query_starts: Array, kv_lengths: Array, causal: bool) -> None:
    """Every query must see a key."""
    queries = np.diff(query_starts)
    if (unseeing := kv_lengths < (queries if causal else np.minimum(queries, 1))).any():
        (at,) = first_index(unseeing)
        raise InputError(
            f"sequence {at} has {counted(queries[at], 'query', 'queries')} and "
            f"{counted(kv_lengths[at], 'key')}, so some query sees no key. Its length must count "
            "the new tokens too; or pass empty_rows=True."
        )


def table_of(
    indptr: Array, indices: Array, last_page_lengths: Array, page_size: int
) -> tuple[Array, Array]:
    """The block table and the lengths that FlashInfer's three arrays stand for."""
    require_starts("page_starts", indptr)
    if indptr[-1] > len(indices):
        raise InputError(
            f"page_starts ends at {indptr[-1]}, but pages has "
            f"{counted(len(indices), 'entry', 'entries')}."
        )
    counts = np.diff(indptr)
    if (unfit := (counts > 0) & ((last_page_lengths < 1) | (last_page_lengths > page_size))).any():
        at = first_index(unfit)
        raise InputError(
            f"{subscript('last_page_lengths', at)} is {last_page_lengths[at]}; give 1 to "
            f"{page_size}, which stands for a full page."
        )
    is_used = np.arange(counts.max(initial=0)) < counts[:, None]
    table = np.zeros(is_used.shape, np.int32)
    table[is_used] = indices[: indptr[-1]]
    lengths = np.where(counts > 0, (counts - 1) * page_size + last_page_lengths, 0)
    return table, lengths.astype(np.int32)


def lists_of(block_table: Array, kv_lengths: Array, page_size: int) -> tuple[Array, Array, Array]:
    """The inverse of `table_of`."""
    is_used = np.arange(block_table.shape[1]) * page_size < kv_lengths[:, None]
    indptr = np.append(0, is_used.sum(axis=1).cumsum())
    last = np.where(kv_lengths > 0, (kv_lengths - 1) % page_size + 1, 0)
    return indptr.astype(np.int32), block_table[is_used], last.astype(np.int32)
