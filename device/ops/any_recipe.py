"""Launchers of the kernels that read their recipe at run time. All arrays are row-major."""

import math

import torch
from torch import Tensor

from bitparity.device.codegen.recipe_words import recipe_words
from bitparity.device.ops.recipe_arguments import Arrays, Geometry
from bitparity.device.runtime.launching import Argument, Entry, blocks_for
from bitparity.device.runtime.tensors import VALUE_TYPES, value_type
from bitparity.reference.base.arrays import ceil_div
from bitparity.reference.base.errors import InputError
from bitparity.reference.recipes.record import Recipe

_ENTRIES = ("gather_statistics", "any_tensor_scale", "any_quantize", "any_dequantize", "hadamard")
_PART = 64  # kPart in any_recipe.cu
_STATISTICS_WORDS = 3
_HADAMARD_POINTS = 16


def transformed(x: Tensor, recipe: Recipe) -> Tensor:
    """`x` after the recipe's Hadamard transform, if it has one."""
    if recipe.hadamard_signs is None:
        return x
    if x.shape[-1] % _HADAMARD_POINTS:
        raise InputError(
            f"x has shape {tuple(x.shape)}; pad its last axis to a multiple of {_HADAMARD_POINTS}."
        )
    result, runs = x.new_empty(x.shape, dtype=torch.bfloat16), x.numel() // _HADAMARD_POINTS
    _launch("hadamard", runs, [x, _type_number(x), result, recipe.hadamard_signs, runs])
    return result


def tensor_scale(x: Tensor, recipe: Recipe) -> Tensor:
    experts, count = math.prod(x.shape[:-2]), math.prod(x.shape[-2:])
    statistics = _statistics(x, Geometry((experts, 1, count), (1, max(count, 1))))
    words, scales = recipe_words(recipe, x.device), x.new_empty(x.shape[:-2], dtype=torch.float32)
    _launch("any_tensor_scale", experts, [words, statistics, _type_number(x), scales, experts])
    return scales


def quantize(a: Arrays) -> None:
    x, words = a.values, recipe_words(a.recipe, a.values.device)
    inputs: list[Argument] = [words, x, _type_number(x), _statistics(x, a.geometry), a.tensor_wide]
    outputs = a.codes, a.scales, a.zero_points, a.refused
    _over_blocks("any_quantize", a.geometry, [*inputs, a.random_bits, a.random_width, *outputs])


def dequantize(a: Arrays) -> None:
    inputs = recipe_words(a.recipe, a.codes.device), a.codes, a.scales, a.zero_points, a.tensor_wide
    _over_blocks("any_dequantize", a.geometry, [*inputs, a.values, _type_number(a.values)])


def _statistics(x: Tensor, geometry: Geometry) -> Tensor:
    blocks = max(math.prod(geometry.grid), math.prod(x.shape[:-2]))
    statistics = x.new_zeros((blocks, _STATISTICS_WORDS), dtype=torch.int64)
    _over_blocks("gather_statistics", geometry, [x, _type_number(x), statistics])
    return statistics


def _over_blocks(kernel: str, geometry: Geometry, arguments: list[Argument]) -> None:
    """With a thread for each part of each block."""
    parts = math.prod(geometry.grid) * ceil_div(math.prod(geometry.cell), _PART)
    _launch(kernel, parts, [*arguments, *(1, *geometry.shape)[-3:], *geometry.cell])


def _launch(kernel: str, threads: int, arguments: list[Argument]) -> None:
    Entry("quantize/any_recipe.cu", kernel, _ENTRIES).launch(blocks_for(threads), arguments)


def _type_number(x: Tensor) -> int:
    return list(VALUE_TYPES.values()).index(value_type("x", x.dtype))
