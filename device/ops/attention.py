"""The launcher of attention over a paged KV cache."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from bitparity.device.codegen.declarations import format_type
from bitparity.device.ops.cache_arguments import PagedCache, struct
from bitparity.device.runtime.launching import Entry, device_of
from bitparity.device.runtime.tensors import dense, dense_like, per_expert, value_type
from bitparity.reference.base.arrays import Array, ceil_div
from bitparity.reference.base.counting import counted
from bitparity.reference.base.errors import InputError, one_of, whole_number
from bitparity.reference.caches import batches
from bitparity.reference.caches.record import Field
from bitparity.reference.caches.schemes import cache_scheme
from bitparity.reference.formats.table import Format, get_format

# As in paged.cu.
_LANES, _HEADS, _WIDEST_VALUE = 32, 8, 512
_MOST_SPLITS = 256
_LSE_UNITS = {"ln": math.log(2), "log2": 1.0}

Tensors = Tensor | Sequence[Tensor]


def paged_attention(
    q: Tensor,
    caches: Tensors,
    tables: Sequence[Tensor],
    given_scales: Tensor | float | Sequence[Tensor | float] = (),
    softmax_scale: Tensor | float | None = None,
    *,
    q_scale: Tensor | float | None = None,
    causal: bool = True,
    window: int | None = None,
    softcap: float | None = None,
    sinks: Tensor | None = None,
    lse: str | None = None,
    sink_in_lse: bool = True,
    empty_rows: bool = False,
    empty_lse: float = -math.inf,
    out_dtype: torch.dtype = torch.bfloat16,
    splits: int = 1,
    check_indices: bool = True,
    **scheme: Any,
) -> Tensor | tuple[Tensor, Tensor]:
    """Attend over a paged cache. If `lse` is "ln" or "log2", return the log-sum-exp too.

    `caches` and `given_scales` are as in `bitparity explain attention/paged`, such as
    (k_cache, v_cache) and (k_scale, v_scale). `tables` is (block_table, query_starts, kv_lengths)
    or (page_starts, pages, last_page_lengths, query_starts). The other keywords are that
    contract's options, and `splits` is how many parts each query's keys are cut into.

    `check_indices` refuses tables that cannot be right, and so waits for the GPU. Without it, or in
    a graph, a page that is out of range gives NaN.
    """
    cache, q = PagedCache(cache_scheme(**scheme), caches, given_scales), dense("q", q)
    keys, rope, values = _fields_of(cache)
    _, _, kv_heads, head_dim = cache.geometry
    q_format = _format_of_queries(q, head_dim + (rope.count(head_dim) if rope else 0))
    tokens, heads, _ = q.shape
    batches.require_heads(heads, kv_heads)
    _require_softmax(causal, window, softcap)
    splits = whole_number("splits", splits, 1, _MOST_SPLITS)
    sinks = None if sinks is None else dense_like("sinks", sinks, (heads,), torch.float32)
    tables = _checked_shapes(tables)
    device_of([q, *cache.tensors.values(), *tables, sinks])
    if check_indices and not (q.is_cuda and torch.cuda.is_current_stream_capturing()):
        arrays = [each.cpu().numpy() for each in tables]
        _require_tables(arrays, tokens, cache, None if empty_rows else causal)
    listed = _as_lists(tables, cache.geometry.page_size)
    if tokens and not len(listed[1]):
        raise InputError(f"q has {counted(tokens, 'token')}, but there is no sequence.")

    out = q.new_empty((tokens, heads, head_dim), dtype=out_dtype if q.itemsize == 1 else q.dtype)
    sums = q.new_empty((tokens, heads), dtype=torch.float32) if lse else None
    partial = q.new_empty((tokens, heads, splits, head_dim + 2), dtype=torch.float32)
    q_scales = None if q_scale is None else _for_each_head("q_scale", q_scale, q, kv_heads)
    k_scales, v_scales = (
        cache.given_scales.get(str(cache.scheme.given_scale(each))) for each in (keys, values)
    )
    scale = per_expert(
        "softmax_scale", q.shape[2] ** -0.5 if softmax_scale is None else softmax_scale, q
    )
    formats = (q_format, keys.format, (rope or keys).format, q_format)
    build = (
        f"attend<{', '.join(map(format_type, formats))}>",
        f"merge<{value_type('out_dtype', out.dtype)}>",
    )
    batch = struct([*(each.data_ptr() for each in listed), len(listed[1]), causal, window or 0])
    group = heads // kv_heads
    Entry("attention/paged.cu", build[0], build).launch(
        (tokens, kv_heads * ceil_div(group, _HEADS), splits),
        [
            q,
            partial,
            batch,
            cache.pages,
            *(_field(cache, each) for each in (keys, rope, values)),
            *map(_head_scales, (q_scales, k_scales)),
            scale,
            np.float32(softcap or 0),
            kv_heads,
            group,
        ],
        _LANES,
    )
    unit = _LSE_UNITS[one_of("lse", lse or "ln", _LSE_UNITS)]
    Entry("attention/paged.cu", build[1], build).launch(
        tokens * heads,
        [
            *(partial, out, sums, sinks, _head_scales(v_scales), heads, group, splits, head_dim),
            *(int(sink_in_lse), np.float32(unit), np.float32(empty_lse)),
        ],
        _LANES,
    )
    return out if sums is None else (out, sums)


def _fields_of(cache: PagedCache) -> tuple[Field, Field | None, Field]:
    """The keys, the rest of MLA's keys, and the values."""
    layout = cache.layout
    holds_others = (f.format.bits < 8 or (f.of and f.holds != "fp32") for f in layout.fields)
    if len(layout.values) != 2 or any(holds_others):
        raise InputError(f"layout is {layout.name!r}, which this kernel cannot read.")
    if (head_dim := cache.geometry.head_dim) > _WIDEST_VALUE:
        raise InputError(f"head_dim is {head_dim}; this kernel takes up to {_WIDEST_VALUE}.")
    first, second = layout.values
    return (first, None, second) if layout.has_heads else (first, second, first)


def _format_of_queries(q: Tensor, width: int) -> Format:
    if not q.is_floating_point() or q.itemsize > 2:
        raise InputError(f"q has dtype {q.dtype}; use float16, bfloat16 or FP8.")
    if q.ndim != 3 or q.shape[2] != width:
        raise InputError(
            f"q has shape {list(q.shape)}; for this cache, give [tokens, heads, {width}]."
        )
    return get_format(str(q.dtype).removeprefix("torch."))


def _require_softmax(causal: bool, window: int | None, softcap: float | None) -> None:
    if window is not None and whole_number("window", window, 1, (1 << 31) - 1) and not causal:
        raise InputError("a window ends at the query's own position, so it needs causal=True.")
    if softcap is not None and not 0 < softcap < math.inf:
        raise InputError(f"softcap is {softcap!r}; give a positive number, or leave it out.")


def _checked_shapes(tables: Sequence[Tensor]) -> list[Tensor]:
    if len(tables) not in (3, 4):
        raise InputError(
            f"tables has {counted(len(tables), 'item')}; give (block_table, query_starts, "
            "kv_lengths), or (page_starts, pages, last_page_lengths, query_starts)."
        )
    count = dense("the lengths", tables[2]).numel()
    if len(tables) == 3:
        width = (0, *dense("block_table", tables[0]).shape)[-1]
        shapes = {
            "block_table": (count, width),
            "query_starts": (count + 1,),
            "kv_lengths": (count,),
        }
    else:
        shapes = {"page_starts": (count + 1,), "pages": (dense("pages", tables[1]).numel(),)}
        shapes |= {"last_page_lengths": (count,), "query_starts": (count + 1,)}
    given = zip(shapes.items(), tables, strict=True)
    return [dense_like(name, tensor, shape, torch.int32) for (name, shape), tensor in given]


def _require_tables(
    arrays: list[Array], tokens: int, cache: PagedCache, causal: bool | None
) -> None:
    """Unless `causal` is None, every query must see a key."""
    if len(arrays) == 3:
        table, starts, lengths = arrays
    else:
        indptr, pages, last, starts = arrays
        table, lengths = batches.table_of(indptr, pages, last, cache.geometry.page_size)
    batches.require_starts("query_starts", starts, tokens, "tokens in q")
    batches.require_pages(table, lengths, cache.geometry)
    if causal is not None:
        batches.require_keys(starts, lengths, causal)


def _as_lists(tables: list[Tensor], page_size: int) -> list[Tensor]:
    """The arrays of `Batch`. A block table is a list of pages with rows of one length."""
    if len(tables) == 3:
        table, starts, lengths = tables
        rows = torch.arange(len(starts), dtype=torch.int32, device=table.device)
        return [starts, lengths, rows * table.shape[1], table]
    page_starts, pages, last, starts = tables
    counts = page_starts.diff()
    lengths = torch.where(counts > 0, (counts - 1) * page_size + last, 0)
    return [starts, lengths, page_starts.clamp(0, len(pages)), pages]


def _for_each_head(name: str, scale: Tensor | float, q: Tensor, kv_heads: int) -> Tensor:
    if (count := math.prod(np.shape(scale))) not in (1, kv_heads):
        raise InputError(f"{name} has {count} elements; give 1, or one for each KV head.")
    return per_expert(name, scale, q, (count,))


def _head_scales(scales: Tensor | None) -> np.void:
    return struct([0, 0] if scales is None else [scales.data_ptr(), len(scales) > 1])


def _field(cache: PagedCache, field: Field | None) -> np.void:
    """`Field`, of no width if there is none."""
    own = field or cache.layout.values[0]
    width, scales = own.count(cache.geometry.head_dim), cache.layout.scales_of(own)
    sizes = [width, (scales.block or width) if scales else 0] if field else [0, 0]
    return struct([*sizes, *cache.place(own), *cache.place(scales or own)])
