"""The integer grids of FasterTransformer, GPTQ and AWQ, for `[K, N]` weights."""

from dataclasses import replace

from bitparity.reference.base.evidence import Evidence
from bitparity.reference.recipes.libraries.common import (
    MINUS_ZERO_POINT,
    RANGE_OVERFLOWS,
    RANGE_WITH_ZERO,
    unless_overflowing,
)
from bitparity.reference.recipes.record import Recipe


def _faster_transformer(element: str, divisor: int) -> Recipe:
    return Recipe(
        name=f"{element}.ft",
        element=element,
        scale_format="fp32",
        block="axis",
        axis=0,
        steps={"step": f"amax * (1 / {divisor})"},
        scale_rule="narrow(step)",
        factor="step",
        scaled="x / factor",
        rounding="ties_away",
        nonfinite="skip",
        open_cases=("undefined_cast",),
        source=(
            "NVIDIA/FasterTransformer "
            "src/fastertransformer/kernels/cutlass_kernels/cutlass_preprocessors.cc @df4a753"
        ),
        evidence=Evidence.REAL_CODE,
        notes=(
            f"The divisor is {divisor}, so a positive maximum always clips.",
            "The elements are divided by the scale before it is rounded to x's dtype.",
        ),
    )


_GPTQ = Recipe(
    name="int4.gptq",
    element="uint4",
    scale_format="fp32",
    block=128,
    axis=0,
    steps=RANGE_WITH_ZERO | {"step": "(high - low) / 15"},
    scale_rule=f"2 / 15 if amax == 0 else {unless_overflowing(15)}",
    zero_point_rule="(1 if amax == 0 else -min(lowest, 0)) / scale",
    zero_point_format="uint4",
    scaled="round(x / scale) + zero_point",
    decoder=MINUS_ZERO_POINT,
    open_cases=("undefined_cast",),
    source="AutoGPTQ/AutoGPTQ auto_gptq/quantization/quantizer.py @9f7d370",
    evidence=Evidence.SOURCE,
    notes=(
        "This is the grid alone, without the feedback of errors into later rows. A checkpoint "
        "rounds the scale to float16 afterwards.",
        RANGE_OVERFLOWS,
    ),
)

ENTRIES = [
    _faster_transformer("int8", 128),
    _faster_transformer("int4", 8),
    _GPTQ,
    replace(
        _GPTQ,
        name="int4_symmetric.gptq",
        steps={"step": "(amax - -amax) / 15"},
        scale_rule=f"2 / 15 if amax == 0 else {unless_overflowing(15, '-amax', 'amax')}",
        zero_point_rule="8",
        notes=(
            "AutoGPTQ gives a group with no negative weight half this scale, so its upper half "
            "clips. This recipe mirrors every range.",
            *_GPTQ.notes,
        ),
    ),
    replace(
        _GPTQ,
        name="int4.awq",
        steps={
            "span": "highest - lowest",
            "step": "scalar_div(narrow(clamp(span, 1e-5, inf)), 15)",
        },
        scale_rule="narrow(step if narrow(span) != inf else highest / 15 - lowest / 15)",
        zero_point_rule="-narrow(lowest / scale)",
        scaled="round(narrow(x / scale)) + zero_point",
        source="casper-hansen/AutoAWQ awq/quantize/quantizer.py @88e4c76",
        notes=(
            "This is the grid alone, without the search for channel scales and clipping. Every "
            "step is computed in x's dtype.",
            "The range is not widened to hold 0, so a group of one sign clips.",
            RANGE_OVERFLOWS,
        ),
    ),
]
