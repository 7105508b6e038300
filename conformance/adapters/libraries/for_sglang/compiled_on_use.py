"""The quantisers that the sglang package compiles on first use, with nvcc or Triton."""

from collections.abc import Callable, Iterator
from functools import partial
from importlib.util import find_spec
from typing import Any

import torch

from bitparity.conformance.adapters.libraries.claiming import (
    LateModule,
    claimer,
    installed_version,
    refusing_empty,
)

Tensor = torch.Tensor

fp8 = LateModule("sglang.kernels.ops.quantization.fp8_kernel")
int8 = LateModule("sglang.kernels.ops.quantization.int8_kernel")

_GROUP = 128


def kernels(device: str) -> Iterator[Callable[..., Any]]:
    if not find_spec("sglang") or installed_version("sglang") < (1, 0):
        return
    # Each dtype is a build of its own.
    usual = {"contiguous": True, "alignment": 16, "dtypes": ["bfloat16"]}
    claim = refusing_empty(claimer("sglang", device, **usual))
    build = "sglang_fast" if torch.cuda.get_device_capability(device) == (9, 0) else "sglang"

    whole: dict[str, Callable[..., Any]] = {
        "fp8_static.vllm": lambda x, scale: fp8.scaled_fp8_quant(x, scale.reshape(1))[0],
        "fp8_tensor.vllm": lambda x: fp8.scaled_fp8_quant(x),
        f"fp8_row.{build}": lambda x: fp8.scaled_fp8_quant(x, use_per_token_if_dynamic=True),
    }
    for recipe, function in whole.items():
        yield claim(f"quantize/{recipe}", "scaled_fp8_quant", function, multiple_of=4)

    name = "sglang_per_token_group_quant_fp8"
    # A row of one group goes to the kernel for rows, unless its scales are column-major.
    for_tma = partial(_fp8_groups, column_major_scales=True, scale_tma_aligned=True)
    yield claim(
        "quantize/fp8_1x128.sglang@1.0",
        name,
        for_tma,
        scale_layout="deepgemm.mn_major",
        dtypes=["float16", "bfloat16"],
    )
    packed = partial(for_tma, scale_ue8m0=True)
    yield claim("quantize/fp8_1x128_ue8m0.sglang@1.0", name, packed, scale_layout="deepgemm.ue8m0")
    yield claim(
        "fused/silu_mul_quantize",
        name,
        partial(for_tma, fuse_silu_and_mul=True),
        recipe="fp8_1x128.sglang@1.0",
        scale_layout="deepgemm.mn_major",
        math="approx",
        subnormals="flushed",
        factor_dtype="input",
        intermediate_dtype="input",
    )
    yield claim(
        "quantize/int8_1x128.sglang_fast",
        "sglang_per_token_group_quant_int8",
        lambda x: int8.sglang_per_token_group_quant_int8(x, _GROUP),
    )

    yield claim(
        "quantize/fp8_static.sglang_triton",
        "static_quant_fp8",
        lambda x, scale: fp8.static_quant_fp8(x, scale)[0],
    )
    yield claim(
        "quantize/int8_row.vllm_triton",
        "per_token_quant_int8",
        lambda x: int8.per_token_quant_int8(x),
    )
    yield claim(
        "quantize/int8_1x128.sglang_triton",
        "per_token_group_quant_int8",
        lambda x: int8.per_token_group_quant_int8(x, _GROUP),
    )


def _fp8_groups(x: Tensor, **scale_layout: bool) -> Any:
    return fp8.sglang_per_token_group_quant_fp8(x, _GROUP, **scale_layout)
