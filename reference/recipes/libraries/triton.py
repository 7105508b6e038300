"""The MX quantiser of Triton's `triton_kernels`, in its default mode."""

from dataclasses import replace

from bitparity.reference.base.evidence import Evidence
from bitparity.reference.recipes.libraries.common import MXFP4
from bitparity.reference.recipes.record import Recipe

_MXFP4 = Recipe(
    name="mxfp4.triton",
    **MXFP4,
    scale_rule="pow2_up(amax / element_max)",
    factor="0 if raw_scale == 0 else 1 / scale",
    nonfinite="poison",
    open_cases=("nonfinite",),
    source=(
        "triton-lang/triton triton_kernels/numerics_details/mxfp_details/_downcast_to_mxfp.py "
        "@04469b1, ROUND_UP"
    ),
    evidence=Evidence.SOURCE,
    notes=(
        "Every non-zero subnormal quotient gives scale byte 1, where the rceil rule may give 0.",
    ),
)

ENTRIES = [_MXFP4, replace(_MXFP4, name="mxfp8_e4m3.triton", element="e4m3fn")]
