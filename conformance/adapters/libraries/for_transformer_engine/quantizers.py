"""TransformerEngine's current scaling and 128-blocks, and its updates of scales."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor

from bitparity.conformance.adapters.libraries.claiming import claimer, refusing_empty
from bitparity.conformance.adapters.libraries.for_transformer_engine.tensors import (
    E4M3,
    by_blocks,
    by_tensor,
    cast,
    te_dtype,
    tex,
    under_block_scales,
)

# For each recipe, its format and what its quantiser is told.
_CURRENT: dict[str, dict[str, Any]] = {
    "fp8_tensor.te": {},
    "fp8_e5m2_tensor.te": {"format": torch.float8_e5m2},
    "fp8_tensor.te_pow2": {"force_pow_2_scales": True},
}
_BLOCKS: dict[str, tuple[str, dict[str, Any]]] = {
    "fp8_1x128.te": ("deepgemm.mn_major", {}),
    "fp8_1x128.te_fp32": ("deepgemm.mn_major", {"force_pow_2_scales": False}),
    "fp8_e5m2_1x128.te": ("deepgemm.mn_major", {"format": torch.float8_e5m2}),
    "fp8_128x1.te": ("te.blockwise", {"rowwise": False}),
    "fp8_128x128.te": ("te.blockwise", {"block_scaling_dim": 2}),
}


def kernels(device: str) -> Iterator[Callable[..., Any]]:
    # Without columns, the block quantisers divide by zero and end the process.
    claim = refusing_empty(claimer("te", device, contiguous=True, alignment=16))
    for recipe, settings in _CURRENT.items():
        yield claim(f"quantize/{recipe}", "current_scaling", partial(by_tensor, cast, **settings))
    for recipe, (layout, settings) in _BLOCKS.items():
        quantize = partial(by_blocks, cast, **settings)
        yield claim(f"quantize/{recipe}", "blocks", quantize, scale_layout=layout, padding="any")
    for recipe in ("fp8_1x128.te", "fp8_128x128.te"):
        decode = partial(_from_blocks, is_tiled="128x128" in recipe)
        yield claim(f"dequantize/{recipe}", "dequantize", decode, scale_layout=_BLOCKS[recipe][0])

    state = ["amax_history", "scale"]
    yield claim("scale/delayed.te_bulk", "fused_update", _bulk_update, outputs=state)
    yield claim("scale/delayed.te_python", "unfused_update", _python_update, outputs=state)
    yield claim("scale/current.te", "compute_scale", _current_scale)
    options: dict[str, Any] = {"epsilon": 1e-6, "power_of_two": True}
    wide = partial(_current_scale, format=torch.float8_e5m2, **options)
    yield claim("scale/current.te", "compute_scale", wide, format="e5m2", **options)


def _from_blocks(codes: Tensor, scales: Tensor, is_tiled: bool) -> Any:
    return under_block_scales(codes, scales, is_tiled).dequantize(dtype=torch.float32)


def _bulk_update(amax_history: Tensor, scale: Tensor) -> Any:
    reduced = amax_history[0].clone()
    tex.fused_amax_and_scale_update_after_reduction(
        reduced, [amax_history], [scale], "max", te_dtype(E4M3), 0
    )
    return amax_history, scale


def _python_update(amax_history: Tensor, scale: Tensor) -> Any:
    from transformer_engine.common.recipe import DelayedScaling
    from transformer_engine.pytorch.quantization import _amax_and_scale_update

    with torch.compiler.set_stance("force_eager"):
        _amax_and_scale_update(amax_history, scale, 448.0, DelayedScaling())
    return amax_history, scale


def _current_scale(
    x: Tensor, format: torch.dtype = E4M3, epsilon: float = 0.0, power_of_two: bool = False
) -> Any:
    """The two steps by which master weights get their scale."""
    amax, scale, scale_inv = (x.new_zeros(1, dtype=torch.float32) for _ in range(3))
    tex.compute_amax(x, amax)
    skip = x.new_zeros(1, dtype=torch.int32)
    tex.multi_tensor_compute_scale_and_scale_inv(
        1 << 16,
        skip,
        [[amax], [scale], [scale_inv]],
        torch.finfo(format).max,
        power_of_two,
        epsilon,
    )
    return scale
