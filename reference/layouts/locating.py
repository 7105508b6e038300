"""Where an element lands in a layout's buffer, and what a byte of that buffer holds."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from bitparity.reference.base.arrays import Shape
from bitparity.reference.base.errors import InputError, one_of, whole_number
from bitparity.reference.layouts.containers import CONTAINERS, Container
from bitparity.reference.layouts.packing import as_shape, places
from bitparity.reference.layouts.record import Layout
from bitparity.reference.layouts.table import layout as get_layout


@dataclass(frozen=True)
class Fragment:
    """`width` bits of `array[index]`, from its bit `shift` up, lie in `byte` from its `bit` up."""

    index: Shape
    byte: int
    bit: int
    width: int
    shift: int = 0
    array: str = "array"


def locate(
    layout: str | Layout,
    shape: Sequence[int],
    index: Sequence[int],
    *,
    itemsize: int | None = None,
    array: str = "codes",
) -> list[Fragment]:
    """Find where element `index` of an array of `shape` lies, as a fragment for each of its bytes.

    `itemsize` is for a layout of whole items, and defaults to that of its usual ones.
    `array` names the part of a container that `index` counts in; `shape` is that of its codes.
    """
    if isinstance(layout, str) and layout in CONTAINERS:
        return _locate_in_block(CONTAINERS[layout], as_shape(shape), array, index)
    layout, shape = get_layout(layout), as_shape(shape)
    return _fragments(layout, shape, _as_index(index, shape), _width(layout, itemsize))


def occupants(
    layout: str | Layout, shape: Sequence[int], byte: int, *, itemsize: int | None = None
) -> list[Fragment]:
    """Find the elements in one byte of a buffer, from its low bits up. Padding gives none."""
    if isinstance(layout, str) and layout in CONTAINERS:
        return _occupants_of_block(CONTAINERS[layout], as_shape(shape), byte)
    layout, shape = get_layout(layout), as_shape(shape)
    width = _width(layout, itemsize)
    unit = layout.word_bytes if layout.bits else width // 8
    size = math.prod(layout.buffer_shape(shape)) * unit
    word, within = divmod(_as_byte(byte, size), unit)
    *outer, fields = layout.extents(shape)
    lines, words = math.prod(outer), layout.words_for(fields)
    expert, word = divmod(word, lines * words)
    line, word = divmod(word, lines)[::-1] if layout.transposed else divmod(word, words)
    start = 8 * (word * unit + within)
    found = []
    for field in range(start // width, min((start + 7) // width + 1, fields)):
        at = _element_at(layout, shape, line * fields + field)
        index = (*map(int, np.unravel_index(expert, shape[:-2])), *at)[-len(shape) :]
        if all(i < n for i, n in zip(index, shape, strict=True)):
            found += [each for each in _fragments(layout, shape, index, width) if each.byte == byte]
    return sorted(found, key=lambda each: each.bit)


def _position_of(layout: Layout, shape: Shape, row: int, column: int) -> int:
    """How many elements of its matrix, padding included, come before this one in `order`."""
    sizes, position = layout.digit_sizes(shape), 0
    for name in layout.memory_order:
        digit = layout.digits[name]
        position = position * sizes[name] + (row, column)[digit.axis] // digit.weight % sizes[name]
    return position


def _element_at(layout: Layout, shape: Shape, position: int) -> tuple[int, int]:
    """The inverse of `_position_of`."""
    sizes, along = layout.digit_sizes(shape), [0, 0]
    for name in reversed(layout.memory_order):
        position, value = divmod(position, sizes[name])
        along[layout.digits[name].axis] += value * layout.digits[name].weight
    return along[0], along[1]


def _as_index(index: Sequence[int], shape: Shape) -> Shape:
    if not isinstance(index, Sequence) or len(index) != len(shape) or 0 in shape:
        raise InputError(f"index is {index!r}; name an element of an array of shape {shape}.")
    return tuple(
        whole_number(f"index[{axis}]", i, 0, size - 1)
        for axis, (i, size) in enumerate(zip(index, shape, strict=True))
    )


def _as_byte(byte: int, size: int) -> int:
    if not size:
        raise InputError(f"byte is {byte!r}, but the buffer is empty; give a shape without a 0.")
    return whole_number("byte", byte, 0, size - 1)


def _width(layout: Layout, itemsize: int | None) -> int:
    if itemsize is None:
        return layout.format.bits
    if layout.bits is not None:
        raise InputError(f"itemsize is {itemsize}, but {layout.name} has bit fields; leave it out.")
    return 8 * whole_number("itemsize", itemsize, 1, 16)


def _fragments(layout: Layout, shape: Shape, index: Shape, width: int) -> list[Fragment]:
    *outer, fields = layout.extents(shape)
    lines, words = math.prod(outer), layout.words_for(fields)
    line, field = divmod(_position_of(layout, shape, *(0, *index)[-2:]), fields)
    expert = int(np.ravel_multi_index(index[:-2], shape[:-2])) if len(shape) > 2 else 0
    unit = layout.word_bytes if layout.bits else width // 8
    start, stop = field * width, (field + 1) * width
    fragments = []
    for in_line in range(start // 8, (stop + 7) // 8):
        word, within = divmod(in_line, unit)
        in_matrix = word * lines + line if layout.transposed else line * words + word
        low, high = max(start, 8 * in_line), min(stop, 8 * in_line + 8)
        bit, shift = (-high % 8, stop - high) if layout.high_first else (low % 8, low - start)
        byte = (expert * lines * words + in_matrix) * unit + within
        fragments.append(Fragment(index, byte, bit, high - low, shift))
    return fragments


def _locate_in_block(
    container: Container, shape: Shape, array: str, index: Sequence[int]
) -> list[Fragment]:
    part = container.by_name[one_of("array", array, container.by_name)]
    part_shape = container.part_shape(array, shape)
    at = _as_index(index, part_shape)
    found = _in_block(container, shape, int(np.ravel_multi_index(at, part_shape)) // part.count)
    return [each for each in found if (each.array, each.index) == (array, at)]


def _occupants_of_block(container: Container, shape: Shape, byte: int) -> list[Fragment]:
    block = _as_byte(byte, math.prod(container.buffer_shape(shape))) // container.block_bytes
    found = (each for each in _in_block(container, shape, block) if each.byte == byte)
    return sorted(found, key=lambda each: each.bit)


def _in_block(container: Container, shape: Shape, block: int) -> Iterator[Fragment]:
    *leading, in_row = map(int, np.unravel_index(block, container.blocks(shape)))
    for part in container.parts:
        for strand in part.strands:
            for number, (byte, bit) in enumerate(zip(*places(strand), strict=True), strand.first):
                index = (*leading, in_row * part.count + number)
                in_buffer = block * container.block_bytes + int(byte)
                yield Fragment(index, in_buffer, int(bit), strand.width, strand.shift, part.name)
