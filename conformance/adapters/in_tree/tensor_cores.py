"""The claims of the tensor-core GEMMs. Each declares its accumulation, so every bit is checked."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch

from bitparity.conformance.adapters.in_tree.gemms import Claims
from bitparity.conformance.core.contract import Contract
from bitparity.conformance.core.kernel import Kernel
from bitparity.conformance.ops.gemm.block_scaled import BlockScaledGemm
from bitparity.conformance.ops.gemm.scaled import ScaledGemm
from bitparity.conformance.ops.gemm.sums.summation import generation_of
from bitparity.conformance.ops.gemm.weight_only import WeightOnlyGemm
from bitparity.device.ops import fp8_wgmma, weight_only_mma
from bitparity.device.runtime.targets import Target
from bitparity.reference.gemm.accumulations import ACCUMULATIONS

FAST = {"accumulation": "hopper.wgmma", "scale_order": "product"}
PROMOTED = FAST | {"promote_every": fp8_wgmma.BLOCK}

_INT8 = {"layout": "ft.sm80.int8"}
_ZEROS = {"zero_points": "float"}
_ROWS_AND_BIAS = {"scales": "row", "bias": True}
_QUICK_WEIGHT_ONLY: list[dict[str, Any]] = [
    {},
    _INT8 | _ZEROS | {"group": 64, "bias": True, "activation": "gelu"},
]
_THOROUGH_WEIGHT_ONLY: list[dict[str, Any]] = [
    _INT8 | {"split_k": 1},
    _INT8 | {"group": 128, "activation": "relu"},
    _ZEROS | {"group": 128},
    {"bias": True, "activation": "silu"},
    _ZEROS | {"group": 64, "bias": True, "experts": "contiguous"},
]
_QUICK_HOPPER: Claims = [("gemm/fp8", FAST), ("gemm/fp8", PROMOTED), ("gemm/block_scaled", FAST)]
_THOROUGH_HOPPER: Claims = [
    ("gemm/fp8", FAST | _ROWS_AND_BIAS | {"a_format": "e5m2", "b_format": "e4m3fn"}),
    ("gemm/fp8", PROMOTED | _ROWS_AND_BIAS | {"b_format": "e5m2", "out_dtype": "bfloat16"}),
    ("gemm/fp8", PROMOTED | {"a_format": "e5m2", "out_dtype": "float16"}),
    ("gemm/block_scaled", FAST | {"out_dtype": "bfloat16", "bias": True}),
]

# The options that each kernel follows.
_WEIGHT_ONLY_OPTIONS = {
    *("accumulation", "split_k", "layout", "group", "zero_points"),
    *("bias", "activation", "experts"),
}
_HOPPER_OPTIONS = {*PROMOTED, *_ROWS_AND_BIAS, "a_format", "b_format", "out_dtype"}


def mma_sync_of(target: Target) -> dict[str, Any]:
    """How the weight-only kernel sums.

    The host's twin adds as Hopper does, and that is the best guess for an unknown GPU.
    """
    generation = generation_of(str(target.device)) if target.device.type == "cuda" else None
    name = f"{generation}.mma_sync"
    accumulation = name if name in ACCUMULATIONS else "hopper.mma_sync"
    return {"accumulation": accumulation, "split_k": weight_only_mma.SPLIT_K}


def tensor_core_claims(target: Target, thorough: bool) -> Claims:
    weight_only = _QUICK_WEIGHT_ONLY + (_THOROUGH_WEIGHT_ONLY if thorough else [])
    return [
        *(("gemm/weight_only", mma_sync_of(target) | options) for options in weight_only),
        *_QUICK_HOPPER,
        *(_THOROUGH_HOPPER if thorough else []),
    ]


def tensor_core_kernel(
    contract: Contract, target: Target, thorough: bool, make: Callable[..., Kernel]
) -> Kernel | None:
    """`make` takes a function, the contract's options and the declarations."""
    launcher: Callable[..., torch.Tensor]
    keywords: dict[str, Any]
    declared: dict[str, Any] = {"batch_invariant": True}
    if isinstance(contract, WeightOnlyGemm) and _is_weight_only_mma(contract):
        launcher = weight_only_mma.weight_only_gemm
        unavailable = weight_only_mma.why_unavailable(target.device)
        keywords = {
            "group": contract.options.group,
            "activation": contract.epilogue.activation,
            "split_k": contract.summation.split_k,
        }
        if not thorough and target.device.type == "cpu":
            declared |= _quick_on_the_host(contract)
        if contract.options.experts:
            declared |= {"dtypes": ["bfloat16"], "skip": ("sizes",)}
    elif isinstance(contract, ScaledGemm | BlockScaledGemm) and _is_wgmma(contract):
        launcher, unavailable = fp8_wgmma.hopper_gemm, fp8_wgmma.why_unavailable(target.device)
        summing = "promoted" if contract.summation.promote_every else "fast"
        keywords = {
            "summing": "block_scaled" if isinstance(contract, BlockScaledGemm) else summing,
            "out_dtype": getattr(torch, str(contract.d_format.dtype_name)),
        }
    else:
        return None

    def function(*arguments: Any) -> torch.Tensor:
        return launcher(**contract.signature.by_name(arguments), **keywords)

    vars(function).update(__bitparity_cuda_source__=True)
    return replace(
        make(function, **contract.options.changed(), **declared), unavailable=unavailable
    )


def _quick_on_the_host(contract: WeightOnlyGemm) -> dict[str, Any]:
    """The twins are slow, so the two claims share out the dtypes and the checks."""
    left_out = ("boundaries", "strides", "memory", "repeat")
    if contract.options.group:
        return {"dtypes": ["float16"], "skip": (*left_out, "shapes", "nonfinite")}
    return {"dtypes": ["bfloat16"], "skip": (*left_out, "tiny")}


def _is_weight_only_mma(contract: WeightOnlyGemm) -> bool:
    return (
        set(contract.options.changed()) <= _WEIGHT_ONLY_OPTIONS
        and str(contract.summation.accumulation).endswith(".mma_sync")
        and contract.summation.split_k is not None
        and contract.layout.name in ("ft.sm80.int4", "ft.sm80.int8")
        and contract.options.zero_points != "integer"
        and weight_only_mma.takes_group(contract.options.group)
    )


def _is_wgmma(contract: ScaledGemm | BlockScaledGemm) -> bool:
    options = contract.options.changed()
    return (
        set(options) <= _HOPPER_OPTIONS
        and FAST.items() <= options.items()
        and options.get("promote_every", fp8_wgmma.BLOCK) == fp8_wgmma.BLOCK
        and options.get("scales") != "none"
        and {options.get("a_format"), options.get("b_format")} <= {None, "e4m3fn", "e5m2"}
        and contract.d_format.bits > 8
    )
