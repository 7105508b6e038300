"""compressed-tensors: `calculate_qparams`, then `quantize` with the zero point that it returns."""

from dataclasses import replace
from functools import partial
from typing import Any

from bitparity.reference.base.evidence import Evidence
from bitparity.reference.recipes.libraries.common import (
    MINUS_ZERO_POINT,
    MXFP4,
    NVFP4,
    RANGE_OVERFLOWS,
    RANGE_WITH_ZERO,
    unless_overflowing,
)
from bitparity.reference.recipes.record import Recipe

_SOURCE = (
    "compressed-tensors 0.21 quantization/utils/helpers.py, "
    "quantization/lifecycle/forward_helpers.py"
)
_ADDS_ZERO = "It adds a zero point of 0, so a scaled value of -0 gives code 0."
_IN_INPUT_TYPE = "Every step is computed in x's dtype."

_recipe = partial(Recipe, source=_SOURCE, evidence=Evidence.REAL_CODE)

_MXFP4 = _recipe(
    name="mxfp4.ct",
    **MXFP4,
    scale_rule="even",
    scaled="narrow(x / scale) + 0",
    nonfinite="poison",
    open_cases=("nonfinite",),
    notes=(
        _ADDS_ZERO,
        "compressed-tensors loses a block with NaN, one whose amax rounds up to inf, and a float16 "
        "one whose amax or scale is too small for that dtype. This recipe keeps them.",
    ),
)


def _epsilon_for_zero(ratio: str, **earlier: str) -> dict[str, Any]:
    steps = earlier | {"ratio": f"narrow({ratio})"}
    return {"steps": steps, "scale_rule": "input_epsilon if ratio == 0 else ratio"}


_INT4 = _recipe(
    name="int4.ct",
    element="int4",
    scale_format="fp32",
    block=128,
    **_epsilon_for_zero("amax / 7.5"),
    scaled="narrow(x / scale)",
    open_cases=("undefined_cast",),
    notes=("The weight is [N, K].", _IN_INPUT_TYPE),
)

ENTRIES = [
    _MXFP4,
    replace(
        _MXFP4,
        name="mxfp8_e4m3.ct",
        element="e4m3fn",
        scale_rule="pow2_down(amax) / (128 if amax >= 1.75 * pow2_down(amax) else 256)",
        notes=("The scale steps where amax's mantissa reaches 1.75, as for MXFP4.", *_MXFP4.notes),
    ),
    _recipe(
        name="nvfp4.ct",
        **NVFP4,
        tensor_scale="encode_scale",
        steps={
            "global_scale": "narrow(narrow(1 / tensor_amax) * 2688)",
            "ratio": "encode_scale * narrow(amax / 6)",
        },
        tensor_scale_rule="global_scale if global_scale < inf else 1",
        scale_rule="0.125 if ratio <= 1 / 1024 else ratio",
        factor="scale / encode_scale",
        scaled="x / factor + 0",
        decoder="element * (scale / encode_scale)",
        notes=("A scale that rounds to zero becomes 0.125 (0x20).", _ADDS_ZERO),
    ),
    _INT4,
    replace(
        _INT4,
        name="int4_asymmetric.ct",
        **_epsilon_for_zero(
            unless_overflowing(15), **RANGE_WITH_ZERO, step="narrow(high - low) / 15"
        ),
        zero_point_rule="narrow(-8 - narrow(low / ratio))",
        zero_point_format="int4",
        scaled="narrow(narrow(x / scale) + zero_point)",
        decoder=MINUS_ZERO_POINT,
        notes=(*_INT4.notes, "The zero point is added before rounding.", RANGE_OVERFLOWS),
    ),
    replace(
        _INT4,
        name="int8_row.ct",
        element="int8",
        block="axis",
        **_epsilon_for_zero("amax / 127.5"),
    ),
    replace(
        _INT4,
        name="fp8_row.ct",
        element="e4m3fn",
        block="axis",
        **_epsilon_for_zero("scalar_div(amax, 448)"),
        scaled="narrow(x / scale) + 0",
        open_cases=(),
        notes=(
            "This is FP8_DYNAMIC, for weights and activations. Another block gives FP8_BLOCK.",
            _IN_INPUT_TYPE,
            _ADDS_ZERO,
        ),
    ),
]
