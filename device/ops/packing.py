"""Launchers of the layout kernels."""

import math
from collections.abc import Sequence
from functools import cache

import torch
from torch import Tensor

from bitparity.device.codegen.declarations import cpp_bool
from bitparity.device.codegen.tiles import Tile, tile_of
from bitparity.device.runtime.launching import Entry, blocks_for, is_large
from bitparity.device.runtime.tensors import code_dtype, dense, dense_items
from bitparity.reference.base.arrays import ceil_div
from bitparity.reference.base.errors import InputError
from bitparity.reference.layouts.record import Layout
from bitparity.reference.layouts.table import layout as get_layout

# These get a build of their own at any size, and others only for a large array.
_TUNED = (
    *("column_major", "nibbles", "scale_128x4", "scale_8x4"),
    *("ft.sm80.int4", "ft.sm80.int8", "marlin.int4", "gptq.int4", "awq.int4"),
    *("stream_6bit", "gptq.int3"),
)
_GROUP = 32  # kGroup in streams.cu
_RUN, _MOST_DIGITS = 32, 16  # kRun and kMostDigits in any_layout.cu


def pack(array: Tensor, layout: str | Layout) -> Tensor:
    """Store `array` in a layout, with zero padding."""
    layout = get_layout(layout)
    array = dense_items("array", array, 1) if layout.bits else dense("array", array)
    buffer = empty_buffer(layout, array.shape, array.dtype, array.device)
    _refuse_lost_codes(array, layout)
    _move(True, array, buffer, layout)
    return buffer


def unpack(buffer: Tensor, layout: str | Layout, shape: Sequence[int]) -> Tensor:
    """Read an array of `shape` from a `buffer` in that layout."""
    layout = get_layout(layout)
    item_bytes = layout.word_bytes if layout.bits else dense("buffer", buffer).element_size()
    buffer = dense_items("buffer", buffer, item_bytes, math.prod(layout.buffer_shape(tuple(shape))))
    dtype = code_dtype(layout.format) if layout.bits else buffer.dtype
    array = torch.empty(tuple(shape), dtype=dtype, device=buffer.device)
    _move(False, array, buffer, layout)
    return array


def empty_buffer(
    layout: Layout, shape: Sequence[int], dtype: torch.dtype, device: torch.device
) -> Tensor:
    stored = getattr(torch, layout.word) if layout.bits else dtype
    return torch.empty(layout.buffer_shape(tuple(shape)), dtype=stored, device=device)


def _refuse_lost_codes(array: Tensor, layout: Layout) -> None:
    """This waits for the device, so only layouts with codes that they cannot store pay for it."""
    least, most = layout.code_range
    if (least, most) != layout.format.code_range and array.numel():
        lowest, highest = map(int, array.view(code_dtype(layout.format)).aminmax())
        if lowest < least or highest > most:
            raise InputError(
                f"array holds {lowest if lowest < least else highest}, but {layout.name} stores "
                f"code {layout.offset:+d}, for codes from {least} to {most}; choose another layout."
            )


def is_tuned(layout: Layout) -> bool:
    return layout.name in _TUNED and layout == get_layout(layout.name)


def _move(packs: bool, array: Tensor, buffer: Tensor, layout: Layout) -> None:
    shape = tuple(array.shape)
    builds = is_tuned(layout) or is_large(array.numel())
    if builds and (tile := tile_of(layout, array.element_size())) and tile.takes(shape):
        _move_tiles(packs, array, buffer, tile)
    elif builds and _is_plain_stream(layout, shape):
        _move_streams(packs, array, buffer, layout)
    else:
        _move_runs(packs, array, buffer, layout)


def _move_tiles(packs: bool, array: Tensor, buffer: Tensor, tile: Tile) -> None:
    shape = tuple(array.shape)
    (rows, columns), (down, across) = (1, *shape)[-2:], tile.counts(shape)
    build = ("unpack_tiles<Chosen>", "pack_tiles<Chosen>")
    Entry("layout/repack.cu", build[packs], build, tile.declaration).launch(
        math.prod(shape[:-2]) * down * across,
        [array, buffer, rows, columns * tile.item_bytes, down, across],
    )


def _is_plain_stream(layout: Layout, shape: tuple[int, ...]) -> bool:
    """Whether whole groups of fields follow each other along the rows, or down the columns."""
    rows, columns = (1, *shape)[-2:]
    if not layout.bits or layout.high_first or layout.padded(shape) != (rows, columns):
        return False
    down, along = (tuple(n for n, d in layout.digits.items() if d.axis == axis) for axis in (0, 1))
    if layout.transposed:
        in_order = layout.dimensions == (along, down) and layout.word_bytes == 4
        return in_order and rows % _GROUP == 0 and columns % 4 == 0
    return layout.memory_order == down + along and layout.extents(shape)[-1] % _GROUP == 0


def _move_streams(packs: bool, array: Tensor, buffer: Tensor, layout: Layout) -> None:
    kernel = "down_columns" if layout.transposed else "along_rows"
    stream = f"Stream<{layout.bits}, {layout.offset}, {cpp_bool(layout.signed)}>"
    build = (f"{kernel}<{stream}, false>", f"{kernel}<{stream}, true>")
    groups = array.numel() // _GROUP
    sizes = [groups, array.shape[-1] // 4] if layout.transposed else [groups]
    blocks = blocks_for(groups, 4 if layout.transposed else 1)
    Entry("layout/streams.cu", build[packs], build).launch(blocks, [array, buffer, *sizes])


def _move_runs(packs: bool, array: Tensor, buffer: Tensor, layout: Layout) -> None:
    shape = tuple(array.shape)
    *outer, line_length = layout.extents(shape)
    experts = math.prod(shape[:-2])
    runs = experts * math.prod(outer) * ceil_div(line_length, _RUN)
    build = ("move_runs<true>", "move_runs<false>")
    sizes = [array.element_size(), experts, *(1, *shape)[-2:], *layout.padded(shape), line_length]
    entry = Entry("layout/any_layout.cu", f"move_runs<{cpp_bool(packs)}>", build)
    entry.launch(blocks_for(runs), [array, buffer, _description(layout, array.device), *sizes])


@cache
def _description(layout: Layout, device: torch.device) -> Tensor:
    """`Description` in any_layout.cu. It is kept, since a graph cannot capture its upload."""
    digits = [layout.digits[name] for name in reversed(layout.memory_order)]
    if len(digits) > _MOST_DIGITS:
        raise InputError(
            f"layout {layout.name!r} has {len(digits)} digits; merge some, to leave {_MOST_DIGITS}."
        )
    table = [layout.bits or 0, layout.high_first, layout.word_bytes, layout.transposed]
    table += [bool(layout.signed), layout.offset, len(digits)]
    table += [field for digit in digits for field in (digit.axis, digit.weight, digit.size or 0)]
    return torch.tensor(table, dtype=torch.int64, device=device)
