"""Correct kernels, each written in its own way. None may raise an alarm."""

import importlib.util
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import ml_dtypes
import numpy as np
import torch
from torch import Tensor

from bitparity.conformance import cuda_kernel
from zoo import gemm_parts, parts
from zoo.cuda_faults import EXAMPLE, EXAMPLE_CONTRACT, EXAMPLE_LAUNCH, EXAMPLES
from zoo.specimen import Specimen, planted


def example(module: str) -> Callable[[], Callable[..., Any]]:
    def build() -> Any:
        spec = importlib.util.spec_from_file_location(module, EXAMPLES / f"{module}.py")
        assert spec is not None
        assert spec.loader is not None
        loaded = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(loaded)
        return loaded.quantize

    return build


def mxfp6_in_float64(x: Any) -> tuple[Any, Any]:
    """Finds the rceil scale by comparing, and gives a zero block a scale of 1."""
    blocks = x.astype(np.float64).reshape(len(x), x.shape[1] // 32, 32)
    amax = np.abs(blocks).max(axis=-1, keepdims=True)
    scales = np.where(amax == 0, 127, np.searchsorted(7.5 * 2.0 ** np.arange(-127, 128), amax))
    codes = (blocks / 2.0 ** (scales - 127)).astype(np.float32).astype(ml_dtypes.float6_e2m3fn)
    return codes.reshape(x.shape), scales[..., 0].astype(np.uint8).view(ml_dtypes.float8_e8m0fnu)


def e2m1_by_nearest_value(x: Tensor) -> Tensor:
    """Even codes come first, so that they win a tie."""
    order = torch.tensor([0, 2, 4, 6, 1, 3, 5, 7])
    distances = (x.double().abs().clamp(max=8)[..., None] - parts.E2M1_VALUES[order]).abs()
    return (order[distances.argmin(-1)] + 8 * x.signbit()).to(torch.uint8)


def nvfp4_with_reciprocals_off_by(ulps: int) -> Callable[[Tensor, Tensor], tuple[Tensor, Tensor]]:
    """TensorRT-LLM's order on a chip whose `rcp` is as far off as it may be."""

    def rcp(v: Tensor) -> Tensor:
        is_inexact = (v.view(torch.int32) & 0xFFFFF != 0) & v.isfinite()
        return (v.reciprocal().view(torch.int32) + ulps * is_inexact.int()).view(torch.float32)

    def quantize(x: Tensor, g: Tensor) -> tuple[Tensor, Tensor]:
        blocks = parts.blocks_of(x.float(), 16)
        amax = blocks.abs().nan_to_num(-1, torch.inf).amax(-1, keepdim=True)
        amax = torch.where(amax < 0, torch.nan, amax)
        scales = parts.e4m3(g * (amax * rcp(torch.tensor(6.0))))
        factor = torch.where(amax != 0, rcp(parts.from_e4m3(scales) * rcp(g)), 0)
        return parts.nibbles(parts.e2m1(blocks * factor).flatten(-2)), scales.squeeze(-1)

    return quantize


def swizzle_by_offsets(scales: Tensor, buffer: Tensor) -> None:
    r, c = torch.meshgrid(*map(torch.arange, scales.shape), indexing="ij")
    tiles = -(-scales.shape[1] // 4)
    buffer.zero_()[
        512 * (r // 128 * tiles + c // 4) + 16 * (r % 32) + 4 * (r % 128 // 32) + c % 4
    ] = scales


def amax_in_place(x: Tensor, scale: Tensor, amax: Tensor) -> dict[str, Tensor]:
    codes, new_amax, scale_inv = parts.fused_cast(x, scale, amax)
    return {
        "scale_inv": scale_inv.reshape(1),
        "amax": amax.copy_(new_amax),
        "codes": codes.view(torch.float8_e4m3fn),
    }


def only_whole_tiles(x: Tensor) -> tuple[Tensor, Tensor]:
    if len(x) % 128 or not x.is_contiguous():
        raise ValueError("x must be contiguous, with a multiple of 128 rows")
    return parts.Mx(store_scales=parts.swizzle)(x)


# As in TransformerEngine: NaN is left out of amax and stays NaN, and inf saturates.
MXFP8_KEEPING_NAN_ELEMENTS = replace(
    parts.MXFP8,
    amax=lambda blocks: blocks.abs().nan_to_num(0).amax(-1, keepdim=True),
    store_scales=lambda scales: scales.T.contiguous().T,
)


def correct(name: str, contract: str, kernel: Callable[..., Any], **keywords: Any) -> Specimen:
    return planted("correct", name, contract, kernel, **keywords)


CORRECT = [
    Specimen("torch-example", "correct", "quantize/mxfp4.floor", example("torch_mxfp4")),
    Specimen(
        "cuda-example",
        "correct",
        EXAMPLE_CONTRACT,
        lambda: cuda_kernel(
            EXAMPLES / EXAMPLE, EXAMPLE_CONTRACT, EXAMPLE_LAUNCH, dtypes=["bfloat16"]
        ),
    ),
    correct("numpy-float64", "quantize/mxfp6_e2m3.rceil", mxfp6_in_float64, framework="numpy"),
    correct("nan-in-the-elements", "quantize/mxfp8_e4m3.floor", MXFP8_KEEPING_NAN_ELEMENTS),
    correct(
        "refuses-odd-shapes",
        "quantize/mxfp4.floor",
        only_whole_tiles,
        scale_layout="scale_128x4",
        multiple_of=(128, 32),
    ),
    correct("experts", "quantize/nvfp4.te", parts.Nvfp4(), experts=True),
    correct("rcp-one-ulp-high", "quantize/nvfp4.trtllm", nvfp4_with_reciprocals_off_by(1)),
    correct("rcp-one-ulp-low", "quantize/nvfp4.trtllm", nvfp4_with_reciprocals_off_by(-1)),
    correct("nearest-value", "cast/e2m1", e2m1_by_nearest_value),
    correct("ml_dtypes", "cast/e5m2", lambda x: x.astype(ml_dtypes.float8_e5m2), framework="numpy"),
    correct("fills-a-buffer", "pack/scale_128x4", swizzle_by_offsets, fills_outputs=True),
    correct("amax-in-place", "fused/cast", amax_in_place),
    correct(
        "gemm-scales-the-operands",
        "gemm/fp8",
        lambda a, b, s, t: (a.float() * s) @ (b.float() * t).T,
    ),
    correct("gemm-block-by-block", "gemm/block_scaled", gemm_parts.BlockScaled()),
    correct("table-lookup", "dequantize/mxfp4.floor", parts.dequantize_mxfp4),
]
