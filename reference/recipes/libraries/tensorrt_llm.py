"""TensorRT-LLM's GPU and host quantisers."""

from functools import partial

from bitparity.reference.base.evidence import Evidence
from bitparity.reference.recipes.libraries.common import ENCODE_SCALE_FROM_AMAX, MXFP4, MXFP8, NVFP4
from bitparity.reference.recipes.record import Recipe

_HOST = "NVIDIA/TensorRT-LLM cpp/tensorrt_llm/thop/fp4Op.cpp"
_GPU = "NVIDIA/TensorRT-LLM cpp/tensorrt_llm/kernels/quantization.cuh @039cbcb"
_UE8M0_DECODER = "element * (0 if scale_code == 0 else inf if scale_code == 255 else scale)"
_UE8M0_ODDITY = (
    "The decoder reads scale byte 0 as 0.0 and 255 as +inf, where OCP has 2**-127 and NaN."
)

_on_gpu = partial(Recipe, nonfinite="skip_unless_all", evidence=Evidence.SOURCE)
_on_host = partial(Recipe, scale_rule="floor", nonfinite="refuse", evidence=Evidence.REAL_CODE)

ENTRIES = [
    _on_gpu(
        name="nvfp4.trtllm",
        **NVFP4,
        tensor_scale="encode_scale",
        tensor_scale_rule=ENCODE_SCALE_FROM_AMAX,
        scale_rule="encode_scale * (amax * rcp(6))",
        factor="rcp(scale * rcp(encode_scale)) if amax != 0 else 0",
        decoder="element * (scale * decode_scale)",
        open_cases=("zero_tensor",),
        source=f"{_GPU}; decoder: e2m1_and_ufp8sf_scale_to_float_v2 in {_HOST}",
        notes=(
            "When a non-zero block's scale rounds to zero the factor is inf: its elements become "
            "+-6, and its zeros +6. An encode_scale above 2**117 can do that under any scale.",
            "The decoder (v2) takes decode_scale = 1 / encode_scale and reads the scale as signed "
            "E4M3. It is matched against the real code.",
        ),
    ),
    _on_gpu(
        name="mxfp4.trtllm",
        **MXFP4,
        scale_rule="amax * rcp(6)",
        scale_rounding="up",
        factor="0 if raw_scale == 0 else 1 if scale_code == 0 else 1 / scale",
        decoder=_UE8M0_DECODER,
        source=f"{_GPU}; decoder: e2m1_and_ufp8sf_scale_to_float_v2 in {_HOST}",
        notes=(
            "Under scale byte 0 the factor is 1, so the codes are zeros.",
            f"{_UE8M0_ODDITY} It (v2) is matched against the real code.",
        ),
    ),
    _on_gpu(
        name="mxfp8_e4m3.trtllm",
        **MXFP8,
        scale_rule="amax * rcp(448)",
        scale_rounding="up",
        factor="0 if amax == 0 else 1 / scale if scale_code == 0 else rcp(scale)",
        source=_GPU,
        notes=(
            "Under scale byte 0 the kernel's factor is inf, which turns zeros into NaN. This "
            "recipe takes 2**127.",
        ),
    ),
    _on_host(
        name="fp4_ue8m0.trtllm_cpu",
        **MXFP4,
        scale_min=2.0**-126,
        decoder=_UE8M0_DECODER,
        source=f"{_HOST}: float_to_e2m1_and_ufp8sf_scale and its v1 decoder, sfType 0",
        notes=(_UE8M0_ODDITY,),
    ),
    _on_host(
        name="fp4_ue4m3.trtllm_cpu",
        **NVFP4,
        scale_min=2.0**-6,
        decoder="element * pow2(floor(scale_code / 8) - 7)",
        amax_limit=1024.0,
        source=f"{_HOST}: float_to_e2m1_and_ufp8sf_scale and its v1 decoder, sfType 1",
        notes=(
            "This is not NVFP4: the scale is a power of two, although it is stored as E4M3.",
            "The decoder (v1) drops the scale's mantissa and reads its sign as an exponent bit: "
            "0x00 means 2**-7 and 0x80 means 2**9.",
        ),
    ),
]
