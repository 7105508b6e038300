"""Launchers that write tokens to a paged KV cache, and read them back."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from bitparity.device.codegen.declarations import format_type, recipe_struct
from bitparity.device.ops.cache_arguments import (
    PagedCache,
    Share,
    can_check,
    indices,
    named,
    refuse_any,
    struct,
)
from bitparity.device.runtime.launching import Entry, blocks_for, device_of
from bitparity.device.runtime.tensors import dense, dense_matrix, value_type
from bitparity.reference.base.arrays import ceil_div
from bitparity.reference.base.counting import counted
from bitparity.reference.base.errors import InputError, one_of
from bitparity.reference.caches.record import Field
from bitparity.reference.caches.schemes import PAIRINGS, Scheme, cache_scheme
from bitparity.reference.recipes.record import Recipe

_PIECE, _LONGEST_PIECE, _WARP = 8, 32, 32
_WINDOW = 16  # as in across_tokens.cuh
# Enough to fill a GPU with threads that each load so many bytes. That many hide memory's latency,
# and the work of finding a slot.
_MANY_ELEMENTS, _BYTES_OF_A_THREAD = 1 << 20, 128
# Each token takes registers, for its slot and for any angles.
_MOST_TOKENS, _MOST_TURNED_TOKENS = 4, 2

Tensors = Tensor | Sequence[Tensor]
Scales = Tensor | float | Sequence[Tensor | float]


def write_cache(
    values: Tensors,
    caches: Tensors,
    slots: Tensor,
    given_scales: Scales = (),
    *,
    rope: str | None = None,
    positions: Tensor | None = None,
    cos_sin: Tensor | None = None,
    check_indices: bool = True,
    **scheme: Any,
) -> None:
    """Store each token at its slot, in place, and skip those whose slot is negative.

    `values`, `caches` and `given_scales` are as in `bitparity explain cache/write`, such as
    (k, v), (k_cache, v_cache) and (k_scale, v_scale). The other keywords are that contract's
    `layout`, `format`, `scales`, `recipe` and `division`. With `rope`, the keys are first turned
    in float32 by the rows `positions` of `cos_sin`.

    `check_indices` refuses a slot or position that is out of range, and so waits for the GPU.
    Without it, such a token is skipped, or not turned.
    """
    cache = PagedCache(cache_scheme(**scheme), caches, given_scales)
    slots, fields = indices("slots", slots), cache.layout.values
    given = named("values", values, [field.name for field in fields])
    tensors = [_tokens(cache, field, given[field.name], len(slots)) for field in fields]
    if len({each.dtype for each in tensors}) > 1:
        raise InputError(f"{' and '.join(given)} differ in dtype; convert one.")
    device_of([*tensors, *cache.tensors.values(), slots, positions, cos_sin])
    check_indices = check_indices and can_check(slots)
    if check_indices:
        cache.require_slots(slots)
    if rope is not None:
        one_of("rope", rope, PAIRINGS)
        positions, cos_sin = _rope_arguments(cache, slots, positions, cos_sin, check_indices)
    elif positions is not None or cos_sin is not None:
        raise InputError("positions or cos_sin is given; pass rope='neox' or rope='gptj' too.")
    _launch_writers(cache, tensors, slots, rope, positions, cos_sin)
    cache.copy_back()


def _launch_writers(
    cache: PagedCache,
    tensors: Sequence[Tensor],
    slots: Tensor,
    rope: str | None,
    positions: Tensor | None,
    cos_sin: Tensor | None,
) -> None:
    fields = cache.layout.values
    input_type = value_type(fields[0].name, tensors[0].dtype)
    is_large = tensors[0].numel() >= _MANY_ELEMENTS
    parts, blocks, writers, turning = [], [], [], [0] * 5
    for field, tensor in zip(fields, tensors, strict=True):
        table = cos_sin if field == cache.scheme.rotated else None
        share = _large_share(cache, field, tensor.itemsize, table) if is_large else None
        share = share or _share(cache, field, _least_piece(cache), table)
        part, threads = cache.part(field, tensor, share)
        parts.append(part)
        blocks.append(blocks_for(threads))
        turned = "Unturned"
        if positions is not None and table is not None:
            is_aligned = _turns_whole_pieces(tensor.shape[-1], table, share.piece)
            turning = [positions.data_ptr(), table.data_ptr(), *table.shape, is_aligned]
            turned = f"Turned<Pairing::{rope}, {value_type('cos_sin', table.dtype)}>"
        types = f"{input_type}, {_recipe_type(cache.scheme, field)}"
        writers.append(
            f"AcrossTokens<{types}, {share.piece}>"
            if share.tokens == _WINDOW
            else f"AlongHeads<{types}, {turned}, {share.piece}, {share.heads}, {share.tokens}>"
        )
    # A cache of keys alone has no blocks for its second part.
    second_share = ceil_div(sum(blocks[1:]) << 32, max(sum(blocks), 1))
    _entry(cache.scheme, "write", (writers[0], writers[-1])).launch(
        sum(blocks),
        [parts[0], parts[-1], second_share, slots, len(slots), cache.pages, struct(turning)],
        starts_early=True,
    )


def read_cache(
    caches: Tensors,
    slots: Tensor,
    given_scales: Scales = (),
    *,
    out_dtype: torch.dtype = torch.bfloat16,
    check_indices: bool = True,
    **scheme: Any,
) -> tuple[Tensor, ...]:
    """Return the values of the tokens at `slots`, such as (k, v). A negative slot reads as zeros.

    The other arguments are those of `write_cache`.
    """
    cache = PagedCache(cache_scheme(**scheme), caches, given_scales)
    slots, output = indices("slots", slots), value_type("out_dtype", out_dtype)
    device_of([*cache.tensors.values(), slots])
    if check_indices and can_check(slots):
        cache.require_slots(slots)
    results = []
    for field in cache.layout.values:
        results.append(slots.new_empty(cache.shape_of(field, len(slots)), dtype=out_dtype))
        share = Share(_PIECE, ceil_div(results[-1].shape[-1], _PIECE))
        part, threads = cache.part(field, results[-1], share)
        choices = output, _recipe_type(cache.scheme, field), format_type(field.format)
        _entry(cache.scheme, "read", choices).launch(
            blocks_for(threads), [part, slots, cache.pages]
        )
    return tuple(results)


def _entry(scheme: Scheme, verb: str, choices: Sequence[str]) -> Entry:
    appendix = recipe_struct(_in_a_quick_way(scheme.recipe)) if scheme.recipe else ""
    return Entry(f"cache/{verb}.cu", f"{verb}_cache<{', '.join(choices)}>", appendix=appendix)


def _in_a_quick_way(recipe: Recipe) -> Recipe:
    """Where a kernel may choose, it multiplies each element, and does not divide it."""
    if recipe.ways is None:
        return recipe
    factor, scaled = next(
        (factor, scaled)
        for factor, scaled in recipe.ways.scalings
        if factor.endswith("/ scale") and scaled.startswith("x * factor")
    )
    # NVFP4 has a scale for every 16 values, so even that division counts.
    rule = recipe.scale_rule
    if recipe.tensor_scale and "scale_rule" not in recipe.ways.fixed:
        rule = next((r for r in recipe.ways.scale_rules if not r.startswith("amax /")), rule)
    return replace(recipe, scale_rule=rule, factor=factor, scaled=scaled)


def _recipe_type(scheme: Scheme, field: Field) -> str:
    return "Chosen" if scheme.is_quantized(field) else "Unquantized"


def _tokens(cache: PagedCache, field: Field, tensor: Tensor, tokens: int) -> Tensor:
    """A slice of a wider projection is used where it lies."""
    is_slice = isinstance(tensor, Tensor) and tensor.ndim > 1 and tensor[:1].is_contiguous()
    if not is_slice or (tensor.data_ptr() | tensor.stride(0) * tensor.itemsize) % 16:
        tensor = dense(field.name, tensor)
    if tuple(tensor.shape) != (due := cache.shape_of(field, tokens)):
        raise InputError(
            f"{field.name} has shape {list(tensor.shape)}, but the slots and the cache need "
            f"{list(due)}."
        )
    if cache.scheme.dtype not in (None, str(tensor.dtype).removeprefix("torch.")):
        raise InputError(
            f"{field.name} has dtype {tensor.dtype}, but this cache holds {cache.scheme.dtype}."
        )
    return tensor.resolve_neg()


def _share(cache: PagedCache, field: Field, piece: int, table: Tensor | None) -> Share:
    """One piece. A head's lanes are a power of two if they pass each other values."""
    lanes = ceil_div(field.count(cache.geometry.head_dim), piece)
    scales = cache.layout.scales_of(field)
    if table is not None or (scales and not scales.block):
        lanes = 1 << (lanes - 1).bit_length()
    return Share(piece, lanes)


def _large_share(
    cache: PagedCache, field: Field, value_bytes: int, table: Tensor | None
) -> Share | None:
    """Several pieces, unless the sizes would leave some ragged or apart in the cache."""
    (_, page_size, heads, head_dim), scales = cache.geometry, cache.layout.scales_of(field)
    width, place = field.count(head_dim), cache.place(field)
    if place.group == field.item_bytes and place.head == width * place.vector:
        # The page is transposed.
        items = _BYTES_OF_A_THREAD // (_WINDOW * value_bytes)
        is_ragged = page_size % _WINDOW or width % _PIECE or heads * width % (_WARP * items)
        if is_ragged or scales or table is not None or math.gcd(place.base, place.page) % 16:
            return None
        return Share(items, width // items, tokens=_WINDOW)

    # A store of 16 bytes needs 16 codes, but a shorter piece needs fewer angles.
    prefers_long = cache.scheme.is_quantized(field) and table is None
    for piece in (2 * _PIECE, _PIECE) if prefers_long else (_PIECE, 2 * _PIECE):
        if (
            piece >= _least_piece(cache)
            and not (scales and scales.block and scales.block % piece)
            and cache.place(field, piece).is_dense
            and (table is None or _turns_whole_pieces(width, table, piece))
        ):
            break
    else:
        return None
    share, pieces = _share(cache, field, piece, table), _BYTES_OF_A_THREAD // (piece * value_bytes)
    own_heads, token_bits = math.gcd(heads, pieces), 0
    if place.vector_bits:
        # A split key's piece shares a sector with the next token's, so a warp takes as many tokens
        # as it can: a sector that two blocks write is slow. A head that shuffles stays in its warp.
        lanes_together = share.lanes if scales or table is not None else 1
        token_bits = max((_WARP // lanes_together).bit_length() - 1, 0)
        own_heads = min(own_heads, 2) if table is None else own_heads
    tokens = min(pieces // own_heads, _MOST_TOKENS if table is None else _MOST_TURNED_TOKENS)
    return share._replace(heads=own_heads, tokens=tokens, token_bits=token_bits)


def _turns_whole_pieces(width: int, table: Tensor, piece: int) -> bool:
    return math.gcd(width, table.shape[1] // 2) % piece == 0 and width <= _WARP * piece


def _least_piece(cache: PagedCache) -> int:
    """So many values to a thread that those under one scale fit into a warp."""
    recipe = cache.scheme.recipe
    if recipe is None or recipe.static:
        return _PIECE
    widest = max(field.count(cache.geometry.head_dim) for field in cache.layout.values)
    block = recipe.block if isinstance(recipe.block, int) else 1 << (widest - 1).bit_length()
    is_odd = isinstance(recipe.block, int) and (block < _PIECE or block & (block - 1))
    if is_odd or block > _WARP * _LONGEST_PIECE:
        raise InputError(
            f"a scale covers {recipe.block if is_odd else widest} values; the kernel takes a head "
            f"of up to {_WARP * _LONGEST_PIECE}, or blocks of a power of two from {_PIECE}."
        )
    if not recipe.quantizer_names.isdisjoint({"lowest", "highest", "peak"}):
        raise InputError(f"recipe is {recipe.name!r}; the kernel takes scales from amax alone.")
    return max(block // _WARP, _PIECE)


def _rope_arguments(
    cache: PagedCache, slots: Tensor, positions: Tensor | None, cos_sin: Tensor | None, check: bool
) -> tuple[Tensor, Tensor]:
    if positions is None or cos_sin is None:
        raise InputError("rope is set; pass positions and cos_sin too.")
    positions, cos_sin = (
        indices("positions", positions, len(slots)),
        dense_matrix("cos_sin", cos_sin),
    )
    (rows, rotary), width = cos_sin.shape, cache.shape_of(cache.scheme.rotated, 0)[-1]
    if rotary % 2 or rotary > width:
        raise InputError(
            f"cos_sin has {counted(rotary, 'column')}; give an even number, at most {width}."
        )
    if check:
        is_missing = ((positions < 0) | (positions >= rows)) & (slots >= 0)
        refuse_any("positions", positions, is_missing, f"cos_sin has {counted(rows, 'row')}")
    return positions, cos_sin
