"""Launchers of the kernels that are compiled for one recipe whose blocks run down the columns."""

import math
from pathlib import Path

import torch

from bitparity.device.codegen.declarations import cpp_bool, recipe_struct
from bitparity.device.ops.tuned_recipes import empty_codes, empty_zero_points
from bitparity.device.runtime.launching import Argument, blocks_for, is_large, launch
from bitparity.device.runtime.program import Program
from bitparity.device.runtime.tensors import stored_dtype, value_type
from bitparity.reference.recipes.formulas import FUNCTIONS, names_in
from bitparity.reference.recipes.record import INPUT_CONSTANTS, Recipe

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


def quantize(
    x: torch.Tensor, recipe: Recipe, grid: tuple[int, ...], nibbles: bool, sources: Path
) -> list[torch.Tensor]:
    codes = empty_codes(x, recipe, nibbles)
    scales = x.new_empty(grid, dtype=stored_dtype(recipe.scale_type))
    zero_points = empty_zero_points(scales, recipe)
    rows, columns = math.prod(x.shape[:-1]), x.shape[-1]
    down, across = -(-rows // _TILE), -(-columns // _TILE)
    input_type, height, pieces = value_type("x", x.dtype), x.shape[-2], columns // _PIECE
    entries = [f"quantize_columns<{input_type}, Chosen, {cpp_bool(nibbles)}>"]
    entries += [f"column_amax<{input_type}, Chosen, {_AMAX_TURNS}>"] * (recipe.block == "axis")
    program, amaxes = _program(entries, recipe, sources), None
    if recipe.block == "axis":
        amaxes = x.new_zeros(grid, dtype=torch.float32)
        tiles_down = -(-height // (_TILE // _HELD_ROWS * _AMAX_TURNS))
        blocks = rows // height * tiles_down * across
        launch(program, entries[1], blocks, [x, amaxes, height, pieces, across, tiles_down])
    arguments: list[Argument] = [x, codes, scales, zero_points, rows, pieces, across]
    launch(program, entries[0], down * across, [*arguments, amaxes, height])
    return [array for array in (codes, scales, zero_points) if array is not None]


def dequantize(
    codes: torch.Tensor,
    scales: torch.Tensor | None,
    zero_points: torch.Tensor | None,
    recipe: Recipe,
    out_dtype: torch.dtype,
    grid: tuple[int, ...],
    nibbles: bool,
    sources: Path,
) -> torch.Tensor:
    output_type = value_type("out_dtype", out_dtype)
    entry = f"dequantize_columns<{output_type}, Chosen, {cpp_bool(nibbles)}>"
    values = codes.new_empty((*codes.shape[:-1], grid[-1]), dtype=out_dtype)
    across = blocks_for(grid[-1], _PIECE)
    sizes = codes.shape[-2] // grid[-2], grid[-1] // _PIECE, across
    launch(
        _program([entry], recipe, sources),
        entry,
        math.prod(codes.shape[:-1]) // _DECODED_ROWS * across,
        [codes, scales, zero_points, values, *sizes],
    )
    return values


def _program(entries: list[str], recipe: Recipe, sources: Path) -> Program:
    return Program(sources / "quantize/column_blocks.cu", tuple(entries), recipe_struct(recipe))
