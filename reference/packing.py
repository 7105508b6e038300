"""Moving an array into a layout and back."""

import math
from collections.abc import Iterator, Sequence

import numpy as np
from numpy.typing import ArrayLike

from bitparity.reference.arrays import Array, Shape, as_array, as_integers
from bitparity.reference.errors import InputError, whole_number
from bitparity.reference.layout_record import Layout
from bitparity.reference.layouts import layout as get_layout


def pack(array: ArrayLike, layout: str | Layout) -> Array:
    """`array` in the layout, with zero padding. Each expert (leading axis) is padded alone.

    A layout of bit fields gives uint8 and stores negative integers in two's complement.
    Any other keeps the dtype.
    """
    layout = get_layout(layout)
    elements = as_array("array", array)
    if elements.dtype.kind in "OUS":
        raise InputError(f"array has dtype {elements.dtype}; pass codes or scales as numbers.")
    shape = elements.shape
    full_rows, full_columns = layout.padded(shape)
    if layout.bits is not None:
        elements = _as_fields(elements, layout.bits)
    experts, (rows, columns) = math.prod(shape[:-2]), (1, *shape)[-2:]
    padded = np.zeros((experts, full_rows, full_columns), elements.dtype)
    padded[:, :rows, :columns] = elements.reshape(experts, rows, columns)
    split = padded.reshape(experts, *layout.digit_sizes(shape).values())
    stored = split.transpose(_permutation(layout)).reshape(-1)
    if layout.bits is not None:
        stored = _join_fields(stored, layout.bits, layout.high_first)
    return stored.reshape(layout.buffer_shape(shape))


def unpack(
    buffer: ArrayLike, layout: str | Layout, shape: Sequence[int], *, signed: bool = False
) -> Array:
    """The array of `shape` that `buffer` holds. The buffer may have any shape, and be longer.

    `signed` reads bit fields as two's complement.
    """
    layout = get_layout(layout)
    if not isinstance(shape, Sequence):
        raise InputError(f"shape is {shape!r}; give the unpacked shape, such as (rows, columns).")
    logical = tuple(whole_number("each size in shape", size, 0) for size in shape)
    padded = unpack_with_padding(as_array("buffer", buffer), layout, logical)
    rows, columns = (1, *logical)[-2:]
    elements = padded[..., :rows, :columns].reshape(logical).copy()
    if signed and layout.bits is not None:
        spare = 8 - layout.bits
        return np.asarray((elements << spare).view(np.int8) >> spare)
    return elements


def unpack_with_padding(buffer: Array, layout: Layout, shape: Shape) -> Array:
    """The matrices in `buffer`, each at its padded size."""
    full = layout.padded(shape, "the unpacked array")
    needed = math.prod(layout.buffer_shape(shape))
    if buffer.size < needed:
        raise InputError(
            f"buffer has {buffer.size} elements, but shape {shape} takes {needed} in "
            f"{layout.name}; check the shape and the layout."
        )
    stored = buffer.reshape(-1)[:needed]
    if layout.bits is not None:
        if stored.itemsize > 1:
            stored = as_integers("buffer", stored, 0, 255, "bytes").astype(np.uint8)
        stored = _split_fields(stored.view(np.uint8), layout.bits, layout.high_first)
    sizes = layout.digit_sizes(shape)
    split = stored.reshape(math.prod(shape[:-2]), *(sizes[name] for name in layout.memory_order))
    return split.transpose(np.argsort(_permutation(layout))).reshape(*shape[:-2], *full)


def _permutation(layout: Layout) -> list[int]:
    names = list(layout.digits)
    return [0, *(1 + names.index(name) for name in layout.memory_order)]


def _as_fields(elements: Array, bits: int) -> Array:
    signed = elements.dtype.kind == "i" and elements.size and elements.min() < 0
    least = -(1 << (bits - 1)) if signed else 0
    holder = f"{'signed ' if signed else ''}{bits}-bit codes"
    checked = as_integers("array", elements, least, least + (1 << bits) - 1, holder)
    return checked.astype(np.uint8, copy=False) & ((1 << bits) - 1)


def _overlaps(bits: int, high_first: bool) -> Iterator[tuple[int, int, int]]:
    """(field, byte, left shift from field to byte) for each pair that shares bits in one period."""
    for field in range(math.lcm(bits, 8) // bits):
        start = field * bits
        for byte in range(start // 8, (start + bits - 1) // 8 + 1):
            offset = start - 8 * byte
            yield field, byte, 8 - bits - offset if high_first else offset


def _shifted(values: Array, left: int) -> Array:
    return values << left if left >= 0 else values >> -left


def _join_fields(fields: Array, bits: int, high_first: bool) -> Array:
    period = math.lcm(bits, 8)
    groups = fields.reshape(-1, period // bits)
    stream = np.zeros((len(groups), period // 8), np.uint8)
    for field, byte, shift in _overlaps(bits, high_first):
        stream[:, byte] |= _shifted(groups[:, field], shift)
    return stream.reshape(-1)


def _split_fields(stream: Array, bits: int, high_first: bool) -> Array:
    period = math.lcm(bits, 8)
    groups = stream.reshape(-1, period // 8)
    fields = np.zeros((len(groups), period // bits), np.uint8)
    for field, byte, shift in _overlaps(bits, high_first):
        fields[:, field] |= _shifted(groups[:, byte], -shift)
    return fields.reshape(-1) & ((1 << bits) - 1)
