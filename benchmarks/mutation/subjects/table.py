"""Each kernel's claim, and how far a correct kernel may differ from it."""

from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from mutation.subjects import functions, held_out, serving, tensors

# What the contract leaves open: nothing, float32's roundings, or roundings to 16 bits on the way.
Freedom = Literal["none", "float32", "16 bits"]


@dataclass(frozen=True)
class Subject:
    """`contract` is None for a kernel that is its own reference. A `.cu` file states its own."""

    kernel: Callable[..., Any] | Path
    contract: str | None
    keywords: dict[str, Any] = field(default_factory=dict)
    freedom: Freedom = "none"

    @property
    def name(self) -> str:
        return self.kernel.name if isinstance(self.kernel, Path) else self.kernel.__name__

    @property
    def family(self) -> str:
        return self.contract.partition("/")[0] if self.contract else "function"

    @property
    def is_held_out(self) -> bool:
        return getattr(self.kernel, "__module__", "") == held_out.__name__


def _cuda(name: str, freedom: Freedom = "none", **keywords: Any) -> Subject:
    path = Path(__file__).with_name(f"{name}.cu")
    contract = path.read_text().split('contract = "')[1].partition('"')[0]
    return Subject(path, contract, {"device": "host", "skip": "nonfinite"} | keywords, freedom)


_FINITE = {"dtypes": "bfloat16", "skip": "nonfinite"}
_IN_FLOAT32 = _FINITE | {"dtypes": "float32"}
_OF_THREE = _FINITE | {"example": functions.three_tensors, "multiple_of": {"cols": 16}}
_STATISTICS = {"outputs": ["mean", "std", "l1_norm", "l2_norm", "cur_amax"]}
_ROUTER = {"scoring": "sigmoid", "bias": True, "scaling_factor": 2.5}

SUBJECTS = [
    Subject(tensors.cast_e4m3, "cast/e4m3fn", _IN_FLOAT32 | {"overflow": "saturate"}),
    Subject(tensors.cast_int8, "cast/int8", _IN_FLOAT32),
    Subject(tensors.decode_e2m1, "decode/e2m1"),
    Subject(tensors.fp8_groups, "quantize/fp8_1x128.vllm", _FINITE),
    Subject(tensors.fp8_rows, "quantize/fp8_row", _FINITE | {"scale_min": 1e-8}, "float32"),
    Subject(tensors.int8_rows, "quantize/int8_row", _FINITE | {"amax_min": 1e-5}, "float32"),
    Subject(tensors.mxfp8, "quantize/mxfp8_e4m3.floor", _FINITE),
    Subject(tensors.q8_0, "quantize/q8_0.gguf", _FINITE),
    Subject(tensors.dequantize_groups, "dequantize/fp8_1x128.vllm"),
    Subject(tensors.swizzle, "pack/scale_128x4"),
    Subject(tensors.unpack_nibbles, "unpack/nibbles"),
    Subject(tensors.gptq_weights, "checkpoint/gptq"),
    Subject(tensors.current_scale, "scale/current.te", _FINITE),
    Subject(tensors.delayed_scale, "scale/delayed.te", {"skip": "nonfinite"}),
    Subject(tensors.statistics, "stats/tensor", _FINITE | _STATISTICS, "float32"),
    Subject(tensors.scaled_cast, "fused/cast", _FINITE),
    Subject(tensors.gelu_cast, "fused/gelu", _FINITE, "float32"),
    Subject(tensors.rmsnorm, "fused/rmsnorm_plain", _FINITE, "float32"),
    Subject(tensors.layernorm_plain, "fused/layernorm_plain", _FINITE, "float32"),
    Subject(
        tensors.silu_mul_quantize,
        "fused/silu_mul_quantize",
        _FINITE | {"nan_becomes": "nan"},
        "float32",
    ),
    Subject(tensors.fp8_gemm, "gemm/fp8", {"skip": "nonfinite"}, "float32"),
    Subject(tensors.int8_gemm, "gemm/int8", {"scales": "row", "bias": True}, "float32"),
    Subject(
        tensors.weight_only_gemm, "gemm/weight_only", _FINITE | {"layout": "row_major"}, "float32"
    ),
    Subject(serving.write_pages, "cache/write", _FINITE, "float32"),
    Subject(serving.read_pages, "cache/read", {"skip": "nonfinite", "padding_slots": "none"}),
    Subject(serving.attention, "attention/paged", _FINITE, "16 bits"),
    Subject(serving.route, "moe/route", _FINITE | _ROUTER, "float32"),
    Subject(serving.align, "moe/align"),
    Subject(serving.expert_layer, "moe/layer", _FINITE, "16 bits"),
    Subject(functions.add_rmsnorm_fp8, None, _OF_THREE, "float32"),
    Subject(functions.layernorm, None, _OF_THREE, "float32"),
    Subject(functions.clamped_swiglu, None, _OF_THREE, "float32"),
    Subject(functions.gelu_mul, None, _OF_THREE, "float32"),
    Subject(functions.rope, None, _OF_THREE, "float32"),
    Subject(functions.capped_softmax, None, _OF_THREE, "float32"),
    Subject(functions.asymmetric_int8, None, _OF_THREE, "float32"),
    Subject(functions.cache_write, None, _FINITE | {"example": functions.cache_example}, "float32"),
    Subject(
        functions.combine_experts, None, _FINITE | {"example": functions.experts_example}, "float32"
    ),
    Subject(held_out.widen_e4m3, "decode/e4m3fn"),
    Subject(held_out.mxfp4, "quantize/mxfp4.floor", _FINITE | {"code_layout": "row_major"}),
    Subject(held_out.fp8_tiles, "quantize/fp8_128x128", _FINITE | {"amax_min": 1e-4}, "float32"),
    Subject(
        held_out.from_nvfp4,
        "dequantize/nvfp4_decode_scale",
        {"code_layout": "row_major"},
        "float32",
    ),
    Subject(held_out.pack_fp6, "pack/stream_6bit"),
    Subject(held_out.rmsnorm_to_fp8, "fused/rmsnorm_quantize", _FINITE, "float32"),
    Subject(held_out.rmsnorm_backward, "fused/rmsnorm_backward", _FINITE, "float32"),
    Subject(held_out.blockwise_gemm, "gemm/block_scaled", {"skip": "nonfinite"}, "float32"),
    Subject(
        held_out.write_heads_first,
        "cache/write",
        _FINITE | {"layout": "hnd", "scales": "head", "contiguous": True},
        "float32",
    ),
    Subject(held_out.online_attention, "attention/paged", _FINITE, "16 bits"),
    Subject(held_out.softmax_of_the_best, "moe/route", _FINITE, "float32"),
    Subject(held_out.gated_norm_int8, None, _OF_THREE, "float32"),
    _cuda("to_bfloat16"),
    _cuda("mxfp8", dtypes="bfloat16"),
    _cuda("from_mxfp4"),
    _cuda("int8_per_row", "float32", dtypes="bfloat16"),
    _cuda("warp_rmsnorm", "float32", dtypes="bfloat16"),
    _cuda("swiglu", "float32", dtypes="bfloat16"),
    _cuda("sum_slots", "float32", dtypes="bfloat16"),
]
