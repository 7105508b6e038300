"""Launchers of the kernels that are compiled for one recipe whose blocks run down the columns."""

import math

import torch

from bitparity.device.codegen.declarations import cpp_bool, recipe_struct
from bitparity.device.ops.recipe_arguments import Arrays
from bitparity.device.runtime.launching import Entry, blocks_for, is_large
from bitparity.reference.base.arrays import ceil_div
from bitparity.reference.recipes.formulas import FUNCTIONS, names_in
from bitparity.reference.recipes.record import INPUT_CONSTANTS, Recipe

_FILE = "quantize/column_blocks.cu"
_PIECE, _HELD_ROWS, _DECODED_ROWS, _TILE = 8, 8, 4, 128  # as in column_blocks.cu
_AMAX_TURNS = 32
_BLOCKS = (16, 32, 64, 128)
_KNOWN_TO_SCALED = {
    *("x", "scale", "factor", "zero_point", "element_max"),
    *(*INPUT_CONSTANTS, *FUNCTIONS),
}
# These get a build of their own at any size, and others only for a large array.
_HOT = ("fp8_128x1.deepgemm", "int4.gptq", "int8.ft")


def decodes(recipe: Recipe, shape: tuple[int, ...]) -> bool:
    """Whether `dequantize` runs the recipe on this shape. `takes` says so of `quantize`."""
    block = shape[-2] if recipe.block == "axis" else recipe.block
    return (
        (recipe.name in _HOT or is_large(math.prod(shape)))
        and recipe.axis in (-2, len(shape) - 2)
        and isinstance(block, int)
        and 0 not in shape
        and not (shape[-2] % block or block % _DECODED_ROWS or shape[-1] % _PIECE)
        and recipe.element_type.bits <= 8
        and not recipe.tensor_scale
    )


def takes(recipe: Recipe, shape: tuple[int, ...]) -> bool:
    return (
        decodes(recipe, shape)
        and (recipe.block in _BLOCKS or _takes_whole_columns(recipe, shape))
        and recipe.rounding != "stochastic"
        and recipe.nonfinite not in ("poison", "refuse")
        and not recipe.amax_limit
        and "peak" not in recipe.quantizer_names
        and names_in(recipe.scaled) <= _KNOWN_TO_SCALED
    )


def _takes_whole_columns(recipe: Recipe, shape: tuple[int, ...]) -> bool:
    return (
        recipe.block == "axis"
        and shape[-2] % (_HELD_ROWS if len(shape) == 2 else _TILE) == 0
        and recipe.nonfinite != "skip_unless_all"
        and recipe.quantizer_names.isdisjoint({"lowest", "highest"})
    )


def quantize(a: Arrays) -> None:
    x, struct = a.values, recipe_struct(a.recipe)
    rows, (height, columns) = math.prod(x.shape[:-1]), x.shape[-2:]
    across, pieces = ceil_div(columns, _TILE), columns // _PIECE
    build, amaxes = [f"quantize_columns<{a.value_type}, Chosen, {cpp_bool(a.nibbles)}>"], None
    if a.recipe.block == "axis":
        # A whole column spans several tiles, so its amax takes a pass of its own.
        build.append(f"column_amax<{a.value_type}, Chosen, {_AMAX_TURNS}>")
        amaxes = x.new_zeros(a.geometry.grid, dtype=torch.float32)
        down = ceil_div(height, _TILE // _HELD_ROWS * _AMAX_TURNS)
        Entry(_FILE, build[1], build, struct).launch(
            rows // height * down * across, [x, amaxes, height, pieces, across, down]
        )
    Entry(_FILE, build[0], build, struct).launch(
        ceil_div(rows, _TILE) * across,
        [x, a.codes, a.scales, a.zero_points, rows, pieces, across, amaxes, height],
    )


def dequantize(a: Arrays) -> None:
    *outer, columns = a.values.shape
    height, across = a.geometry.cell[0], blocks_for(columns, _PIECE)
    name = f"dequantize_columns<{a.value_type}, Chosen, {cpp_bool(a.nibbles)}>"
    Entry(_FILE, name, appendix=recipe_struct(a.recipe)).launch(
        math.prod(outer) // _DECODED_ROWS * across,
        [a.codes, a.scales, a.zero_points, a.values, height, columns // _PIECE, across],
    )
