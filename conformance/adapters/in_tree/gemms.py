"""The plain GEMM's claims, with the signatures of its contracts."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from bitparity.conformance.core.contract import Contract
from bitparity.conformance.ops.gemm.block_scaled import BlockScaledGemm
from bitparity.conformance.ops.gemm.scaled import ScaledGemm
from bitparity.device.ops import plain_gemm
from bitparity.reference.formats.table import Format, get_format

Claims = list[tuple[str, dict[str, Any]]]

_PLAIN = {"accumulation": "float32.in_order", "scale_order": "product"}
_SWIZZLED = {"scale_layout": "scale_128x4"}
_TO_BF16 = {"out_dtype": "bfloat16"}
_INT8 = {"scale_order": "product"}
_CONTIGUOUS = {"experts": "contiguous"}


def _in_order(contract: str, *variants: dict[str, Any]) -> Claims:
    return [(contract, _PLAIN | options) for options in variants]


_QUICK_CLAIMS: Claims = [
    *_in_order("gemm/fp8", {}),
    ("gemm/int8", _INT8 | {"scales": "row", "bias": True}),
    *_in_order("gemm/block_scaled", {"recipe": "nvfp4.torchao"} | _SWIZZLED),
]
_SERVING_CLAIMS: Claims = [
    (
        "gemm/int8",
        _INT8 | {"scales": "row_tensor", "a_zero_point": "row", "b_zero_point": "tensor"},
    ),
    *_in_order(
        "gemm/fp8",
        {"scales": "tensor_row", "experts": True, "bias": True, "activation": "gelu"},
        {"a_format": "bf16", "form": "NT", "accumulate": True} | _CONTIGUOUS,
    ),
    *_in_order(
        "gemm/block_scaled",
        {"recipe": "int8_1x128"} | _CONTIGUOUS,
        {"recipe": "fp8_row"} | _TO_BF16,
        {"recipe": "bf16", "b_recipe": "nvfp4.torchao"} | _SWIZZLED,
    ),
]
THOROUGH_CLAIMS: Claims = [
    *_SERVING_CLAIMS,
    *_in_order(
        "gemm/fp8",
        {"b_format": "e5m2", "scales": "row", "bias": True} | _TO_BF16,
        {"bias": True, "activation": "gelu", "out_dtype": "e4m3fn"},
        {"a_format": "e5m2", "form": "NN", "gradient": True, "activation": "gelu", "bias": True},
        {"a_format": "bf16", "form": "NT", "gradient": True, "bias": True, "accumulate": True},
        {"a_format": "fp16", "out_dtype": "float16", "activation": "silu", "math": "approx"},
        {"a_format": "tf32", "activation": "relu"},
    ),
    ("gemm/int8", _INT8 | {"out_dtype": "int32", "form": "NN"}),
    *_in_order(
        "gemm/block_scaled",
        _TO_BF16,
        {"experts": True},
        {"recipe": "mxfp8_e4m3.floor", "b_recipe": "mxfp4.floor", "bias": True} | _SWIZZLED,
        {"recipe": "mxfp4.floor"} | _SWIZZLED,
        {"recipe": "nvfp4.torchao", "experts": True} | _SWIZZLED | _TO_BF16,
    ),
]


def claims(thorough: bool) -> Claims:
    return _QUICK_CLAIMS + THOROUGH_CLAIMS if thorough else _QUICK_CLAIMS


def is_plain(contract: Contract) -> bool:
    """Whether the contract's options declare the plain kernel's arithmetic."""
    if not isinstance(contract, ScaledGemm | BlockScaledGemm):
        return False
    summation, outputs = contract.summation, contract.signature.output_names
    if contract.options.experts and not {"amax", "bias_grad"}.isdisjoint(outputs):
        return False
    is_in_order = contract.name == "gemm/int8" or summation.accumulation == _PLAIN["accumulation"]
    return is_in_order and summation.scale_order == _PLAIN["scale_order"]


def declarations(contract: Contract, thorough: bool) -> dict[str, Any]:
    """One kernel serves them all, so a quick run watches its conduct under one contract only."""
    if (contract.name, contract.options.changed()) in _SERVING_CLAIMS:
        # The indices are those of the other claims, and experts make each size far dearer.
        costly = ("sizes", "large") if contract.options.changed().get("experts") else ("large",)
        return {"batch_invariant": True, "skip": costly}
    if thorough or contract.name == "gemm/int8":
        return {"batch_invariant": True}
    return {"skip": ("strides", "memory", "repeat")}


def launcher(contract: Contract) -> Callable[..., Any] | None:
    if not isinstance(contract, ScaledGemm | BlockScaledGemm) or not is_plain(contract):
        return None
    epilogue = contract.epilogue
    launch: Callable[..., Any] = plain_gemm.gemm
    keywords: dict[str, Any] = {
        "out_dtype": _dtype(contract.d_format),
        "activation": epilogue.activation,
        "math": epilogue.math,
    }
    if isinstance(contract, BlockScaledGemm):
        # Activations of 16 bits have no scale.
        launch = partial(plain_gemm.block_scaled_gemm, a_scale=None)
        for name, x in (("recipe", contract.a), ("b_recipe", contract.b)):
            keywords[name] = plain_gemm.BlockFormat(x.element, x.scale, x.rows, x.columns)
        keywords["scale_layout"] = contract.scale_layout
        if contract.options.scale_applied == "operands":
            keywords["expanded_to"] = get_format(contract.summed_dtype({}))
    else:
        keywords |= {
            "form": contract.options.form,
            "gradient": epilogue.gradient,
            "bias_grad": epilogue.gradient and epilogue.bias,
            "bias_dtype": _dtype(epilogue.side_format),
            "tf32": contract.tf32_rounding is not None,
        }
    return lambda *arguments: launch(**contract.signature.by_name(arguments), **keywords)


def _dtype(format: Format) -> torch.dtype:
    dtype: torch.dtype = getattr(torch, str(format.dtype_name))
    return dtype
