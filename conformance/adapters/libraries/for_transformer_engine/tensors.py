"""TransformerEngine's quantisers and quantised tensors, made from plain tensors."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from bitparity.conformance.adapters.libraries.claiming import LateModule

te = LateModule("transformer_engine.pytorch")
# Importing transformer_engine has loaded this one.
tex = LateModule("transformer_engine_torch")

E4M3 = torch.float8_e4m3fn
_DTYPES = {
    E4M3: "kFloat8E4M3",
    torch.float8_e5m2: "kFloat8E5M2",
    torch.float32: "kFloat32",
    torch.float16: "kFloat16",
    torch.bfloat16: "kBFloat16",
}

# Takes values and a quantiser, and gives a quantised tensor.
Step = Callable[[Tensor, Any], Any]


def te_dtype(dtype: torch.dtype) -> Any:
    return getattr(tex.DType, _DTYPES[dtype])


def cast(x: Tensor, quantizer: Any) -> Any:
    return quantizer(x)


def by_tensor(step: Step, x: Tensor, format: torch.dtype = E4M3, **settings: Any) -> Any:
    quantizer = te.Float8CurrentScalingQuantizer(
        te_dtype(format), x.device, columnwise=False, **settings
    )
    result = step(x, quantizer)
    return result._data, result._scale_inv.reshape(1, 1)


def by_blocks(
    step: Step,
    x: Tensor,
    format: torch.dtype = E4M3,
    rowwise: bool = True,
    **settings: Any,
) -> Any:
    settings = {"rowwise": rowwise, "columnwise": not rowwise, "block_scaling_dim": 1, **settings}
    result = step(x, te.Float8BlockQuantizer(te_dtype(format), **settings))
    if rowwise:
        return result._rowwise_data, result._rowwise_scale_inv
    return result._columnwise_data.T, result._columnwise_scale_inv


def delayed(
    scale: Tensor, amax: Tensor, format: torch.dtype = E4M3, columnwise: bool = False
) -> Any:
    """A quantiser that merges what it sees into `amax`, in place."""
    return te.Float8Quantizer(scale.view(1), amax.view(1), te_dtype(format), columnwise=columnwise)


def under_one_scale(codes: Tensor, scale_inv: Tensor) -> Any:
    return te.Float8TensorStorage(
        data=codes.view(torch.uint8),
        fp8_scale_inv=scale_inv.view(1),
        fp8_dtype=te_dtype(codes.dtype),
    )


def under_block_scales(codes: Tensor, scales: Tensor, is_tiled: bool) -> Any:
    """The scales are in te.blockwise if they are those of tiles, and else in deepgemm.mn_major."""
    return te.Float8BlockwiseQTensorStorage(
        codes.view(torch.uint8), scales, None, None, te_dtype(E4M3), None, is_tiled
    )
