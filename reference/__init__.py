"""What is right: bit-exact NumPy references of formats, recipes and layouts."""

from bitparity.reference import gptq, graphcore, te, trtllm
from bitparity.reference.accumulations import Accumulation, accumulation
from bitparity.reference.casts import decode, encode
from bitparity.reference.errors import BitparityError, InputError, SetupError
from bitparity.reference.fused import scaled_cast
from bitparity.reference.layout_record import Layout
from bitparity.reference.layouts import layout, register_layout
from bitparity.reference.locating import locate, occupants
from bitparity.reference.packing import convert, pack, unpack
from bitparity.reference.products import matmul
from bitparity.reference.quantized import Quantized, dequantize
from bitparity.reference.quantizer import quantize
from bitparity.reference.recipe_record import Recipe
from bitparity.reference.recipes import recipe, register_recipe
from bitparity.reference.statistics import TensorStats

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
