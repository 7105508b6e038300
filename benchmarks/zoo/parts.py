"""Correct torch kernels made of steps, so that a fault can replace exactly one."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

E2M1_VALUES = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])
E2M1_MIDPOINTS = (E2M1_VALUES[:-1] + E2M1_VALUES[1:]) / 2


def e2m1(v: Tensor, ties: str = "even") -> Tensor:
    """7, less the midpoints that lie above the magnitude. None lies above NaN."""
    magnitude = v.abs().contiguous()
    codes = 7 + 8 * (v.signbit() & ~v.isnan()).to(torch.uint8).contiguous()
    for below, midpoint in enumerate(E2M1_MIDPOINTS.tolist()):
        goes_down = {"down": True, "up": False, "even": below % 2 == 0}[ties]
        codes -= (magnitude <= midpoint if goes_down else magnitude < midpoint).view(torch.uint8)
    return codes


def e4m3(v: Tensor) -> Tensor:
    return v.float().clamp(-448, 448).to(torch.float8_e4m3fn).view(torch.uint8)


def from_e4m3(codes: Tensor) -> Tensor:
    return codes.view(torch.float8_e4m3fn).float()


def from_e2m1(packed: Tensor) -> Tensor:
    codes = torch.stack([packed & 15, packed >> 4], dim=-1).flatten(-2).long()
    return torch.cat([E2M1_VALUES, -E2M1_VALUES]).to(packed.device)[codes]


def nibbles(codes: Tensor) -> Tensor:
    return codes[..., 0::2] | codes[..., 1::2] << 4


def swizzle(scales: Tensor, allocate: Callable[..., Tensor] = torch.zeros) -> Tensor:
    rows, columns = scales.shape
    row_tiles, column_tiles = -(-rows // 128), -(-columns // 4)
    padded = allocate((128 * row_tiles, 4 * column_tiles), dtype=scales.dtype, device=scales.device)
    padded[:rows, :columns] = scales
    return padded.view(row_tiles, 4, 32, column_tiles, 4).transpose(1, 3).flatten()


def exponent_field(v: Tensor) -> Tensor:
    return v.view(torch.int32) >> 23 & 255


def pow2(exponent: Tensor) -> Tensor:
    return torch.exp2(exponent.double()).float()


def blocks_of(x: Tensor, size: int) -> Tensor:
    return x.unflatten(-1, (x.shape[-1] // size, size))


def _same(tensor: Tensor) -> Tensor:
    return tensor


@dataclass(frozen=True)
class Mx:
    """MXFP4 under the floor rule, unless its steps are replaced."""

    load: Callable[[Tensor], Tensor] = Tensor.float
    amax: Callable[[Tensor], Tensor] = lambda blocks: blocks.abs().amax(-1, keepdim=True)
    exponent: Callable[[Tensor], Tensor] = lambda amax: (exponent_field(amax) - 2).clamp(min=0)
    mark: Callable[[Tensor, Tensor], Tensor] = lambda scale, amax: torch.where(
        amax.isfinite(), scale, 255
    )
    scale_down: Callable[[Tensor, Tensor], Tensor] = lambda blocks, scale: (
        blocks * pow2(127 - scale)
    )
    encode: Callable[[Tensor], Tensor] = e2m1
    store_codes: Callable[[Tensor], Tensor] = nibbles
    store_scales: Callable[[Tensor], Tensor] = _same

    def __call__(self, x: Tensor) -> tuple[Tensor, Tensor]:
        blocks = blocks_of(self.load(x), 32)
        amax = self.amax(blocks)
        scale = self.exponent(amax)
        codes = self.encode(self.scale_down(blocks, scale)).flatten(-2)
        return self.store_codes(codes), self.store_scales(
            self.mark(scale, amax).squeeze(-1).to(torch.uint8)
        )


MXFP8 = Mx(
    exponent=lambda amax: (exponent_field(amax) - 8).clamp(min=0), encode=e4m3, store_codes=_same
)


@dataclass(frozen=True)
class Nvfp4:
    """NVFP4 in TransformerEngine's order, unless its steps are replaced."""

    per_expert: Callable[[Tensor], Tensor] = lambda g: g[..., None, None, None]
    raw_scale: Callable[[Tensor, Tensor], Tensor] = lambda amax, g: amax * (g * torch.tensor(1 / 6))
    encode_scale: Callable[[Tensor], Tensor] = e4m3
    factor: Callable[[Tensor, Tensor, Tensor], Tensor] = lambda scale, raw, g: (
        (scale * g.reciprocal()).reciprocal().clamp(max=torch.finfo().max)
    )

    def __call__(self, x: Tensor, encode_scale: Tensor) -> tuple[Tensor, Tensor]:
        blocks, g = blocks_of(x.float(), 16), self.per_expert(encode_scale)
        raw = self.raw_scale(blocks.abs().nan_to_num(0, torch.inf).amax(-1, keepdim=True), g)
        scales = self.encode_scale(raw)
        codes = e2m1(blocks * self.factor(from_e4m3(scales), raw, g))
        return nibbles(codes.flatten(-2)), scales.squeeze(-1)


def mx_scale_values(scales: Tensor) -> Tensor:
    return torch.where(scales == 255, torch.nan, pow2(scales.int() - 127))


def dequantize_mxfp4(
    codes: Tensor, scales: Tensor, values_of: Callable[[Tensor], Tensor] = mx_scale_values
) -> Tensor:
    return (blocks_of(from_e2m1(codes), 32) * values_of(scales)[..., None]).flatten(-2)


def magnitude_ignoring_nan(x: Tensor) -> Tensor:
    return torch.cat(
        [x.float().abs().nan_to_num(0, torch.inf).flatten(), x.new_zeros(1).float()]
    ).max()


def fused_cast(x: Tensor, scale: Tensor, amax: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    return (
        e4m3(x.float() * scale),
        torch.maximum(amax, magnitude_ignoring_nan(x)),
        scale.reciprocal(),
    )
