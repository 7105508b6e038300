"""Faults in elementwise casts and decoders."""

from collections.abc import Callable

import torch
from torch import Tensor

from zoo.parts import e2m1, e4m3, from_e4m3, magnitude_ignoring_nan
from zoo.specimen import planted

E4M3, FNUZ = "cast/e4m3fn", "cast/e4m3fnuz"


def fnuz(x: Tensor) -> Tensor:
    return x.float().to(torch.float8_e4m3fnuz).view(torch.uint8)


def e4m3_losing_the_carry(x: Tensor) -> Tensor:
    codes = e4m3(x)
    carried = (codes & 7 == 0) & (codes & 0x78 > 8) & (from_e4m3(codes).abs() > x.float().abs())
    return torch.where(carried, codes - 8, codes)


def e5m2_by_adding_half(x: Tensor) -> Tensor:
    bits = x.view(torch.int16).int() & 0xFFFF
    return torch.where(x.isfinite(), (bits + 0x80) >> 8, bits >> 8 | 2 * x.isnan()).to(torch.uint8)


def bf16_by_truncation(x: Tensor) -> Tensor:
    return torch.where(x.isnan(), 0x7FC0, x.view(torch.int32) >> 16).to(torch.int16)


def bf16_without_a_nan_case(x: Tensor) -> Tensor:
    bits = x.view(torch.int32)
    return ((bits + 0x7FFF + (bits >> 16 & 1)) >> 16).to(torch.int16)


def e8m0_misreading_subnormals(x: Tensor) -> Tensor:
    bits = x.float().view(torch.int32) & 0x7FFFFFFF
    rounded = (bits.clamp(max=0x7F800000) + 0x400000) >> 23
    return torch.where(bits < 0x800000, bits > 0x400000, rounded).to(torch.uint8)


def e4m3_without_saturation(x: Tensor) -> Tensor:
    return torch.where(x.float().abs() > 464, 0x7F, e4m3(x)).to(torch.uint8)


def e4m3_refusing_nan(x: Tensor) -> Tensor:
    if x.isnan().any():
        raise ValueError("cannot convert float NaN to integer")
    return e4m3(x)


def decode_e4m3_as_ieee(codes: Tensor) -> Tensor:
    special = torch.where(codes & 7 == 0, from_e4m3(codes) * torch.inf, torch.nan)
    return torch.where(codes & 0x78 == 0x78, special, from_e4m3(codes))


def decode_e4m3_without_subnormals(codes: Tensor) -> Tensor:
    as_normal = (1 + (codes & 7) / 8) * 2.0**-7 * (1 - 2.0 * (codes >> 7))
    return torch.where((codes & 0x78 == 0) & (codes & 7 > 0), as_normal, from_e4m3(codes))


def fused(amax_of: Callable[..., Tensor]) -> Callable[..., tuple[Tensor, ...]]:
    return lambda x, scale, amax: (
        e4m3(x.float() * scale),
        amax_of(x, scale, amax),
        scale.reciprocal(),
    )


FAULTS = [
    planted(
        "rounding", "e4m3-through-fp16", E4M3, lambda x: e4m3(x.half()), "input-rounded-to-float16"
    ),
    planted(
        "rounding", "e4m3-from-float64", E4M3, e4m3, "input-rounded-to-float32", dtypes=["float64"]
    ),
    planted("rounding", "e4m3-lost-carry", E4M3, e4m3_losing_the_carry, "lost-carry"),
    planted(
        "rounding",
        "e5m2-adds-half",
        "cast/e5m2",
        e5m2_by_adding_half,
        "rounding=ties_away",
        dtypes=["float16"],
    ),
    planted(
        "rounding",
        "e2m1-ties-down",
        "cast/e2m1",
        lambda x: e2m1(x.float(), "down"),
        "rounding=ties_toward_zero",
    ),
    planted(
        "rounding",
        "int8-chopped",
        "cast/int8",
        lambda x: x.float().clamp(-128, 127).to(torch.int8),
        "rounding=toward_zero",
    ),
    planted(
        "rounding",
        "bf16-truncated",
        "cast/bf16",
        bf16_by_truncation,
        "rounding=toward_zero",
        dtypes=["float32"],
    ),
    planted(
        "subnormal/zero sign",
        "e8m0-subnormals",
        "cast/e8m0",
        e8m0_misreading_subnormals,
        "subnormal-input",
        "subnormal-result",
    ),
    planted(
        "overflow/NaN", "e4m3-overflows-to-nan", E4M3, e4m3_without_saturation, "overflow=nonfinite"
    ),
    planted(
        "overflow/NaN",
        "e4m3-clamp-drops-nan",
        E4M3,
        lambda x: e4m3(x.float().fmin(torch.tensor(448.0))),
        "nan",
    ),
    planted("overflow/NaN", "e4m3-raises-on-nan", E4M3, e4m3_refusing_nan, "raises"),
    planted(
        "overflow/NaN",
        "bf16-nan-to-inf",
        "cast/bf16",
        bf16_without_a_nan_case,
        "nan",
        dtypes=["float32"],
    ),
    planted(
        "overflow/NaN",
        "int8-wraps",
        "cast/int8",
        lambda x: x.float().clamp(-1e6, 1e6).round().int().to(torch.int8),
        "overflow",
    ),
    planted(
        "overflow/NaN",
        "decode-top-as-inf",
        "decode/e4m3fn",
        decode_e4m3_as_ieee,
        "top-exponent-code",
    ),
    planted(
        "subnormal/zero sign",
        "e4m3-flushes",
        E4M3,
        lambda x: e4m3(torch.where(x.abs() < 2**-6, x * 0, x)),
        "flushed-results",
    ),
    planted(
        "subnormal/zero sign", "e4m3-drops-minus-zero", E4M3, lambda x: e4m3(x + 0), "negative-zero"
    ),
    planted(
        "subnormal/zero sign",
        "decode-subnormals",
        "decode/e4m3fn",
        decode_e4m3_without_subnormals,
        "subnormal-code",
    ),
    planted(
        "fn vs fnuz",
        "fnuz-minus-zero",
        FNUZ,
        lambda x: fnuz(x) | x.signbit().to(torch.uint8) << 7,
        "negative-zero",
    ),
    planted("fn vs fnuz", "fn-for-fnuz", FNUZ, e4m3, "format=e4m3fn"),
    planted(
        "fn vs fnuz",
        "fnuz-decode-without-nan",
        "decode/e4m3fnuz",
        lambda codes: codes.view(torch.float8_e4m3fnuz).float().nan_to_num(-0.0),
        "nan-code",
    ),
    planted(
        "op order",
        "amax-after-scaling",
        "fused/cast",
        fused(lambda x, scale, amax: amax.maximum(magnitude_ignoring_nan(x.float() * scale))),
        "amax-after-scaling",
    ),
    planted(
        "op order",
        "amax-overwritten",
        "fused/cast",
        fused(lambda x, scale, amax: magnitude_ignoring_nan(x)),
        "amax-overwritten",
    ),
]
