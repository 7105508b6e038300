"""The block quantisers of the gguf package."""

from dataclasses import replace

from bitparity.reference.base.evidence import Evidence
from bitparity.reference.recipes.libraries.common import MXFP4
from bitparity.reference.recipes.record import Recipe

_SOURCE = "gguf 0.19 gguf/quants.py"

_Q8_0 = Recipe(
    name="q8_0.gguf",
    element="int8",
    scale_format="fp16",
    block=32,
    scale_rule="amax / 127",
    factor="0 if raw_scale == 0 else 1 / raw_scale",
    rounding="ties_away",
    open_cases=("undefined_cast",),
    source=_SOURCE,
    evidence=Evidence.REAL_CODE,
    notes=("The factor comes from the scale before it is rounded to float16.",),
)

ENTRIES = [
    _Q8_0,
    replace(
        _Q8_0,
        name="q4_0.gguf",
        element="uint4",
        scale_rule="peak / -8",
        scaled="x * factor + 8.5",
        rounding="toward_zero",
        decoder="(element - 8) * scale",
        notes=(*_Q8_0.notes, "The scale is negative if the peak is positive, and -0 for zeros."),
    ),
    replace(
        _Q8_0,
        name="q4_1.gguf",
        element="uint4",
        scale_rule="(highest - lowest) / 15",
        zero_point_rule="lowest",
        zero_point_format="fp16",
        scaled="(x - lowest) * factor + 0.5",
        rounding="toward_zero",
        decoder="element * scale + zero_point",
        notes=(*_Q8_0.notes, "The zero point is the block's minimum, which the decoder adds."),
    ),
    Recipe(
        name="mxfp4.gguf",
        **MXFP4,
        scale_rule="floor",
        rounding="ties_toward_zero",
        negative_zero=False,
        decoder="(2 * element + 0) * pow2(scale_code - 128)",
        nonfinite="poison",
        open_cases=("nonfinite",),
        source=_SOURCE,
        evidence=Evidence.REAL_CODE,
        notes=(
            "gguf takes the scale from a float32 log2, lets the lowest ones wrap, and turns a "
            "block with NaN into zeros. This recipe departs from it there.",
            "The decoder reads code 8 as +0, and scale byte 255 as 2**128.",
        ),
    ),
]
