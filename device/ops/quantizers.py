"""Quantising and dequantising, by a tuned kernel or by the general one."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import torch

from bitparity.device.ops import any_recipe, column_blocks, tuned_recipes
from bitparity.device.ops.any_recipe import Geometry
from bitparity.device.ops.packing import pack, unpack
from bitparity.device.runtime.program import KERNEL_FOLDER
from bitparity.device.runtime.tensors import dense, dense_items, per_expert
from bitparity.reference.base.errors import InputError, whole_number
from bitparity.reference.formats.table import get_format
from bitparity.reference.layouts.record import Layout
from bitparity.reference.layouts.table import layout as get_layout
from bitparity.reference.recipes.record import Recipe
from bitparity.reference.recipes.table import recipe as get_recipe


def code_layout_for(recipe: Recipe, chosen: str | Layout | None) -> Layout:
    element = recipe.element_type
    layout = get_layout(chosen or ("nibbles" if element.bits == 4 else "row_major"))
    if not layout.holds(element):
        raise InputError(
            f"code_layout is {layout.name!r}, which cannot hold {element.name} codes; "
            "use row_major."
        )
    return layout


def _packed(array: torch.Tensor, layout: Layout, sources: Path) -> torch.Tensor:
    return array if layout.name == "row_major" else pack(array, layout, sources=sources)


def _unpacked(
    buffer: torch.Tensor, layout: Layout, shape: tuple[int, ...], sources: Path
) -> torch.Tensor:
    return buffer if layout.name == "row_major" else unpack(buffer, layout, shape, sources=sources)


def _addressed(scale_layout: Layout) -> Layout:
    """The layout in which a tuned kernel finds its scales. Bit fields take a second kernel."""
    return scale_layout if scale_layout.bits is None else get_layout("row_major")


@contextmanager
def refusals(recipe: Recipe, like: torch.Tensor) -> Iterator[torch.Tensor | None]:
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
    x: torch.Tensor,
    recipe: str | Recipe,
    tensor_scale: torch.Tensor | float = 1.0,
    *,
    random_bits: torch.Tensor | None = None,
    random_width: int = 16,
    code_layout: str | Layout | None = None,
    scale_layout: str | Layout = "row_major",
    sources: Path = KERNEL_FOLDER,
) -> tuple[torch.Tensor, ...]:
    """Codes, scales and any zero points of `[rows, columns]` or `[experts, rows, columns]`.

    `tensor_scale` is the encode or decode scale of a recipe that has one; a static recipe gives
    codes alone. Stochastic rounding takes int32 `random_bits` of x's shape.
    """
    x, recipe = dense("x", x), get_recipe(recipe)
    code_layout, scale_layout = code_layout_for(recipe, code_layout), get_layout(scale_layout)
    grid = Geometry.of(recipe, tuple(x.shape)).grid
    if (recipe.rounding == "stochastic") != (random_bits is not None):
        raise InputError(
            f"recipe has rounding={recipe.rounding!r}; pass random_bits, one int32 per "
            f"element, with 'stochastic' and only then."
        )
    if random_bits is not None:
        random_bits = dense_items("random_bits", random_bits, 4, x.numel())
    random_width = whole_number("random_width", random_width, 1, 31)
    tensor_scales = None
    if recipe.tensor_scale:
        tensor_scales = per_expert("tensor_scale", tensor_scale, x, x.shape[:-2])

    x = any_recipe.transformed(x, recipe, sources)
    tuned = tuned_recipes.takes(recipe, tuple(x.shape))
    nibbles, written = False, get_layout("row_major")
    with refusals(recipe, x) as refused:
        if tuned and tuned_recipes.in_a_warp(recipe):
            nibbles, written = code_layout.name == "nibbles", _addressed(scale_layout)
            codes, *per_block = tuned_recipes.quantize(
                x,
                recipe,
                tensor_scales,
                random_bits,
                random_width,
                refused,
                grid,
                nibbles,
                written,
                sources,
            )
        elif tuned:
            codes, *per_block = tuned_recipes.quantize_cells(
                x, recipe, tensor_scales, refused, grid, sources
            )
        elif column_blocks.takes(recipe, tuple(x.shape)):
            nibbles = code_layout.name == "nibbles"
            codes, *per_block = column_blocks.quantize(x, recipe, grid, nibbles, sources)
        else:
            codes, *per_block = any_recipe.quantize(
                x, recipe, tensor_scales, random_bits, random_width, refused, sources
            )
    if written != scale_layout:
        per_block = [_packed(array, scale_layout, sources) for array in per_block]
    return codes if nibbles else _packed(codes, code_layout, sources), *per_block


def tensor_scale(
    x: torch.Tensor, recipe: str | Recipe, *, sources: Path = KERNEL_FOLDER
) -> torch.Tensor:
    """The recipe's tensor-wide scale for each expert of `x`, from its amax."""
    x, recipe = dense("x", x), get_recipe(recipe)
    if recipe.tensor_scale is None:
        raise InputError(f"recipe is {recipe.name!r}, which has no tensor-wide scale.")
    tuned = x.ndim and tuned_recipes.takes(recipe, tuple(x.shape)) and not recipe.depends_on_dtype
    kernels = tuned_recipes if tuned else any_recipe
    scales: torch.Tensor = kernels.tensor_scale(
        any_recipe.transformed(x, recipe, sources), recipe, sources
    )
    return scales


def dequantize(
    codes: torch.Tensor,
    scales: torch.Tensor | None,
    recipe: str | Recipe,
    tensor_wide: torch.Tensor | float | None = None,
    *,
    zero_points: torch.Tensor | None = None,
    code_layout: str | Layout | None = None,
    scale_layout: str | Layout = "row_major",
    out_dtype: torch.dtype = torch.float32,
    sources: Path = KERNEL_FOLDER,
) -> torch.Tensor:
    """The values of what `quantize` returned. `tensor_wide` is what the recipe's decoder takes."""
    codes, recipe = dense("codes", codes), get_recipe(recipe)
    code_layout, scale_layout = code_layout_for(recipe, code_layout), get_layout(scale_layout)
    codes, shape = dense_items("codes", codes, code_layout.word_bytes), tuple(codes.shape)
    if code_layout.name != "row_major":
        shape = code_layout.unpacked_shape(shape)
    grid = Geometry.of(recipe, shape).grid
    count = math.prod(scale_layout.buffer_shape(grid))

    def per_block(
        argument: str, buffer: torch.Tensor | None, format: str | None
    ) -> torch.Tensor | None:
        if format is None:
            return None
        if buffer is None:
            raise InputError(f"{argument} is missing; {recipe.name} decodes with them.")
        item_bytes = max(get_format(format).code_dtype.itemsize, scale_layout.word_bytes)
        return dense_items(argument, buffer, item_bytes, count)

    scales = per_block("scales", scales, None if recipe.static else recipe.scale_format)
    zero_points = per_block("zero_points", zero_points, recipe.zero_point_format)
    per_matrix = None
    if name := recipe.decoder_argument:
        if tensor_wide is None:
            raise InputError(f"tensor_wide is missing; {recipe.name} decodes with {name}.")
        per_matrix = per_expert(name, tensor_wide, codes, shape[:-2])

    tuned = tuned_recipes.decodes(recipe, shape)
    in_columns = column_blocks.decodes(recipe, shape)
    nibbles = (tuned or in_columns) and code_layout.name == "nibbles"
    if not nibbles:
        codes = _unpacked(codes, code_layout, shape, sources)
    read = _addressed(scale_layout) if tuned else get_layout("row_major")
    if read != scale_layout:
        scales, zero_points = (
            None if buffer is None else _unpacked(buffer, scale_layout, grid, sources)
            for buffer in (scales, zero_points)
        )
    if tuned:
        return tuned_recipes.dequantize(
            codes, scales, zero_points, recipe, per_matrix, out_dtype, grid, nibbles, read, sources
        )
    if in_columns:
        return column_blocks.dequantize(
            codes, scales, zero_points, recipe, out_dtype, grid, nibbles, sources
        )
    return any_recipe.dequantize(codes, scales, zero_points, recipe, per_matrix, out_dtype, sources)
