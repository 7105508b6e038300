"""TransformerEngine's current scaling, 128-blocks, MXFP8 and NVFP4."""

from dataclasses import replace
from typing import Any

from bitparity.reference.base.evidence import Evidence
from bitparity.reference.recipes.libraries.common import ENCODE_SCALE_FROM_AMAX, FP8, MXFP8, NVFP4
from bitparity.reference.recipes.record import Recipe

_COMMON = "NVIDIA/TransformerEngine transformer_engine/common"


def _quotient(on_overflow: str) -> str:
    return f"1 if amax == 0 else 1 if amax == inf else min(element_max / amax, {on_overflow})"


def _multiplying(name: str, steps: dict[str, str], **fields: Any) -> Recipe:
    return Recipe(
        name=name,
        **(FP8 | fields),
        steps=steps,
        scale_rule="1 / multiplier",
        factor="multiplier",
        nonfinite="skip",
        source=f"{_COMMON}/recipe/recipe_common.cuh @d0067d0",
        evidence=Evidence.HARDWARE,
        notes=("The stored scale is scale_inv, the reciprocal of the factor.",),
    )


def _blockwise(name: str, rounded: str) -> Recipe:
    # Only a quotient that overflows float32 is replaced, so with float16 a larger one can survive.
    multiplier = rounded.format("input_max if quotient == inf else quotient")
    steps = {"quotient": _quotient("inf"), "multiplier": multiplier}
    return _multiplying(name, steps, block=128, ragged=True)


_CAPPED = _quotient("float32_max")
_CURRENT = _multiplying("fp8_tensor.te", {"multiplier": _CAPPED}, block="tensor")
_BLOCKWISE = _blockwise("fp8_1x128.te", "pow2_down({})")

_MXFP8 = Recipe(
    name="mxfp8_e4m3.te",
    **MXFP8,
    scale_rule="amax * (1 / element_max)",
    scale_rounding="up",
    nonfinite="skip",
    source=f"{_COMMON}/cast/mxfp8/quantize_mxfp8.cuh @d0067d0",
    evidence=Evidence.SOURCE,
)

_NVFP4 = Recipe(
    name="nvfp4.te",
    **NVFP4,
    tensor_scale="encode_scale",
    tensor_scale_rule=ENCODE_SCALE_FROM_AMAX,
    scale_rule="amax * (encode_scale * (1 / 6))",
    factor="min(1 / (scale * (1 / encode_scale)), float32_max)",
    decoder="element * ((scale * tensor_amax) * (1 / 2688))",
    nonfinite="skip",
    source="NVIDIA/TransformerEngine transformer_engine/common/cast/nvfp4 @d0067d0",
    evidence=Evidence.SOURCE,
    notes=(
        "Under a scale of zero, zeros stay and other elements usually become +-6.",
        "TransformerEngine stores the tensor's amax, so its decoder takes that.",
    ),
)

ENTRIES = [
    _CURRENT,
    replace(_CURRENT, name="fp8_e5m2_tensor.te", element="e5m2"),
    _multiplying("fp8_tensor.te_pow2", {"multiplier": f"pow2_down({_CAPPED})"}, block="tensor"),
    _BLOCKWISE,
    _blockwise("fp8_1x128.te_fp32", "{}"),
    replace(_BLOCKWISE, name="fp8_e5m2_1x128.te", element="e5m2"),
    replace(_BLOCKWISE, name="fp8_128x1.te", axis=0),
    replace(_BLOCKWISE, name="fp8_128x128.te", block=(128, 128)),
    _MXFP8,
    replace(_MXFP8, name="mxfp8_e5m2.te", element="e5m2"),
    replace(_MXFP8, name="mxfp8_e4m3_columns.te", axis=0),
    _NVFP4,
    replace(_NVFP4, name="nvfp4_16x16.te", block=(16, 16)),
    replace(
        _NVFP4,
        name="nvfp4_hadamard.te",
        hadamard_signs=0xD7E8,
        notes=(
            *_NVFP4.notes,
            "TransformerEngine transforms only the columnwise copy, so x here is the transpose of "
            "its input. The decoder does not undo the transform.",
        ),
    ),
    replace(
        _NVFP4,
        name="nvfp4_stochastic.te",
        rounding="stochastic",
        notes=(
            *_NVFP4.notes,
            "TransformerEngine draws 8 bits an element itself, from streams that depend on the "
            "launch: check it with random_bits='own' and random_width=8.",
        ),
    ),
]
