"""The in-tree quantisers and dequantisers, with the signatures of their contracts."""

from collections.abc import Callable
from typing import Any

import torch

from bitparity import device
from bitparity.conformance.core.contract import Contract
from bitparity.conformance.ops.quantize.contract import Quantize
from bitparity.conformance.ops.quantize.dequantize import Dequantize
from bitparity.device.ops.tuned_recipes import HOT_RECIPES

# Between them: blocks along rows, along columns and in tiles, zero points, and a tensor-wide scale.
_REPRESENTATIVES = ("q4_1.gguf", "int4.ft", "fp8_128x128.te", "nvfp4.ct")


def quick_declarations(contract: Contract) -> dict[str, Any]:
    """One kernel serves the long tail of recipes. So a quick run gives each of them one dtype, and
    leaves the checks of memory to a few."""
    if not isinstance(contract, Quantize | Dequantize) or contract.recipe.name in HOT_RECIPES:
        return {}
    declared: dict[str, Any] = {}
    if isinstance(contract, Quantize):
        declared["dtypes"] = ("bfloat16" if contract.recipe.depends_on_dtype else "float32",)
    if contract.recipe.name not in _REPRESENTATIVES:
        declared["skip"] = ("strides", "memory", "repeat")
    return declared


def quantizer(contract: Quantize) -> Callable[..., Any] | None:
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


def dequantizer(contract: Dequantize) -> Callable[..., Any]:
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
