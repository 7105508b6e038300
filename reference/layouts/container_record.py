"""The record of a layout that keeps each block's codes and scales together."""

import math
from dataclasses import dataclass
from functools import cached_property

from bitparity.reference.base.arrays import Shape, round_up
from bitparity.reference.base.errors import InputError
from bitparity.reference.base.evidence import Evidence
from bitparity.reference.formats.table import Format
from bitparity.reference.recipes.record import Recipe


@dataclass(frozen=True)
class Strand:
    """`width` bits, from bit `shift` up, of consecutive elements of a part, from `first` on.

    They start at `bit` of `byte`. `steps` counts through the elements, slowest first: each entry
    gives a number of steps, and how many bits apart they lie. No element crosses a byte.
    """

    byte: int
    steps: tuple[tuple[int, int], ...] = ()
    width: int = 8
    bit: int = 0
    shift: int = 0
    first: int = 0

    @property
    def count(self) -> int:
        return math.prod(count for count, _ in self.steps)


@dataclass(frozen=True)
class Part:
    """One of the arrays in a block."""

    name: str
    format: Format
    strands: tuple[Strand, ...]

    @cached_property
    def count(self) -> int:
        return max(strand.first + strand.count for strand in self.strands)

    @cached_property
    def bits(self) -> int:
        return max(strand.shift + strand.width for strand in self.strands)


@dataclass(frozen=True, kw_only=True)
class Container:
    """Blocks along the last axis, each a fixed number of bytes. The first part is the codes.

    A part is named after the field of `Quantized` that it holds, unless `products` lists it as
    (field, the block's float16 factor, the integer factors of its sub-blocks).
    """

    name: str
    recipe: Recipe
    parts: tuple[Part, ...]
    products: tuple[tuple[str, str, str], ...] = ()
    summary: str
    source: str
    evidence: Evidence

    @property
    def block(self) -> int:
        return self.parts[0].count

    @cached_property
    def block_bytes(self) -> int:
        return sum(part.count * part.bits for part in self.parts) // 8

    @property
    def decode_only(self) -> bool:
        """A product cannot be split into its factors again."""
        return bool(self.products)

    @cached_property
    def by_name(self) -> dict[str, Part]:
        return {part.name: part for part in self.parts}

    def blocks(self, shape: Shape) -> Shape:
        if not shape or shape[-1] % self.block:
            fix = f"pad it to {round_up(shape[-1], self.block)}" if shape else "give it an axis"
            raise InputError(
                f"the codes have shape {shape}, but {self.name} holds only whole blocks of "
                f"{self.block} along the last axis; {fix}."
            )
        return (*shape[:-1], shape[-1] // self.block)

    def part_shape(self, name: str, shape: Shape) -> Shape:
        return (*shape[:-1], self.blocks(shape)[-1] * self.by_name[name].count)

    def buffer_shape(self, shape: Shape) -> Shape:
        return (*shape[:-1], self.blocks(shape)[-1] * self.block_bytes)
