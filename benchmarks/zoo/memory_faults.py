"""Faults in indexing, memory and streams."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from zoo.parts import Mx, e4m3, fused_cast, swizzle
from zoo.specimen import Specimen, planted

E4M3, FP4 = "cast/e4m3fn", "quantize/mxfp4.floor"


def raw(tensor: Tensor, count: int) -> Tensor:
    """`count` elements from the tensor's address, as a pointer would reach them."""
    return tensor.as_strided((count,), (1,))


def in_whole_tiles(x: Tensor, allocate: Callable[..., Tensor]) -> Tensor:
    codes, done = allocate(x.numel(), dtype=torch.uint8), x.numel() // 16 * 16
    codes[:done] = e4m3(x.flatten()[:done])
    return codes.view(x.shape)


def up_to_8192_columns(x: Tensor) -> tuple[Tensor, Tensor]:
    codes, scales = Mx()(x)
    codes[:, 4096:], scales[:, 256:] = 0, 0
    return codes, scales


def last_row_tile_twice(x: Tensor) -> tuple[Tensor, Tensor]:
    return Mx()(torch.cat([x[: len(x) // 32 * 32], x[len(x) // 32 * 32 :] * 2]))


def aligning_down(x: Tensor) -> Tensor:
    x = x.contiguous()
    slip = x.data_ptr() % 16 // x.element_size()
    return e4m3(x.as_strided(x.shape, x.stride(), x.storage_offset() - slip))


def scaling_in_place(x: Tensor, scale: Tensor, amax: Tensor) -> tuple[Tensor, ...]:
    outputs = fused_cast(x, scale, amax)
    x.mul_(scale)
    return outputs


def with_one_output_buffer() -> Callable[[Tensor], Tensor]:
    buffers: dict[torch.Size, Tensor] = {}
    return lambda x: buffers.setdefault(x.shape, torch.zeros(x.shape, dtype=torch.uint8)).copy_(
        e4m3(x)
    )


def skipping_zero_blocks(x: Tensor) -> tuple[Tensor, Tensor]:
    codes, scales = Mx()(x)
    used = (x != 0).unflatten(1, (scales.shape[1], 32)).any(-1).repeat_interleave(16, dim=1)
    return torch.where(used, codes, torch.empty_like(codes)), scales


def on_stream(stream: Callable[[], torch.cuda.Stream]) -> Callable[[], Callable[..., Any]]:
    def build() -> Callable[[Tensor], Tensor]:
        chosen = stream()

        def cast(x: Tensor) -> Tensor:
            codes = torch.empty(x.shape, dtype=torch.uint8, device=x.device)
            with torch.cuda.stream(chosen):
                codes.copy_(e4m3(x))
            return codes

        return cast

    return build


STREAM_CAUSES = ("wrong-stream", "not-captured")

FAULTS = [
    planted(
        "padding",
        "padding-unwritten",
        FP4,
        Mx(store_scales=lambda s: swizzle(s, torch.empty)),
        "unwritten-padding",
        scale_layout="scale_128x4",
    ),
    planted(
        "tail/shape",
        "tail-left-zero",
        E4M3,
        lambda x: in_whole_tiles(x, torch.zeros),
        "partial-tile",
    ),
    planted("tail/shape", "partial-row-tile", FP4, last_row_tile_twice, "partial-tile"),
    planted(
        "empty/unwritten",
        "tail-unwritten",
        E4M3,
        lambda x: in_whole_tiles(x, torch.empty),
        "unwritten-output",
    ),
    planted("empty/unwritten", "width-above-8192", FP4, up_to_8192_columns, "later-columns"),
    planted(
        "empty/unwritten", "zero-blocks-unwritten", FP4, skipping_zero_blocks, "unwritten-output"
    ),
    planted(
        "stride/alignment",
        "strides-ignored",
        FP4,
        Mx(load=lambda x: raw(x, x.numel()).view(x.shape).float()),
        "strides-ignored",
    ),
    planted("stride/alignment", "alignment-assumed", E4M3, aligning_down, "misaligned"),
    planted(
        "out of bounds", "input-scaled-in-place", "fused/cast", scaling_in_place, "input-modified"
    ),
    Specimen("one-output-buffer", "race", E4M3, with_one_output_buffer, ("shared-output",)),
    Specimen(
        "default-stream",
        "stream/graph",
        E4M3,
        on_stream(torch.cuda.default_stream),
        STREAM_CAUSES,
        {"only": "streams"},
        needs_gpu=True,
    ),
    Specimen(
        "pooled-stream",
        "stream/graph",
        E4M3,
        on_stream(torch.cuda.Stream),
        STREAM_CAUSES,
        {"only": "streams"},
        needs_gpu=True,
    ),
]
