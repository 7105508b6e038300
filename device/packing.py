"""Launchers of the layout kernels."""

import math
from collections.abc import Sequence
from pathlib import Path

import torch

from bitparity.device.declarations import layout_type
from bitparity.device.launching import Argument, blocks_for, launch
from bitparity.device.program import KERNEL_FOLDER, Program
from bitparity.device.tensors import dense, dense_items
from bitparity.reference.layout_record import Layout
from bitparity.reference.layouts import layout as get_layout


def pack(
    array: torch.Tensor, layout: str | Layout, *, sources: Path = KERNEL_FOLDER
) -> torch.Tensor:
    """`array` in the layout, with zero padding."""
    layout = get_layout(layout)
    array = _items("array", array, layout)
    buffer = empty_buffer(layout, array.shape, array.dtype, array.device)
    program = _program(layout, array.element_size(), sources)
    arguments: list[Argument] = [array, buffer, *(1, *array.shape)[-2:], buffer.numel()]
    launch(program, program.entries[0], blocks_for(buffer.numel()), arguments)
    return buffer


def unpack(
    buffer: torch.Tensor,
    layout: str | Layout,
    shape: Sequence[int],
    *,
    sources: Path = KERNEL_FOLDER,
) -> torch.Tensor:
    layout = get_layout(layout)
    buffer = _items("buffer", buffer, layout, math.prod(buffer_shape(layout, shape)))
    array = torch.empty(tuple(shape), dtype=buffer.dtype, device=buffer.device)
    program = _program(layout, buffer.element_size(), sources)
    arguments: list[Argument] = [buffer, array, *(1, *shape)[-2:], array.numel()]
    launch(program, program.entries[1], blocks_for(array.numel()), arguments)
    return array


def buffer_shape(layout: Layout, shape: Sequence[int]) -> tuple[int, ...]:
    return layout.buffer_shape(tuple(shape))


def empty_buffer(
    layout: Layout, shape: Sequence[int], dtype: torch.dtype, device: torch.device
) -> torch.Tensor:
    stored = torch.uint8 if layout.bits else dtype
    return torch.empty(buffer_shape(layout, shape), dtype=stored, device=device)


def _items(argument: str, tensor: torch.Tensor, layout: Layout, least: int = 0) -> torch.Tensor:
    item_bytes = 1 if layout.bits else dense(argument, tensor).element_size()
    return dense_items(argument, tensor, item_bytes, least)


def _program(layout: Layout, item_bytes: int, sources: Path) -> Program:
    parameters = f"<Unsigned<{item_bytes}>, {layout_type(layout)}>"
    return Program(sources / "pack.cu", (f"pack{parameters}", f"unpack_buffer{parameters}"))
