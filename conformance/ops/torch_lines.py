"""Contracts' arithmetic on ordinary values, as lines of torch for the diagnosis to edit."""

from bitparity.conformance.core.ports import WHOLE
from bitparity.conformance.core.suspect import torch_lines
from bitparity.conformance.ops.cast.contracts import Cast
from bitparity.conformance.ops.fused.forward import Forward
from bitparity.conformance.ops.fused.quantizing import Quantizing
from bitparity.conformance.ops.fused.steps import Gelu, Identity, Normalise, WithStep
from bitparity.conformance.ops.fused.swiglu import SiluMul
from bitparity.conformance.ops.quantize.block_scaled import BlockScaled
from bitparity.conformance.ops.quantize.contract import Quantize
from bitparity.conformance.ops.quantize.dequantize import Dequantize
from bitparity.reference.formats.table import Format

_IN_TORCH = ("e4m3fn", "e5m2", "e4m3fnuz", "e5m2fnuz", "int8")
_EXPONENTS = {
    "floor": "amax.log2().floor() - {emax}",
    "ceil": "amax.log2().ceil() - {emax}",
    "rceil": "(amax / {limit}).log2().ceil()",
}


def _cast(value: str, format: Format, limit: float | None = None) -> str:
    """Empty if torch lacks the format."""
    top = float(limit or format.max_value)
    if format.kind == "integer":
        value, bottom = f"{value}.round()", -top if limit else -top - 1
    else:
        bottom = -top
    line = f"codes = {value}.clamp({bottom}, {top}).to(torch.{format.dtype})"
    return line if format.name in _IN_TORCH else ""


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
    is_nearest = contract.options.rounding == "nearest_even"
    return _all_or_none(_cast("x.float()", contract.format)) if is_nearest else []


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
        scales = f"({exponent.format(emax=element.emax, limit=limit)}).clamp(min=-127).exp2()"
    if recipe.scale_format not in ("fp32", "e8m0") or recipe.rounding != "nearest_even":
        return []
    return _all_or_none(
        _in_blocks(value, contract),
        f"amax = {amax}",
        f"scales = ({scales}).clamp(min={recipe.scale_min})"
        if recipe.scale_min
        else f"scales = {scales}",
        "scaled = blocks / scales",
        _cast("scaled", element, recipe.limit),
    )


def _of_step(contract: WithStep) -> list[str]:
    """They give `v`."""
    step, options, first = contract.step, contract.options, contract.step.ports[0].name
    if options.experts:
        return []
    if isinstance(step, Identity):
        return [f"v = {first}.float()"]
    if isinstance(step, Gelu):
        return [
            "h = x.float()",
            "v = h * (0.5 + 0.5 * torch.tanh(h * (0.79788456 + 0.03567741 * h * h)))",
        ]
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
    if not contract.format:
        return step and [*step, f"y = v.to({first}.dtype)"]
    scaled = f"scaled = {_through('v', contract.intermediate_dtype, first)} * scale"
    return step and _all_or_none(
        *step, scaled, _cast("scaled", contract.format), "scale_inv = 1 / scale"
    )


@torch_lines.register
def _of_quantizing(contract: Quantizing) -> list[str]:
    value = _through("v", contract.intermediate_dtype, contract.step.ports[0].name)
    step, quantizer = _of_step(contract), _of_quantize(contract.quantizer, value)
    return step and quantizer and [*step, *quantizer]
