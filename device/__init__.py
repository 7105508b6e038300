"""The in-tree CUDA kernels. Each runs where its tensors are: on a GPU, or on the host target."""

from bitparity.device.ops.attention import paged_attention
from bitparity.device.ops.caches import read_cache, write_cache
from bitparity.device.ops.casts import cast, decode, scaled_cast
from bitparity.device.ops.fp8_wgmma import hopper_gemm
from bitparity.device.ops.moe import moe_align, moe_combine, moe_route
from bitparity.device.ops.moe_layer import moe_layer
from bitparity.device.ops.packing import pack, unpack
from bitparity.device.ops.quantizers import dequantize, quantize, tensor_scale
from bitparity.device.ops.statistics import tensor_stats
from bitparity.device.ops.weight_only_mma import weight_only_gemm

__all__ = [
    "cast",
    "decode",
    "dequantize",
    "hopper_gemm",
    "moe_align",
    "moe_combine",
    "moe_layer",
    "moe_route",
    "pack",
    "paged_attention",
    "quantize",
    "read_cache",
    "scaled_cast",
    "tensor_scale",
    "tensor_stats",
    "unpack",
    "weight_only_gemm",
    "write_cache",
]
