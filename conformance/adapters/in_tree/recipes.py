"""The in-tree quantisers and dequantisers, with the signatures of their contracts."""

from collections.abc import Callable, Iterator
from typing import Any

import torch

from bitparity import device
from bitparity.conformance.core.contract import Contract
from bitparity.conformance.ops.quantize.contract import Quantize
from bitparity.conformance.ops.quantize.dequantize import Dequantize
from bitparity.device.ops.tuned_recipes import HOT_RECIPES
from bitparity.reference.formats.table import DETERMINISTIC_ROUNDINGS
from bitparity.reference.recipes.table import RECIPES

# Between them: blocks along rows, along columns and in tiles, zero points, and a tensor-wide scale.
_REPRESENTATIVES = ("q4_1.gguf", "int4.ft", "fp8_128x128.te", "nvfp4.ct")
_SWIZZLED = {"scale_layout": "scale_128x4"}
_SWIZZLED_EXPERTS = _SWIZZLED | {"experts": True}


def claims(thorough: bool) -> Iterator[tuple[str, dict[str, Any]]]:
    for name in ("mxfp8_e4m3.rceil", "mxfp4.floor", "nvfp4.torchao"):
        yield f"quantize/{name}", _SWIZZLED
    for name in ("fp4_ue8m0.trtllm_cpu", "fp4_ue4m3.trtllm_cpu"):
        yield f"quantize/{name}", _SWIZZLED
    for name in RECIPES if thorough else ("nvfp4.trtllm", "mxfp4.trtllm"):
        yield f"quantize/{name}", _SWIZZLED_EXPERTS
    yield "quantize/nvfp4.te", {"tensor_scale": "computed"}
    yield "quantize/nvfp4.torchao", {"tensor_scale": "computed", "experts": True}
    yield "quantize/nvfp4.ct", {"tensor_scale": "computed"} | _SWIZZLED_EXPERTS
    yield "dequantize/fp4_ue4m3.trtllm_cpu", _SWIZZLED
    yield "dequantize/mxfp4.floor", _SWIZZLED | {"out_dtype": "bfloat16"}
    yield "dequantize/nvfp4.trtllm", _SWIZZLED_EXPERTS | {"out_dtype": "float16"}
    if thorough:
        yield from (("quantize/mxfp4.floor", {"rounding": r}) for r in DETERMINISTIC_ROUNDINGS)
        yield "quantize/mxfp4.floor", {"code_layout": "nibbles_high_first", "negative_zero": False}
        yield "quantize/mxfp8_e4m3.floor", {"overflow": "nonfinite", "scale_layout": "scale_8x4"}


def declarations(contract: Contract, thorough: bool) -> dict[str, Any]:
    """One kernel serves the long tail of recipes. So a quick run gives each of them one dtype, and
    leaves the checks of memory to a few."""
    assert isinstance(contract, Quantize | Dequantize)
    if thorough:
        # These differ from the plain claims only in where things go, which no dtype changes.
        is_moved = (
            isinstance(contract, Quantize) and contract.options.changed() == _SWIZZLED_EXPERTS
        )
        return {"dtypes": ("bfloat16",)} if is_moved else {}
    if contract.recipe.name in HOT_RECIPES:
        return {}
    declared: dict[str, Any] = {}
    if isinstance(contract, Quantize):
        declared["dtypes"] = ("bfloat16" if contract.recipe.depends_on_dtype else "float32",)
    if contract.recipe.name not in _REPRESENTATIVES:
        declared["skip"] = ("strides", "memory", "repeat")
    return declared


def launcher(contract: Contract) -> Callable[..., Any] | None:
    if isinstance(contract, Quantize):
        return _quantizer(contract)
    return _dequantizer(contract) if isinstance(contract, Dequantize) else None


def _quantizer(contract: Quantize) -> Callable[..., Any] | None:
    """None if the kernel is to draw its own random bits, which ours never do."""

    def quantize(*arguments: torch.Tensor) -> tuple[torch.Tensor, ...] | torch.Tensor:
        given = contract.signature.by_name(arguments)
        x = given["x"]
        computed = [device.tensor_scale(x, contract.recipe)] if contract.computed else []
        outputs = device.quantize(
            x,
            contract.recipe,
            computed[0] if computed else given.get(str(contract.given_scale), 1.0),
            random_bits=given.get("random_bits"),
            random_width=contract.given_width or 1,
            code_layout=contract.code_layout,
            scale_layout=contract.scale_layout,
        )
        return outputs[0] if contract.recipe.static else (*outputs, *computed)

    return None if contract.own_bits else quantize


def _dequantizer(contract: Dequantize) -> Callable[..., Any]:
    def dequantize(*arguments: torch.Tensor) -> torch.Tensor:
        given = contract.signature.by_name(arguments)
        return device.dequantize(
            given["codes"],
            given.get("scales"),
            contract.recipe,
            given.get(str(contract.recipe.decoder_argument)),
            zero_points=given.get("zero_points"),
            code_layout=contract.code_layout,
            scale_layout=contract.scale_layout,
            out_dtype=getattr(torch, contract.options.out_dtype),
        )

    return dequantize
