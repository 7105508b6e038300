"""Launchers that write tokens to a paged KV cache, and read them back."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from bitparity.device.codegen.declarations import format_type, recipe_struct
from bitparity.device.ops.cache_arguments import PagedCache, indices, named, refuse_any, struct
from bitparity.device.runtime.launching import Entry, blocks_for, device_of
from bitparity.device.runtime.tensors import dense, dense_matrix, value_type
from bitparity.reference.base.arrays import ceil_div
from bitparity.reference.base.counting import counted
from bitparity.reference.base.errors import InputError, one_of
from bitparity.reference.caches.record import Field
from bitparity.reference.caches.schemes import PAIRINGS, Scheme, cache_scheme
from bitparity.reference.recipes.record import Recipe

_PIECE, _LONGEST_PIECE, _WARP = 8, 32, 32
# The values and tokens of a thread, where there are enough to fill a GPU. A store of 16 bytes needs
# more codes than values, and a stored scale costs least where few threads work it out.
_FOR_VALUES, _FOR_CODES, _FOR_SCALES, _FOR_SPLIT_PAGES = (8, 4), (16, 2), (32, 1), (8, 16)
_MANY_ELEMENTS = 1 << 20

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
    if check_indices:
        cache.require_slots(slots)
    if rope is not None:
        one_of("rope", rope, PAIRINGS)
        positions, cos_sin = _rope_arguments(cache, slots, positions, cos_sin, check_indices)
    elif positions is not None or cos_sin is not None:
        raise InputError("positions or cos_sin is given; pass rope='neox' or rope='gptj' too.")
    widths = [each.shape[-1] for each in tensors]
    widths += [] if cos_sin is None else [cos_sin.shape[1] // 2]
    piece, tokens_each = _share_of_a_thread(cache, widths, tensors[0].numel())
    turning, table_type = [0] * 5, "FP32"
    if positions is not None and cos_sin is not None:
        is_aligned = math.gcd(*widths) % piece == 0
        turning = [positions.data_ptr(), cos_sin.data_ptr(), *cos_sin.shape, is_aligned]
        table_type = value_type("cos_sin", cos_sin.dtype)

    parts, blocks = [], []
    for field, tensor in zip(fields, tensors, strict=True):
        part, threads = cache.part(field, tensor, piece, tokens_each, _lanes(cache, field, piece))
        parts.append(part)
        blocks.append(blocks_for(threads))
    # A cache of keys alone has no blocks for its second part.
    both = fields[0], fields[-1]
    choices = (
        value_type(fields[0].name, tensors[0].dtype),
        *(_recipe_type(cache.scheme, field) for field in both),
        table_type,
        *(f"Pairing::{rope if rope and f == cache.scheme.rotated else 'none'}" for f in both),
        f"{piece}, {tokens_each}",
    )
    second_share = ceil_div(sum(blocks[1:]) << 32, max(sum(blocks), 1))
    _entry(cache.scheme, "write", choices).launch(
        sum(blocks),
        [parts[0], parts[-1], second_share, slots, len(slots), cache.pages, struct(turning)],
    )
    cache.copy_back()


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
    if check_indices:
        cache.require_slots(slots)
    results = []
    for field in cache.layout.values:
        results.append(slots.new_empty(cache.shape_of(field, len(slots)), dtype=out_dtype))
        part, threads = cache.part(field, results[-1], _PIECE, 1)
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
    factor, scaled = next(each for each in recipe.ways.scalings if each[1].startswith("x * factor"))
    return replace(recipe, factor=factor, scaled=scaled)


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


def _share_of_a_thread(cache: PagedCache, widths: Sequence[int], elements: int) -> tuple[int, int]:
    """How many values of each token, and how many tokens."""
    recipe, least = cache.scheme.recipe, _least_piece(cache)
    if elements < _MANY_ELEMENTS:
        return least, 1
    shares = [_FOR_CODES] if recipe else []
    if cache.layout.name == "split":
        shares = [(_FOR_SPLIT_PAGES[0], math.gcd(_FOR_SPLIT_PAGES[1], cache.geometry.page_size))]
    elif recipe and not recipe.static and not cache.scheme.dtype:
        shares.insert(0, _FOR_SCALES)
    whole = math.gcd(*widths, recipe.block if recipe and isinstance(recipe.block, int) else 0)
    piece, tokens = next((each for each in shares if whole % each[0] == 0), _FOR_VALUES)
    return (piece, tokens) if piece >= least else (least, 1)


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


def _lanes(cache: PagedCache, field: Field, piece: int) -> int:
    """The threads of one head. They are a power of two if they share a scale."""
    lanes, scales = (
        ceil_div(field.count(cache.geometry.head_dim), piece),
        cache.layout.scales_of(field),
    )
    return 1 << (lanes - 1).bit_length() if scales and not scales.block else lanes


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
