"""Assorted faults of kinds that no report of a shipped one describes."""

from dataclasses import replace

import torch
from torch import Tensor

from zoo.cuda_faults import in_example, in_tree
from zoo.parts import (
    MXFP8,
    Mx,
    Nvfp4,
    dequantize_mxfp4,
    e2m1,
    e4m3,
    from_e4m3,
    fused_cast,
    mx_scale_values,
    swizzle,
)
from zoo.specimen import planted

E4M3, FP4, TE = "cast/e4m3fn", "quantize/mxfp4.floor", "quantize/nvfp4.te"


def odd_rows_negated(x: Tensor) -> Tensor:
    codes = e4m3(x)
    codes[1::2] ^= 0x80
    return codes


def second_expert_from_the_first(x: Tensor, g: Tensor) -> tuple[Tensor, Tensor]:
    x = x.clone()
    x[1:2] = x[:1][: len(x) - 1]
    return Nvfp4()(x, g)


def amax_without_the_last_element(x: Tensor, scale: Tensor, amax: Tensor) -> tuple[Tensor, ...]:
    codes, _, scale_inv = fused_cast(x, scale, amax)
    return codes, fused_cast(x.flatten()[:-1], scale, amax)[1], scale_inv


FAULTS = [
    planted(
        "overflow/NaN",
        "e4m3-clamped-at-240",
        E4M3,
        lambda x: e4m3(x.float().clamp(-240, 240)),
        "top-binade",
    ),
    planted(
        "rounding",
        "int8-floored",
        "cast/int8",
        lambda x: x.float().floor().clamp(-128, 127).to(torch.int8),
        "rounding=down",
    ),
    planted(
        "overflow/NaN",
        "int8-symmetric",
        "cast/int8",
        lambda x: x.float().round().clamp(-127, 127).to(torch.int8),
        "overflow",
    ),
    planted(
        "rounding",
        "int8-adds-half",
        "cast/int8",
        lambda x: (x.double() + 0.5).floor().clamp(-128, 127).to(torch.int8),
        "ties",
    ),
    planted("tail/shape", "odd-rows-negated", E4M3, odd_rows_negated, "one-lane"),
    planted(
        "overflow/NaN",
        "e4m3-inf-to-nan",
        E4M3,
        lambda x: e4m3(torch.where(x.isinf(), torch.nan, x)),
        "infinity",
    ),
    planted(
        "subnormal/zero sign",
        "decode-minus-zero",
        "decode/e4m3fn",
        lambda codes: from_e4m3(codes) + 0,
        "negative-zero-code",
    ),
    planted(
        "rounding",
        "mxfp4-amax-in-fp16",
        FP4,
        Mx(amax=lambda b: b.abs().amax(-1, keepdim=True).half().float()),
        "amax-in-float16",
        "highest-scale",
        "nan-made",
    ),
    planted(
        "rounding",
        "mxfp4-ties-down",
        FP4,
        Mx(encode=lambda v: e2m1(v, "down")),
        "rounding=ties_toward_zero",
    ),
    planted(
        "packing/layout",
        "mxfp4-scales-transposed",
        FP4,
        Mx(store_scales=lambda s: s.T.flatten()),
        "scale_layout=column_major",
    ),
    planted(
        "scale rule",
        "mxfp8-amax-skips-last",
        "quantize/mxfp8_e4m3.floor",
        replace(MXFP8, amax=lambda b: b[..., :31].abs().amax(-1, keepdim=True)),
        "partial-amax",
    ),
    planted(
        "op order",
        "nvfp4-factor-in-bf16",
        TE,
        Nvfp4(factor=lambda s, raw, g: Nvfp4().factor(s, raw, g).bfloat16().float()),
        "factor-in-bfloat16",
    ),
    planted(
        "op order",
        "nvfp4-scale-in-another-order",
        TE,
        Nvfp4(raw_scale=lambda amax, g: (amax / 6) * g),
        "scale-near-ties",
    ),
    planted(
        "tail/shape",
        "expert-offset-forgotten",
        TE,
        second_expert_from_the_first,
        "one-expert",
        "later-experts",
        experts=True,
    ),
    planted(
        "scale rule",
        "dequantize-bias-128",
        "dequantize/mxfp4.floor",
        lambda c, s: dequantize_mxfp4(c, s, lambda s: mx_scale_values(s) / 2),
        "gain=0.5",
    ),
    planted(
        "tail/shape",
        "amax-skips-last-element",
        "fused/cast",
        amax_without_the_last_element,
        "amax:without-last-term",
    ),
    planted(
        "packing/layout",
        "interleave-drops-last-column",
        "pack/scale_128x4",
        lambda s: swizzle(torch.cat([s[:, :-1], 0 * s[:, -1:]], dim=1)),
        "last-columns",
    ),
    in_tree(
        "overflow/NaN",
        "nan-to-largest",
        "cast/e5m2",
        (
            "common/software_encode.cuh",
            "return is_integer ? 0 : f.nan;",
            "return is_integer ? 0 : f.largest;",
        ),
        "nan",
    ),
    in_tree(
        "tail/shape",
        "padding-rows-skipped",
        FP4,
        ("common/layouts.cuh", "each = layout.size() - rows * columns", "each = beside"),
        "unwritten-padding",
        scale_layout="scale_128x4",
    ),
    in_example("scale rule", "emax-of-7", "- 8, 0);", "- 7, 0);", "scale-offset"),
]
