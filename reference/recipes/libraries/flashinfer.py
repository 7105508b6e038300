"""FlashInfer's INT8 groups and FP4 KV cache. Its FP8 groups and other NVFP4 have vLLM's bits."""

from dataclasses import replace

from bitparity.reference.base.evidence import Evidence
from bitparity.reference.recipes.libraries.common import DECODE_SCALE_FROM_AMAX, INT8, NVFP4
from bitparity.reference.recipes.record import Recipe

_INT8_GROUP = Recipe(
    name="int8_1x128.flashinfer",
    **INT8,
    block=128,
    amax_min=1e-10,
    scale_rule="amax / 127",
    scaled="max(x / scale, -128) + 0.5",
    rounding="down",
    nonfinite="skip",
    source="flashinfer 0.7.8 include/flashinfer/quantization.cuh",
    evidence=Evidence.HARDWARE,
    notes=("Ties round up. The cuTile kernel for column-major scales is the same.",),
)

ENTRIES = [
    _INT8_GROUP,
    replace(
        _INT8_GROUP,
        name="int8_1x128.flashinfer_cutile",
        scaled="max(x * factor, -128) + 0.5",
        source="flashinfer 0.7.8 quantization/kernels/cutile/per_token_group_quant_8bit_cutile.py",
        notes=("Ties round up. This is the default backend, for row-major scales.",),
    ),
    Recipe(
        name="nvfp4.flashinfer_kv",
        **NVFP4,
        tensor_scale="decode_scale",
        tensor_scale_rule=DECODE_SCALE_FROM_AMAX,
        scale_rule="rcp(decode_scale) * (amax * rcp(6))",
        factor="rcp(scale * decode_scale) if scale != 0 else 0",
        decoder="flush((element * scale) * flush(decode_scale))",
        nonfinite="skip_unless_all",
        open_cases=("zero_tensor",),
        source="flashinfer 0.7.8 csrc/fp4_kv_quantization.cu and fp4_kv_dequantization.cu",
        evidence=Evidence.SOURCE,
        notes=("The quantiser needs Blackwell. The decoder is matched on hardware.",),
    ),
]
