"""Launchers of the kernels that are compiled for one recipe and one scale layout."""

import math
from pathlib import Path

import torch

from bitparity.device.codegen.declarations import cpp_bool, layout_type, recipe_struct
from bitparity.device.codegen.recipe_fields import formulas_of, scale_rule_of
from bitparity.device.ops.packing import empty_buffer
from bitparity.device.runtime.launching import (
    THREADS,
    WIDENING_THREADS,
    blocks_for,
    is_large,
    launch,
)
from bitparity.device.runtime.program import Program, for_each_type
from bitparity.device.runtime.tensors import VALUE_TYPES, code_dtype, stored_dtype, value_type
from bitparity.reference.formats.table import get_format
from bitparity.reference.layouts.record import Layout
from bitparity.reference.layouts.table import layout as get_layout
from bitparity.reference.recipes.formulas import names_in
from bitparity.reference.recipes.record import Recipe

_QUANTIZE_PIECE, _QUANTIZE_TURNS = 16, 2
_DEQUANTIZED_BYTES, _DEQUANTIZE_TURNS = 16, 2
_AMAX_PIECE, _AMAX_TURNS = 8, 16
_CELL_PIECE, _MOST_CELL_THREADS = 8, 1024  # as in quantize_cells.cu
_HELD_BYTES = 128
_BLOCKS = (16, 32, 64, 128, 256, 512)
_TILE, _WARP_TILE = (128, 128), (16, 16)

# Each of these is worth a build of its own at any size, and others only for a large array.
HOT_RECIPES = frozenset(
    {
        *(
            f"{family}.{rule}"
            for family in ("mxfp8_e4m3", "mxfp4")
            for rule in ("floor", "ceil", "rceil", "even")
        ),
        *(f"{family}.floor" for family in ("mxfp8_e5m2", "mxfp6_e2m3", "mxfp6_e3m2", "mxint8")),
        *("nvfp4.torchao", "nvfp4.te", "nvfp4.trtllm", "mxfp4.trtllm"),
        *("fp4_ue8m0.trtllm_cpu", "fp4_ue4m3.trtllm_cpu", "fp8_1x128.deepgemm"),
    }
)
# So are these, so that the suite's small and hard inputs reach every path of the tuned kernels.
_ONE_FOR_EACH_PATH = (
    *("fp8_row.vllm", "int8_asymmetric_row.vllm", "fp8_tensor.te", "fp8_128x128.deepgemm"),
    *("nf4.bnb", "q4_0.gguf", "nvfp4_16x16.te", "nvfp4_stochastic.te"),
)


def decodes(recipe: Recipe, shape: tuple[int, ...]) -> bool:
    """Whether dequantize.cu runs the recipe, which may be a variant of a hot one, on this shape."""
    is_hot = recipe.name in HOT_RECIPES or recipe.name in _ONE_FOR_EACH_PATH
    if not (is_hot or is_large(math.prod(shape))) or recipe.axis not in (-1, len(shape) - 1):
        return False
    if recipe.element_type.bits > 8:
        return False
    if isinstance(recipe.block, int):
        return recipe.block in _BLOCKS and shape[-1] % recipe.block == 0
    if len(shape) < 2 or 0 in shape:
        return False
    rows, columns = shape[-2:]
    if isinstance(recipe.block, tuple):
        side = recipe.block[0]
        return recipe.block in (_TILE, _WARP_TILE) and not (rows % side or columns % side)
    # `divide` in layouts.cuh is exact up to here.
    run = rows * columns if recipe.block == "tensor" else columns
    return columns % _CELL_PIECE == 0 and math.prod(shape) * run < 2**63


def takes(recipe: Recipe, shape: tuple[int, ...]) -> bool:
    """The same for the quantisers."""
    if not decodes(recipe, shape):
        return False
    if in_a_warp(recipe):
        return True
    unknown = {"peak", "lowest", "highest"} if recipe.block == "tensor" else {"peak"}
    return (
        (recipe.block != "axis" or shape[-1] <= _MOST_CELL_THREADS * _HELD_BYTES // 4)
        and recipe.rounding != "stochastic"
        and recipe.nonfinite != "skip_unless_all"
        and recipe.quantizer_names.isdisjoint(unknown)
    )


def in_a_warp(recipe: Recipe) -> bool:
    """Whether quantize.cu has a recipe that is taken. If not, quantize_cells.cu has it."""
    return isinstance(recipe.block, int) or recipe.block == _WARP_TILE


def empty_codes(x: torch.Tensor, recipe: Recipe, nibbles: bool) -> torch.Tensor:
    layout = get_layout("nibbles" if nibbles else "row_major")
    return empty_buffer(layout, x.shape, code_dtype(recipe.element_type), x.device)


def empty_zero_points(scales: torch.Tensor, recipe: Recipe) -> torch.Tensor | None:
    name = recipe.zero_point_format
    return torch.empty_like(scales, dtype=stored_dtype(get_format(name))) if name else None


def _build(
    kernel: str, recipe: Recipe, choices: str, input_type: str, sources: Path
) -> tuple[Program, str]:
    """The program and its entry. A hot recipe is likely to meet every type."""
    template = f"{kernel}<{{}}, Chosen, {choices}>"
    types = tuple(VALUE_TYPES.values()) if recipe.name in HOT_RECIPES else (input_type,)
    program = for_each_type(
        sources / f"quantize/{kernel}.cu", template, recipe_struct(recipe), types
    )
    return program, template.format(input_type)


def _arrays(scale_layout: Layout, nibbles: bool, rank: int) -> str:
    return f"{layout_type(scale_layout)}, {cpp_bool(nibbles)}, {cpp_bool(rank == 3)}"


def _scale_matrix(grid: tuple[int, ...]) -> list[int]:
    """The trailing arguments of quantize.cu and dequantize.cu."""
    rows, columns = grid[-2:]
    return [rows, columns, _inverse(rows), _inverse(columns)]


def _inverse(divisor: int) -> int:
    """For `divide` in layouts.cuh."""
    return 2**63 // max(divisor, 1) + 1


def quantize(
    x: torch.Tensor,
    recipe: Recipe,
    tensor_scales: torch.Tensor | None,
    random_bits: torch.Tensor | None,
    random_width: int,
    refused: torch.Tensor | None,
    grid: tuple[int, ...],
    nibbles: bool,
    scale_layout: Layout,
    sources: Path,
) -> list[torch.Tensor]:
    codes = empty_codes(x, recipe, nibbles)
    scales = empty_buffer(scale_layout, grid, stored_dtype(recipe.scale_type), x.device)
    zero_points = empty_zero_points(scales, recipe)
    sizes = math.prod(grid[:-2]), *_scale_matrix(grid)
    choices = f"{_arrays(scale_layout, nibbles, x.ndim)}, {_QUANTIZE_PIECE}, {_QUANTIZE_TURNS}"
    launch(
        *_build("quantize", recipe, choices, value_type("x", x.dtype), sources),
        blocks_for(x.numel(), _QUANTIZE_PIECE * _QUANTIZE_TURNS),
        [x, tensor_scales, codes, scales, zero_points, refused, *sizes, random_bits, random_width],
    )
    return [codes, scales] if zero_points is None else [codes, scales, zero_points]


def quantize_cells(
    x: torch.Tensor,
    recipe: Recipe,
    tensor_scales: torch.Tensor | None,
    refused: torch.Tensor | None,
    grid: tuple[int, ...],
    sources: Path,
) -> list[torch.Tensor]:
    """For a scale to each row, tile or expert. All outputs are row-major."""
    codes = empty_codes(x, recipe, nibbles=False)
    per_cell = x.new_empty(grid, dtype=stored_dtype(recipe.scale_type))
    scales, zero_points = None if recipe.static else per_cell, empty_zero_points(per_cell, recipe)
    in_parts = recipe.block == "tensor"
    amaxes = _amaxes(x, recipe, sources) if in_parts and _needs_amax(recipe) else None
    held = _HELD_BYTES // (_CELL_PIECE * x.element_size())
    pieces = x.numel() // math.prod(grid) // _CELL_PIECE
    threads = THREADS if in_parts else 32 * -(-pieces // (32 * held))
    parts = -(-pieces // (threads * held))
    choices, input_type = f"{cpp_bool(in_parts)}, {held}", value_type("x", x.dtype)
    sizes = math.prod(grid[-2:]), grid[-1], pieces, parts
    launch(
        *_build("quantize_cells", recipe, choices, input_type, sources),
        math.prod(grid) * parts,
        [x, amaxes, tensor_scales, codes, scales, refused, *sizes, zero_points],
        block=threads,
    )
    return [array for array in (codes, scales, zero_points) if array is not None]


def _needs_amax(recipe: Recipe) -> bool:
    formulas = formulas_of(recipe)
    return (
        any("amax" in names_in(text or "0") for name, text in formulas.items() if name != "amax")
        or scale_rule_of(recipe) != "formula"
        or recipe.nonfinite in ("poison", "refuse")
        or bool(recipe.amax_limit)
    )


def _amax_program(recipe: Recipe, sources: Path) -> Program:
    choices = f"Chosen, {_AMAX_PIECE}, {_AMAX_TURNS}"
    entries = [f"tensor_amax<{name}, {choices}>" for name in VALUE_TYPES.values()]
    entries += ["tensor_scale<Chosen>"] * bool(recipe.tensor_scale_rule)
    return Program(sources / "quantize/tensor_scale.cu", tuple(entries), recipe_struct(recipe))


def _amaxes(x: torch.Tensor, recipe: Recipe, sources: Path) -> torch.Tensor:
    experts, count = math.prod(x.shape[:-2]), math.prod(x.shape[-2:])
    program = _amax_program(recipe, sources)
    amaxes = torch.full(x.shape[:-2], -1, dtype=torch.int32, device=x.device).view(torch.float32)
    blocks_each = blocks_for(count, _AMAX_PIECE * _AMAX_TURNS)
    entry = program.entries[list(VALUE_TYPES.values()).index(value_type("x", x.dtype))]
    launch(program, entry, experts * blocks_each, [x, amaxes, count, blocks_each])
    return amaxes


def tensor_scale(x: torch.Tensor, recipe: Recipe, sources: Path) -> torch.Tensor:
    experts, count = math.prod(x.shape[:-2]), math.prod(x.shape[-2:])
    program, values = _amax_program(recipe, sources), _amaxes(x, recipe, sources)
    launch(program, program.entries[-1], blocks_for(experts), [values, experts, count])
    return values


def dequantize(
    codes: torch.Tensor,
    scales: torch.Tensor | None,
    zero_points: torch.Tensor | None,
    recipe: Recipe,
    tensor_wide: torch.Tensor | None,
    out_dtype: torch.dtype,
    grid: tuple[int, ...],
    nibbles: bool,
    scale_layout: Layout,
    sources: Path,
) -> torch.Tensor:
    arrays = _arrays(scale_layout, nibbles, codes.ndim)
    choices = f"{arrays}, {_DEQUANTIZED_BYTES}, {_DEQUANTIZE_TURNS}"
    output_type = value_type("out_dtype", out_dtype)
    shape = (*codes.shape[:-1], codes.shape[-1] * (2 if nibbles else 1))
    values = torch.empty(shape, dtype=out_dtype, device=codes.device)
    run = values.numel() // max(math.prod(grid), 1)
    sizes = values.numel(), _inverse(run), *_scale_matrix(grid)
    launch(
        *_build("dequantize", recipe, choices, output_type, sources),
        blocks_for(values.nbytes, _DEQUANTIZED_BYTES * _DEQUANTIZE_TURNS, WIDENING_THREADS),
        [codes, scales, zero_points, tensor_wide, values, *sizes],
        block=WIDENING_THREADS,
    )
    return values
