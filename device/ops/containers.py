"""Launchers of the kernels for layouts that keep each block's codes and scales together."""

import math
from collections.abc import Sequence
from functools import cache
from pathlib import Path

import torch

from bitparity.device.runtime.launching import Argument, blocks_for, launch
from bitparity.device.runtime.program import KERNEL_FOLDER, Program
from bitparity.device.runtime.tensors import dense, dense_items, stored_dtype
from bitparity.reference.base.errors import InputError
from bitparity.reference.layouts.container_record import Container, Part
from bitparity.reference.layouts.containers import container as get_container

_STEPS = 3  # kSteps in containers.cu
_ENTRIES = _PACK, _UNPACK, _MULTIPLY = ("move_part<true>", "move_part<false>", "multiply_out")


def pack_blocks(
    parts: Sequence[torch.Tensor], layout: str | Container, *, sources: Path = KERNEL_FOLDER
) -> torch.Tensor:
    """`parts` are the unpacked codes, the scales and any zero points."""
    container = get_container(layout)
    if container.decode_only:
        raise InputError(f"layout is {container.name!r}, which is decode only; use unpack_blocks.")
    if len(parts) != len(container.parts):
        raise InputError(f"parts has {len(parts)} tensors; give {', '.join(container.by_name)}.")
    shape = tuple(dense("codes", parts[0]).shape)
    buffer = torch.zeros(container.buffer_shape(shape), dtype=torch.uint8, device=parts[0].device)
    for part, given in zip(container.parts, parts, strict=True):
        count = math.prod(container.part_shape(part.name, shape))
        items = dense_items(part.name, given, part.format.code_dtype.itemsize, count)
        _move(_PACK, items, buffer, part, container, shape, sources)
    return buffer


def unpack_blocks(
    buffer: torch.Tensor,
    layout: str | Container,
    shape: Sequence[int],
    *,
    sources: Path = KERNEL_FOLDER,
) -> tuple[torch.Tensor, ...]:
    """The codes of `shape`, the scales and any zero points."""
    container, shape = get_container(layout), tuple(shape)
    buffer = dense_items("buffer", buffer, 1, math.prod(container.buffer_shape(shape)))
    parts = {}
    for part in container.parts:
        size, dtype = container.part_shape(part.name, shape), stored_dtype(part.format)
        parts[part.name] = torch.zeros(size, dtype=dtype, device=buffer.device)
        _move(_UNPACK, parts[part.name], buffer, part, container, shape, sources)
    for name, of_block, of_sub_blocks in container.products:
        factors = parts.pop(of_block), parts.pop(of_sub_blocks)
        parts[name] = torch.empty(factors[1].shape, dtype=torch.float32, device=buffer.device)
        count, each = parts[name].numel(), container.by_name[of_sub_blocks].count
        launch(
            _program(sources), _MULTIPLY, blocks_for(count), [*factors, parts[name], count, each]
        )
    return tuple(parts.values())


def _program(sources: Path) -> Program:
    return Program(sources / "layout/containers.cu", _ENTRIES)


def _move(
    entry: str,
    items: torch.Tensor,
    buffer: torch.Tensor,
    part: Part,
    container: Container,
    shape: tuple[int, ...],
    sources: Path,
) -> None:
    blocks = math.prod(container.blocks(shape))
    sizes = [len(part.strands), blocks, part.count, items.element_size(), container.block_bytes]
    arguments: list[Argument] = [items, buffer, _strands(part, buffer.device), *sizes]
    launch(_program(sources), entry, blocks_for(blocks), arguments)


@cache
def _strands(part: Part, device: torch.device) -> torch.Tensor:
    """`Strand` in containers.cu. They are kept, since a graph cannot capture their upload."""
    table = []
    for strand in part.strands:
        steps = (*reversed(strand.steps), *[(1, 0)] * (_STEPS - len(strand.steps)))
        start = 8 * strand.byte + strand.bit
        table.append([start, strand.width, strand.shift, strand.first, *sum(steps, ())])
    return torch.tensor(table, dtype=torch.int32, device=device)
