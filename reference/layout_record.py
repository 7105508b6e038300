"""The record of where a matrix's elements sit in memory."""

import math
import re
from dataclasses import dataclass
from functools import cached_property

from bitparity.reference.arrays import Shape, round_up
from bitparity.reference.errors import InputError, whole_number
from bitparity.reference.evidence import Evidence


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
    """Splits the row and column indices into digits, and stores those in another order.

    `rows` and `columns` name their digits from most to least significant, such as "R a:4 b:32".
    `order` lists them all from the slowest in memory to the fastest, with "|" between the
    dimensions of the buffer. With `bits`, each element takes that many bits of a stream that
    fills each byte from its low end, or from its high end if `high_first`.
    """

    name: str
    rows: str = "R"
    columns: str = "C"
    order: str
    bits: int | None = None
    high_first: bool = False
    pads: bool = False
    summary: str = ""
    source: str = "declared by its user"
    evidence: Evidence = Evidence.DECLARED

    def __post_init__(self) -> None:
        if sorted(self.memory_order) != sorted(self.digits):
            raise InputError(
                f"order is {self.order!r}; it must name each of {', '.join(self.digits)} once."
            )
        if self.bits is not None:
            fields = math.prod(self.digits[name].size or 1 for name in self.dimensions[-1])
            if fields * whole_number("bits", self.bits, 1, 8) % 8:
                raise InputError(
                    f"bits is {self.bits}, so a tile's {fields} field(s) in the last dimension do "
                    "not fill whole bytes; split off a digit that does, such as columns='C c:8'."
                )

    @cached_property
    def digits(self) -> dict[str, Digit]:
        """By name: the rows' digits and then the columns', most significant first."""
        digits: dict[str, Digit] = {}
        for axis, (field, text) in enumerate((("rows", self.rows), ("columns", self.columns))):
            if not re.fullmatch(r"\w+( \w+:[1-9]\d*)*", text):
                raise InputError(f"{field} is {text!r}; write it like 'R a:4 b:32'.")
            names, _, sizes = zip(*(word.partition(":") for word in text.split()), strict=True)
            for place, name in enumerate(names):
                if name in digits:
                    raise InputError(f"{field} is {text!r}, but {name!r} already names a digit.")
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
    def tile(self) -> tuple[int, int]:
        rows, columns = (digit.weight for digit in self.digits.values() if digit.size is None)
        return rows, columns

    @property
    def keeps_rows(self) -> bool:
        """Whether each row of the matrix is a row of the buffer, so that any rank will do."""
        return self.tile[0] == 1 and self.dimensions[0] == (self.rows,)

    @property
    def rows_lead(self) -> bool:
        """Whether further tiles of rows go after the earlier ones."""
        return self.memory_order[0] == self.rows.split()[0]

    def padded(self, shape: Shape, argument: str = "array") -> tuple[int, int]:
        """The rows and columns that one matrix of an array of `shape` takes up."""
        least_rank = 1 if self.keeps_rows else 2
        if len(shape) < least_rank:
            raise InputError(
                f"{argument} has shape {shape}, but {self.name} needs [rows, columns] or "
                "[experts, rows, columns]; reshape it."
            )
        rows, columns = (1, *shape)[-2:]
        full = round_up(rows, self.tile[0]), round_up(columns, self.tile[1])
        if full != (rows, columns) and not self.pads:
            raise InputError(
                f"{argument} has shape {shape}, but {self.name} holds only whole tiles of "
                f"{self.tile[0]} x {self.tile[1]}; pad it to {full[0]} x {full[1]}."
            )
        return full

    def digit_sizes(self, shape: Shape) -> dict[str, int]:
        full = self.padded(shape)
        return {name: d.size or full[d.axis] // d.weight for name, d in self.digits.items()}

    def buffer_shape(self, shape: Shape) -> Shape:
        """A flat buffer holds its experts end to end; any other keeps their axes."""
        sizes = self.digit_sizes(shape)
        extents = [math.prod(sizes[name] for name in names) for names in self.dimensions]
        if self.bits is not None:
            extents[-1] = extents[-1] * self.bits // 8
        if len(extents) == 1:
            return (math.prod(shape[:-2]) * extents[0],)
        return (*shape[:-2], *extents[len(shape) == 1 :])
