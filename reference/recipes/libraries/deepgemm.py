"""DeepGEMM's casts per token, per channel and per tile."""

from dataclasses import replace

from bitparity.reference.base.evidence import Evidence
from bitparity.reference.recipes.libraries.common import FP8, UE8M0
from bitparity.reference.recipes.record import Recipe

_PER_TOKEN = Recipe(
    name="fp8_1x128.deepgemm",
    **FP8,
    block=128,
    ragged=True,
    amax_min=1e-4,
    scale_rule="scalar_div(amax, 448)",
    source="deepseek-ai/DeepGEMM deep_gemm/utils/math.py @54e226124",
    evidence=Evidence.HARDWARE,
)
_PER_TOKEN_UE8M0 = replace(
    _PER_TOKEN,
    name="fp8_1x128_ue8m0.deepgemm",
    **UE8M0,
    # Rounded up to a power of two, the two ways to divide agree.
    scale_rule="amax / 448 if amax == amax else inf",
    notes=(
        "DeepGEMM holds these powers of two as float32 until it packs their exponent bytes.",
        "A block with NaN has scale 2**127.",
    ),
)

ENTRIES = [
    _PER_TOKEN,
    replace(_PER_TOKEN, name="fp8_128x1.deepgemm", axis=0, ragged=False),
    replace(_PER_TOKEN, name="fp8_128x128.deepgemm", block=(128, 128)),
    _PER_TOKEN_UE8M0,
    replace(_PER_TOKEN_UE8M0, name="fp8_128x128_ue8m0.deepgemm", block=(128, 128)),
    replace(
        _PER_TOKEN_UE8M0,
        name="mxfp4.deepgemm",
        element="e2m1",
        block=32,
        scale_rule="amax / 6 if amax == amax else inf",
        nan_becomes="zero",
        negative_zero=False,
    ),
]
