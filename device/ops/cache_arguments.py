"""Checking what a cache's launchers are given, and laying it out as places.cuh reads it."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from bitparity.device.runtime.launching import inverse_of
from bitparity.device.runtime.tensors import dense, per_expert
from bitparity.reference.base.arrays import ceil_div
from bitparity.reference.base.counting import counted
from bitparity.reference.base.errors import InputError
from bitparity.reference.caches.record import Buffer, Field
from bitparity.reference.caches.schemes import Scheme


class Place(NamedTuple):
    """As in places.cuh."""

    base: int
    page: int
    group: int
    token: int
    head: int
    vector: int
    item: int
    group_bits: int
    vector_bits: int
    is_dense: bool


class Share(NamedTuple):
    """A thread takes `piece` values of so many heads and tokens. The rest is as in `Part`."""

    piece: int
    lanes: int
    heads: int = 1
    tokens: int = 1
    token_bits: int = 0


def struct(words: Sequence[int]) -> np.void:
    """A kernel's argument whose members all have 64 bits."""
    return np.void(np.array(words, np.uint64).tobytes())


def named(argument: str, given: Any, names: Sequence[str]) -> dict[str, Any]:
    listed = list(given) if isinstance(given, tuple | list) else [given]
    if len(listed) != len(names):
        wanted = f"({', '.join(names)})" if names else "none"
        raise InputError(
            f"{argument} has {counted(len(listed), 'item')}; this cache takes {wanted}."
        )
    return dict(zip(names, listed, strict=True))


def indices(argument: str, tensor: Tensor, tokens: int | None = None) -> Tensor:
    tensor = dense(argument, tensor)
    if tensor.dtype not in (torch.int32, torch.int64):
        raise InputError(f"{argument} has dtype {tensor.dtype}; use int64 or int32.")
    if tensor.ndim != 1 or tokens not in (None, len(tensor)):
        wanted = "one" if tokens is None else f"[{tokens}]: one"
        raise InputError(
            f"{argument} has shape {list(tensor.shape)}; give {wanted} for each token."
        )
    return tensor.long()


def can_check(tensor: Tensor) -> bool:
    """Checking indices waits for the GPU, so a graph leaves them to the kernel's own guard."""
    return not (tensor.is_cuda and torch.cuda.is_current_stream_capturing())


def refuse_any(argument: str, tensor: Tensor, is_wrong: Tensor, why: str) -> None:
    if is_wrong.any():
        at = int(is_wrong.nonzero()[0])
        raise InputError(f"{argument}[{at}] is {int(tensor[at])}, but {why}.")


class PagedCache:
    """A cache's tensors. One whose pages are not each contiguous is worked on in a copy."""

    def __init__(self, scheme: Scheme, caches: Any, given_scales: Any) -> None:
        self.scheme, self.layout = scheme, scheme.layout
        self.given = named("caches", caches, [buffer.name for buffer in self.layout.buffers])
        self.tensors = {b.name: self._usable(b, self.given[b.name]) for b in self.layout.buffers}
        self.geometry = self.layout.geometry_of({n: t.shape for n, t in self.tensors.items()})
        self.slots = self.geometry.pages * self.geometry.page_size
        self.given_scales = {
            name: self._scales(name, scale)
            for name, scale in named("given_scales", given_scales, scheme.given_scales).items()
        }

    def _usable(self, buffer: Buffer, tensor: Tensor) -> Tensor:
        format = self.layout.format_of(buffer)
        if not isinstance(tensor, Tensor):
            raise InputError(f"{buffer.name} is a {type(tensor).__name__}; pass a torch tensor.")
        dtypes = {str(format.dtype), "uint8" if format.bits == 8 else str(format.dtype)}
        if str(tensor.dtype).removeprefix("torch.") not in dtypes:
            raise InputError(
                f"{buffer.name} has dtype {tensor.dtype}, but this cache holds {format.dtype}; "
                "give its format."
            )
        # Engines keep keys and values in one tensor, and pass a view of each.
        has_whole_pages = buffer.shape[0] == "P" and tensor.ndim and tensor[:1].is_contiguous()
        if has_whole_pages and (tensor.data_ptr() | tensor.stride(0) * tensor.itemsize) % 16 == 0:
            return tensor
        return dense(buffer.name, tensor)

    def _scales(self, name: str, scale: Tensor | float) -> Tensor:
        count = self.geometry.heads if self.scheme.per_head else 1
        if (size := math.prod(np.shape(scale))) != count:
            each = "one for each head" if self.scheme.per_head else "or pass scales='head'"
            raise InputError(f"{name} has {counted(size, 'element')}; give {count}, {each}.")
        return per_expert(name, scale, next(iter(self.tensors.values())), (count,))

    def require_slots(self, slots: Tensor) -> None:
        pages, page_size, *_ = self.geometry
        why = (
            f"the cache has {counted(pages, 'page')} of {page_size}, so its last slot is "
            f"{self.slots - 1}"
        )
        refuse_any("slots", slots, slots >= self.slots, why)

    def copy_back(self) -> None:
        for name, tensor in self.tensors.items():
            if tensor.data_ptr() != self.given[name].data_ptr():
                self.given[name].copy_(tensor)

    def shape_of(self, field: Field, tokens: int) -> tuple[int, ...]:
        heads = (self.geometry.heads,) if self.layout.has_heads else ()
        return (tokens, *heads, field.count(self.geometry.head_dim))

    @property
    def pages(self) -> np.void:
        size = self.geometry.page_size
        return struct([self.slots, size, inverse_of(size)])

    def part(self, field: Field, values: Tensor, share: Share) -> tuple[np.void, int]:
        """`Part`, and the number of its threads."""
        width, head_step = values.shape[-1], self.geometry.heads // share.heads
        lanes, side_by_side = share.lanes, 1 << share.token_bits
        batches = ceil_div(len(values), share.tokens * side_by_side)
        threads = batches * head_step * lanes * side_by_side
        scale, scales = self.scheme.given_scale(field), self.layout.scales_of(field)
        words = [
            *(values.data_ptr(), values.stride(0), width, width % share.piece == 0),
            *(share.token_bits, lanes, head_step, threads),
            *(inverse_of(lanes), inverse_of(head_step)),
            *(self.given_scales[scale].data_ptr() if scale else 0, self.scheme.per_head),
            *self.place(field, share.piece),
            *(self.place(scales) if scales else [0] * len(Place._fields)),
        ]
        return struct(words), threads

    def place(self, field: Field, piece: int = 0) -> Place:
        """For threads that each move so many values."""
        place = self.layout.places(self.geometry)[field.name]
        tensor, (*_, group_size, _, _, vector_size) = self.tensors[place.buffer], place.sizes
        page, group, token, head, vector, item = place.strides
        if not tensor.is_contiguous():
            page = tensor.stride(0) * tensor.itemsize
        base, run = tensor.data_ptr() + place.offset, piece * field.format.bits // 8
        is_split = vector_size > 1
        is_adjacent = run <= vector_size * item if is_split else vector == field.item_bytes
        starts = math.gcd(base, page, group, token, head, vector * is_split)
        in_pieces = piece > 0 and field.count(self.geometry.head_dim) % piece == 0
        is_dense = in_pieces and is_adjacent and starts % min(run, 16) == 0
        group_bits, vector_bits = (size.bit_length() - 1 for size in (group_size, vector_size))
        strides = page, group, token, head, vector, item
        return Place(base, *strides, group_bits, vector_bits, is_dense)
