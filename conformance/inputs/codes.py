"""Fixed inputs for a decoder: the codes of a format."""

import numpy as np

from bitparity.conformance.core.plan import Plan, fixed_generator
from bitparity.conformance.inputs.elementwise import smallest_ordinary
from bitparity.reference.base.arrays import Array
from bitparity.reference.formats.casts import decode
from bitparity.reference.formats.table import Format

LABELS = {
    "boundaries": "ordinary and largest codes",
    "tiny": "zeros and the smallest codes",
    "nonfinite": "NaN and infinite codes",
    "exhaustive": "every code",
}


def codes_for(check: str, format: Format, plan: Plan) -> Array:
    """The format's codes that belong to a check. Those of float32 are a sample."""
    if format.bits == 32:
        low = fixed_generator().integers(0, 1 << 20, 1 << 12, dtype=np.uint32)
        codes = np.arange(1 << 12, dtype=np.uint32) << 20 | low * (np.arange(1 << 12) % 8 > 0)
    else:
        codes = np.arange(format.code_range[0], format.code_range[1] + 1).astype(format.code_dtype)
    with np.errstate(invalid="ignore"):
        magnitudes = np.abs(decode(codes, format))
        finite, tiny = np.isfinite(magnitudes), magnitudes <= smallest_ordinary(format)
    chosen = {
        "boundaries": finite & ~tiny,
        "tiny": tiny,
        "nonfinite": ~finite,
        "exhaustive": finite | plan.nonfinite,
    }
    return np.asarray(codes[chosen[check]])
