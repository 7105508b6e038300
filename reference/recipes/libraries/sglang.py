"""SGLang's FP8 and INT8 kernels. A row is a token.

Fast math turns a / b into a * rcp(b), or into a * (1 / b) for a constant, and flushes subnormals.
"""

from dataclasses import replace
from typing import Any

from bitparity.reference.base.evidence import Evidence
from bitparity.reference.recipes.libraries.common import (
    FACTOR_OVERFLOWS,
    FAST_FACTOR,
    FP8,
    STATIC,
    TIMES_FINITE_FACTOR,
    UE8M0,
    nan_if_infinite,
)
from bitparity.reference.recipes.record import Recipe

_KERNELS = "sglang 1.0.1 sglang/kernels"
_BUILDS = "the machine code of sglang-kernel 0.4.4"

_FP8_ROW = Recipe(
    name="fp8_row.sglang",
    **FP8,
    block="axis",
    scale_rule="amax / 448",
    scaled=f"x * 0 if scale == 0 else {TIMES_FINITE_FACTOR}",
    nan_becomes="highest",
    nonfinite="skip",
    open_cases=("zero_scale",),
    source=f"{_KERNELS}/jit/csrc/gemm/per_token_quant_fp8.cuh; {_BUILDS}",
    version="SGLang on any GPU but sm_90",
    evidence=Evidence.HARDWARE,
    notes=("A zero row gets bytes 0 from the large-batch kernel and 0x7E from the other.",),
)
_FP8_GROUP = Recipe(
    name="fp8_1x128.sglang",
    **FP8,
    block=128,
    amax_min=1e-10,
    scale_rule="amax * (1 / element_max)",
    factor="element_max / amax",
    nan_becomes="lowest",
    nonfinite="skip",
    source=f"{_KERNELS}/jit/csrc/gemm/per_token_group_quant_8bit_v2.cuh; {_BUILDS}",
    version="sglang-kernel's sm_100 library",
    evidence=Evidence.HARDWARE,
)
_INT8_GROUP = replace(
    _FP8_GROUP,
    name="int8_1x128.sglang",
    element="int8",
    scaled="max(x * factor, -128)",
    nan_becomes="nan",
    rounding="toward_zero",
)
_UE8M0_GROUP = replace(
    _FP8_GROUP,
    name="fp8_1x128_ue8m0.sglang",
    **UE8M0,
    scale_rule=nan_if_infinite(_FP8_GROUP.scale_rule),
    factor="1 / scale",
    version="sglang-kernel; SGLang 1.0 for float32 scales",
)

# Under the floor of amax, no subnormal can reach a code.
_FAST_MATH: dict[str, Any] = {
    "factor": FAST_FACTOR,
    "notes": (
        "Above 2**126, rcp flushes its result and the kernel writes zeros. This recipe divides.",
    ),
}
_FP8_FAST = replace(_FP8_GROUP, name="fp8_1x128.sglang_fast", **_FAST_MATH)
_NAN_BY_DTYPE: dict[str, Any] = {
    "scaled": "x * factor if input_epsilon == 1 / 128 else min(x * factor, 448)",
    "nan_becomes": "nan",
    "source": f"{_KERNELS}/jit/csrc/gemm/per_token_group_quant.cuh",
}
_KEEPS_BFLOAT16_NAN = "A NaN stays NaN in bfloat16, and else becomes +448."

ENTRIES = [
    replace(_FP8_ROW, notes=(*_FP8_ROW.notes, FACTOR_OVERFLOWS)),
    replace(
        _FP8_ROW,
        name="fp8_row.sglang_fast",
        scale_rule="flush(amax * (1 / 448))",
        factor="0 if scale == 0 else rcp(scale)",
        scaled="flush(x) * factor",
        version="SGLang on sm_90",
    ),
    _FP8_GROUP,
    replace(_FP8_FAST, version="sglang-kernel's sm_90 library"),
    replace(
        _FP8_FAST,
        name="fp8_1x128.sglang@1.0",
        **_NAN_BY_DTYPE,
        version="SGLang 1.0",
        notes=(_KEEPS_BFLOAT16_NAN, *_FP8_FAST.notes),
    ),
    _UE8M0_GROUP,
    replace(
        _UE8M0_GROUP,
        name="fp8_1x128_ue8m0.sglang@1.0",
        **_NAN_BY_DTYPE,
        version="SGLang 1.0, for packed scales",
        notes=(_KEEPS_BFLOAT16_NAN,),
    ),
    _INT8_GROUP,
    replace(
        _INT8_GROUP,
        name="int8_1x128.sglang_fast",
        **_FAST_MATH,
        version="sglang-kernel's sm_90 library; SGLang 1.0",
    ),
    replace(
        _INT8_GROUP,
        name="int8_1x128.sglang_triton",
        # The limit is an argument, so that even this division is approximate.
        scale_rule="amax * rcp(127)",
        factor="rcp(scale)",
        source=f"{_KERNELS}/ops/quantization/int8_kernel.py, as Triton 3.7 compiles it",
        version="",
    ),
    replace(
        _FP8_GROUP,
        name="fp8_static.sglang_triton",
        **STATIC,
        amax_min=0.0,
        factor="div_full(1, scale)",
        source=f"{_KERNELS}/ops/quantization/fp8_kernel.py, as Triton 3.7 compiles it",
        version="",
    ),
]
