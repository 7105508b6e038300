"""Launchers of the kernels that are compiled for one recipe and one scale layout."""

import math
from functools import cache
from pathlib import Path

import torch

from bitparity.device.declarations import cpp_bool, layout_type, recipe_struct
from bitparity.device.launching import blocks_for, launch
from bitparity.device.packing import empty_buffer
from bitparity.device.program import Program, for_each_type
from bitparity.device.tensors import VALUE_TYPES, code_dtype, stored_dtype, value_type
from bitparity.reference.layout_record import Layout
from bitparity.reference.layouts import layout as get_layout
from bitparity.reference.recipe_record import Recipe

_QUANTIZE_PIECE, _QUANTIZE_TURNS = 16, 2
_DEQUANTIZE_PIECE = 8
_AMAX_TURNS = 64
_BLOCKS = (16, 32, 64, 128, 256, 512)

# Each of these is worth a build of its own.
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
_UNSUPPORTED_NAMES = frozenset({"lowest", "highest", "peak"})


def takes(recipe: Recipe, shape: tuple[int, ...]) -> bool:
    """Whether these kernels run the recipe, which may be a variant of a hot one, on this shape."""
    return (
        recipe.name in HOT_RECIPES
        and isinstance(recipe.block, int)
        and recipe.block in _BLOCKS
        and recipe.axis in (-1, len(shape) - 1)
        and shape[-1] % recipe.block == 0
        and recipe.rounding != "stochastic"
        and recipe.zero_point_format is None
        and not recipe.depends_on_dtype
        and recipe.quantizer_names.isdisjoint(_UNSUPPORTED_NAMES)
    )


@cache
def _program(
    kernel: str,
    recipe: Recipe,
    scale_layout: Layout,
    nibbles: bool,
    experts: bool,
    tuning: str,
    sources: Path,
) -> Program:
    choices = f"{layout_type(scale_layout)}, {cpp_bool(nibbles)}, {cpp_bool(experts)}, {tuning}"
    return for_each_type(
        sources / f"{kernel}.cu", f"{kernel}<{{}}, Chosen, {choices}>", recipe_struct(recipe)
    )


def _entry(program: Program, argument: str, dtype: torch.dtype) -> str:
    return program.entries[list(VALUE_TYPES.values()).index(value_type(argument, dtype))]


def _scale_matrix(grid: tuple[int, ...]) -> list[int]:
    """The trailing arguments of both kernels. `divide` in layouts.cuh takes the inverses."""
    experts, rows, columns = (1, *grid)[-3:]
    return [experts, rows, columns, 2**63 // max(rows, 1) + 1, 2**63 // max(columns, 1) + 1]


def quantize(
    x: torch.Tensor,
    recipe: Recipe,
    tensor_scales: torch.Tensor | None,
    refused: torch.Tensor | None,
    grid: tuple[int, ...],
    nibbles: bool,
    scale_layout: Layout,
    sources: Path,
) -> list[torch.Tensor]:
    code_layout = get_layout("nibbles" if nibbles else "row_major")
    codes = empty_buffer(code_layout, x.shape, code_dtype(recipe.element_type), x.device)
    scales = empty_buffer(scale_layout, grid, stored_dtype(recipe.scale_type), x.device)
    tuning = f"{_QUANTIZE_PIECE}, {_QUANTIZE_TURNS}"
    program = _program("quantize", recipe, scale_layout, nibbles, x.ndim == 3, tuning, sources)
    launch(
        program,
        _entry(program, "x", x.dtype),
        blocks_for(x.numel(), _QUANTIZE_PIECE * _QUANTIZE_TURNS),
        [x, tensor_scales, codes, scales, refused, *_scale_matrix(grid)],
    )
    return [codes, scales]


def tensor_scale(x: torch.Tensor, recipe: Recipe, sources: Path) -> torch.Tensor:
    experts, count = math.prod(x.shape[:-2]), math.prod(x.shape[-2:])
    reductions = (f"tensor_amax<{name}, Chosen, {_AMAX_TURNS}>" for name in VALUE_TYPES.values())
    entries = (*reductions, "tensor_scale<Chosen>")
    program = Program(sources / "tensor_scale.cu", entries, recipe_struct(recipe))
    values = torch.full(x.shape[:-2], -1, dtype=torch.int32, device=x.device).view(torch.float32)
    blocks_each = blocks_for(count, _AMAX_TURNS)
    launch(
        program,
        _entry(program, "x", x.dtype),
        experts * blocks_each,
        [x, values, count, blocks_each],
    )
    launch(program, entries[-1], blocks_for(experts), [values, experts, count])
    return values


def dequantize(
    codes: torch.Tensor,
    scales: torch.Tensor | None,
    recipe: Recipe,
    tensor_wide: torch.Tensor | None,
    out_dtype: torch.dtype,
    grid: tuple[int, ...],
    nibbles: bool,
    scale_layout: Layout,
    sources: Path,
) -> torch.Tensor:
    tuning = str(_DEQUANTIZE_PIECE)
    program = _program(
        "dequantize", recipe, scale_layout, nibbles, codes.ndim == 3, tuning, sources
    )
    entry = _entry(program, "out_dtype", out_dtype)
    shape = (*codes.shape[:-1], codes.shape[-1] * (2 if nibbles else 1))
    values = torch.empty(shape, dtype=out_dtype, device=codes.device)
    arguments = [codes, scales, tensor_wide, values, *_scale_matrix(grid)]
    launch(program, entry, blocks_for(values.numel(), _DEQUANTIZE_PIECE), arguments)
    return values
