"""Launchers of the layout kernels."""

import math
from collections.abc import Sequence
from functools import cache
from pathlib import Path

import torch

from bitparity.device.declarations import layout_type
from bitparity.device.launching import Argument, blocks_for, launch
from bitparity.device.program import KERNEL_FOLDER, Program
from bitparity.device.tensors import code_dtype, dense, dense_items
from bitparity.reference.errors import InputError
from bitparity.reference.layout_record import Layout
from bitparity.reference.layouts import layout as get_layout

# These get a build of their own. Any other is read at run time, by one build for all.
_TUNED = ("row_major", "column_major", "nibbles", "nibbles_high_first", "scale_128x4", "scale_8x4")
_RUN, _MOST_DIGITS = 32, 16  # kRun and kMostDigits in any_layout.cu


def pack(
    array: torch.Tensor, layout: str | Layout, *, sources: Path = KERNEL_FOLDER
) -> torch.Tensor:
    """`array` in the layout, with zero padding."""
    layout = get_layout(layout)
    array = dense_items("array", array, 1) if layout.bits else dense("array", array)
    buffer = empty_buffer(layout, array.shape, array.dtype, array.device)
    _refuse_lost_codes(array, layout)
    if not is_tuned(layout):
        _move_runs("true", array, buffer, layout, sources)
        return buffer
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
    item_bytes = layout.word_bytes if layout.bits else dense("buffer", buffer).element_size()
    buffer = dense_items("buffer", buffer, item_bytes, math.prod(buffer_shape(layout, shape)))
    dtype = code_dtype(layout.format) if layout.bits else buffer.dtype
    array = torch.empty(tuple(shape), dtype=dtype, device=buffer.device)
    if not is_tuned(layout):
        _move_runs("false", array, buffer, layout, sources)
        return array
    program = _program(layout, buffer.element_size(), sources)
    arguments: list[Argument] = [buffer, array, *(1, *shape)[-2:], array.numel()]
    launch(program, program.entries[1], blocks_for(array.numel()), arguments)
    return array


def buffer_shape(layout: Layout, shape: Sequence[int]) -> tuple[int, ...]:
    return layout.buffer_shape(tuple(shape))


def empty_buffer(
    layout: Layout, shape: Sequence[int], dtype: torch.dtype, device: torch.device
) -> torch.Tensor:
    stored = getattr(torch, layout.word) if layout.bits else dtype
    return torch.empty(buffer_shape(layout, shape), dtype=stored, device=device)


def _refuse_lost_codes(array: torch.Tensor, layout: Layout) -> None:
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


def _move_runs(
    packs: str, array: torch.Tensor, buffer: torch.Tensor, layout: Layout, sources: Path
) -> None:
    shape = tuple(array.shape)
    *outer, line_length = layout.extents(shape)
    experts = math.prod(shape[:-2])
    runs = experts * math.prod(outer) * -(-line_length // _RUN)
    program = Program(sources / "any_layout.cu", ("move_runs<true>", "move_runs<false>"))
    sizes = [array.element_size(), experts, *(1, *shape)[-2:], *layout.padded(shape), line_length]
    table = _description(layout, array.device)
    launch(program, f"move_runs<{packs}>", blocks_for(runs), [array, buffer, table, *sizes])


@cache
def _description(layout: Layout, device: torch.device) -> torch.Tensor:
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


def _program(layout: Layout, item_bytes: int, sources: Path) -> Program:
    parameters = f"<Unsigned<{item_bytes}>, {layout_type(layout)}>"
    return Program(sources / "pack.cu", (f"pack{parameters}", f"unpack_buffer{parameters}"))
