"""NVIDIA Model Optimizer's NVFP4."""

from dataclasses import replace

from bitparity.reference.base.evidence import Evidence
from bitparity.reference.recipes.libraries.common import DECODE_SCALE_FROM_AMAX, NVFP4
from bitparity.reference.recipes.record import Recipe

_NVFP4 = Recipe(
    name="nvfp4.modelopt",
    **NVFP4,
    tensor_scale="decode_scale",
    tensor_scale_rule=DECODE_SCALE_FROM_AMAX,
    steps={"ratio": "amax / (6 * decode_scale)"},
    scale_rule="1 if ratio == 0 else ratio",
    factor="scale * decode_scale",
    scaled="x / factor + 0 if x != 0 else 0",
    decoder="(element + 0) * (scale * decode_scale)",
    open_cases=("zero_tensor", "zero_scale"),
    source=(
        "NVIDIA/TensorRT-Model-Optimizer "
        "modelopt/torch/quantization/qtensor/nvfp4_tensor.py @5a4242f"
    ),
    version="Model Optimizer up to 0.44",
    evidence=Evidence.SOURCE,
    notes=(
        "A zero block has scale 1 (0x38).",
        "An input of -0 gives code 0, and code 8 decodes as +0.",
    ),
)

ENTRIES = [
    _NVFP4,
    replace(
        _NVFP4,
        name="nvfp4.modelopt@0.49",
        scale_min=2.0**-9,
        source="nvidia-modelopt 0.49 modelopt/torch/quantization/qtensor/nvfp4_tensor.py",
        version="Model Optimizer from 0.45",
    ),
]
