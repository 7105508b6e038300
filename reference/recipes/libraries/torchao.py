"""torchao's NVFP4, and its FP8 and INT8 for inference and for training."""

from dataclasses import replace

from bitparity.reference.base.evidence import Evidence
from bitparity.reference.recipes.libraries.common import DECODE_SCALE_FROM_AMAX, FP8, INT8, NVFP4
from bitparity.reference.recipes.record import Recipe

_FP8_ROW = Recipe(
    name="fp8_row.torchao",
    **FP8,
    block="axis",
    scale_rule="narrow(scalar_div(amax, 448))",
    scaled="x / scale if x != 0 else x",
    open_cases=("zero_block",),
    source="torchao 0.18 quantization/quant_primitives.py, as Float8Tensor.from_hp calls it",
    evidence=Evidence.REAL_CODE,
    notes=(
        "The scale is computed in x's dtype.",
        "Under a scale of zero torchao turns zeros into NaN. This recipe keeps them.",
    ),
)

# torchao takes the floor of 1e-12 in float64, where it is slightly more than in float32.
_TRAINING_SCALE = "4.48e14 if amax == 1e-12 else 448 / amax"
_FP8_TRAINING = Recipe(
    name="fp8_tensor.torchao_training",
    **FP8,
    block="tensor",
    amax_min=1e-12,
    scale_rule=_TRAINING_SCALE,
    factor="scale",
    decoder="element / scale",
    source="torchao 0.18 float8/float8_utils.py, float8/float8_training_tensor.py",
    evidence=Evidence.REAL_CODE,
    notes=("The stored scale multiplies on the way in, so the decoder divides by it.",),
)

ENTRIES = [
    Recipe(
        name="nvfp4.torchao",
        **NVFP4,
        tensor_scale="decode_scale",
        tensor_scale_rule=DECODE_SCALE_FROM_AMAX,
        scale_rule="(amax / 6) / decode_scale",
        scale_min=2.0**-6,
        factor="(1 / decode_scale) / scale",
        scaled="x * factor if factor != inf else (x / decode_scale) / scale",
        decoder="element * (decode_scale * scale)",
        open_cases=("zero_tensor",),
        source="torchao 0.18 prototype/mx_formats/nvfp4_tensor.py",
        evidence=Evidence.REAL_CODE,
        notes=(
            "torchao turns an all-zero tensor into NaN scales, and zeros into non-zeros once its "
            "factor overflows. Values are lost there, so this recipe departs from it.",
        ),
    ),
    _FP8_ROW,
    replace(_FP8_ROW, name="fp8_tensor.torchao", block="tensor"),
    replace(_FP8_ROW, name="fp8_1x128.torchao", block=128),
    _FP8_TRAINING,
    replace(
        _FP8_TRAINING,
        name="fp8_row.torchao_training",
        block="axis",
        scale_rule=f"pow2_down({_TRAINING_SCALE})",
        notes=(
            *_FP8_TRAINING.notes,
            "torchao rounds the scale down with a float32 log2, which goes up just below a power "
            "of two. This recipe always rounds down.",
        ),
    ),
    Recipe(
        name="int8_row.torchao",
        **INT8,
        block="axis",
        scale_rule="narrow(scalar_div(amax, 127.5))",
        scale_min=2.0**-23,
        open_cases=("undefined_cast",),
        source="torchao 0.18 quantization/quant_primitives.py, as Int8Tensor.from_hp calls it",
        evidence=Evidence.REAL_CODE,
        notes=("The scale is computed in x's dtype.",),
    ),
]
