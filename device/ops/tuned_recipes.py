"""Launchers of the kernels that are compiled for one recipe, and which recipes each takes."""

import math

import torch
from torch import Tensor

from bitparity.device.codegen.declarations import (
    cpp_bool,
    formulas_of,
    layout_type,
    recipe_struct,
    scale_rule_of,
)
from bitparity.device.ops.recipe_arguments import Arrays
from bitparity.device.runtime.launching import (
    WIDENING_THREADS,
    Entry,
    blocks_for,
    inverse_of,
    is_large,
    turns_for,
)
from bitparity.device.runtime.tensors import VALUE_TYPES, value_type
from bitparity.reference.base.arrays import ceil_div
from bitparity.reference.layouts.record import Layout
from bitparity.reference.recipes.formulas import FUNCTIONS, names_in
from bitparity.reference.recipes.record import INPUT_CONSTANTS, Recipe

_QUANTIZE_PIECE, _QUANTIZE_TURNS, _QUANTIZE_THREADS = 16, 2, 128
_DEQUANTIZED_BYTES, _DEQUANTIZE_TURNS = 16, 2
_AMAX_PIECE, _AMAX_AHEAD, _AMAX_TURNS = 8, 4, 16
_TENSOR_AMAX = f"tensor_amax<{{0}}, Chosen, {_AMAX_PIECE}, {_AMAX_AHEAD}>"
_TENSOR_SCALE = "tensor_scale<Chosen>"
_CELL_PIECE, _MOST_CELL_THREADS = 8, 1024  # as in quantize_cells.cu
_HELD_BYTES, _HELD_BYTES_IN_PARTS, _LEAST_CELL_TURNS, _PART_THREADS = 128, 64, 4, 128
_BLOCKS = (16, 32, 64, 128, 256, 512)
_TILE, _WARP_TILE = (128, 128), (16, 16)
_COLUMN_FILE, _COLUMN_AMAX_TURNS = "quantize/column_blocks.cu", 32
_COLUMN_PIECE, _HELD_ROWS, _DECODED_ROWS, _COLUMN_TILE = 8, 8, 4, 128  # as in column_blocks.cu
_COLUMN_BLOCKS = (16, 32, 64, 128)
_KNOWN_TO_SCALED = {
    *("x", "scale", "factor", "zero_point", "element_max"),
    *(*INPUT_CONSTANTS, *FUNCTIONS),
}

_LEAST_SERVING_WIDTH = 512
_LEAST_HOST_WIDTH, _HOST_WIDTH_MULTIPLE = 4096, 512

# Each of these is worth a build of its own in any shape.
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
_HOT_IN_COLUMNS = ("fp8_128x1.deepgemm", "int4.gptq", "int8.ft")


def is_worth_a_build(shape: tuple[int, ...], device: torch.device) -> bool:
    """Whether any recipe gets a kernel of its own: for a large array, or rows as wide as a model's.

    The host is for checking, not for speed. There the round widths do, so that the suite's awkward
    shapes do not have every recipe compiled.
    """
    width = shape[-1]
    if device.type == "cpu":
        is_wide = width >= _LEAST_HOST_WIDTH and width % _HOST_WIDTH_MULTIPLE == 0
    else:
        is_wide = width >= _LEAST_SERVING_WIDTH
    return is_wide or is_large(math.prod(shape))


def decodes(recipe: Recipe, shape: tuple[int, ...], device: torch.device) -> bool:
    """Whether dequantize.cu runs the recipe, which may be a variant of a hot one, on this shape."""
    is_hot = recipe.name in HOT_RECIPES or recipe.name in _ONE_FOR_EACH_PATH
    if not (is_hot or is_worth_a_build(shape, device)) or recipe.axis not in (-1, len(shape) - 1):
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


def takes(recipe: Recipe, shape: tuple[int, ...], device: torch.device) -> bool:
    """The same for the quantisers."""
    if not decodes(recipe, shape, device):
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


def addresses(layout: Layout, recipe: Recipe) -> bool:
    """Whether a tuned kernel finds its scales in this layout. Bit fields take a second kernel."""
    are_bytes = layout.bits == 8 == recipe.scale_type.bits and not recipe.zero_point_format
    return (layout.bits is None or are_bytes) and not (layout.offset or layout.transposed)


def in_a_warp(recipe: Recipe) -> bool:
    """Whether quantize.cu has a recipe that is taken. If not, quantize_cells.cu has it."""
    return isinstance(recipe.block, int) or recipe.block == _WARP_TILE


def quantize(a: Arrays) -> None:
    """For blocks that fit in a warp."""
    entry = _entry("quantize", a, f"{_addressing(a)}, {_QUANTIZE_PIECE}, {_QUANTIZE_TURNS}")
    outputs = a.codes, a.scales, a.zero_points, a.refused
    sizes = math.prod(a.geometry.grid[:-2]), *_scale_matrix(a)
    pieces = a.values.numel() // _QUANTIZE_PIECE
    turns = turns_for(pieces, _QUANTIZE_TURNS, a.values.device)
    entry.launch(
        blocks_for(pieces, turns, _QUANTIZE_THREADS),
        [a.values, a.tensor_wide, *outputs, *sizes, a.random_bits, a.random_width, turns],
        _QUANTIZE_THREADS,
        starts_early=True,
    )


def quantize_cells(a: Arrays, amaxes: Tensor | None = None) -> None:
    """For a scale to each row, tile or expert, whose `amaxes` may be known. All is row-major."""
    x, grid, in_parts = a.values, a.geometry.grid, a.recipe.block == "tensor"
    if amaxes is None and in_parts and needs_amax(a.recipe):
        amaxes = _amaxes(x, a.recipe)
    held = (_HELD_BYTES_IN_PARTS if in_parts else _HELD_BYTES) // (_CELL_PIECE * x.element_size())
    pieces = x.numel() // math.prod(grid) // _CELL_PIECE
    turns = turns_for(x.numel() // _CELL_PIECE, held, x.device)
    if not in_parts:
        turns = max(turns, ceil_div(pieces, _MOST_CELL_THREADS), _LEAST_CELL_TURNS)
    threads = _PART_THREADS if in_parts else 32 * ceil_div(pieces, 32 * turns)
    parts = ceil_div(pieces, threads * turns)
    sizes = math.prod(grid[-2:]), grid[-1], pieces, parts, turns
    _entry("quantize_cells", a, f"{cpp_bool(in_parts)}, {held}").launch(
        math.prod(grid) * parts,
        [x, amaxes, a.tensor_wide, a.codes, a.scales, a.refused, *sizes, a.zero_points],
        block=threads,
        starts_early=True,
    )


def dequantize(a: Arrays) -> None:
    entry = _entry("dequantize", a, f"{_addressing(a)}, {_DEQUANTIZED_BYTES}, {_DEQUANTIZE_TURNS}")
    block_size = a.values.numel() // max(math.prod(a.geometry.grid), 1)
    sizes = a.values.numel(), inverse_of(block_size), *_scale_matrix(a)
    entry.launch(
        blocks_for(a.values.nbytes, _DEQUANTIZED_BYTES * _DEQUANTIZE_TURNS, WIDENING_THREADS),
        [a.codes, a.scales, a.zero_points, a.tensor_wide, a.values, *sizes],
        block=WIDENING_THREADS,
    )


def tensor_scale(x: Tensor, recipe: Recipe) -> Tensor:
    experts, count = math.prod(x.shape[:-2]), math.prod(x.shape[-2:])
    # The kernel turns each amax into its scale, in place.
    values = _amaxes(x, recipe)
    entry = _tensor_entry(_TENSOR_SCALE, recipe)
    entry.launch(blocks_for(experts), [values, experts, count], starts_early=True)
    return values


def _entry(kernel: str, a: Arrays, choices: str) -> Entry:
    """A hot recipe is likely to meet every type, so it is built for all at once."""
    file, template = f"quantize/{kernel}.cu", f"{kernel}<{{0}}, Chosen, {choices}>"
    if a.recipe.name in HOT_RECIPES:
        return Entry.of_type(file, template, a.value_type, recipe_struct(a.recipe))
    return Entry(file, template.format(a.value_type), appendix=recipe_struct(a.recipe))


def _addressing(a: Arrays) -> str:
    has_experts = a.values.ndim == 3
    return f"{layout_type(a.scale_layout)}, {cpp_bool(a.nibbles)}, {cpp_bool(has_experts)}"


def _scale_matrix(a: Arrays) -> list[int]:
    """The trailing arguments of quantize.cu and dequantize.cu."""
    rows, columns = a.geometry.grid[-2:]
    return [rows, columns, inverse_of(rows), inverse_of(columns)]


def needs_amax(recipe: Recipe) -> bool:
    formulas = formulas_of(recipe)
    return (
        any("amax" in names_in(text or "0") for name, text in formulas.items() if name != "amax")
        or scale_rule_of(recipe) != "formula"
        or recipe.nonfinite in ("poison", "refuse")
        or bool(recipe.amax_limit)
    )


def _tensor_entry(name: str, recipe: Recipe) -> Entry:
    build = [_TENSOR_AMAX.format(each) for each in VALUE_TYPES.values()]
    if recipe.tensor_scale_rule:
        build.append(_TENSOR_SCALE)
    return Entry("quantize/tensor_scale.cu", name, build, recipe_struct(recipe))


def _amaxes(x: Tensor, recipe: Recipe) -> Tensor:
    experts, count = math.prod(x.shape[:-2]), math.prod(x.shape[-2:])
    amaxes = x.new_full(x.shape[:-2], -1, dtype=torch.int32).view(torch.float32)
    turns = max(turns_for(x.numel() // _AMAX_PIECE, _AMAX_TURNS, x.device), _AMAX_AHEAD)
    blocks_each = blocks_for(count, _AMAX_PIECE * turns)
    entry = _tensor_entry(_TENSOR_AMAX.format(value_type("x", x.dtype)), recipe)
    entry.launch(experts * blocks_each, [x, amaxes, count, blocks_each, turns], starts_early=True)
    return amaxes


def decodes_columns(recipe: Recipe, shape: tuple[int, ...], device: torch.device) -> bool:
    """As `decodes`, for column_blocks.cu, whose blocks run down the columns."""
    block = shape[-2] if recipe.block == "axis" else recipe.block
    return (
        (recipe.name in _HOT_IN_COLUMNS or is_worth_a_build(shape, device))
        and recipe.axis in (-2, len(shape) - 2)
        and isinstance(block, int)
        and 0 not in shape
        and not (shape[-2] % block or block % _DECODED_ROWS or shape[-1] % _COLUMN_PIECE)
        and recipe.element_type.bits <= 8
        and not recipe.tensor_scale
    )


def takes_columns(recipe: Recipe, shape: tuple[int, ...], device: torch.device) -> bool:
    return (
        decodes_columns(recipe, shape, device)
        and (recipe.block in _COLUMN_BLOCKS or _takes_whole_columns(recipe, shape))
        and recipe.rounding != "stochastic"
        and recipe.nonfinite not in ("poison", "refuse")
        and not recipe.amax_limit
        and "peak" not in recipe.quantizer_names
        and names_in(recipe.scaled) <= _KNOWN_TO_SCALED
    )


def _takes_whole_columns(recipe: Recipe, shape: tuple[int, ...]) -> bool:
    return (
        recipe.block == "axis"
        and shape[-2] % (_HELD_ROWS if len(shape) == 2 else _COLUMN_TILE) == 0
        and recipe.nonfinite != "skip_unless_all"
        and recipe.quantizer_names.isdisjoint({"lowest", "highest"})
    )


def quantize_columns(a: Arrays) -> None:
    x, struct = a.values, recipe_struct(a.recipe)
    rows, (height, columns) = math.prod(x.shape[:-1]), x.shape[-2:]
    across, pieces = ceil_div(columns, _COLUMN_TILE), columns // _COLUMN_PIECE
    build, amaxes = [f"quantize_columns<{a.value_type}, Chosen, {cpp_bool(a.nibbles)}>"], None
    if a.recipe.block == "axis":
        # A whole column spans several tiles, so its amax takes a pass of its own.
        build.append(f"column_amax<{a.value_type}, Chosen, {_COLUMN_AMAX_TURNS}>")
        amaxes = x.new_zeros(a.geometry.grid, dtype=torch.float32)
        down = ceil_div(height, _COLUMN_TILE // _HELD_ROWS * _COLUMN_AMAX_TURNS)
        Entry(_COLUMN_FILE, build[1], build, struct).launch(
            rows // height * down * across,
            [x, amaxes, height, pieces, across, down],
            starts_early=True,
        )
    Entry(_COLUMN_FILE, build[0], build, struct).launch(
        ceil_div(rows, _COLUMN_TILE) * across,
        [x, a.codes, a.scales, a.zero_points, rows, pieces, across, amaxes, height],
        starts_early=True,
    )


def dequantize_columns(a: Arrays) -> None:
    *outer, columns = a.values.shape
    height, across = a.geometry.cell[0], blocks_for(columns, _COLUMN_PIECE)
    name = f"dequantize_columns<{a.value_type}, Chosen, {cpp_bool(a.nibbles)}>"
    Entry(_COLUMN_FILE, name, appendix=recipe_struct(a.recipe)).launch(
        math.prod(outer) // _DECODED_ROWS * across,
        [a.codes, a.scales, a.zero_points, a.values, height, columns // _COLUMN_PIECE, across],
    )
