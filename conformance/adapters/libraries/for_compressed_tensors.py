"""compressed-tensors' MX, NVFP4 and FP8 weight quantisers, as its compressors call them."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from compressed_tensors import quantization
from compressed_tensors.compressors.mx_utils import compress_mx_scale
from compressed_tensors.compressors.nvfp4.helpers import pack_fp4_to_uint8

from bitparity.conformance.engine.declaring import implements

_SCHEMES = {
    "mxfp4.ct": "MXFP4A16",
    "mxfp8_e4m3.ct": "MXFP8A16",
    "nvfp4.ct": "NVFP4A16",
    "fp8_row.ct": "FP8_DYNAMIC",
}


def kernels(device: str) -> Iterator[Callable[..., Any]]:
    for recipe, scheme in _SCHEMES.items():
        arguments = quantization.preset_name_to_scheme(scheme, ["Linear"]).weights
        claim = implements(
            f"quantize/{recipe}",
            name="compressed-tensors",
            device=device,
            dtypes=["float32", "bfloat16"],
        )
        yield claim(partial(_quantize, arguments))


def _quantize(arguments: Any, x: torch.Tensor, encode_scale: torch.Tensor | None = None) -> Any:
    global_scale = None if encode_scale is None else encode_scale.reshape(1)
    groups = x.reshape(len(x), -1, arguments.group_size or x.shape[1])
    scales, zero_points = quantization.utils.calculate_qparams(
        groups.amin(-1), groups.amax(-1), arguments, global_scale
    )
    values = quantization.quantize(x, scales, zero_points, arguments, global_scale=global_scale)
    codes = pack_fp4_to_uint8(values) if arguments.num_bits == 4 else values.to(torch.float8_e4m3fn)
    if arguments.group_size is None:
        return codes, scales
    if global_scale is None:
        return codes, compress_mx_scale(scales, torch.uint8)
    return codes, scales.to(torch.float8_e4m3fn)
