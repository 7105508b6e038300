"""Launchers of the block-scaling kernels."""

import math
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import torch

from bitparity.device.declarations import cpp_bool, layout_type, recipe_struct
from bitparity.device.launching import blocks_for, launch
from bitparity.device.packing import buffer_shape, empty_buffer, pack, unpack
from bitparity.device.program import KERNEL_FOLDER, Program, for_each_type
from bitparity.device.tensors import (
    VALUE_TYPES,
    code_dtype,
    dense,
    dense_items,
    per_expert,
    value_type,
)
from bitparity.reference.errors import InputError
from bitparity.reference.layout_record import Layout
from bitparity.reference.layouts import layout as get_layout
from bitparity.reference.recipe_record import Recipe
from bitparity.reference.recipes import recipe as get_recipe

_QUANTIZE_PIECE, _QUANTIZE_TURNS = 16, 2
_DEQUANTIZE_PIECE = 8
_AMAX_TURNS = 64
_BLOCKS = (16, 32, 64, 128, 256, 512)


@dataclass(frozen=True)
class _Job:
    """The compile-time choices of one call."""

    recipe: Recipe
    code_layout: Layout
    scale_layout: Layout
    experts: bool

    @classmethod
    def of(
        cls,
        recipe: str | Recipe,
        code_layout: str | Layout | None,
        scale_layout: str | Layout,
        rank: int,
    ) -> "_Job":
        chosen = get_recipe(recipe)
        if chosen.block not in _BLOCKS or chosen.axis not in (-1, rank - 1):
            raise InputError(
                f"recipe has block={chosen.block} and axis={chosen.axis}; the in-tree kernels take "
                f"blocks of {', '.join(map(str, _BLOCKS))} along the last axis."
            )
        if rank not in (2, 3):
            raise InputError(
                f"the data has {rank} dimension(s); reshape it to 2, or 3 with experts."
            )
        default = "nibbles" if chosen.element_type.bits == 4 else "row_major"
        return cls(chosen, get_layout(code_layout or default), get_layout(scale_layout), rank == 3)

    @property
    def fused_layout(self) -> Layout:
        """The code layout that the kernel handles itself. Any other takes a second pass."""
        return get_layout("nibbles" if self.code_layout.name == "nibbles" else "row_major")

    def scale_shape(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        block = int(self.recipe.block)  # type: ignore[arg-type]
        if shape[-1] % block:
            raise InputError(
                f"the data has shape {shape}: {shape[-1]} is no multiple of {self.recipe.name}'s "
                f"block of {block}; pad it to {shape[-1] + -shape[-1] % block}."
            )
        return (*shape[:-1], shape[-1] // block)


@cache
def _program(job: _Job, kernel: str, tuning: str, sources: Path) -> Program:
    nibbles, experts = cpp_bool(job.fused_layout.bits), cpp_bool(job.experts)
    template = (
        f"{kernel}<{{}}, Chosen, {layout_type(job.scale_layout)}, {nibbles}, {experts}, {tuning}>"
    )
    return for_each_type(sources / f"{kernel}.cu", template, recipe_struct(job.recipe))


def _entry(program: Program, argument: str, dtype: torch.dtype) -> str:
    return program.entries[list(VALUE_TYPES.values()).index(value_type(argument, dtype))]


def _scale_matrix(scale_shape: tuple[int, ...]) -> list[int]:
    """The trailing arguments of both kernels. `divide` in layouts.cuh takes the inverses."""
    experts, rows, columns = (1, *scale_shape)[-3:]
    return [experts, rows, columns, 2**63 // max(rows, 1) + 1, 2**63 // max(columns, 1) + 1]


def quantize(
    x: torch.Tensor,
    recipe: str | Recipe,
    tensor_scale: torch.Tensor | float = 1.0,
    *,
    code_layout: str | Layout | None = None,
    scale_layout: str | Layout = "row_major",
    sources: Path = KERNEL_FOLDER,
) -> tuple[torch.Tensor, torch.Tensor]:
    """Codes and scales of `[rows, columns]` or `[experts, rows, columns]`.

    `tensor_scale` is the encode or decode scale of a recipe that has one.
    """
    x = dense("x", x)
    job = _Job.of(recipe, code_layout, scale_layout, x.ndim)
    recipe, scale_shape = job.recipe, job.scale_shape(tuple(x.shape))
    if recipe.rounding == "stochastic":
        raise InputError("recipe has rounding='stochastic', which the in-tree kernels do not take.")
    codes = empty_buffer(job.fused_layout, x.shape, code_dtype(recipe.element_type), x.device)
    scales = empty_buffer(job.scale_layout, scale_shape, code_dtype(recipe.scale_type), x.device)
    tensor_scales = refused = None
    if recipe.tensor_scale:
        tensor_scales = per_expert("tensor_scale", tensor_scale, x, x.shape[:-2])
    if recipe.nonfinite == "refuse" or recipe.amax_limit:
        refused = torch.zeros((), dtype=torch.int32, device=x.device)
    program = _program(job, "quantize", f"{_QUANTIZE_PIECE}, {_QUANTIZE_TURNS}", sources)
    launch(
        program,
        _entry(program, "x", x.dtype),
        blocks_for(x.numel(), _QUANTIZE_PIECE * _QUANTIZE_TURNS),
        [x, tensor_scales, codes, scales, refused, *_scale_matrix(scale_shape)],
    )
    if refused is not None and refused.item():
        large = f" or a magnitude of {recipe.amax_limit:g} or more" if recipe.amax_limit else ""
        raise InputError(
            f"x holds NaN, inf{large}, which {recipe.name} refuses; clean or rescale x."
        )
    if job.code_layout != job.fused_layout:
        codes = pack(codes, job.code_layout, sources=sources)
    return codes, scales


def tensor_scale(
    x: torch.Tensor, recipe: str | Recipe, *, sources: Path = KERNEL_FOLDER
) -> torch.Tensor:
    """The recipe's tensor-wide scale for each expert of `x`, from its amax."""
    x, recipe = dense("x", x), get_recipe(recipe)
    if recipe.tensor_scale is None:
        raise InputError(f"recipe is {recipe.name!r}, which has no tensor-wide scale.")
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
    scales: torch.Tensor,
    recipe: str | Recipe,
    tensor_wide: torch.Tensor | float | None = None,
    *,
    code_layout: str | Layout | None = None,
    scale_layout: str | Layout = "row_major",
    out_dtype: torch.dtype = torch.float32,
    sources: Path = KERNEL_FOLDER,
) -> torch.Tensor:
    """The values of what `quantize` returned. `tensor_wide` is what the recipe's decoder takes."""
    codes = dense_items("codes", codes, 1)
    job = _Job.of(recipe, code_layout, scale_layout, codes.ndim)
    shape = (*codes.shape[:-1], codes.shape[-1] * 8 // (job.code_layout.bits or 8))
    scale_shape = job.scale_shape(shape)
    scale_count = math.prod(buffer_shape(job.scale_layout, scale_shape))
    scales = dense_items("scales", scales, job.recipe.scale_type.code_dtype.itemsize, scale_count)
    if job.code_layout != job.fused_layout:
        codes = unpack(codes, job.code_layout, shape, sources=sources)
    per_matrix = None
    if name := job.recipe.decoder_argument:
        if tensor_wide is None:
            raise InputError(f"tensor_wide is missing; {job.recipe.name} decodes with {name}.")
        per_matrix = per_expert(name, tensor_wide, codes, shape[:-2])
    program = _program(job, "dequantize", str(_DEQUANTIZE_PIECE), sources)
    entry = _entry(program, "out_dtype", out_dtype)
    values = torch.empty(shape, dtype=out_dtype, device=codes.device)
    arguments = [codes, scales, per_matrix, values, *_scale_matrix(scale_shape)]
    launch(program, entry, blocks_for(values.numel(), _DEQUANTIZE_PIECE), arguments)
    return values
