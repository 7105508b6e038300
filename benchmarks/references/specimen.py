"""A reference with its example, and one kernel that has a switch for each way and each fault."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

FP8 = torch.float8_e4m3fn
# One keeps everything in float32 and multiplies by reciprocals. The other rounds where the
# reference does, divides, and sums in another order. A fault rounds and divides as that one does.
RIGHT = ("fused", "stepwise")


@dataclass(frozen=True)
class Specimen:
    """`tolerance` is the atol and rtol of vLLM 0.36's test of the nearest kernel."""

    reference: Callable[..., Any]
    example: Callable[..., tuple[Any, ...]]
    switched: Callable[..., Any]
    faults: tuple[str, ...]
    tolerance: tuple[float, float]
    declared: dict[str, Any]
    has_float_product: bool
    # Its test sorts the outputs before it compares them.
    in_any_order: bool

    def kernel(self, how: str) -> Callable[..., Any]:
        return partial(self.switched, how)


SPECIMENS: dict[str, Specimen] = {}


def kernel_of(
    reference: Callable[..., Any],
    example: Callable[..., tuple[Any, ...]],
    faults: tuple[str, ...],
    tolerance: tuple[float, float],
    has_float_product: bool = False,
    in_any_order: bool = False,
    **declared: Any,
) -> Callable[[Callable[..., Any]], None]:
    def register(switched: Callable[..., Any]) -> None:
        SPECIMENS[reference.__name__] = Specimen(
            reference,
            example,
            switched,
            faults,
            tolerance,
            declared,
            has_float_product,
            in_any_order,
        )

    return register


def normal(*shape: int, dtype: torch.dtype = torch.bfloat16) -> Tensor:
    return torch.randn(shape).to(dtype)


def rounded(how: str, x: Tensor, dtype: torch.dtype = torch.bfloat16) -> Tensor:
    """A rounding of the reference's, which only the fused kernel drops."""
    return x if how == "fused" else x.to(dtype).float()


def divided(how: str, x: Tensor, by: Tensor | float) -> Tensor:
    return x * (1 / by) if how == "fused" else x / by


def summed(how: str, x: Tensor) -> Tensor:
    """Along the last axis, in 32 lanes as a warp does, or else from the far end."""
    if how == "stepwise":
        return x.flip(-1).sum(-1, keepdim=True)
    lanes = torch.nn.functional.pad(x, (0, -x.shape[-1] % 32)).unflatten(-1, (-1, 32))
    return lanes.sum(-2).sum(-1, keepdim=True)


def truncated(x: Tensor) -> Tensor:
    """To bfloat16, by dropping the low bits."""
    return (x.contiguous().view(torch.int32) >> 16).to(torch.int16).view(torch.bfloat16)


def to_fp8(x: Tensor) -> Tensor:
    return x.clamp(-448, 448).to(FP8)


def e2m1_codes(x: Tensor, ties_away: bool = False) -> Tensor:
    """By counting the midpoints below, as a kernel without the instruction does."""
    magnitudes, codes = x.abs(), 8 * (x < 0).to(torch.uint8)
    for place, midpoint in enumerate((0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5.0)):
        codes += magnitudes >= midpoint if place % 2 or ties_away else magnitudes > midpoint
    return codes
