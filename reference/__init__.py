"""What is right: bit-exact NumPy references of formats, recipes and layouts."""

from bitparity.reference import double_quantization, gptq, graphcore, te, trtllm
from bitparity.reference.base.errors import BitparityError, InputError, SetupError
from bitparity.reference.formats.tensors import decode, encode
from bitparity.reference.gemm.accumulations import Accumulation, accumulation
from bitparity.reference.gemm.products import matmul
from bitparity.reference.layouts.locating import locate, occupants
from bitparity.reference.layouts.packing import convert, pack, unpack
from bitparity.reference.layouts.record import Layout
from bitparity.reference.layouts.table import layout, register_layout
from bitparity.reference.recipes.quantized import Quantized, dequantize
from bitparity.reference.recipes.quantizer import quantize, scaled_cast
from bitparity.reference.recipes.record import Recipe
from bitparity.reference.recipes.statistics import TensorStats
from bitparity.reference.recipes.table import recipe, register_recipe

__all__ = [
    "Accumulation",
    "BitparityError",
    "InputError",
    "Layout",
    "Quantized",
    "Recipe",
    "SetupError",
    "TensorStats",
    "accumulation",
    "convert",
    "decode",
    "dequantize",
    "double_quantization",
    "encode",
    "gptq",
    "graphcore",
    "layout",
    "locate",
    "matmul",
    "occupants",
    "pack",
    "quantize",
    "recipe",
    "register_layout",
    "register_recipe",
    "scaled_cast",
    "te",
    "trtllm",
    "unpack",
]
