"""FlashInfer's FP8 GEMM, which cuBLASLt computes."""

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from bitparity.conformance.adapters.libraries.claiming import LateModule, claimer, refusing_empty

flashinfer = LateModule("flashinfer")


def kernels(device: str) -> Iterator[Callable[..., Any]]:
    claim = refusing_empty(claimer("flashinfer", device, contiguous=True, alignment=16))
    yield claim("gemm/fp8", "bmm_fp8", _bmm, out_dtype="bfloat16")


def _bmm(a: Tensor, b: Tensor, a_scale: Tensor, b_scale: Tensor) -> Any:
    return flashinfer.bmm_fp8(a[None], b.T[None], a_scale, b_scale, torch.bfloat16)[0]
