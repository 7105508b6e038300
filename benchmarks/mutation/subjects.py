"""Correct kernels to be mutated, with one step to a line.

A line's comment names its step. `STEPS` says which words of a cause point at that. A kernel that is
checked against itself, as a torch function, needs neither: its cause must cite the line.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
import torch.nn.functional as F

FP8 = torch.float8_e4m3fn
BF16 = torch.bfloat16

_ROUNDING = "rounding=|overflow|clamped|element=|format=|ties"
STEPS = {
    "load": r"input-|\bx-|x-times",
    "amax": r"amax",
    "scale": r"\bscales?\b|scale[-_]|limit=|amax[-_](times|min|plus)|power-of-two|log2",
    "scaled": r"scaled|factor|operation-order|\bx-|input-|\bcodes\b|-for-x",
    "cast": rf"{_ROUNDING}|scaled|input-|\bx-|\bcodes\b|flushed-results",
    "packing": r"layout|shifted",
    "decoded": r"gain|scale|result|element|\bvalues\b",
    "variance": r"variance|eps|rsigma",
    "product": r"gamma|factor_dtype|intermediate_dtype|\by\b|\bx-|\bcodes\b|scaled",
    "activation": r"gelu|factor_dtype|intermediate_dtype|gate|alpha|\bx-|\bcodes\b|scaled",
    "running amax": r"amax",
    "inverse": r"scale_inv",
    "operand": r"\b[abx]-|operands|read-as|gain|weight|scale_applied|\bd\b",
    "sum": r"k-range|k-tail|split_k|accumulation|gain|\bd\b",
    "epilogue": r"scale|gain|output|bias|\bd\b",
}


# Where a cause quotes a line of the contract's own arithmetic, the variables that are each step.
VARIABLES = {
    "load": "blocks|h",
    "amax": "amax",
    "scale": "scales",
    "scaled": "scaled",
    "cast": "codes|scaled",
    "decoded": "values",
    "variance": "variance|rsigma",
    "product": "v|y",
    "activation": "g|v",
    "inverse": "scale_inv",
}


@dataclass(frozen=True)
class Subject:
    """`contract` is None for a kernel that is checked against its own unchanged text."""

    kernel: Callable[..., Any]
    contract: str | None
    keywords: dict[str, Any] = field(default_factory=dict)
    # Whether a difference in any bit is a fault.
    is_exact: bool = True

    @property
    def family(self) -> str:
        return self.contract.partition("/")[0] if self.contract else "function"


def cast_e4m3(x):
    wide = x.float()  # load
    return wide.clamp(-448.0, 448.0).to(FP8)  # cast


def cast_int8(x):
    wide = x.float()  # load
    return wide.round().clamp(-128.0, 127.0).to(torch.int8)  # cast


def fp8_groups(x):
    groups = x.float().unflatten(-1, (x.shape[-1] // 128, 128))
    amax = groups.abs().amax(-1, keepdim=True).clamp(min=1e-10)  # amax
    scale = amax / 448.0  # scale
    scaled = groups / scale  # scaled
    codes = scaled.clamp(-448.0, 448.0).to(FP8)  # cast
    return codes.flatten(-2), scale.squeeze(-1)


def fp8_rows(x):
    wide = x.float()  # load
    amax = wide.abs().amax(-1, keepdim=True)  # amax
    scale = (amax / 448.0).clamp(min=1e-8)  # scale
    scaled = wide * scale.reciprocal()  # scaled
    codes = scaled.clamp(-448.0, 448.0).to(FP8)  # cast
    return codes, scale


def int8_rows(x):
    wide = x.float()  # load
    amax = wide.abs().amax(-1, keepdim=True).clamp(min=1e-5)  # amax
    scale = amax / 127.0  # scale
    scaled = wide / scale  # scaled
    codes = scaled.round().clamp(-128.0, 127.0).to(torch.int8)  # cast
    return codes, scale


def mxfp8(x):
    blocks = x.float().unflatten(-1, (x.shape[-1] // 32, 32))
    amax = blocks.abs().amax(-1, keepdim=True)  # amax
    exponent = ((amax.view(torch.int32) >> 23) - 8).clamp(min=0)  # scale
    scaled = blocks * torch.exp2(127.0 - exponent.double()).float()  # scaled
    codes = scaled.clamp(-448.0, 448.0).to(FP8)  # cast
    return codes.flatten(-2), exponent.squeeze(-1).to(torch.uint8)


def dequantize_groups(codes, scales):
    groups = codes.view(FP8).float().unflatten(-1, (codes.shape[-1] // 128, 128))
    values = groups * scales.unsqueeze(-1)  # decoded
    return values.flatten(-2)


def swizzle(array):
    rows, columns = array.shape
    tiles = -(-columns // 4)
    buffer = array.new_zeros(-(-rows // 128) * tiles * 512)
    r, c = torch.meshgrid(torch.arange(rows), torch.arange(columns), indexing="ij")
    within = r % 32 * 16 + r // 32 % 4 * 4 + c % 4  # packing
    tile = r // 128 * tiles + c // 4  # packing
    buffer[(tile * 512 + within) % max(len(buffer), 1)] = array
    return buffer


def scaled_cast(x, scale, amax):
    wide = x.float()
    scaled = wide * scale  # scaled
    codes = scaled.clamp(-448.0, 448.0).to(FP8)  # cast
    seen = torch.maximum(F.pad(wide.abs().flatten(), (0, 1)).amax(), amax)  # running amax
    inverse = scale.reciprocal()  # inverse
    return codes, seen, inverse


def rmsnorm(x, gamma):
    wide = x.float()
    variance = (wide * wide).mean(-1, keepdim=True)  # variance
    rsigma = torch.rsqrt(variance + 1e-5)  # variance
    y = wide * rsigma * gamma.float()  # product
    return y.to(x.dtype), rsigma.squeeze(-1)


def silu_mul_quantize(x):
    gate, up = x.float().tensor_split(2, -1)
    v = gate * torch.sigmoid(gate) * up  # activation
    amax = v.abs().amax(-1, keepdim=True)  # amax
    scale = (amax / 448.0).clamp(min=1 / 229376)  # scale
    codes = (v / scale).clamp(-448.0, 448.0).to(FP8)  # cast
    return codes, scale


def fp8_gemm(a, b, a_scale, b_scale):
    sums = a.float() @ b.float().T  # sum
    return sums * a_scale * b_scale  # epilogue


def weight_only_gemm(x, weight, scales):
    w = (weight.view(torch.int8).float() * scales.float()).to(x.dtype)  # operand
    sums = x.float() @ w.float()  # sum
    return sums.to(x.dtype)


def add_rmsnorm_fp8(x, residual, gamma):
    h = x.float() + residual.float()
    variance = h.pow(2).mean(-1, keepdim=True)
    r = torch.rsqrt(variance + 1e-6)
    y = h * r * gamma.float()
    amax = y.abs().amax(-1, keepdim=True)
    scale = (amax / 448.0).clamp(min=1e-10)
    codes = (y / scale).clamp(-448.0, 448.0).to(FP8)
    return codes, scale


def layernorm(x, residual, gamma):
    h = x.float() + residual.float()
    centred = h - h.mean(-1, keepdim=True)
    variance = centred.pow(2).mean(-1, keepdim=True)
    y = centred / torch.sqrt(variance + 1e-5)
    weighted = y * (gamma.float() + 1.0)
    return weighted.to(x.dtype)


def clamped_swiglu(x, residual, gamma):
    gate = x.float().clamp(max=7.0)
    up = residual.float().clamp(-7.0, 7.0)
    activation = gate * torch.sigmoid(1.702 * gate)
    y = activation * (up + 1.0)
    return y.to(x.dtype)


def gelu_mul(x, residual, gamma):
    g = x.float()
    inner = 0.7978846 * (g + 0.044715 * g * g * g)
    activation = g * torch.sigmoid(2.0 * inner)
    y = activation * residual.float()
    return y.to(x.dtype)


def rope(x, residual, gamma):
    a, b = x.float().chunk(2, -1)
    cos, sin = residual.float().chunk(2, -1)
    first = a * cos - b * sin
    second = b * cos + a * sin
    return torch.cat([first, second], -1).to(x.dtype)


def capped_softmax(x, residual, gamma):
    scores = 30.0 * torch.tanh(x.float() * 0.125)
    shifted = scores - scores.amax(-1, keepdim=True)
    weights = torch.exp(shifted)
    y = weights / weights.sum(-1, keepdim=True)
    return y.to(x.dtype)


def asymmetric_int8(x, residual, gamma):
    wide = x.float()
    low = wide.amin(-1, keepdim=True).clamp(max=0.0)
    scale = ((wide.amax(-1, keepdim=True) - low) / 255.0).clamp(min=1e-6)
    zero = (-128.0 - low / scale).round()
    codes = ((wide / scale).round() + zero).clamp(-128.0, 127.0).to(torch.int8)
    return codes, scale, zero


def cache_write(key, cache, slots, scale):
    scaled = key.float() / scale
    codes = scaled.clamp(-448.0, 448.0).to(FP8).view(torch.uint8)
    cache[slots] = codes


def combine_experts(outputs, weights, shared):
    routed = (outputs.float() * weights.unsqueeze(-1)).sum(1)
    y = routed * 2.5 + shared.float()
    return y.to(outputs.dtype)


def three_tensors(rows=8, cols=256):
    return tuple(torch.randn(shape).to(BF16) for shape in [(rows, cols), (rows, cols), (cols,)])


def cache_example(tokens=8):
    cache, slots = torch.zeros(2 * tokens, 128, dtype=torch.uint8), torch.randperm(2 * tokens)
    return torch.randn(tokens, 128).to(BF16), cache, slots[:tokens], torch.tensor(0.0123)


def experts_example(tokens=8):
    weights = torch.randn(tokens, 4).softmax(-1)
    return torch.randn(tokens, 4, 128).to(BF16), weights, torch.randn(tokens, 128).to(BF16)


_FINITE = {"dtypes": "bfloat16", "skip": "nonfinite"}
_IN_FLOAT32 = _FINITE | {"dtypes": "float32"}
_OF_THREE = _FINITE | {"example": three_tensors, "multiple_of": {"cols": 16}}
_FUNCTIONS = (add_rmsnorm_fp8, layernorm, clamped_swiglu, gelu_mul, rope, capped_softmax)

SUBJECTS = [
    Subject(cast_e4m3, "cast/e4m3fn", _IN_FLOAT32 | {"overflow": "saturate"}),
    Subject(cast_int8, "cast/int8", _IN_FLOAT32),
    Subject(fp8_groups, "quantize/fp8_1x128.vllm", _FINITE),
    Subject(fp8_rows, "quantize/fp8_row", _FINITE | {"scale_min": 1e-8}, is_exact=False),
    Subject(int8_rows, "quantize/int8_row", _FINITE | {"amax_min": 1e-5}, is_exact=False),
    Subject(mxfp8, "quantize/mxfp8_e4m3.floor", _FINITE),
    Subject(dequantize_groups, "dequantize/fp8_1x128.vllm"),
    Subject(swizzle, "pack/scale_128x4"),
    Subject(scaled_cast, "fused/cast", _FINITE),
    Subject(rmsnorm, "fused/rmsnorm_plain", _FINITE, is_exact=False),
    Subject(silu_mul_quantize, "fused/silu_mul_quantize", _FINITE, is_exact=False),
    Subject(fp8_gemm, "gemm/fp8", {"skip": "nonfinite"}, is_exact=False),
    Subject(weight_only_gemm, "gemm/weight_only", _FINITE | {"layout": "row_major"}, False),
    *(Subject(each, None, _OF_THREE, is_exact=False) for each in (*_FUNCTIONS, asymmetric_int8)),
    Subject(cache_write, None, _FINITE | {"example": cache_example}, is_exact=False),
    Subject(combine_experts, None, _FINITE | {"example": experts_example}, is_exact=False),
]

# The lines of examples/cuda_mxfp8.cu, by a word of each.
CUDA_STEPS = {
    "index =": "packing",
    "index >=": "packing",
    "int amax": "amax",
    "distance": "amax",
    "int scale": "scale",
    "float factor": "scaled",
    "codes[index]": "cast",
    "scales[index": "scale",
}
