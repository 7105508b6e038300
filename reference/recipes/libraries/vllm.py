"""vLLM's FP8, INT8 and NVFP4 kernels. A row is a token."""

from dataclasses import replace

from bitparity.reference.base.evidence import Evidence
from bitparity.reference.recipes.libraries.common import (
    ENCODE_SCALE_FROM_AMAX,
    FACTOR_OVERFLOWS,
    FP8,
    INT8,
    MINUS_ZERO_POINT,
    NVFP4,
    RANGE_OVERFLOWS,
    STATIC,
    TIMES_FINITE_FACTOR,
    UE8M0,
    nan_if_infinite,
    unless_overflowing,
)
from bitparity.reference.recipes.record import Recipe

_CSRC = "vllm 0.24 and 0.36 csrc/quantization"
_UTILS = "vllm 0.36 vllm/model_executor/layers/quantization/utils"
_FP8_SOURCE = f"{_CSRC}/w8a8/fp8/common.cu"
_GROUP_SOURCE = f"{_CSRC}/w8a8/fp8/per_token_group_quant.cu"
_INT8_SOURCE = f"{_CSRC}/w8a8/int8/scaled_quant.cu"
_FUSED_SOURCE = f"{_CSRC}/fused_kernels"
_KEEPS_NAN = "From sm_100, vLLM 0.36 keeps NaN: declare nan_becomes='nan'."
_FLOOR_IS_AN_ARGUMENT = "The kernel's eps is amax_min."
_BY_RECIPROCAL = "vLLM from 0.33"
# Each search starts from the largest finite value, which shows in a row of NaN or inf alone.
_RANGE = {"low": "min(lowest, float32_max)", "high": "max(highest, -float32_max)"}


def _per_tensor(name: str, element: str, limit: int) -> Recipe:
    return Recipe(
        name=name,
        element=element,
        scale_format="fp32",
        block="tensor",
        scale_rule=f"amax / {limit}",
        scaled=TIMES_FINITE_FACTOR,
        limit=None if element == "e4m3fn" else limit,
        nan_becomes="highest",
        nonfinite="skip",
        source=_FP8_SOURCE,
        version="vLLM up to 0.33",
        evidence=Evidence.HARDWARE if element == "e4m3fn" else Evidence.SOURCE,
        notes=(f"Under a scale of zero, every zero becomes +{limit}.", FACTOR_OVERFLOWS),
    )


def _with_zeros_kept(per_tensor: Recipe) -> Recipe:
    return replace(
        per_tensor,
        name=f"{per_tensor.name}@0.36",
        factor="0 if scale == 0 else 1 / scale",
        version="vLLM from 0.34",
        notes=(FACTOR_OVERFLOWS,),
    )


def _per_row(name: str, element: str, limit: int) -> Recipe:
    return replace(
        _per_tensor(name, element, limit),
        block="axis",
        scale_min=1 / (limit * 512),
        scaled="x / scale",
        version="",
        notes=(),
    )


_FP8_TENSOR = _per_tensor("fp8_tensor.vllm", "e4m3fn", 448)
# On ROCm the limit is 224, although the format reaches 240.
_FNUZ_TENSOR = _per_tensor("fp8_fnuz_tensor.vllm", "e4m3fnuz", 224)
_FP8_ROW = replace(_per_row("fp8_row.vllm", "e4m3fn", 448), notes=(_KEEPS_NAN,))
_FP8_FUSED = replace(
    _FP8_ROW,
    name="fp8_1x128.vllm_fused",
    block=128,
    source=_FUSED_SOURCE,
    notes=("This is the tail of silu_and_mul_per_block_quant, and up to 0.32 of RMSNorm's.",),
)
_FP8_GROUP = Recipe(
    name="fp8_1x128.vllm",
    **FP8,
    block=128,
    amax_min=1e-10,
    scale_rule="amax / 448",
    scaled="x / scale",
    nan_becomes="lowest",
    nonfinite="skip",
    source=_GROUP_SOURCE,
    version="vLLM up to 0.32",
    evidence=Evidence.HARDWARE,
    notes=(_FLOOR_IS_AN_ARGUMENT,),
)
_FP8_UE8M0 = replace(
    _FP8_GROUP,
    name="fp8_1x128_ue8m0.vllm",
    **UE8M0,
    scale_rule=nan_if_infinite("amax / 448"),
    scale_min=1e-10,
    version="",
)
_INT8_ROW = Recipe(
    name="int8_row.vllm",
    **INT8,
    block="axis",
    scale_rule="amax / 127",
    factor="0 if amax == 0 else 127 / amax",
    scaled=TIMES_FINITE_FACTOR,
    nonfinite="skip",
    source=_INT8_SOURCE,
    evidence=Evidence.HARDWARE,
)
_INT8_FUSED = replace(
    _INT8_ROW,
    name="int8_row.vllm_fused",
    scale_min=2.0**-23,
    factor="1 / scale",
    scaled="x * factor",
    source=_FUSED_SOURCE,
    notes=("This is the tail of both RMSNorm kernels; the one for groups has block=128.",),
)
_INT8_GROUP = replace(
    _INT8_ROW,
    name="int8_1x128.vllm",
    block=128,
    amax_min=1e-10,
    factor="1 / scale",
    scaled="max(x / scale, -128)",
    rounding="toward_zero",
    source=_GROUP_SOURCE,
    version="vLLM up to 0.32",
    notes=("It truncates where the per-row kernels round.", _FLOOR_IS_AN_ARGUMENT),
)
_NVFP4 = Recipe(
    name="nvfp4.vllm",
    **NVFP4,
    tensor_scale="encode_scale",
    tensor_scale_rule=ENCODE_SCALE_FROM_AMAX,
    scale_rule="encode_scale * (amax * rcp(6))",
    factor="rcp(scale * rcp(encode_scale)) if scale != 0 else 0",
    decoder="element * (scale / encode_scale)",
    nonfinite="skip_unless_all",
    open_cases=("zero_tensor",),
    source=(
        "vllm-project/vllm csrc/quantization/fp4/nvfp4_utils.cuh @06dee6f; "
        "decoder: nvfp4_emulation_utils.py @055e47c"
    ),
    evidence=Evidence.SOURCE,
    notes=("Unlike nvfp4.trtllm, it writes zeros under a scale that rounds to zero.",),
)

ENTRIES = [
    replace(_FP8_ROW, name="fp8_static.vllm", **STATIC, scaled="x * factor"),
    _FP8_TENSOR,
    _with_zeros_kept(_FP8_TENSOR),
    _FP8_ROW,
    _FNUZ_TENSOR,
    _with_zeros_kept(_FNUZ_TENSOR),
    _per_row("fp8_fnuz_row.vllm", "e4m3fnuz", 224),
    _FP8_GROUP,
    replace(
        _FP8_GROUP,
        name="fp8_1x128.vllm@0.36",
        scaled="x * factor",
        version=_BY_RECIPROCAL,
    ),
    replace(
        _FP8_GROUP,
        name="fp8_1x128.vllm_triton",
        scale_rule="amax * (1 / 448)",
        # Here div.full has no extreme divisor to rescale.
        factor="rcp(scale)",
        scaled="x * factor",
        nan_becomes="highest",
        source=f"{_UTILS}/fp8_utils.py, as Triton 3.7 compiles it for sm_90",
        version="",
        notes=(*_FP8_GROUP.notes, "SGLang's Triton kernel differs only by nan_becomes='lowest'."),
    ),
    _FP8_FUSED,
    replace(
        _FP8_FUSED,
        name="fp8_1x128.vllm_rmsnorm@0.36",
        scaled="x * factor",
        version=_BY_RECIPROCAL,
        notes=(_KEEPS_NAN,),
    ),
    replace(
        _FP8_GROUP,
        name="fp8_1x128.vllm_masked",
        amax_min=1.71875 * 2.0**-34,
        scale_rule="bf16(amax * bf16(1 / 448))",
        factor="bf16(1 / scale)",
        scaled="bf16(x * factor)",
        source=f"{_CSRC}/activation_kernels.cu",
        version="",
        notes=("This is the tail of persistent_masked_m_silu_mul_quant, all of it in bfloat16.",),
    ),
    _FP8_UE8M0,
    replace(
        _FP8_UE8M0,
        name="fp8_1x128_ue8m0.vllm_log2",
        scale_rule=nan_if_infinite("pow2(ceil(log2(amax / 448)))"),
        notes=(
            *_FP8_UE8M0.notes,
            "A float32 log2 stays down just above a power of two, which only float32 inputs "
            "reach. For those, vLLM returns float32 scales from this kernel.",
        ),
    ),
    replace(_INT8_ROW, name="int8_static.vllm", **STATIC, factor="1 / scale", scaled="x / scale"),
    replace(_INT8_ROW, notes=(FACTOR_OVERFLOWS,)),
    replace(
        _INT8_ROW,
        name="int8_asymmetric_row.vllm",
        steps=_RANGE | {"step": "(high - low) / 255"},
        scale_rule=unless_overflowing(255),
        # As an int32, the NaN of -inf / inf is 0.
        zero_point_rule=(
            "0 if scale == 0 else 0 if lowest == -inf else round(-128 - low / scale) + 0"
        ),
        zero_point_format="fp32",
        factor="1 / scale",
        scaled=f"round({TIMES_FINITE_FACTOR}) + zero_point",
        decoder=MINUS_ZERO_POINT,
        open_cases=("zero_scale", "undefined_cast"),
        notes=(
            "The range is not widened to hold 0, so a zero point can lie far outside int8. vLLM "
            "stores it as int32; here it is the same number as float32.",
            "A constant row has scale 0 and is lost.",
            RANGE_OVERFLOWS,
        ),
    ),
    replace(
        _INT8_ROW,
        name="int8_row.vllm_triton",
        amax_min=1e-10,
        scale_rule="amax * (1 / 127)",
        factor="div_full(127, amax)",
        scaled="x * factor",
        rounding="ties_away",
        source=f"{_UTILS}/int8_utils.py, as Triton 3.7 compiles it; SGLang 1.0's is the same",
    ),
    _INT8_FUSED,
    replace(
        _INT8_FUSED,
        name="int8_1x128.vllm_fused",
        block=128,
        scaled="x / scale",
        notes=("This is the tail of silu_and_mul_per_block_quant.",),
    ),
    _INT8_GROUP,
    replace(
        _INT8_GROUP,
        name="int8_1x128.vllm@0.36",
        scaled="max(x * factor, -128)",
        version=_BY_RECIPROCAL,
    ),
    _NVFP4,
]
