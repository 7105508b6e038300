"""Quantising and dequantising, by a tuned kernel or by the general one."""

import math
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

from bitparity.device.ops import any_recipe, tuned_recipes
from bitparity.device.ops.packing import empty_buffer, pack, unpack
from bitparity.device.ops.recipe_arguments import Arrays, Geometry
from bitparity.device.runtime.tensors import (
    code_dtype,
    dense,
    dense_items,
    per_expert,
    stored_dtype,
    value_type,
)
from bitparity.reference.base.errors import InputError, whole_number
from bitparity.reference.formats.table import Format, get_format
from bitparity.reference.layouts.record import Layout
from bitparity.reference.layouts.table import layout as get_layout
from bitparity.reference.recipes.record import Recipe
from bitparity.reference.recipes.table import recipe as get_recipe

_ROW_MAJOR, _NIBBLES = get_layout("row_major"), get_layout("nibbles")


def code_layout_for(recipe: Recipe, chosen: str | Layout | None) -> Layout:
    element = recipe.element_type
    layout = get_layout(chosen or ("nibbles" if element.bits == 4 else "row_major"))
    if not layout.holds(element):
        raise InputError(
            f"code_layout is {layout.name!r}, which cannot hold {element.name} codes; "
            "use row_major."
        )
    return layout


def _addressed(scale_layout: Layout, recipe: Recipe) -> Layout:
    return scale_layout if tuned_recipes.addresses(scale_layout, recipe) else _ROW_MAJOR


def _per_block_formats(recipe: Recipe) -> dict[str, Format]:
    """Of the arrays that the recipe stores beside its codes, by name."""
    formats = {} if recipe.static else {"scales": recipe.scale_type}
    if recipe.zero_point_format:
        formats["zero_points"] = get_format(recipe.zero_point_format)
    return formats


@contextmanager
def refusals(recipe: Recipe, like: Tensor) -> Iterator[Tensor | None]:
    """The flag that a kernel sets on a value that the recipe refuses, which is then an error."""
    may_refuse = recipe.nonfinite == "refuse" or recipe.amax_limit
    refused = like.new_zeros((), dtype=torch.int32) if may_refuse else None
    yield refused
    if refused is not None and refused.item():
        large = f" or a magnitude of {recipe.amax_limit:g} or more" if recipe.amax_limit else ""
        raise InputError(
            f"x holds NaN, inf{large}, which {recipe.name} refuses; clean or rescale x."
        )


def quantize(
    x: Tensor,
    recipe: str | Recipe,
    tensor_scale: Tensor | float = 1.0,
    *,
    random_bits: Tensor | None = None,
    random_width: int = 16,
    code_layout: str | Layout | None = None,
    scale_layout: str | Layout = "row_major",
) -> tuple[Tensor, ...]:
    """Quantise `[rows, columns]` or `[experts, rows, columns]` to codes, scales and zero points.

    `tensor_scale` is the encode or decode scale of a recipe that has one; a static recipe gives
    codes alone. Stochastic rounding takes int32 `random_bits` of x's shape.
    """
    x, recipe = dense("x", x), get_recipe(recipe)
    code_layout, scale_layout = code_layout_for(recipe, code_layout), get_layout(scale_layout)
    shape = tuple(x.shape)
    geometry = Geometry.of(recipe, shape)
    if (recipe.rounding == "stochastic") != (random_bits is not None):
        raise InputError(
            f"recipe has rounding={recipe.rounding!r}; pass random_bits, one int32 per "
            f"element, with 'stochastic' and only then."
        )
    if random_bits is not None:
        random_bits = dense_items("random_bits", random_bits, 4, x.numel())
    random_width = whole_number("random_width", random_width, 1, 31)
    wide = per_expert("tensor_scale", tensor_scale, x, shape[:-2]) if recipe.tensor_scale else None

    # Each kernel writes some layouts itself. Any other takes a second kernel.
    nibbles, written = code_layout.name == "nibbles", _ROW_MAJOR
    tuned = tuned_recipes.takes(recipe, shape, x.device)
    if tuned and tuned_recipes.in_a_warp(recipe):
        kernel, written = tuned_recipes.quantize, _addressed(scale_layout, recipe)
    elif tuned:
        kernel, nibbles = tuned_recipes.quantize_cells, False
    elif tuned_recipes.takes_columns(recipe, shape, x.device):
        kernel = tuned_recipes.quantize_columns
    else:
        kernel, nibbles = any_recipe.quantize, False

    x = any_recipe.transformed(x, recipe)
    dtype = code_dtype(recipe.element_type)
    codes = empty_buffer(_NIBBLES if nibbles else _ROW_MAJOR, shape, dtype, x.device)
    per_block = {
        name: empty_buffer(written, geometry.grid, stored_dtype(format), x.device)
        for name, format in _per_block_formats(recipe).items()
    }
    with refusals(recipe, x) as refused:
        arrays = Arrays(
            recipe=recipe,
            geometry=geometry,
            values=x,
            value_type=value_type("x", x.dtype),
            codes=codes,
            nibbles=nibbles,
            scales=per_block.get("scales"),
            zero_points=per_block.get("zero_points"),
            scale_layout=written,
            tensor_wide=wide,
            random_bits=random_bits,
            random_width=random_width,
            refused=refused,
        )
        kernel(arrays)
    if written != scale_layout:
        per_block = {name: pack(array, scale_layout) for name, array in per_block.items()}
    if not nibbles and code_layout.name != "row_major":
        codes = pack(codes, code_layout)
    return codes, *per_block.values()


def tensor_scale(x: Tensor, recipe: str | Recipe) -> Tensor:
    """Compute the recipe's tensor-wide scale for each expert of `x`, from its amax."""
    x, recipe = dense("x", x), get_recipe(recipe)
    if recipe.tensor_scale is None:
        raise InputError(f"recipe is {recipe.name!r}, which has no tensor-wide scale.")
    takes = x.ndim and tuned_recipes.takes(recipe, tuple(x.shape), x.device)
    tuned = takes and not recipe.depends_on_dtype
    kernel = tuned_recipes.tensor_scale if tuned else any_recipe.tensor_scale
    return kernel(any_recipe.transformed(x, recipe), recipe)


def dequantize(
    codes: Tensor,
    scales: Tensor | None,
    recipe: str | Recipe,
    tensor_wide: Tensor | float | None = None,
    *,
    zero_points: Tensor | None = None,
    code_layout: str | Layout | None = None,
    scale_layout: str | Layout = "row_major",
    out_dtype: torch.dtype = torch.float32,
) -> Tensor:
    """Decode what `quantize` returned. `tensor_wide` is the tensor-wide scale, if any."""
    codes, recipe = dense("codes", codes), get_recipe(recipe)
    code_layout, scale_layout = code_layout_for(recipe, code_layout), get_layout(scale_layout)
    codes, shape = dense_items("codes", codes, code_layout.word_bytes), tuple(codes.shape)
    if code_layout.name != "row_major":
        shape = code_layout.unpacked_shape(shape)
    geometry = Geometry.of(recipe, shape)
    count = math.prod(scale_layout.buffer_shape(geometry.grid))
    per_block = {}
    for name, format in _per_block_formats(recipe).items():
        if (buffer := scales if name == "scales" else zero_points) is None:
            raise InputError(f"{name} is missing; {recipe.name} decodes with them.")
        item_bytes = max(format.code_dtype.itemsize, scale_layout.word_bytes)
        per_block[name] = dense_items(name, buffer, item_bytes, count)
    wide = None
    if argument := recipe.decoder_argument:
        if tensor_wide is None:
            raise InputError(f"tensor_wide is missing; {recipe.name} decodes with {argument}.")
        wide = per_expert(argument, tensor_wide, codes, shape[:-2])

    # Each kernel reads some layouts itself. Any other is unpacked first.
    nibbles, read = code_layout.name == "nibbles", _ROW_MAJOR
    if tuned_recipes.decodes(recipe, shape, codes.device):
        kernel, read = tuned_recipes.dequantize, _addressed(scale_layout, recipe)
    elif tuned_recipes.decodes_columns(recipe, shape, codes.device):
        kernel = tuned_recipes.dequantize_columns
    else:
        kernel, nibbles = any_recipe.dequantize, False
    if not nibbles and code_layout.name != "row_major":
        codes = unpack(codes, code_layout, shape)
    if read != scale_layout:
        per_block = {n: unpack(each, scale_layout, geometry.grid) for n, each in per_block.items()}
    arrays = Arrays(
        recipe=recipe,
        geometry=geometry,
        value_type=value_type("out_dtype", out_dtype),
        values=codes.new_empty(shape, dtype=out_dtype),
        codes=codes,
        nibbles=nibbles,
        scales=per_block.get("scales"),
        zero_points=per_block.get("zero_points"),
        scale_layout=read,
        tensor_wide=wide,
    )
    kernel(arrays)
    return arrays.values
