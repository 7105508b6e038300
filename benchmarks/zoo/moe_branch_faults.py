"""Two faults that shipped in operations for which no contract is named: a reference stands in."""

from functools import partial

import torch
from torch import Tensor

from zoo.specimen import planted


def layer_with_lora(
    x: Tensor,
    experts: Tensor,
    weights: Tensor,
    down: Tensor,
    up: Tensor,
    adapts_codes: bool = False,
) -> Tensor:
    """Each token through its expert's FP8 matrix, plus a low-rank update from x itself."""
    scales = x.float().abs().amax(1, keepdim=True).clamp(min=1e-6) / 448
    codes = (x.float() / scales).clamp(-448, 448).to(torch.float8_e4m3fn).float()
    base = (weights.float()[experts] @ codes[..., None])[..., 0] * scales
    adapted = codes if adapts_codes else x.float()
    update = up.float()[experts] @ (down.float()[experts] @ adapted[..., None])
    return (base + update[..., 0]).to(x.dtype)


def lora_reference(x: Tensor, experts: Tensor, weights: Tensor, down: Tensor, up: Tensor) -> Tensor:
    scales = x.float().abs().amax(1, keepdim=True).clamp(min=1e-6) / 448
    codes = (x.float() / scales).clamp(-448, 448).to(torch.float8_e4m3fn).float()
    base = (codes[:, None] * weights.float()[experts]).sum(2) * scales
    low_rank = (x.float()[:, None] * down.float()[experts]).sum(2)
    return (base + (low_rank[:, None] * up.float()[experts]).sum(2)).to(x.dtype)


def lora_example() -> tuple[Tensor, ...]:
    weights = torch.randn(4, 32, 64).to(torch.float8_e4m3fn)
    down, up = (torch.randn(4, 8, 64) / 64).bfloat16(), (torch.randn(4, 32, 8) / 8).bfloat16()
    return torch.randn(16, 64).bfloat16(), torch.arange(16) * 7 % 4, weights, down, up


def weight_gradients(x: Tensor, dy: Tensor, counts: list[int], skips_empty: bool = False) -> Tensor:
    """An expert without tokens still owns a matrix of the result, which must be zero."""
    gradients, first = x.new_empty((len(counts), dy.shape[1], x.shape[1])), 0
    for gradient, count in zip(gradients, counts, strict=True):
        own = slice(first, first := first + count)
        if count or not skips_empty:
            gradient.copy_(dy[own].float().T @ x[own].float())
    return gradients


def gradient_reference(x: Tensor, dy: Tensor, counts: list[int]) -> Tensor:
    runs = zip(dy.float().split(counts), x.float().split(counts), strict=True)
    return torch.stack([left.T @ right for left, right in runs]).to(x.dtype)


def gradient_example() -> tuple[object, ...]:
    return torch.randn(24, 32).bfloat16(), torch.randn(24, 16).bfloat16(), [7, 0, 16, 1]


FAULTS = [
    planted(
        "scale",
        "moe-lora-reads-codes",
        lora_reference,
        partial(layer_with_lora, adapts_codes=True),
        "_to_copy_5:takes-codes-for-operand-1",
        example=lora_example,
    ),
    planted(
        "memory",
        "moe-empty-experts-gradient",
        gradient_reference,
        partial(weight_gradients, skips_empty=True),
        "unwritten-output",
        example=gradient_example,
    ),
]
