"""Correct cache writers and readers in torch, whose steps a fault can replace."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

E4M3 = torch.float8_e4m3fn
_E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])

Step = Callable[..., Tensor]


def bytes_of(x: Tensor) -> Tensor:
    return x.contiguous().view(torch.uint8)


def saturated(x: Tensor, scale: Tensor, dtype: torch.dtype) -> Tensor:
    limit = torch.finfo(dtype).max
    return (x.float() / scale[..., None]).clamp(-limit, limit).to(dtype)


def page_and_offset(slots: Tensor, page_size: int) -> tuple[Tensor, Tensor]:
    return slots // page_size, slots % page_size


def turned(x: Tensor, cos_sin: Tensor, positions: Tensor) -> Tensor:
    """NeoX's pairs, as Hugging Face's models write it."""
    cos, sin = (each.repeat(1, 2) for each in cos_sin[positions].chunk(2, dim=-1))
    cos, sin = (cos[:, None], sin[:, None]) if x.ndim == 3 else (cos, sin)
    part, rest = x[..., : cos.shape[-1]], x[..., cos.shape[-1] :]
    first, second = part.chunk(2, dim=-1)
    return torch.cat([(part * cos + torch.cat([-second, first], -1) * sin).to(x.dtype), rest], -1)


def stored(cache: Tensor, pages: Tensor, offsets: Tensor, codes: Tensor) -> None:
    cache[pages, offsets] = codes


@dataclass(frozen=True)
class Writer:
    """Into NHD pages by indexing, after dropping the padding."""

    is_token: Step = lambda slots: slots >= 0
    locate: Callable[..., tuple[Tensor, Tensor]] = page_and_offset
    scales: Callable[..., tuple[Tensor, Tensor]] = lambda k_scale, v_scale: (k_scale, v_scale)
    cast: Step = saturated
    store: Callable[..., object] = stored
    turn: Step = turned

    def __call__(
        self, k: Tensor, v: Tensor, k_cache: Tensor, v_cache: Tensor, *rest: Tensor
    ) -> None:
        slots, k_scale, v_scale, *rope = rest
        k = self.turn(k, rope[1], rope[0]) if rope else k
        real = self.is_token(slots)
        place = self.locate(slots[real], k_cache.shape[1])
        for x, cache, scale in zip(
            (k, v), (k_cache, v_cache), self.scales(k_scale, v_scale), strict=True
        ):
            self.store(
                cache.view(torch.uint8), *place, bytes_of(self.cast(x[real], scale, cache.dtype))
            )


def by_gathering(k: Tensor, v: Tensor, k_cache: Tensor, v_cache: Tensor, *rest: Tensor) -> None:
    """Unlike `Writer` throughout: each slot looks for its token, and RoPE is a complex product."""
    slots, k_scale, v_scale, *rope = rest
    k = k.float()
    if rope:
        angles = torch.complex(*rope[1].float().index_select(0, rope[0]).chunk(2, dim=-1))[:, None]
        half = angles.shape[-1]
        pairs = torch.complex(k[..., :half], k[..., half : 2 * half]) * angles
        k = torch.cat([pairs.real, pairs.imag, k[..., 2 * half :]], dim=-1)
    pages, page_size = k_cache.shape[:2]
    owners = torch.full((pages * page_size + 1,), -1)
    owners.scatter_(0, torch.where(slots < 0, pages * page_size, slots), torch.arange(len(slots)))
    owners = owners[:-1].view(pages, page_size)
    for x, cache, scale in ((k, k_cache, k_scale), (v, v_cache, v_scale)):
        top = torch.finfo(cache.dtype).max
        codes = torch.clamp(x.float() * scale.reciprocal()[..., None], -top, top).to(cache.dtype)
        if len(x):
            old = cache.view(torch.uint8)
            old.copy_(torch.where(owners[..., None, None] >= 0, bytes_of(codes)[owners], old))


@dataclass(frozen=True)
class Reader:
    locate: Callable[..., tuple[Tensor, Tensor]] = page_and_offset
    decode: Step = lambda codes: codes.float()

    def __call__(
        self, k_cache: Tensor, v_cache: Tensor, slots: Tensor, *scales: Tensor
    ) -> list[Tensor]:
        place = self.locate(slots.clamp(min=0), k_cache.shape[1])
        return [
            (
                self.decode(cache.view(torch.uint8)[place].view(cache.dtype)) * scale[..., None]
            ).bfloat16()
            for cache, scale in zip((k_cache, v_cache), scales, strict=True)
        ]


def floored(amax: Tensor) -> Tensor:
    return amax.clamp(min=1e-4) / 448


def power_of_two(amax: Tensor) -> Tensor:
    return torch.exp2(torch.log2(floored(amax).double()).float().ceil())


def in_tiles(x: Tensor, rule: Step) -> tuple[Tensor, Tensor]:
    """The bytes of the E4M3 codes, and of a float32 scale for each 128."""
    tiles = x.float().unflatten(-1, (-1, 128))
    scales = rule(tiles.abs().nan_to_num(0, torch.inf).amax(-1))
    return bytes_of(saturated(tiles, scales, E4M3).flatten(-2)), bytes_of(scales)


@dataclass(frozen=True)
class PackedMla:
    """A writer and a reader of the 656-byte token."""

    scale_as_read: Step = lambda scales: scales

    def __call__(
        self, latent: Tensor, k_rope: Tensor, cache: Tensor, slots: Tensor
    ) -> list[Tensor]:
        real, page_size = slots >= 0, cache.shape[1]
        tokens = torch.cat([*in_tiles(latent, floored), bytes_of(k_rope)], dim=-1)
        cache[page_and_offset(slots[real], page_size)] = tokens[real]
        codes, scales, rope = cache[page_and_offset(slots.clamp(min=0), page_size)].split(
            [512, 16, 128], -1
        )
        scales = self.scale_as_read(scales.view(torch.float32)).repeat_interleave(128, dim=-1)
        return [(codes.view(E4M3).float() * scales).bfloat16(), rope.view(torch.bfloat16)]


@dataclass(frozen=True)
class Indexer:
    """RoPE on the keys, and then a page's codes before its scales."""

    rule: Step = power_of_two

    def __call__(
        self, k: Tensor, cache: Tensor, slots: Tensor, positions: Tensor, cos_sin: Tensor
    ) -> None:
        real, (pages, page_size, _) = slots >= 0, cache.shape
        regions = cache.view(pages, -1).tensor_split([page_size * k.shape[1]], dim=1)
        for region, part in zip(
            regions, in_tiles(turned(k, cos_sin, positions), self.rule), strict=True
        ):
            region.unflatten(1, (page_size, -1))[page_and_offset(slots[real], page_size)] = part[
                real
            ]


@dataclass(frozen=True)
class Nvfp4:
    """HND pages for trtllm-gen, which wants the scales of V swizzled."""

    swizzles: bool = True

    def __call__(self, k: Tensor, v: Tensor, cache: Tensor, slots: Tensor, *scales: Tensor) -> None:
        (_, _, heads, page_size, _), real = cache.shape, slots >= 0
        pages, offsets = page_and_offset(slots[real], page_size)
        for side, (x, scale) in enumerate(zip((k, v), scales, strict=True)):
            codes, block_scales = _nvfp4(x[real], scale)
            data, rest = (
                cache[:, side].flatten(1).tensor_split([heads * page_size * k.shape[2] // 2], 1)
            )
            data.unflatten(1, (heads, page_size, -1))[pages, :, offsets] = codes
            if side and self.swizzles:
                grouped = rest.unflatten(1, (heads, page_size // 4, -1, 4))
                grouped[pages, :, offsets // 4, :, offsets % 4] = block_scales
            else:
                rest.unflatten(1, (heads, page_size, -1))[pages, :, offsets] = block_scales


def _nvfp4(x: Tensor, scale: Tensor) -> tuple[Tensor, Tensor]:
    blocks = x.float().unflatten(-1, (-1, 16))
    scales = (blocks.abs().nan_to_num(0, torch.inf).amax(-1) / (6 * scale)).clamp(max=448).to(E4M3)
    steps = scales.float()[..., None] * scale
    scaled = (blocks * torch.where(steps == 0, 0, 1 / steps)).flatten(-2)
    middles = (_E2M1[1:] + _E2M1[:-1]) / 2
    down, up = (torch.bucketize(scaled.abs(), middles, right=side) for side in (False, True))
    codes = (torch.where(down % 2 == 0, down, up) + 8 * scaled.signbit()).byte()
    return codes[..., 0::2] | codes[..., 1::2] << 4, bytes_of(scales)
