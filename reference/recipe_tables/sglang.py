"""SGLang's FP8 and INT8 kernels. A row is a token."""

from dataclasses import replace

from bitparity.reference.evidence import Evidence
from bitparity.reference.recipe_record import Recipe
from bitparity.reference.recipe_tables.common import (
    FACTOR_OVERFLOWS,
    FP8,
    TIMES_FINITE_FACTOR,
    UE8M0,
    nan_to_highest,
    nan_to_lowest,
)

_GEMM = "sgl-project/sglang sgl-kernel/csrc/gemm"
_FAST_MATH = (
    "This is the build without fast math (SM100). The SM90 build divides approximately and "
    "flushes subnormals."
)

_FP8_GROUP = Recipe(
    name="fp8_1x128.sglang",
    **FP8,
    block=128,
    amax_rule="max(amax, 1e-10)",
    scale_rule="amax * (1 / element_max)",
    factor="element_max / amax",
    scaled=nan_to_lowest("x * factor"),
    nonfinite="skip",
    source=f"{_GEMM}/per_token_group_quant_8bit_v2.cu @36957a8c",
    evidence=Evidence.SOURCE,
    notes=("NaN becomes the lowest value.", _FAST_MATH),
)

ENTRIES = [
    Recipe(
        name="fp8_row.sglang",
        **FP8,
        block="axis",
        scale_rule="amax / 448",
        scaled=nan_to_highest(f"x * 0 if scale == 0 else {TIMES_FINITE_FACTOR}"),
        nonfinite="skip",
        open_cases=("zero_scale",),
        source=f"{_GEMM}/per_token_quant_fp8.cu @0490047f",
        evidence=Evidence.SOURCE,
        notes=(
            "NaN becomes +448.",
            "A zero row gets bytes 0 from the large-batch kernel and 0x7E from the other.",
            FACTOR_OVERFLOWS,
            _FAST_MATH,
        ),
    ),
    _FP8_GROUP,
    replace(_FP8_GROUP, name="fp8_1x128_ue8m0.sglang", **UE8M0, factor="1 / scale"),
    replace(
        _FP8_GROUP,
        name="int8_1x128.sglang",
        element="int8",
        scaled="max(x * factor, -128)",
        rounding="toward_zero",
    ),
]
