"""The record of where a matrix's elements sit in memory."""

import math
import re
from dataclasses import dataclass, field
from functools import cached_property, lru_cache
from typing import Literal

from bitparity.reference.base.arrays import Shape, ceil_div, round_up
from bitparity.reference.base.counting import counted
from bitparity.reference.base.errors import InputError, flag, one_of, whole_number
from bitparity.reference.base.evidence import Evidence
from bitparity.reference.formats.table import Format, get_format

ROLES = ("any", "codes", "scales", "weights", "zero_points")

_WORD_BYTES = {"uint8": 1, "int32": 4}


@dataclass(frozen=True)
class Digit:
    """The part `index // weight % size` of a row (axis 0) or column (axis 1) index.

    The leading digit of each axis has no size: it runs as far as the matrix does.
    """

    axis: int
    weight: int
    size: int | None


@dataclass(frozen=True, kw_only=True)
class Layout:
    """Says where each element of a matrix lies in memory.

    It splits the row and column indices into digits, and stores those in another order.

    `rows` and `columns` name their digits from most to least significant, such as "R a:4 b:32".
    `order` lists them all from the slowest in memory to the fastest, with "|" between the
    dimensions of the buffer. With `bits`, the last dimension is a *line*: a stream of fields
    that fills each little-endian `word` from its low end, or from its high end if `high_first`.
    docs/layouts.md describes each field.
    """

    name: str
    rows: str = "R"
    columns: str = "C"
    order: str
    multiple: tuple[int, int] = (1, 1)
    pads: bool | Literal["rows", "columns"] = False

    bits: int | None = None
    high_first: bool = False
    word: str = "uint8"
    transposed: bool = False
    signed: bool | None = None
    offset: int = 0

    role: str = "any"
    item: str | None = None
    steps: tuple["Layout", ...] = field(default=(), hash=False)
    summary: str = ""
    notes: tuple[str, ...] = field(default=(), hash=False)
    source: str = "declared by its user"
    evidence: Evidence = Evidence.DECLARED

    def __post_init__(self) -> None:
        for name in ("name", "rows", "columns", "order"):
            if not isinstance(getattr(self, name), str):
                raise InputError(f"{name} is {getattr(self, name)!r}; give it as text.")
        flag("high_first", self.high_first)
        flag("transposed", self.transposed)
        if self.signed is not None:
            flag("signed", self.signed)
        if sorted(self.memory_order) != sorted(self.digits):
            raise InputError(
                f"order is {self.order!r}; it must name each of {', '.join(self.digits)} once."
            )
        if not isinstance(self.multiple, tuple) or len(self.multiple) != 2:
            raise InputError(f"multiple is {self.multiple!r}; give a tuple (rows, columns).")
        for size in self.multiple:
            whole_number("each size in multiple", size, 1)
        if self.pads not in (True, False, "rows", "columns"):
            raise InputError(f"pads is {self.pads!r}; give True, False, 'rows' or 'columns'.")
        one_of("role", self.role, ROLES)
        one_of("word", self.word, _WORD_BYTES)
        if self.bits is not None:
            self._check_fields(whole_number("bits", self.bits, 1, 8))
        elif self.word != "uint8" or self.transposed or self.offset or self.signed is not None:
            raise InputError("bits is None, but word, transposed, signed and offset need it set.")
        elif self.high_first:
            raise InputError("bits is None, but high_first orders bit fields; leave it out.")
        elif self.item is not None:
            one_of("item", self.item, ("fp32", "fp16", "bf16"))

    def _check_fields(self, bits: int) -> None:
        fields = math.prod(
            digit.size or self.tile[digit.axis] // digit.weight
            for digit in map(self.digits.__getitem__, self.dimensions[-1])
        )
        if fields * bits % (8 * self.word_bytes) and not self.pads:
            raise InputError(
                f"bits is {bits}, so a tile's last dimension, of {counted(fields, 'field')}, does "
                f"not fill whole {'bytes' if self.word_bytes == 1 else 'words'}; split off a "
                "digit that does, such as columns='C c:8'."
            )
        if self.high_first and self.word_bytes > 1:
            raise InputError(f"word is {self.word!r}, but high_first needs 'uint8'.")
        if self.transposed and len(self.dimensions) != 2:
            raise InputError(f"order is {self.order!r}, but transposed needs two dimensions.")
        if self.offset and self.signed is None:
            raise InputError(f"offset is {self.offset}; say whether the codes are signed too.")
        if self.item is not None:
            raise InputError(f"item is {self.item!r}, but bit fields hold codes; leave it out.")
        whole_number("offset", self.offset, -1, 1 << (bits - 1))

    @cached_property
    def digits(self) -> dict[str, Digit]:
        """By name: the rows' digits and then the columns', most significant first."""
        digits: dict[str, Digit] = {}
        for axis, (argument, text) in enumerate((("rows", self.rows), ("columns", self.columns))):
            if not re.fullmatch(r"\w+( \w+:[1-9]\d*)*", text):
                raise InputError(f"{argument} is {text!r}; write it like 'R a:4 b:32'.")
            names, _, sizes = zip(*(word.partition(":") for word in text.split()), strict=True)
            for place, name in enumerate(names):
                if name in digits:
                    raise InputError(f"{argument} is {text!r}, but {name!r} already names a digit.")
                weight = math.prod(map(int, sizes[place + 1 :]))
                digits[name] = Digit(axis, weight, int(sizes[place]) if place else None)
        return digits

    @cached_property
    def dimensions(self) -> tuple[tuple[str, ...], ...]:
        """The digits of each dimension of the buffer."""
        return tuple(tuple(part.split()) for part in self.order.split("|"))

    @cached_property
    def memory_order(self) -> tuple[str, ...]:
        return sum(self.dimensions, ())

    @cached_property
    def period(self) -> tuple[int, int]:
        """The rows and columns after which the pattern repeats."""
        rows, columns = (digit.weight for digit in self.digits.values() if digit.size is None)
        return rows, columns

    @cached_property
    def tile(self) -> tuple[int, int]:
        """A stored matrix is a whole number of these."""
        rows, columns = map(math.lcm, self.period, self.multiple)
        return rows, columns

    @cached_property
    def shape_multiple(self) -> tuple[int, int]:
        """What the rows and columns of a matrix must be multiples of, before any padding."""
        rows, columns = self.tile
        return (
            1 if self.pads in (True, "rows") else rows,
            1 if self.pads in (True, "columns") else columns,
        )

    @property
    def word_bytes(self) -> int:
        return _WORD_BYTES[self.word]

    @cached_property
    def format(self) -> Format:
        """What the layout's own contracts move."""
        if self.item is not None:
            return get_format(self.item)
        bits, signed = self.bits or 8, bool(self.signed)
        name = f"{'' if signed else 'u'}int{bits}"
        return Format(name=name, bits=bits, kind="integer", signed=signed, source="")

    @property
    def code_range(self) -> tuple[int, int]:
        """The codes of `format` that a field can hold once the offset is added."""
        least, most = self.format.code_range
        if not self.offset:
            return least, most
        return max(least, -self.offset), min(most, (1 << self.format.bits) - 1 - self.offset)

    def holds(self, format: Format) -> bool:
        if self.signed is not None and format.kind != "integer":
            return False
        return self.bits in (None, format.bits) and self.signed in (None, format.code_range[0] < 0)

    @cached_property
    def keeps_rows(self) -> bool:
        """Whether each row of the matrix is a row of the buffer, so that any rank will do."""
        return self.tile[0] == 1 and self.dimensions[0] == (self.rows,) and not self.transposed

    @property
    def rows_lead(self) -> bool:
        """Whether further tiles of rows go after the earlier ones."""
        return self.dimensions[self.transposed][0] == self.rows.split()[0]

    def padded(self, shape: Shape, argument: str = "array") -> tuple[int, int]:
        """The rows and columns that one matrix of an array of `shape` takes up."""
        least_rank = 1 if self.keeps_rows else 2
        if len(shape) < least_rank:
            raise InputError(
                f"{argument} has shape {shape}, but {self.name} needs [rows, columns] or "
                "[experts, rows, columns]; reshape it."
            )
        rows, columns = (1, *shape)[-2:]
        height, width = self.shape_multiple
        wanted = round_up(rows, height), round_up(columns, width)
        if wanted != (rows, columns):
            raise InputError(
                f"{argument} has shape {shape}, but {self.name} holds only whole tiles of "
                f"{height} x {width}; pad it to {wanted[0]} x {wanted[1]}."
            )
        return round_up(rows, self.tile[0]), round_up(columns, self.tile[1])

    def digit_sizes(self, shape: Shape) -> dict[str, int]:
        return dict(_measured(self, shape)[0])

    def extents(self, shape: Shape) -> list[int]:
        """The number of elements along each of `dimensions`, for one matrix."""
        return list(_measured(self, shape)[1])

    def words_for(self, fields: int) -> int:
        """The length in the buffer of a line of so many elements."""
        return fields if self.bits is None else ceil_div(fields * self.bits, 8 * self.word_bytes)

    def buffer_shape(self, shape: Shape) -> Shape:
        """A flat buffer holds its experts end to end; any other keeps their axes."""
        *outer, fields = self.extents(shape)
        extents = [*outer, self.words_for(fields)]
        if not outer:
            return (math.prod(shape[:-2]) * extents[0],)
        if self.transposed:
            extents.reverse()
        return (*shape[:-2], *extents[len(shape) == 1 :])

    def view_of(self, shape: Shape) -> tuple[Shape, Shape] | None:
        """The shape and strides, in words, of a view that shows the buffer as [rows, columns].

        None if no view can, or if the buffer itself is that view.
        """
        per_word = 1 if self.bits is None else 8 * self.word_bytes // self.bits
        packs_along_rows = per_word == 1 or self.memory_order[-1] == list(self.digits)[-1]
        if self.period != (1, per_word) or not packs_along_rows or self.transposed:
            return None
        if len(shape) < 2 or (self.rows_lead and self.tile == self.period):
            return None
        rows, columns = self.padded(shape)
        words, experts = columns // per_word, shape[:-2]
        strides = (words, 1) if self.rows_lead else (1, rows)
        across = [rows * words * math.prod(experts[axis + 1 :]) for axis in range(len(experts))]
        return (*shape[:-1], ceil_div(shape[-1], per_word)), (*across, *strides)

    def unpacked_shape(self, buffer_shape: Shape) -> Shape:
        """The inverse of `buffer_shape`, for a layout whose buffers tell it."""
        rank = len(self.dimensions)
        extents = list(buffer_shape[-rank:][:: -1 if self.transposed else 1])
        sizes = {}
        if len(extents) == rank and not self.pads:
            if self.bits is not None:
                extents[-1] = extents[-1] * 8 * self.word_bytes // self.bits
            for names, extent in zip(self.dimensions, extents, strict=True):
                digits = [self.digits[name] for name in names]
                leading = [digit for digit in digits if digit.size is None]
                if len(leading) == 1:
                    inner = math.prod(digit.size or 1 for digit in digits)
                    sizes[leading[0].axis] = extent // inner * leading[0].weight
        if len(sizes) < 2:
            raise InputError(
                f"a buffer of shape {buffer_shape} in {self.name} does not tell the shape of its "
                "matrix; unpack it first, giving that shape."
            )
        return (*buffer_shape[:-rank], sizes[0], sizes[1])


@lru_cache(maxsize=1024)
def _measured(layout: Layout, shape: Shape) -> tuple[dict[str, int], list[int]]:
    """The sizes of the digits and of the dimensions, which one call asks for many times."""
    full = layout.padded(shape)
    sizes = {name: d.size or full[d.axis] // d.weight for name, d in layout.digits.items()}
    return sizes, [math.prod(sizes[name] for name in names) for names in layout.dimensions]
