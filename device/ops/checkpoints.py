"""Launchers for stored weights: GGUF's blocks of codes and scales, and GPTQ's checkpoints."""

import math
from collections.abc import Sequence
from functools import cache

import torch
from torch import Tensor

from bitparity.device.ops.packing import unpack
from bitparity.device.runtime.launching import Argument, Entry, blocks_for
from bitparity.device.runtime.tensors import dense, dense_items, stored_dtype
from bitparity.reference.base.arrays import Shape
from bitparity.reference.base.counting import counted
from bitparity.reference.base.errors import InputError
from bitparity.reference.layouts.containers import Container, Part
from bitparity.reference.layouts.containers import container as get_container
from bitparity.reference.layouts.table import gptq_layouts

_FILE, _STEPS = "layout/containers.cu", 3  # its kSteps
_ENTRIES = _PACK, _UNPACK, _MULTIPLY = ("move_part<true>", "move_part<false>", "multiply_out")


def pack_blocks(parts: Sequence[Tensor], layout: str | Container) -> Tensor:
    """`parts` are the unpacked codes, the scales and any zero points."""
    container = get_container(layout)
    if container.decode_only:
        raise InputError(f"layout is {container.name!r}, which is decode only; use unpack_blocks.")
    if len(parts) != len(container.parts):
        raise InputError(
            f"parts has {counted(len(parts), 'tensor')}; give {', '.join(container.by_name)}."
        )
    shape = tuple(dense("codes", parts[0]).shape)
    buffer = torch.zeros(container.buffer_shape(shape), dtype=torch.uint8, device=parts[0].device)
    for part, given in zip(container.parts, parts, strict=True):
        count = math.prod(container.part_shape(part.name, shape))
        items = dense_items(part.name, given, part.format.code_dtype.itemsize, count)
        _move(_PACK, items, buffer, part, container, shape)
    return buffer


def unpack_blocks(
    buffer: Tensor, layout: str | Container, shape: Sequence[int]
) -> tuple[Tensor, ...]:
    """The codes of `shape`, the scales and any zero points."""
    container, shape = get_container(layout), tuple(shape)
    buffer = dense_items("buffer", buffer, 1, math.prod(container.buffer_shape(shape)))
    parts = {}
    for part in container.parts:
        size, dtype = container.part_shape(part.name, shape), stored_dtype(part.format)
        parts[part.name] = torch.zeros(size, dtype=dtype, device=buffer.device)
        _move(_UNPACK, parts[part.name], buffer, part, container, shape)
    for name, of_block, of_sub_blocks in container.products:
        factors = parts.pop(of_block), parts.pop(of_sub_blocks)
        parts[name] = torch.empty(factors[1].shape, dtype=torch.float32, device=buffer.device)
        count, each = parts[name].numel(), container.by_name[of_sub_blocks].count
        entry = Entry(_FILE, _MULTIPLY, _ENTRIES)
        entry.launch(blocks_for(count), [*factors, parts[name], count, each])
    return tuple(parts.values())


def _move(
    kernel: str, items: Tensor, buffer: Tensor, part: Part, container: Container, shape: Shape
) -> None:
    blocks = math.prod(container.blocks(shape))
    sizes = [len(part.strands), blocks, part.count, items.element_size(), container.block_bytes]
    arguments: list[Argument] = [items, buffer, _strands(part, buffer.device), *sizes]
    Entry(_FILE, kernel, _ENTRIES).launch(blocks_for(blocks), arguments)


@cache
def _strands(part: Part, device: torch.device) -> Tensor:
    """`Strand` in containers.cu. They are kept, since a graph cannot capture their upload."""
    table = []
    for strand in part.strands:
        steps = (*reversed(strand.steps), *[(1, 0)] * (_STEPS - len(strand.steps)))
        start = 8 * strand.byte + strand.bit
        table.append([start, strand.width, strand.shift, strand.first, *sum(steps, ())])
    return torch.tensor(table, dtype=torch.int32, device=device)


def dequantize_gptq(
    qweight: Tensor,
    qzeros: Tensor,
    scales: Tensor,
    g_idx: Tensor,
    *,
    bits: int = 4,
    version: int = 1,
) -> Tensor:
    """The float16 [K, N] weights. `g_idx` is int32 [K]."""
    weight_layout, zero_layout = gptq_layouts(bits, version)
    scales = dense("scales", scales)
    shape = weight_layout.unpacked_shape(tuple(dense("qweight", qweight).shape))
    if scales.dtype != torch.float16 or len(shape) != 2 or scales.shape[1:] != shape[1:]:
        raise InputError(
            f"scales is {scales.dtype} {list(scales.shape)}; for weights of shape "
            f"{list(shape)} give float16 [groups, N]."
        )
    codes = unpack(qweight, weight_layout, shape)
    zero_points = unpack(qzeros, zero_layout, scales.shape)
    weights = torch.empty(shape, dtype=torch.float16, device=scales.device)
    g_idx = dense_items("g_idx", g_idx, 4, shape[0])
    arguments: list[Argument] = [codes, zero_points, scales, g_idx, weights, *shape, len(scales)]
    Entry("layout/gptq.cu", "weights_by_group").launch(blocks_for(weights.numel()), arguments)
    return weights
