"""torchao's Triton GEMM for 1x128 by 128x128 FP8."""

from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import torch

from bitparity.conformance.engine.declaring import implements
from bitparity.conformance.ops.gemm.sums.summation import generation_of

Tensor = torch.Tensor


def gemm_kernels(device: str) -> Iterator[Callable[..., Any]]:
    if not device.startswith("cuda") or torch.cuda.get_device_capability(device) < (8, 9):
        return
    from torchao.prototype.blockwise_fp8_training import kernels

    tuner = kernels.triton_fp8_gemm_1x128_128x128_kernel

    def multiply(a: Tensor, b: Tensor, a_scale: Tensor, b_scale: Tensor) -> Any:
        by_column = a_scale.T.contiguous().as_strided(a_scale.shape, (1, len(a)))
        # It compiles every tile for every N and K, which would take minutes.
        with mock.patch.object(tuner, "configs", tuner.configs[:1]):
            return kernels.triton_fp8_gemm_1x128_128x128(a, b.T, by_column, b_scale.T)

    sums: dict[str, Any] = (
        {"accumulation": "hopper.wgmma", "scale_order": "a_first"}
        if generation_of(device) == "hopper"
        else {}
    )
    claim = implements(
        "gemm/block_scaled", name="torchao", device=device, contiguous=True, alignment=16, **sums
    )
    yield claim(multiply)
