"""SGLang's GEMM for blocks of INT8, in Triton. It is part of the `sglang` package."""

from collections.abc import Callable, Iterator
from importlib.util import find_spec
from typing import Any

import torch
from torch import Tensor

from bitparity.conformance.adapters.libraries.claiming import LateModule, claimer, refusing_empty

int8 = LateModule("sglang.kernels.ops.gemm.int8_kernel")

_BLOCK = [128, 128]


def kernels(device: str) -> Iterator[Callable[..., Any]]:
    claim = refusing_empty(claimer("sglang", device, contiguous=True, out_dtype="bfloat16"))
    if find_spec("sglang"):
        yield claim("gemm/block_scaled", "w8a8_block_int8_matmul", _blocks, recipe="int8_1x128")


def _blocks(a: Tensor, b: Tensor, a_scale: Tensor, b_scale: Tensor) -> Any:
    return int8.w8a8_block_int8_matmul(a, b, a_scale, b_scale, _BLOCK, torch.bfloat16)
