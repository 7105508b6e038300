"""Faults in quantisers with float32 scales, which claim a generic recipe."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from zoo.parts import blocks_of, e4m3
from zoo.specimen import planted

GROUPS, ROWS, INT8_ROWS = "quantize/fp8_1x128", "quantize/fp8_row", "quantize/int8_row"


@dataclass(frozen=True)
class Scaled:
    """FP8 in groups of 128, or in whole rows, unless its steps are replaced."""

    size: int | None = 128
    amax: Callable[[Tensor], Tensor] = lambda blocks: blocks.abs().amax(-1, keepdim=True)
    scale: Callable[[Tensor], Tensor] = lambda amax: amax.clamp(min=1e-10) / 448
    scale_down: Callable[[Tensor, Tensor], Tensor] = torch.div
    encode: Callable[[Tensor], Tensor] = e4m3
    store_scales: Callable[[Tensor], Tensor] = Tensor.contiguous

    def __call__(self, x: Tensor) -> tuple[Tensor, Tensor]:
        blocks = blocks_of(x.float(), self.size) if self.size else x.float()[:, None]
        scale = self.scale(self.amax(blocks))
        codes = self.encode(self.scale_down(blocks, scale)).flatten(-2)
        return codes, self.store_scales(scale.squeeze(-1))


BY_ROW = Scaled(size=None)
INT8 = replace(
    BY_ROW,
    scale=lambda amax: amax.clamp(min=1e-10) / 127,
    encode=lambda v: v.round().nan_to_num(0).to(torch.int8),
)


def by_reciprocal(blocks: Tensor, scale: Tensor) -> Tensor:
    return blocks * scale.reciprocal()


def reciprocal_for_few_rows(blocks: Tensor, scale: Tensor) -> Tensor:
    return by_reciprocal(blocks, scale) if len(blocks) < 100 else blocks / scale


def reciprocal_in_odd_rows(blocks: Tensor, scale: Tensor) -> Tensor:
    scaled = blocks / scale
    scaled[1::2] = by_reciprocal(blocks, scale)[1::2]
    return scaled


def fault(kind: str, name: str, contract: str, kernel: Scaled, *causes: str):
    return planted(kind, name, contract, kernel, *causes, dtypes=["bfloat16"])


FAULTS = [
    fault(
        "scale rule",
        "fp8-limit-of-fnuz",
        GROUPS,
        Scaled(scale=lambda amax: amax.clamp(min=1e-10) / 224),
        "limit=224",
    ),
    fault(
        "scale rule",
        "int8-limit-of-128",
        INT8_ROWS,
        replace(
            INT8,
            scale=lambda amax: amax.clamp(min=1e-10) / 128,
            encode=lambda v: INT8.encode(v.clamp(max=127)),
        ),
        "limit=128",
    ),
    fault(
        "scale rule",
        "fp8-signed-amax",
        GROUPS,
        Scaled(amax=lambda blocks: blocks.amax(-1, keepdim=True)),
        "signed-amax",
    ),
    fault(
        "scale rule",
        "fp8-half-amax",
        GROUPS,
        Scaled(amax=lambda blocks: blocks[..., :64].abs().amax(-1, keepdim=True)),
        "partial-amax",
    ),
    fault(
        "scale rule",
        "fp8-floor-too-high",
        ROWS,
        replace(BY_ROW, scale=lambda amax: (amax / 448).clamp(min=1e-3)),
        "scale_min=1e-3",
    ),
    fault(
        "rounding",
        "fp8-scale-in-bf16",
        GROUPS,
        Scaled(scale=lambda amax: Scaled().scale(amax).bfloat16().float()),
        "scale-in-bfloat16",
    ),
    fault(
        "rounding",
        "fp8-through-fp16",
        GROUPS,
        Scaled(encode=lambda v: e4m3(v.half())),
        "scaled-through-float16",
    ),
    fault(
        "rounding",
        "int8-truncates",
        INT8_ROWS,
        replace(INT8, scale_down=by_reciprocal, encode=lambda v: INT8.encode(v.trunc())),
        "rounding=toward_zero",
    ),
    fault("zero block", "fp8-zero-by-zero", GROUPS, Scaled(scale=lambda a: a / 448), "zero-block"),
    fault(
        "subnormal/zero sign",
        "fp8-reciprocal-overflows",
        GROUPS,
        Scaled(scale=lambda a: torch.where(a == 0, 1, a / 448), scale_down=by_reciprocal),
        "lowest-scale",
    ),
    fault(
        "overflow/NaN",
        "fp8-floor-drops-nan",
        GROUPS,
        Scaled(scale=lambda amax: amax.fmax(torch.tensor(1e-10)) / 448),
        "nan",
        "nan-block",
    ),
    fault(
        "packing/layout",
        "fp8-column-major-bytes",
        GROUPS,
        Scaled(
            scale=lambda amax: amax.clamp(min=1e-8) * (1 / 448),
            store_scales=lambda scales: scales.T.flatten(),
        ),
        "scale_layout=column_major",
    ),
    fault(
        "op order",
        "fp8-way-by-batch",
        GROUPS,
        Scaled(scale_down=reciprocal_for_few_rows),
        "mixed-ways",
    ),
    fault(
        "op order",
        "fp8-way-by-row",
        GROUPS,
        Scaled(scale_down=reciprocal_in_odd_rows),
        "mixed-ways",
        "near-ties",
    ),
]
