"""TensorRT-LLM's FP4 operators under their own names, composed from recipes and layouts.

`sf_type` 0 means UE8M0 scales and 1 means UE4M3. `sf_vec_size` is the block.
"""

import numpy as np
from numpy.typing import ArrayLike

from bitparity.reference.base.arrays import Array, as_array, as_floats
from bitparity.reference.base.errors import InputError, whole_number
from bitparity.reference.layouts.packing import pack, unpack
from bitparity.reference.recipes.blocking import Blocking
from bitparity.reference.recipes.quantized import Quantized, dequantize
from bitparity.reference.recipes.quantizer import quantize
from bitparity.reference.recipes.record import Recipe
from bitparity.reference.recipes.table import recipe

_CPU_RECIPES = ("fp4_ue8m0.trtllm_cpu", "fp4_ue4m3.trtllm_cpu")
_GPU_RECIPES = ("mxfp4.trtllm", "nvfp4.trtllm")


def float_to_e2m1_and_ufp8sf_scale(
    x: ArrayLike, sf_vec_size: int, sf_type: int, is_sf_swizzled_layout: bool = True
) -> tuple[Array, Array, Array]:
    """The CPU quantiser: packed codes, flat scales, and the values that they represent.

    The scale buffer has its padded length in the linear layout too.
    """
    values = _with_rank("x", as_floats("x", x), 2)
    q = quantize(values, _recipe(_CPU_RECIPES, sf_vec_size, sf_type))
    scales = pack(q.scales, "scale_128x4")
    if not is_sf_swizzled_layout:
        scales = np.pad(q.scales.reshape(-1), (0, scales.size - q.scales.size))
    return pack(q.codes, "nibbles"), scales, dequantize(q)


def half_to_e2m1_and_ufp8sf_scale(
    x: ArrayLike, global_scale: ArrayLike, sf_vec_size: int, sf_type: int
) -> tuple[Array, Array]:
    """The GPU quantiser with correctly rounded reciprocals: packed codes and 128x4 scales.

    `global_scale` holds one encode scale per expert. UE8M0 ignores it.
    """
    values = _with_rank("x", as_floats("x", x), 2, 3)
    chosen = _recipe(_GPU_RECIPES, sf_vec_size, sf_type)
    q = quantize(values, chosen, encode_scale=global_scale if sf_type else None)
    return pack(q.codes, "nibbles"), pack(q.scales, "scale_128x4")


def e2m1_and_ufp8sf_scale_to_float(
    packed: ArrayLike, scales: ArrayLike, sf_vec_size: int, sf_type: int
) -> Array:
    """The v1 dequantiser. It drops the mantissa of a UE4M3 scale."""
    return _dequantize(packed, scales, _recipe(_CPU_RECIPES, sf_vec_size, sf_type), "scale_128x4")


def e2m1_and_ufp8sf_scale_to_float_v2(
    packed: ArrayLike,
    scales: ArrayLike,
    global_scale: ArrayLike | None,
    sf_vec_size: int,
    sf_type: int,
    is_sf_swizzled_layout: bool = True,
) -> Array:
    """The v2 dequantiser. UE4M3 reads the first entry of a decode scale; UE8M0 ignores it."""
    chosen = _recipe(_GPU_RECIPES, sf_vec_size, sf_type)
    decode_scale = None
    if sf_type:
        if global_scale is None or np.size(global_scale) == 0:
            raise InputError(f"global_scale is {global_scale!r}; UE4M3 needs 1 / the encode scale.")
        decode_scale = as_array("global_scale", global_scale).reshape(-1)[:1]
    layout = "scale_128x4" if is_sf_swizzled_layout else "row_major"
    return _dequantize(packed, scales, chosen, layout, decode_scale)


def block_scale_interleave(scales: ArrayLike) -> Array:
    """Pack row-major scales into the layout `scale_128x4`."""
    return pack(_with_rank("scales", scales, 2, 3), "scale_128x4")


def block_scale_interleave_reverse(scales: ArrayLike) -> Array:
    """Undo the interleaving. It takes bytes in their padded shape, and returns that shape."""
    buffer = _with_rank("scales", scales, 2, 3)
    if buffer.shape[-2] % 128 or buffer.shape[-1] % 4:
        raise InputError(
            f"scales has shape {buffer.shape}; reshape it to its padded size, with rows a "
            "multiple of 128 and columns a multiple of 4."
        )
    return np.asarray(unpack(buffer, "scale_128x4", buffer.shape))


def _recipe(names: tuple[str, str], sf_vec_size: int, sf_type: int) -> Recipe:
    name = names[whole_number("sf_type", sf_type, 0, 1)]
    return recipe(name, block=whole_number("sf_vec_size", sf_vec_size, 2))


def _with_rank(argument: str, value: ArrayLike, *ranks: int) -> Array:
    array = as_array(argument, value)
    if array.ndim not in ranks:
        wanted = " or ".join(f"{rank}-D" for rank in ranks)
        raise InputError(f"{argument} has shape {array.shape}; reshape it to {wanted}.")
    return array


def _dequantize(
    packed: ArrayLike,
    scales: ArrayLike,
    chosen: Recipe,
    scale_layout: str,
    decode_scale: Array | None = None,
) -> Array:
    rows, width = _with_rank("packed", packed, 2).shape
    codes = unpack(packed, "nibbles", (rows, 2 * width))
    row_major = unpack(scales, scale_layout, Blocking.of(chosen, codes.shape, "codes").grid)
    return dequantize(Quantized(codes, row_major, chosen, decode_scale=decode_scale))
