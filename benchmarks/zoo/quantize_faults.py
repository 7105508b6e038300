"""Faults in the arithmetic and the layouts of quantisers and dequantisers."""

from dataclasses import replace

import torch
from torch import Tensor

from zoo.parts import (
    MXFP8,
    Mx,
    Nvfp4,
    dequantize_mxfp4,
    e2m1,
    e4m3,
    exponent_field,
    mx_scale_values,
    nibbles,
    pow2,
    swizzle,
)
from zoo.specimen import planted

FP4, FP8, TE = "quantize/mxfp4.floor", "quantize/mxfp8_e4m3.floor", "quantize/nvfp4.te"
SWIZZLED = {"scale_layout": "scale_128x4"}


def as_scale(exponent: Tensor) -> Tensor:
    return (exponent.nan_to_num(0) + 127).clamp(0, 254).int()


def dividing_by_amax(blocks: Tensor, scale: Tensor) -> Tensor:
    amax = blocks.abs().amax(-1, keepdim=True)
    return blocks * pow2(127 - scale) * (amax / amax)


def scale_of_a_wrong_tile(scales: Tensor) -> Tensor:
    return swizzle(scales).view(-1, 32, 4, 4).transpose(1, 2).flatten()


def unsaturated_e4m3(v: Tensor) -> Tensor:
    return torch.where(v.abs() > 464, 0x7F, e4m3(v)).to(torch.uint8)


FAULTS = [
    planted(
        "rounding", "mxfp4-ties-up", FP4, Mx(encode=lambda v: e2m1(v, "up")), "rounding=ties_away"
    ),
    planted(
        "rounding",
        "mxfp8-through-bf16",
        FP8,
        replace(MXFP8, encode=lambda v: e4m3(v.bfloat16())),
        "scaled-through-bfloat16",
    ),
    planted(
        "rounding",
        "mxfp4-loads-as-bf16",
        FP4,
        Mx(load=lambda x: x.bfloat16().float()),
        "input-rounded-to-bfloat16",
    ),
    planted(
        "op order",
        "nvfp4-one-division",
        TE,
        Nvfp4(factor=lambda scale, raw, g: (g / scale).clamp(max=torch.finfo().max)),
        "near-ties",
    ),
    planted(
        "op order",
        "nvfp4-unrounded-scale",
        TE,
        Nvfp4(factor=lambda scale, raw, g: Nvfp4().factor(raw, raw, g)),
        "unrounded-scale",
    ),
    planted(
        "op order",
        "nvfp4-inverted-global",
        TE,
        Nvfp4(per_expert=lambda g: g.reciprocal()),
        "tensor-scale-inverted",
    ),
    planted(
        "overflow/NaN",
        "mxfp8-unsaturated",
        FP8,
        replace(MXFP8, encode=unsaturated_e4m3),
        "overflow=nonfinite",
    ),
    planted(
        "overflow/NaN",
        "mxfp4-drops-nan",
        FP4,
        Mx(amax=lambda b: b.abs().nan_to_num(0, torch.inf).amax(-1, keepdim=True)),
        "nan",
        "nan-block",
    ),
    planted(
        "overflow/NaN",
        "nvfp4-scale-to-nan",
        TE,
        Nvfp4(encode_scale=unsaturated_e4m3),
        "highest-scale",
        "overflow",
    ),
    planted(
        "subnormal/zero sign",
        "mxfp8-lowest-scale-halves",
        FP8,
        replace(MXFP8, scale_down=lambda b, scale: b / pow2(scale - 127).clamp(min=2**-126)),
        "lowest-scale-halves",
    ),
    planted(
        "subnormal/zero sign",
        "mxfp8-lowest-scale-shifted",
        FP8,
        replace(
            MXFP8,
            scale_down=lambda b, scale: (b / (scale << 23).view(torch.float32)).where(b != 0, b),
        ),
        "lowest-scale",
    ),
    planted(
        "subnormal/zero sign",
        "mxfp4-no-minus-zero",
        FP4,
        Mx(encode=lambda v: e2m1(v) * (e2m1(v) != 8)),
        "negative_zero=false",
    ),
    planted(
        "subnormal/zero sign",
        "mxfp8-fast-math",
        FP8,
        replace(MXFP8, load=lambda x: x.float() * ~(x.float().abs() < 2**-126)),
        "flushed-inputs",
    ),
    planted(
        "subnormal/zero sign",
        "nvfp4-floors-its-scale",
        TE,
        Nvfp4(encode_scale=lambda raw: e4m3(raw.clamp(min=2**-6))),
        "scale_min=2**-6",
    ),
    planted(
        "subnormal/zero sign",
        "dequantize-lowest-scale",
        "dequantize/mxfp4.floor",
        lambda codes, scales: dequantize_mxfp4(
            codes, scales, lambda s: mx_scale_values(s) * (s != 0)
        ),
        "lowest-scale",
        "scale-flushed",
    ),
    planted(
        "zero block",
        "mxfp8-zero-by-zero",
        FP8,
        replace(MXFP8, scale_down=dividing_by_amax),
        "zero-block",
    ),
    planted(
        "zero block",
        "mxfp4-zero-block-nan",
        FP4,
        Mx(mark=lambda scale, amax: torch.where(amax.log2().isfinite(), scale, 255)),
        "zero-block",
    ),
    planted(
        "scale rule",
        "mxfp4-float-log2",
        FP4,
        Mx(exponent=lambda amax: as_scale(amax.log2().floor() - 2)),
        "float-log2",
    ),
    planted(
        "scale rule",
        "mxfp4-nearest-power",
        FP4,
        Mx(exponent=lambda amax: as_scale((amax / 6).log2().round())),
        "nearest-power-of-two",
    ),
    planted(
        "scale rule",
        "mxfp4-rounds-amax",
        FP4,
        Mx(
            exponent=lambda amax: (((amax.view(torch.int32).long() + (1 << 21)) >> 23) - 2).clamp(
                0, 254
            )
        ),
        "scale_rule=even",
    ),
    planted(
        "scale rule",
        "mxfp4-offset-twice",
        FP4,
        Mx(mark=lambda scale, amax: Mx().mark((scale - 2).clamp(min=0), amax)),
        "scale-offset",
    ),
    planted(
        "scale rule",
        "mxfp4-exponent-wraps",
        FP4,
        Mx(exponent=lambda amax: exponent_field(amax) - 2 + 2 * (amax == 0)),
        "lowest-scale",
    ),
    planted(
        "scale rule",
        "mxfp4-signed-amax",
        FP4,
        Mx(
            amax=lambda b: (
                b.amax(-1, keepdim=True).clamp(min=0) + 0 * b.abs().amax(-1, keepdim=True)
            )
        ),
        "signed-amax",
    ),
    planted(
        "scale rule",
        "mxfp4-half-amax",
        FP4,
        Mx(amax=lambda b: b[..., :16].abs().amax(-1, keepdim=True)),
        "partial-amax",
    ),
    planted(
        "scale rule",
        "nvfp4-first-experts-scale",
        TE,
        Nvfp4(per_expert=lambda g: g[:1].sum()),
        "first-expert-scale",
        experts=True,
    ),
    planted(
        "packing/layout",
        "mxfp4-high-nibble-first",
        FP4,
        Mx(store_codes=lambda c: c[:, 1::2] | c[:, 0::2] << 4),
        "code_layout=nibbles_high_first",
    ),
    planted(
        "packing/layout",
        "mxfp4-halves-of-a-block",
        FP4,
        Mx(
            store_codes=lambda c: nibbles(
                c.unflatten(1, (c.shape[1] // 32, 2, 16)).transpose(2, 3).flatten(1)
            )
        ),
        "unknown-layout",
    ),
    planted(
        "packing/layout",
        "linear-declared-swizzled",
        FP4,
        Mx(store_scales=Tensor.flatten),
        "scale_layout=row_major",
        multiple_of=(128, 128),
        **SWIZZLED,
    ),
    planted(
        "packing/layout",
        "swizzle-without-its-shuffle",
        FP4,
        Mx(store_scales=scale_of_a_wrong_tile),
        "unknown-layout",
        multiple_of=(128, 128),
        **SWIZZLED,
    ),
    planted(
        "packing/layout",
        "dequantize-high-nibble-first",
        "dequantize/mxfp4.floor",
        lambda codes, scales: dequantize_mxfp4(codes >> 4 | codes << 4, scales),
        "code_layout=nibbles_high_first",
    ),
    planted(
        "padding",
        "padding-of-127",
        "pack/scale_128x4",
        lambda scales: swizzle(scales - 127) + 127,
        "padding=any",
    ),
]
