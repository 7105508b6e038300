"""The in-tree CUDA kernels. Each runs where its tensors are: on a GPU, or on the host target."""

from bitparity.device.casts import cast, decode, scaled_cast
from bitparity.device.packing import pack, unpack
from bitparity.device.quantizers import dequantize, quantize, tensor_scale

__all__ = [
    "cast",
    "decode",
    "dequantize",
    "pack",
    "quantize",
    "scaled_cast",
    "tensor_scale",
    "unpack",
]
