"""The in-tree fused kernels, with the signatures of their contracts."""

from collections.abc import Callable, Iterator
from dataclasses import fields
from functools import partial
from typing import Any

import torch

from bitparity.conformance.core.contract import Contract
from bitparity.conformance.ops.fused.backward import Backward
from bitparity.conformance.ops.fused.cast import FusedCast
from bitparity.conformance.ops.fused.forward import Forward
from bitparity.conformance.ops.fused.of_codes import CastBack, Transpose
from bitparity.conformance.ops.fused.operands import Fused
from bitparity.conformance.ops.fused.quantizing import Quantizing
from bitparity.conformance.ops.fused.steps import Gelu, Normalise, Step
from bitparity.conformance.ops.fused.table import OPERATIONS
from bitparity.device.codegen.fused_choices import Arithmetic
from bitparity.device.ops import casts, rows, transposes
from bitparity.device.ops.rows import FUSED_RECIPES, norm_backward, to_recipe

Tensors = dict[str, torch.Tensor]

_ROUNDS_TWICE = {"factor_dtype": "input", "intermediate_dtype": "input"}
# At 65,537 columns, the most that any profile tries: 136 additions in a thread, 10 in shuffles.
_CHAIN = {"chain": 146}

FUSED_OPTIONS: list[tuple[str, dict[str, Any]]] = [
    ("fused/cast", {"format": "e5m2"}),
    ("fused/silu_mul_quantize", {"recipe": "mxfp4.floor", "scale_layout": "scale_128x4"}),
]


def thorough_fused_options() -> Iterator[tuple[str, dict[str, Any]]]:
    for name, (kind, _) in OPERATIONS.items():
        if kind in (Forward, CastBack, Transpose) and not name.endswith("plain"):
            yield f"fused/{name}", {"format": "e5m2"}
        if "norm" in name:
            yield f"fused/{name}", {"zero_centered_gamma": True, **_CHAIN}
        if "gelu" in name or "silu" in name:
            yield f"fused/{name}", {"math": "approx"}
    yield from (("fused/cast_back", {"out_dtype": name}) for name in ("float16", "bfloat16"))
    yield "fused/gelu", {"intermediate_dtype": "input"}
    yield "fused/cast_transpose_dbias_dgelu", _ROUNDS_TWICE | {"dbias_taken": "after_rounding"}
    yield "fused/layernorm", _ROUNDS_TWICE | {"amax_taken": "before_rounding", "eps": 1e-12}
    yield "fused/layernorm_plain", {"with_amax": True}
    yield "fused/rmsnorm_plain", {"with_amax": True, "amax_taken": "before_rounding"}
    for number, recipe in enumerate(sorted(FUSED_RECIPES)):
        name = ("fused/rmsnorm_quantize", "fused/silu_mul_quantize")[number % 2]
        yield name, {"recipe": recipe} | (_ROUNDS_TWICE if number % 3 == 0 else {})
    # These go through a tensor of values.
    yield "fused/rmsnorm_quantize", {"recipe": "int8_asymmetric_row.vllm"}
    yield "fused/rmsnorm_quantize", {"recipe": "nvfp4.te", "tensor_scale": "computed"}
    yield "fused/silu_mul_quantize", {"recipe": "fp8_static.vllm"} | _ROUNDS_TWICE


def fused_declarations(contract: Contract, thorough: bool) -> dict[str, Any]:
    if not isinstance(contract, Fused):
        return {}
    declared: dict[str, Any] = {"batch_invariant": True}
    if thorough or contract.name == "fused/layernorm":
        # Widths that fill a block's registers have a build of their own.
        declared["shapes"] = [(3 * contract.signature.shape_multiple[0], 16384)]
    # Types share every line of these kernels, so a quick run tries one, as do further recipes.
    tries_every_dtype = thorough and "recipe" not in contract.options.changed()
    return declared | ({} if tries_every_dtype else {"dtypes": ("bfloat16",)})


def fused_launcher(contract: Contract) -> Callable[..., Any] | None:
    if contract.options.changed().get("weight_dtype", "input") != "input":
        return None
    match contract:
        case FusedCast(format=format):
            return partial(casts.scaled_cast, format=format)
        case Transpose():
            return transposes.transpose
        case CastBack(format=format, out_dtype=dtype):
            return lambda codes, scale_inv: casts.decode(
                codes, format, scale=scale_inv, out_dtype=getattr(torch, dtype)
            )
        case Forward():
            return _by_name(contract, partial(_forward, contract))
        case Quantizing():
            return _by_name(contract, partial(_quantizing, contract))
        case Backward():
            return _by_name(contract, partial(_backward, contract))
    return None


def _by_name(contract: Contract, call: Callable[[Any], Any]) -> Callable[..., Any]:
    return lambda *arguments: call(contract.signature.by_name(arguments))


def _arithmetic(contract: Contract) -> Arithmetic:
    names = {field.name for field in fields(Arithmetic)}
    return Arithmetic(
        **{key: value for key, value in contract.options.changed().items() if key in names}
    )


def _rows(step: Step, given: Tensors, arithmetic: Arithmetic) -> rows.Rows:
    if not isinstance(step, Normalise):
        return rows.gated(given["x"], arithmetic=arithmetic)
    return rows.normed(
        given["x"],
        given["gamma"],
        given.get("beta"),
        eps=step.norm.eps,
        zero_centered_gamma=step.norm.zero_centered_gamma,
        arithmetic=arithmetic,
    )


def _forward(contract: Forward, given: Tensors) -> tuple[torch.Tensor, ...]:
    step, format, arithmetic = contract.step, contract.format, _arithmetic(contract)
    if format is None:
        values = _rows(step, given, arithmetic)
        return rows.to_values(values, amax=given.get("amax"))
    state = given["scale"], given["amax"]
    if isinstance(step, Normalise):
        return rows.to_fp8(_rows(step, given, arithmetic), *state, format=format)
    if isinstance(step, Gelu):
        return casts.scaled_cast(
            given["x"], *state, format=format, gelu=True, arithmetic=arithmetic
        )
    return transposes.cast_transpose(
        given[step.operands[0].name],
        *state,
        format=format,
        dbias=contract.with_dbias,
        gelu_input=given["x"] if step.adds_bits else None,
        arithmetic=arithmetic,
    )


def _backward(contract: Backward, given: Tensors) -> tuple[torch.Tensor, ...]:
    tensors = given["dz"], given["x"], given.get("mu"), given["rsigma"], given["gamma"]
    centred_gamma = contract.norm.zero_centered_gamma
    return norm_backward(*tensors, zero_centered_gamma=centred_gamma)


def _quantizing(contract: Quantizing, given: Tensors) -> tuple[torch.Tensor, ...]:
    quantizer = contract.quantizer
    outputs = to_recipe(
        _rows(contract.step, given, _arithmetic(contract)),
        quantizer.recipe,
        None if quantizer.computed else given.get(str(quantizer.given_scale), 1.0),
        random_bits=given.get("random_bits"),
        random_width=quantizer.given_width or 1,
        code_layout=quantizer.code_layout,
        scale_layout=quantizer.scale_layout,
    )
    return outputs[:1] if quantizer.recipe.static else outputs
