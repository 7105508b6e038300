"""FlashInfer's INT8 groups. Its FP8 groups and its NVFP4 have the bits of vLLM's."""

from dataclasses import replace

from bitparity.reference.base.evidence import Evidence
from bitparity.reference.recipes.libraries.common import INT8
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
    evidence=Evidence.SOURCE,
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
]
