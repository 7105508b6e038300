"""Launchers of the kernels that read their recipe at run time. All arrays are row-major."""

import math
from dataclasses import dataclass
from pathlib import Path

import torch

from bitparity.device.codegen.recipe_words import recipe_words
from bitparity.device.runtime.launching import Argument, blocks_for, launch
from bitparity.device.runtime.program import Program
from bitparity.device.runtime.tensors import VALUE_TYPES, code_dtype, stored_dtype, value_type
from bitparity.reference.base.errors import InputError
from bitparity.reference.formats.table import get_format
from bitparity.reference.recipes.record import Recipe

_ENTRIES = ("gather_statistics", "any_tensor_scale", "any_quantize", "any_dequantize", "hadamard")
_PART = 64  # kPart in any_recipe.cu
_STATISTICS_WORDS = 3
_HADAMARD_POINTS = 16


@dataclass(frozen=True)
class Geometry:
    """`cell` is the rows and columns of one block of an array of `shape`."""

    shape: tuple[int, ...]
    cell: tuple[int, int]

    @classmethod
    def of(cls, recipe: Recipe, shape: tuple[int, ...]) -> "Geometry":
        if len(shape) not in (2, 3):
            raise InputError(
                f"the data has {len(shape)} dimension(s); reshape it to 2, or 3 with experts."
            )
        whole = [max(size, 1) for size in shape[-2:]]
        axis = recipe.axis - len(shape) if recipe.axis >= 0 else recipe.axis
        if isinstance(recipe.block, tuple):
            cell = list(recipe.block)
        elif recipe.block == "tensor":
            cell = whole
        elif axis in (-2, -1):
            cell = [1, 1]
            cell[axis] = recipe.block if isinstance(recipe.block, int) else whole[axis]
        else:
            raise InputError(
                f"recipe has axis={recipe.axis}, but the data has shape {shape}; give -2 "
                f"for blocks down the columns, or -1."
            )
        for size, extent in zip(shape[-2:], cell, strict=True):
            if size % extent and not recipe.ragged:
                raise InputError(
                    f"the data has shape {shape}: {size} is no multiple of {recipe.name}'s "
                    f"block of {extent}; pad it to {size + -size % extent}."
                )
        return cls(shape, (cell[0], cell[1]))

    @property
    def grid(self) -> tuple[int, ...]:
        """The shape of the scales."""
        counts = (
            -(-size // extent) for size, extent in zip(self.shape[-2:], self.cell, strict=True)
        )
        return (*self.shape[:-2], *counts)

    def launch(self, entry: str, arguments: list[Argument], sources: Path) -> None:
        parts = math.prod(self.grid) * -(-math.prod(self.cell) // _PART)
        sizes = (*(1, *self.shape)[-3:], *self.cell)
        launch(_program(sources), entry, blocks_for(parts), [*arguments, *sizes])


def _program(sources: Path) -> Program:
    return Program(sources / "quantize/any_recipe.cu", _ENTRIES)


def _type_number(argument: str, dtype: torch.dtype) -> int:
    return list(VALUE_TYPES.values()).index(value_type(argument, dtype))


def _statistics(x: torch.Tensor, geometry: Geometry, sources: Path) -> torch.Tensor:
    blocks = max(math.prod(geometry.grid), math.prod(x.shape[:-2]))
    statistics = torch.zeros((blocks, _STATISTICS_WORDS), dtype=torch.int64, device=x.device)
    geometry.launch("gather_statistics", [x, _type_number("x", x.dtype), statistics], sources)
    return statistics


def transformed(x: torch.Tensor, recipe: Recipe, sources: Path) -> torch.Tensor:
    """`x` after the recipe's Hadamard transform, if it has one."""
    if recipe.hadamard_signs is None:
        return x
    if x.shape[-1] % _HADAMARD_POINTS:
        raise InputError(
            f"x has shape {tuple(x.shape)}; pad its last axis to a multiple of {_HADAMARD_POINTS}."
        )
    result = torch.empty(x.shape, dtype=torch.bfloat16, device=x.device)
    runs = x.numel() // _HADAMARD_POINTS
    arguments: list[Argument] = [x, _type_number("x", x.dtype), result, recipe.hadamard_signs, runs]
    launch(_program(sources), "hadamard", blocks_for(runs), arguments)
    return result


def tensor_scale(x: torch.Tensor, recipe: Recipe, sources: Path) -> torch.Tensor:
    experts, count = math.prod(x.shape[:-2]), math.prod(x.shape[-2:])
    statistics = _statistics(x, Geometry((experts, 1, count), (1, max(count, 1))), sources)
    scales = torch.empty(x.shape[:-2], dtype=torch.float32, device=x.device)
    words, dtype = recipe_words(recipe, x.device), _type_number("x", x.dtype)
    launch(
        _program(sources),
        "any_tensor_scale",
        blocks_for(experts),
        [words, statistics, dtype, scales, experts],
    )
    return scales


def quantize(
    x: torch.Tensor,
    recipe: Recipe,
    tensor_scales: torch.Tensor | None,
    random_bits: torch.Tensor | None,
    random_width: int,
    refused: torch.Tensor | None,
    sources: Path,
) -> list[torch.Tensor]:
    """The codes, then the scales and zero points that the recipe stores."""
    geometry = Geometry.of(recipe, tuple(x.shape))
    codes = torch.empty(x.shape, dtype=code_dtype(recipe.element_type), device=x.device)
    formats = None if recipe.static else recipe.scale_format, recipe.zero_point_format
    per_block = [
        torch.empty(geometry.grid, dtype=stored_dtype(get_format(name)), device=x.device)
        if name
        else None
        for name in formats
    ]
    inputs: list[Argument] = [
        recipe_words(recipe, x.device),
        x,
        _type_number("x", x.dtype),
        _statistics(x, geometry, sources),
        tensor_scales,
        random_bits,
        random_width,
    ]
    geometry.launch("any_quantize", [*inputs, codes, *per_block, refused], sources)
    return [codes, *(array for array in per_block if array is not None)]


def dequantize(
    codes: torch.Tensor,
    scales: torch.Tensor | None,
    zero_points: torch.Tensor | None,
    recipe: Recipe,
    tensor_wide: torch.Tensor | None,
    out_dtype: torch.dtype,
    sources: Path,
) -> torch.Tensor:
    dtype = _type_number("out_dtype", out_dtype)
    values = torch.empty(codes.shape, dtype=out_dtype, device=codes.device)
    words = recipe_words(recipe, codes.device)
    arguments: list[Argument] = [words, codes, scales, zero_points, tensor_wide, values, dtype]
    Geometry.of(recipe, tuple(codes.shape)).launch("any_dequantize", arguments, sources)
    return values
