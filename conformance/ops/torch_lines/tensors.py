"""The lines of the casts, the quantisers and the fused operations."""

from collections.abc import Iterator

import numpy as np

from bitparity.conformance.core.plan import Inputs
from bitparity.conformance.core.ports import WHOLE
from bitparity.conformance.core.suspect import Part, torch_lines, torch_parts
from bitparity.conformance.ops.cast.contracts import Cast, Decode
from bitparity.conformance.ops.fused.backward import Backward
from bitparity.conformance.ops.fused.forward import Forward
from bitparity.conformance.ops.fused.quantizing import Quantizing
from bitparity.conformance.ops.fused.steps import Gelu, Identity, Normalise, WithStep
from bitparity.conformance.ops.fused.swiglu import SiluMul
from bitparity.conformance.ops.layout.gptq import GptqCheckpoint
from bitparity.conformance.ops.quantize.block_scaled import BlockScaled
from bitparity.conformance.ops.quantize.contract import Quantize
from bitparity.conformance.ops.quantize.dequantize import Dequantize
from bitparity.conformance.ops.torch_lines.words import ACTIVATED, cast

_EXPONENTS = {
    "floor": "((amax.view(torch.int32) >> 23) - {emax}).clamp(min=0) - 127.0",
    "ceil": "(amax.log2().ceil() - {emax}).clamp(min=-127)",
    "rceil": "(amax / {limit}).log2().ceil().clamp(min=-127)",
}


def _through(value: str, dtype: str, like: str) -> str:
    to = f"{like}.dtype" if dtype == "input" else f"torch.{dtype}"
    return value if dtype == "float32" else f"({value}).to({to}).float()"


def _in_blocks(value: str, contract: BlockScaled) -> str:
    """Empty unless the blocks lie along the rows, with nothing but a scale for each."""
    recipe, (rows, length) = contract.recipe, contract.block
    if rows > 1 or recipe.tensor_scale or recipe.zero_point_rule or contract.options.experts:
        return ""
    return f"blocks = {value}.unflatten(-1, {(1, -1) if length == WHOLE else (-1, length)})"


def _all_or_none(*lines: str) -> list[str]:
    return list(lines) if all(lines) else []


@torch_lines.register
def _of_cast(contract: Cast) -> list[str]:
    is_nearest = contract.options.rounding == "nearest_even" and contract.format.kind != "exponent"
    return [f"codes = {cast('x.float()', contract.format)}"] if is_nearest else []


@torch_parts.register
def _as_bits(contract: Decode, inputs: Inputs) -> Iterator[Part]:
    yield Part((), {"codes": inputs["codes"].astype(np.int32)})


@torch_lines.register
def _of_decode(contract: Decode) -> list[str]:
    format, bits = contract.format, contract.format.mantissa_bits
    if format.kind != "float" or not format.sign_bit:
        return []
    return [
        f"exponent = (codes >> {bits} & {format.sign_bit - 1 >> bits}).float()",
        f"fraction = (codes & {(1 << bits) - 1}).float() * {2.0**-bits}",
        f"normal = (1.0 + fraction) * torch.exp2(exponent - {1.0 - format.emin})",
        f"size = torch.where(exponent > 0, normal, fraction * {2.0**format.emin})",
        f"values = torch.where(codes >= {format.sign_bit}, -size, size)",
    ]


@torch_lines.register
def _of_gptq(contract: GptqCheckpoint) -> list[str]:
    return [
        "centred = codes - zero_points[g_idx[:, 0]]",
        "weights = (centred * scales.float()[g_idx[:, 0]]).half()",
    ]


@torch_lines.register
def _of_dequantize(contract: Dequantize) -> list[str]:
    values = f"values = (blocks * scales.unsqueeze(-1)).to(torch.{contract.options.out_dtype})"
    return _all_or_none(_in_blocks("codes", contract), values)


@torch_lines.register
def _of_quantize(contract: Quantize, value: str = "x.float()") -> list[str]:
    recipe, element = contract.recipe, contract.recipe.element_type
    limit = float(recipe.limit or element.max_value)
    amax = "blocks.abs().amax(-1, keepdim=True)"
    amax += f".clamp(min={recipe.amax_min})" if recipe.amax_min else ""
    scales = f"amax / {limit}"
    if recipe.scale_format == "e8m0":
        exponent = _EXPONENTS.get(recipe.scale_rule, _EXPONENTS["rceil"])
        scales = f"({exponent.format(emax=element.emax, limit=limit)}).exp2()"
    elif recipe.scale_format not in ("fp32", "fp16", "bf16"):
        return []
    scales = f"({scales}).clamp(min={recipe.scale_min})" if recipe.scale_min else scales
    scaled = "blocks / scales"
    if recipe.factor.startswith("0 if"):
        scaled = f"torch.where(scales == 0, 0, {scaled})"
    scaling = [f"scales = {scales}", f"scaled = {scaled}"]
    if recipe.scale_type.bits == 16:
        # The elements may be scaled before the scale is rounded.
        at = 2 if "raw_scale" in recipe.factor + recipe.scaled else 1
        scaling.insert(at, f"scales = {cast('scales', recipe.scale_type)}")
    return _all_or_none(
        _in_blocks(value, contract),
        f"amax = {amax}",
        *scaling,
        f"codes = {cast('scaled', element, recipe.limit, recipe.rounding)}",
    )


def _of_step(contract: WithStep) -> list[str]:
    """They give `v`."""
    step, options, first = contract.step, contract.options, contract.step.ports[0].name
    if options.experts:
        return []
    if isinstance(step, Identity):
        return [f"v = {first}.float()"]
    if isinstance(step, Gelu):
        return ["h = x.float()", f"v = {ACTIVATED['gelu'].format('h')}"]
    if isinstance(step, SiluMul):
        gate, up = "gate.float()", "up.float()"
        if options.limit:
            gate, up = (
                f"{gate}.clamp(max={options.limit})",
                f"{up}.clamp({-options.limit}, {options.limit})",
            )
        argument = "g" if options.alpha == 1 else f"{options.alpha} * g"
        factor = _through(f"g * torch.sigmoid({argument})", options.factor_dtype, first)
        return [
            f"g = {gate}",
            f"v = {factor} * {f'({up} + {options.up_offset})' if options.up_offset else up}",
        ]
    if not isinstance(step, Normalise):
        return []
    lines = ["h = x.float() + residual.float()" if options.residual else "h = x.float()"]
    if options.residual and options.residual_taken == "after_rounding":
        lines.append("h = h.to(residual.dtype).float()")
    lines += ["mu = h.mean(-1, keepdim=True)", "h = h - mu"] if options.norm.centred else []
    gain = "(gamma.float() + 1)" if options.zero_centered_gamma else "gamma.float()"
    shift = " + beta.float()" if options.norm.centred else ""
    return [
        *lines,
        "variance = (h * h).mean(-1, keepdim=True)",
        f"rsigma = torch.rsqrt(variance + {options.eps})",
        f"v = {_through('h * rsigma', options.factor_dtype, first)} * {gain}{shift}",
    ]


@torch_lines.register
def _of_forward(contract: Forward) -> list[str]:
    step, first = _of_step(contract), contract.step.ports[0].name
    amax = ["amax = torch.maximum(v.reshape(-1).abs().amax(0), amax)"] * contract.returns("amax")
    if not contract.format:
        return step and [*step, f"y = v.to({first}.dtype)", *amax]
    return step and [
        *step,
        f"scaled = {_through('v', contract.intermediate_dtype, first)} * scale",
        f"codes = {cast('scaled', contract.format)}",
        *amax,
        "scale_inv = scale.reciprocal()",
    ]


@torch_lines.register
def _of_quantizing(contract: Quantizing) -> list[str]:
    value = _through("v", contract.intermediate_dtype, contract.step.ports[0].name)
    step, quantizer = _of_step(contract), _of_quantize(contract.quantizer, value)
    return step and quantizer and [*step, *quantizer]


@torch_lines.register
def _of_backward(contract: Backward) -> list[str]:
    norm = contract.options.norm
    gain = "(gamma.float() + 1)" if norm.zero_centered_gamma else "gamma.float()"
    mean = " - d.mean(-1, keepdim=True)" if norm.centred else ""
    return [
        f"y = {'(x.float() - mu)' if norm.centred else 'x.float()'} * rsigma",
        f"d = dz.float() * {gain}",
        "along = (d * y).mean(-1, keepdim=True)",
        f"dx = ((d - y * along{mean}) * rsigma).to(x.dtype)",
        "dgamma = (dz.float() * y).sum(0).to(gamma.dtype)",
        *(["dbeta = dz.float().sum(0).to(gamma.dtype)"] if norm.centred else []),
    ]
