"""Fields and formulas that several libraries share."""

from typing import Any

FP8: dict[str, Any] = {"element": "e4m3fn", "scale_format": "fp32"}
INT8: dict[str, Any] = {"element": "int8", "scale_format": "fp32"}
MXFP4: dict[str, Any] = {"element": "e2m1", "scale_format": "e8m0", "block": 32}
MXFP8: dict[str, Any] = {"element": "e4m3fn", "scale_format": "e8m0", "block": 32}
NVFP4: dict[str, Any] = {"element": "e2m1", "scale_format": "e4m3fn", "block": 16}
UE8M0: dict[str, Any] = {"scale_format": "e8m0", "scale_rounding": "up"}
STATIC: dict[str, Any] = {
    "block": "tensor",
    "static": True,
    "tensor_scale": "decode_scale",
    "tensor_scale_rule": "1 if tensor_amax / element_max == 0 else tensor_amax / element_max",
    "scale_rule": "decode_scale",
    "scale_min": 0.0,
    "decoder": "element * decode_scale",
}

ENCODE_SCALE_FROM_AMAX = (
    "1 if tensor_amax == 0 else 1 if tensor_amax == inf else min(2688 / tensor_amax, float32_max)"
)
DECODE_SCALE_FROM_AMAX = "1 if tensor_amax / 2688 == 0 else tensor_amax / 2688"

TIMES_FINITE_FACTOR = "x * factor if factor != inf else x / scale"
FACTOR_OVERFLOWS = (
    "Where the factor overflows, the library turns zeros into non-zeros. This recipe divides by "
    "the scale there."
)
FAST_FACTOR = "element_max * rcp(amax) if amax <= pow2(126) else element_max / amax"
RANGE_WITH_ZERO = {"low": "clamp(lowest, -inf, 0)", "high": "clamp(highest, 0, inf)"}
MINUS_ZERO_POINT = "(element - zero_point) * scale"
RANGE_OVERFLOWS = (
    "Where the range overflows, the library's scale is inf and the block is lost. This recipe "
    "divides each end first there."
)


def nan_if_infinite(scale: str) -> str:
    """For a kernel that stores a scale's exponent field, which for inf is E8M0's NaN."""
    return f"{scale} if amax < inf else nan"


def unless_overflowing(count: int, low: str = "low", high: str = "high") -> str:
    """`step`, the library's own (high - low) / count, wherever that is finite."""
    return f"step if step != inf else {high} / {count} - {low} / {count}"
