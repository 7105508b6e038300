"""The in-tree fused kernels, with the signatures of their contracts."""

from collections.abc import Callable, Iterator
from dataclasses import fields
from functools import partial
from typing import Any

import torch

from bitparity.conformance.core.contract import Contract
from bitparity.conformance.ops.fused.backward import Backward
from bitparity.conformance.ops.fused.base import OPTIONS_OF, Fused, FusedOptions
from bitparity.conformance.ops.fused.forward import Forward, FusedCast
from bitparity.conformance.ops.fused.of_codes import CastBack, Transpose
from bitparity.conformance.ops.fused.quantizing import Quantizing
from bitparity.conformance.ops.fused.steps import Gelu, Normalise, WithStep
from bitparity.conformance.ops.fused.swiglu import SiluMul
from bitparity.conformance.ops.quantize.contract import Quantize
from bitparity.device.codegen.declarations import Arithmetic
from bitparity.device.ops import casts, rows
from bitparity.device.ops.rows import FUSED_RECIPES, norm_backward, to_recipe

Tensors = dict[str, torch.Tensor]

_ROUNDS_TWICE = {"factor_dtype": "input", "intermediate_dtype": "input"}
# At 65,537 columns, the most that any profile tries: 136 additions in a thread, 10 in shuffles.
_CHAIN = {"chain": 146}
_GPT_OSS = {"gate_order": "interleaved", "limit": 7.0, "alpha": 1.702, "up_offset": 1.0}
_SWIGLU_OPTIONS = (*_GPT_OSS, "limit_applied")
# Their steps and their tails are each tried in full under other names.
_COMBINATIONS = ("layernorm_quantize", "silu_mul_plain")


def claims(thorough: bool) -> Iterator[tuple[str, dict[str, Any]]]:
    yield "fused/cast", {"format": "e5m2"}
    yield "fused/silu_mul_quantize", {"recipe": "mxfp4.floor", "scale_layout": "scale_128x4"}
    yield "fused/rmsnorm_quantize", {"residual": True, "amax_max": 6.0}
    yield "fused/silu_mul_quantize", {"recipe": "fp8_1x128.vllm", "experts": True} | _GPT_OSS
    if not thorough:
        return
    yield "fused/layernorm_plain", {"residual": True, "residual_taken": "after_rounding"}
    late_limit = {"limit": 10.0, "limit_applied": "after_activation"}
    yield "fused/silu_mul_plain", {"gate_order": "up_first", "experts": True} | late_limit
    for name, options in OPTIONS_OF.items():
        if name in _COMBINATIONS:
            continue
        if "format" in options:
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
    # This one does only in narrow rows.
    yield "fused/silu_mul_quantize", {"recipe": "fp8_static.vllm"} | _ROUNDS_TWICE


def declarations(contract: Contract, thorough: bool) -> dict[str, Any]:
    if not isinstance(contract, Fused) or isinstance(contract, FusedCast):
        return {}
    options = contract.options
    declared: dict[str, Any] = {"batch_invariant": True}
    is_combination = options.subject in _COMBINATIONS
    if thorough and (is_combination or options.experts or "residual_taken" in options.changed()):
        declared["skip"] = ("large",)
    if thorough or contract.name == "fused/layernorm":
        # Widths that fill a block's registers have a build of their own.
        experts = (2,) if contract.signature.experts else ()
        declared["shapes"] = [(*experts, 3 * contract.signature.shape_multiple[0], 16384)]
    # Types share every line of these kernels, so a quick run tries one, as do further recipes.
    is_variant = is_combination or options.changed().keys() & {"recipe", "residual"}
    tries_every_dtype = thorough and not is_variant
    return declared | ({} if tries_every_dtype else {"dtypes": ("bfloat16",)})


def launcher(contract: Contract) -> Callable[..., Any] | None:
    if contract.options.changed().keys() & {"weight_dtype", "residual_dtype"}:
        return None
    match contract:
        case FusedCast(format=format):
            return partial(casts.scaled_cast, format=format, in_place=True)
        case Transpose():
            return casts.transpose
        case CastBack(format=format):
            dtype = getattr(torch, contract.options.out_dtype)
            return lambda codes, scale_inv: casts.decode(
                codes, format, scale=scale_inv, out_dtype=dtype
            )
        case WithStep(step=Normalise() | SiluMul()):
            return _by_name(contract, _with_rows)
        case Forward():
            return _by_name(contract, _forward)
        case Backward():
            return _by_name(contract, _backward)
    return None


def _by_name(contract: Contract, call: Callable[[Any, Tensors], Any]) -> Callable[..., Any]:
    return lambda *arguments: call(contract, contract.signature.by_name(arguments))


def _arithmetic(options: FusedOptions) -> Arithmetic:
    return Arithmetic(**{each.name: getattr(options, each.name) for each in fields(Arithmetic)})


def _with_rows(contract: WithStep, given: Tensors) -> tuple[torch.Tensor, ...]:
    options, arithmetic = contract.options, _arithmetic(contract.options)
    if isinstance(contract.step, SiluMul):
        chosen = {name: getattr(options, name) for name in _SWIGLU_OPTIONS}
        values = rows.gated(given["x"], given.get("counts"), arithmetic=arithmetic, **chosen)
    else:
        values = rows.normed(
            given["x"],
            given["gamma"],
            given.get("beta"),
            residual=given.get("residual"),
            residual_taken=options.residual_taken,
            eps=options.eps,
            zero_centered_gamma=options.zero_centered_gamma,
            arithmetic=arithmetic,
        )
    if isinstance(contract, Quantizing):
        outputs = _quantized(values, contract.quantizer, given)
    elif "scale" in given:
        outputs = rows.to_fp8(values, given["scale"], given["amax"], format=options.format)
    else:
        outputs = rows.to_values(values, amax=given.get("amax"))
    return outputs if values.new_residual is None else (*outputs, values.new_residual)


def _forward(contract: Forward, given: Tensors) -> tuple[torch.Tensor, ...]:
    step, format, arithmetic = contract.step, contract.format, _arithmetic(contract.options)
    state = given["scale"], given["amax"]
    if isinstance(step, Gelu):
        return casts.scaled_cast(
            given["x"], *state, format=format, gelu=True, in_place=True, arithmetic=arithmetic
        )
    return casts.cast_transpose(
        given[step.ports[0].name],
        *state,
        format=format,
        dbias=contract.returns("dbias"),
        gelu_input=given["x"] if step.adds_bits else None,
        arithmetic=arithmetic,
    )


def _backward(contract: Backward, given: Tensors) -> tuple[torch.Tensor, ...]:
    tensors = given["dz"], given["x"], given.get("mu"), given["rsigma"], given["gamma"]
    centred_gamma = contract.options.zero_centered_gamma
    return norm_backward(*tensors, zero_centered_gamma=centred_gamma)


def _quantized(values: rows.Rows, quantizer: Quantize, given: Tensors) -> tuple[torch.Tensor, ...]:
    outputs = to_recipe(
        values,
        quantizer.recipe,
        None if quantizer.computed else given.get(str(quantizer.given_scale), 1.0),
        random_bits=given.get("random_bits"),
        random_width=quantizer.given_width or 1,
        code_layout=quantizer.code_layout,
        scale_layout=quantizer.scale_layout,
    )
    return outputs[:1] if quantizer.recipe.static else outputs
