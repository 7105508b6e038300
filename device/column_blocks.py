"""Launchers of the kernels that are compiled for one recipe whose blocks run down the columns."""

import math
from pathlib import Path

import torch

from bitparity.device.declarations import cpp_bool, recipe_struct
from bitparity.device.launching import Argument, blocks_for, is_large, launch
from bitparity.device.program import Program
from bitparity.device.tensors import stored_dtype, value_type
from bitparity.device.tuned_recipes import empty_codes, empty_zero_points
from bitparity.reference.formulas import FUNCTIONS, names_in
from bitparity.reference.recipe_record import INPUT_CONSTANTS, Recipe

_PIECE, _DECODED_ROWS, _TILE = 8, 4, 128  # as in column_blocks.cu
_BLOCKS = (16, 32, 64, 128)
_KNOWN_TO_SCALED = {
    *("x", "scale", "factor", "zero_point", "element_max"),
    *(*INPUT_CONSTANTS, *FUNCTIONS),
}
# These get a build of their own at any size, and others only for a large array.
_HOT = ("fp8_128x1.deepgemm", "int4.gptq")


def decodes(recipe: Recipe, shape: tuple[int, ...]) -> bool:
    block = shape[-2] if recipe.block == "axis" else recipe.block
    return (
        (recipe.name in _HOT or is_large(math.prod(shape)))
        and recipe.axis in (-2, len(shape) - 2)
        and isinstance(block, int)
        and 0 not in shape
        and not (shape[-2] % block or block % _DECODED_ROWS or shape[-1] % _PIECE)
        and recipe.element_type.kind != "table"
        and recipe.element_type.bits <= 8
        and not recipe.tensor_scale
    )


def takes(recipe: Recipe, shape: tuple[int, ...]) -> bool:
    return (
        decodes(recipe, shape)
        and recipe.block in _BLOCKS
        and recipe.rounding != "stochastic"
        and recipe.nonfinite not in ("poison", "refuse")
        and not recipe.amax_limit
        and "peak" not in recipe.quantizer_names
        and names_in(recipe.scaled) <= _KNOWN_TO_SCALED
    )


def quantize(
    x: torch.Tensor, recipe: Recipe, grid: tuple[int, ...], nibbles: bool, sources: Path
) -> list[torch.Tensor]:
    codes = empty_codes(x, recipe, nibbles)
    scales = x.new_empty(grid, dtype=stored_dtype(recipe.scale_type))
    zero_points = empty_zero_points(scales, recipe)
    rows, columns = math.prod(x.shape[:-1]), x.shape[-1]
    down, across = -(-rows // _TILE), -(-columns // _TILE)
    entry = f"quantize_columns<{value_type('x', x.dtype)}, Chosen, {cpp_bool(nibbles)}>"
    arguments: list[Argument] = [x, codes, scales, zero_points, rows, columns // _PIECE, across]
    launch(_program(entry, recipe, sources), entry, down * across, arguments)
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
        _program(entry, recipe, sources),
        entry,
        math.prod(codes.shape[:-1]) // _DECODED_ROWS * across,
        [codes, scales, zero_points, values, *sizes],
    )
    return values


def _program(entry: str, recipe: Recipe, sources: Path) -> Program:
    return Program(sources / "column_blocks.cu", (entry,), recipe_struct(recipe))
