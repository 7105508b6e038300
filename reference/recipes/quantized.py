"""A quantised array, and its way back to values."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

from bitparity.reference.base.arrays import Array, Shape, as_array, chunks
from bitparity.reference.base.errors import InputError
from bitparity.reference.formats.casts import as_codes, decode
from bitparity.reference.formats.table import get_format
from bitparity.reference.recipes.arithmetic import evaluate
from bitparity.reference.recipes.blocking import Blocking
from bitparity.reference.recipes.record import Recipe
from bitparity.reference.recipes.table import recipe as get_recipe


@dataclass(frozen=True, eq=False)
class Quantized:
    """What `quantize` returns: unpacked codes and row-major scales.

    A scale of 8 bits is its raw code, and a wider one is a float.

    The tensor-wide values are float32: one for the whole array, or one for each expert.
    """

    codes: Array
    scales: Array
    recipe: Recipe
    zero_points: Array | None = None
    encode_scale: Array | None = None
    decode_scale: Array | None = None
    tensor_amax: Array | None = None


def dequantize(q: Quantized) -> Array:
    """Return the float32 values that the recipe's own decoder gives, oddities included."""
    if not isinstance(q, Quantized):
        raise InputError(f"q is a {type(q).__name__}; pass a Quantized, as quantize() returns.")
    recipe = get_recipe(q.recipe)
    codes = as_codes("codes", q.codes, recipe.element_type)
    blocking = Blocking.of(recipe, codes.shape, "codes")
    variables = {"element_max": np.asarray(recipe.element_type.max_value, np.float32)}
    if not recipe.static:
        scale_codes = _per_block_codes("scales", q.scales, recipe.scale_format, blocking)
        variables["scale"] = decode(scale_codes, recipe.scale_format)
        variables["scale_code"] = scale_codes.astype(np.float32)
    if recipe.zero_point_format:
        stored = _per_block_codes("zero_points", q.zero_points, recipe.zero_point_format, blocking)
        variables["zero_point"] = decode(stored, recipe.zero_point_format)
    if name := recipe.decoder_argument:
        per_matrix = as_tensor_wide(name, decoder_argument(q, recipe, name), codes.shape)
        variables[name] = blocking.per_block(per_matrix)

    blocks = blocking.split(codes)
    values = np.empty(blocks.shape, np.float32)
    for part in chunks(*blocks.shape):
        elements = {"element": decode(blocks[part], recipe.element)}
        values[part] = evaluate(recipe.decoder, select_rows(variables, part) | elements)
    return blocking.join(values)


def select_rows(variables: dict[str, Array], part: slice) -> dict[str, Array]:
    return {name: value[part] if value.ndim else value for name, value in variables.items()}


def as_tensor_wide(argument: str, value: ArrayLike, shape: Shape) -> Array:
    """A float32 scalar, or one float32 for each matrix of an array of `shape`."""
    array = as_array(argument, value)
    if not np.can_cast(array.dtype, np.float64):
        raise InputError(f"{argument} is {value!r}; give a number.")
    with np.errstate(over="ignore"):
        array = array.astype(np.float32)
    experts = shape[:-2]
    if array.size == 1:
        return array.reshape(())
    if array.shape in (experts, (*experts, 1, 1)):
        return array.reshape(experts)
    wanted = f"one number, or one per expert: shape {experts}" if experts else "one number"
    raise InputError(
        f"{argument} has shape {array.shape}; for data of shape {shape} give {wanted}."
    )


def _per_block_codes(argument: str, stored: Array | None, format: str, blocking: Blocking) -> Array:
    if stored is None or np.shape(stored) != blocking.grid:
        found = "is missing" if stored is None else f"has shape {np.shape(stored)}"
        raise InputError(
            f"{argument} {found}; codes of shape {blocking.shape} need shape {blocking.grid}. "
            "Use unpack() on packed or interleaved data first."
        )
    return as_codes(argument, stored, get_format(format)).reshape(-1, 1)


def decoder_argument(q: Quantized, recipe: Recipe, name: str) -> ArrayLike:
    """The value that the decoder takes, derived in float32 if `q` holds only another one."""
    stored: Array | None = getattr(q, name)
    if stored is not None:
        return stored
    full_range = np.float32(recipe.full_range)
    product = full_range if name == "tensor_amax" else np.float32(1)
    with np.errstate(all="ignore"):
        if q.encode_scale is not None:
            return product / np.asarray(q.encode_scale, np.float32)
        if q.decode_scale is not None:
            decode_scale = np.asarray(q.decode_scale, np.float32)
            return product * decode_scale if name == "tensor_amax" else 1 / decode_scale
        if q.tensor_amax is not None:
            ratio = np.asarray(q.tensor_amax, np.float32) / full_range
            return ratio if name == "decode_scale" else 1 / ratio
    return product
