"""vLLM's FP8, INT8 and NVFP4 kernels. A row is a token."""

from dataclasses import replace

from bitparity.reference.evidence import Evidence
from bitparity.reference.recipe_record import Recipe
from bitparity.reference.recipe_tables.common import (
    ENCODE_SCALE_FROM_AMAX,
    FACTOR_OVERFLOWS,
    FP8,
    INT8,
    MINUS_ZERO_POINT,
    NVFP4,
    RANGE_OVERFLOWS,
    TIMES_FINITE_FACTOR,
    UE8M0,
    nan_to_highest,
    nan_to_lowest,
    unless_overflowing,
)

_CSRC = "vllm-project/vllm csrc/quantization"
_UTILS = "vllm-project/vllm vllm/model_executor/layers/quantization/utils"
_FP8_SOURCE = f"{_CSRC}/w8a8/fp8/common.cu @096d3dc9"
_GROUP_SOURCE = f"{_CSRC}/w8a8/fp8/per_token_group_quant.cu @9a9eb664"
_INT8_SOURCE = f"{_CSRC}/w8a8/int8/scaled_quant.cu @22558175"


def _per_tensor(name: str, element: str, limit: int) -> Recipe:
    return Recipe(
        name=name,
        element=element,
        scale_format="fp32",
        block="tensor",
        scale_rule=f"amax / {limit}",
        scaled=nan_to_highest(TIMES_FINITE_FACTOR, limit),
        nonfinite="skip",
        source=_FP8_SOURCE,
        evidence=Evidence.SOURCE,
        notes=(
            f"NaN becomes +{limit}, as does every zero under a scale of zero.",
            FACTOR_OVERFLOWS,
        ),
    )


def _per_row(name: str, element: str, limit: int) -> Recipe:
    return replace(
        _per_tensor(name, element, limit),
        block="axis",
        scale_rule=f"max(amax / {limit}, 1 / ({limit} * 512))",
        scaled=nan_to_highest("x / scale", limit),
        notes=(f"NaN becomes +{limit}.",),
    )


def _static(dynamic: Recipe, name: str, scaled: str) -> Recipe:
    return replace(
        dynamic,
        name=name,
        block="tensor",
        static=True,
        tensor_scale="decode_scale",
        tensor_scale_rule="1 if tensor_amax / element_max == 0 else tensor_amax / element_max",
        scale_rule="decode_scale",
        factor="1 / scale",
        scaled=scaled,
        decoder="element * decode_scale",
    )


_FP8_ROW = _per_row("fp8_row.vllm", "e4m3fn", 448)
_FP8_GROUP = Recipe(
    name="fp8_1x128.vllm",
    **FP8,
    block=128,
    amax_rule="max(amax, 1e-10)",
    scale_rule="amax / 448",
    scaled=nan_to_lowest("x / scale"),
    nonfinite="skip",
    source=_GROUP_SOURCE,
    evidence=Evidence.SOURCE,
    notes=("NaN becomes -448.", "The floor of amax is an argument; this recipe has it at 1e-10."),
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
    evidence=Evidence.SOURCE,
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
    source=f"{_CSRC}/fp4/nvfp4_utils.cuh @06dee6f; decoder: nvfp4_emulation_utils.py @055e47c",
    evidence=Evidence.SOURCE,
    notes=("Unlike nvfp4.trtllm, it writes zeros under a scale that rounds to zero.",),
)

ENTRIES = [
    _static(_FP8_ROW, "fp8_static.vllm", nan_to_highest("x * factor")),
    _per_tensor("fp8_tensor.vllm", "e4m3fn", 448),
    _FP8_ROW,
    # On ROCm the limit is 224, although the format reaches 240.
    _per_tensor("fp8_fnuz_tensor.vllm", "e4m3fnuz", 224),
    _per_row("fp8_fnuz_row.vllm", "e4m3fnuz", 224),
    _FP8_GROUP,
    replace(
        _FP8_GROUP,
        name="fp8_1x128_ue8m0.vllm",
        **UE8M0,
        scale_min=1e-10,
        notes=(
            *_FP8_GROUP.notes,
            "One of vLLM's two kernels rounds the scale up with a float32 log2, which stays down "
            "just above a power of two. This recipe follows the other, which uses the bits.",
        ),
    ),
    _static(_INT8_ROW, "int8_static.vllm", "x / scale"),
    replace(_INT8_ROW, notes=(FACTOR_OVERFLOWS,)),
    replace(
        _INT8_ROW,
        name="int8_asymmetric_row.vllm",
        scale_rule=unless_overflowing("(highest - lowest) / 255", "lowest", "highest", 255),
        zero_point_rule="round(-128 - lowest / scale) + 0 if scale != 0 else 0",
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
        amax_rule="max(amax, 1e-10)",
        factor="127 / amax",
        scaled="x * factor",
        rounding="ties_away",
        source=f"{_UTILS}/int8_utils.py @040b736d; SGLang's int8_kernel.py @0756e98c is the same",
        notes=("Triton's division is taken as correctly rounded, which it does not promise.",),
    ),
    replace(
        _INT8_ROW,
        name="int8_1x128.vllm",
        block=128,
        amax_rule="max(amax, 1e-10)",
        factor="1 / scale",
        scaled="max(x / scale, -128)",
        rounding="toward_zero",
        source=_GROUP_SOURCE,
        notes=("It truncates where the per-row kernels round.",),
    ),
    _NVFP4,
]
