"""Planning repack.cu for a layout: which thread holds which bits of an element's index.

An item of several bytes counts as that many columns, so that the array is always one of bytes.
"""

import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cache, cached_property
from typing import NamedTuple

from bitparity.device.codegen.declarations import chosen_struct, cpp_bool, digits_type
from bitparity.reference.base.arrays import ceil_div
from bitparity.reference.layouts.record import Digit, Layout

# Sizes, each as its base-2 logarithm.
_LANES, _THREADS, _VECTOR_BYTES, _WORD_BYTES = 5, 8, 4, 2
_LEAST_TILE, _LARGEST_TILE, _MOST_SHARED_BYTES = 14, 16, 15
_RUN_BYTES = 8  # what memory should see in one stretch, on both sides


class Bit(NamedTuple):
    """One bit of the row (axis 0) or column (axis 1) index."""

    axis: int
    place: int


@dataclass(frozen=True)
class Tile:
    """`digits` are the buffer's, the fastest first. The tile has 2**size[0] rows."""

    layout: Layout
    item_bytes: int
    digits: tuple[Digit, ...]
    size: tuple[int, int]

    @property
    def bits(self) -> int:
        return self.layout.bits or 8

    def stretch(self, log_bytes: int) -> list[Bit]:
        """The bits that tell apart the elements in so many consecutive bytes of the buffer."""
        count = log_bytes + _log(8 // self.bits)
        return [bit for digit in self.digits for bit in _bits_of(digit, count)][:count]

    @cached_property
    def in_buffer(self) -> list[Bit]:
        """The tile's bits, the fastest first."""
        every = (bit for digit in self.digits for bit in _bits_of(digit, _LARGEST_TILE))
        return [bit for bit in every if bit.place < self.size[bit.axis]]

    @cached_property
    def vector_shape(self) -> tuple[int, int]:
        return _sides(_span(self.stretch(_VECTOR_BYTES)))

    def takes(self, shape: tuple[int, ...]) -> bool:
        """The buffer must be whole vectors with no spare bits. Padding must not get an offset."""
        rows, columns = padded = self.layout.padded(shape)
        if self.layout.offset and padded != (1, *shape)[-2:]:
            return False
        if self.layout.extents(shape)[-1] * self.bits % (8 * self.layout.word_bytes):
            return False
        return not (rows % self.vector_shape[0] or columns * self.item_bytes % self.vector_shape[1])

    def counts(self, shape: tuple[int, ...]) -> tuple[int, int]:
        """How many tiles go down one padded matrix, and how many across."""
        (rows, columns), (height, width) = self.layout.padded(shape), _sides(self.size)
        return ceil_div(rows, height), ceil_div(columns * self.item_bytes, width)

    @cached_property
    def declaration(self) -> str:
        """`struct Chosen`, as repack.cu reads it."""
        layout, (rows, columns) = self.layout, _sides(self.size)
        padded_to = layout.tile[0], layout.tile[1] * self.item_bytes
        constants = {
            "int rows": rows,
            "int columns": columns,
            "int bits": self.bits,
            "int offset": layout.offset,
            "bool high_first": cpp_bool(layout.high_first),
            "bool is_signed": cpp_bool(layout.signed),
        }
        functions = (
            f"static BITPARITY_INLINE uint32 {name}(uint32 i) {{ return {_linear(images)}; }}"
            for name, images in self._maps().items()
        )
        buffer = f"using Buffer = {digits_type(padded_to, reversed(self.digits))};"
        return chosen_struct([buffer], constants, *functions)

    def _maps(self) -> dict[str, list[int]]:
        """What each function of the struct gives for the arguments 1, 2, 4 and so on."""
        word, vector = self.stretch(_WORD_BYTES), _columns(_VECTOR_BYTES)
        in_array = sorted(self.in_buffer, key=lambda bit: (-bit.axis, bit.place))
        threads = _without(in_array, word + vector)[:_THREADS]
        held = _without(in_array, threads)
        words_held = _without(held, word)
        planes = word[-_WORD_BYTES:] + word[:-_WORD_BYTES] + words_held

        words = _without(self.in_buffer, word)
        in_vector, vectors = words[:2], words[2:]
        slots = _slots(words, vectors[:_LANES], threads[:_LANES])
        maps = {
            "array_slot": [slots[bit] for bit in threads + words_held],
            "buffer_slot": [
                slots[bit] for bit in vectors[:_THREADS] + in_vector + vectors[_THREADS:]
            ],
            "place_in_array": [1 << held.index(bit) for bit in planes],
            "place_in_planes": [1 << planes.index(bit) for bit in held],
        }
        for side, bits in (("array", threads + _without(held, vector)), ("buffer", vectors)):
            for axis, name in enumerate(("row", "column")):
                maps[f"{side}_{name}"] = [(bit.axis == axis) << bit.place for bit in bits]
        return maps


@cache
def tile_of(layout: Layout, item_bytes: int) -> Tile | None:
    """None if the layout is no permutation of bits, or one too wide for a block."""
    bits = layout.bits or 8
    sizes = [bits, *(digit.size or 1 for digit in layout.digits.values())]
    if any(size & (size - 1) for size in sizes):
        return None
    line = [layout.digits[name].size for name in layout.dimensions[-1]]
    if None not in line and math.prod(filter(None, line)) * bits < 8 * layout.word_bytes:
        return None
    tile = Tile(layout, item_bytes, _buffer_digits(layout, item_bytes), (0, 0))
    held = {*tile.stretch(_WORD_BYTES), *_columns(_VECTOR_BYTES)}
    fields_in_byte = _log(8 // bits)
    least = max(_LEAST_TILE, _THREADS + len(held), _THREADS + _VECTOR_BYTES + fields_in_byte)
    largest = min(_LARGEST_TILE, _MOST_SHARED_BYTES + fields_in_byte)
    for run in range(_RUN_BYTES, _VECTOR_BYTES - 1, -1):
        rows, columns = _span(tile.stretch(run) + _columns(run))
        if max(rows + columns, least) <= largest:
            return replace(tile, size=(max(rows, least - columns), columns))
    return None


def _buffer_digits(layout: Layout, item_bytes: int) -> tuple[Digit, ...]:
    """The fastest first. A transposed buffer has its outer dimension right after a word."""
    *outer, line = ([layout.digits[name] for name in reversed(d)] for d in layout.dimensions)
    word: list[Digit] = []
    room = 8 * layout.word_bytes // (layout.bits or 8)
    while layout.transposed and room > 1:
        digit = line.pop(0)
        size = min(digit.size or room, room)
        word.append(replace(digit, size=size))
        line.insert(0, Digit(digit.axis, digit.weight * size, digit.size and digit.size // size))
        line, room = [each for each in line if each.size != 1], room // size
    slower = [digit for dimension in reversed(outer) for digit in dimension]
    digits = word + slower + line if layout.transposed else line + slower
    in_bytes = (replace(d, weight=d.weight * item_bytes) if d.axis else d for d in digits)
    return Digit(1, 1, item_bytes), *in_bytes


def _slots(words: list[Bit], lanes: list[Bit], other_lanes: list[Bit]) -> dict[Bit, int]:
    """Places in shared memory, such that the lanes of either side fall in 32 different banks."""
    slots = {bit: 1 << place for place, bit in enumerate(lanes + _without(words, lanes))}
    for bit, bank in zip(_without(other_lanes, lanes), _without(lanes, other_lanes), strict=True):
        slots[bit] |= slots[bank]
    return slots


def _linear(images: Sequence[int]) -> str:
    """The exclusive or of `images[n]` over the set bits n of `i`, with one term for each shift."""
    masks: dict[int, int] = defaultdict(int)
    for source, image in enumerate(images):
        for target in range(image.bit_length()):
            if image >> target & 1:
                masks[target - source] |= 1 << source
    terms = (f"(i & {mask:#x}) {'>>' if by < 0 else '<<'} {abs(by)}" for by, mask in masks.items())
    return " ^ ".join(terms) or "0"


def _bits_of(digit: Digit, if_leading: int) -> list[Bit]:
    count = if_leading if digit.size is None else _log(digit.size)
    return [Bit(digit.axis, _log(digit.weight) + n) for n in range(count)]


def _columns(count: int) -> list[Bit]:
    return [Bit(1, place) for place in range(count)]


def _without(bits: list[Bit], others: list[Bit]) -> list[Bit]:
    return [bit for bit in bits if bit not in others]


def _span(bits: Iterable[Bit]) -> tuple[int, int]:
    """The size of the smallest tile that has these bits."""
    size = [0, 0]
    for axis, place in bits:
        size[axis] = max(size[axis], place + 1)
    return size[0], size[1]


def _sides(size: tuple[int, int]) -> tuple[int, int]:
    return 1 << size[0], 1 << size[1]


def _log(power_of_two: int) -> int:
    return power_of_two.bit_length() - 1
