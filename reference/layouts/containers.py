"""Layouts that keep each block's codes and scales together: their record, and GGUF's."""

import math
from dataclasses import dataclass, replace
from functools import cached_property

from bitparity.reference.base.arrays import Shape, round_up
from bitparity.reference.base.errors import InputError, one_of
from bitparity.reference.base.evidence import Evidence
from bitparity.reference.formats.table import Format, get_format
from bitparity.reference.recipes.record import Recipe
from bitparity.reference.recipes.table import recipe

_SOURCE = "gguf 0.19 gguf/quants.py"

# A field of `Quantized`, the part with the block's float16 factor, and that with its sub-blocks'.
Product = tuple[str, str, str]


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

    A part is named after the field of `Quantized` that it holds, unless it is in `products`.
    """

    name: str
    recipe: Recipe
    parts: tuple[Part, ...]
    products: tuple[Product, ...] = ()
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


def _part(name: str, format: str, *strands: Strand) -> Part:
    return Part(name, get_format(format), strands)


def _half(name: str, byte: int) -> Part:
    return _part(name, "fp16", Strand(byte), Strand(byte + 1, shift=8))


def _split_nibbles(format: str, byte: int) -> Part:
    """The low nibbles hold the first half of the block, not its even elements."""
    return _part("codes", format, Strand(byte, ((2, 4), (16, 8)), width=4))


def _six_bits(name: str, byte: int, nibble: int) -> Part:
    """Four whole values; the next four have a nibble each, and the bits that those leave over."""
    four = ((4, 8),)
    return _part(
        name,
        "uint8",
        Strand(byte, four, width=6),
        Strand(12, four, width=4, bit=4 * nibble, first=4),
        Strand(byte, four, width=2, bit=6, shift=4, first=4),
    )


def _gguf(name: str, summary: str, *parts: Part, products: tuple[Product, ...] = ()) -> Container:
    return Container(
        name=f"gguf.{name}",
        recipe={"q4_k": _Q4_K, "q6_k": _Q6_K}[name] if products else recipe(f"{name}.gguf"),
        parts=parts,
        products=products,
        summary=summary,
        source=_SOURCE,
        evidence=Evidence.REAL_CODE,
    )


# These two say what unpacked blocks decode to. They are not in the table of recipes, since
# GGUF's encoder is a search: their scale rules only span a block's range.
_Q4_K = Recipe(
    name="q4_k.gguf",
    element="uint4",
    scale_format="fp32",
    block=32,
    scale_rule="(highest - lowest) / 15",
    zero_point_rule="-lowest",
    zero_point_format="fp32",
    scaled="(x - lowest) * factor",
    decoder="element * scale - zero_point",
    source=_SOURCE,
    notes=("Only the decoder is GGUF's.",),
)
_Q6_K = replace(
    _Q4_K,
    name="q6_k.gguf",
    element="uint8",
    block=16,
    scale_rule="amax / 31",
    zero_point_rule=None,
    zero_point_format=None,
    scaled="x * factor + 32",
    decoder="(element - 32) * scale",
)

CONTAINERS: dict[str, Container] = {
    entry.name: entry
    for entry in (
        _gguf(
            "q8_0",
            "a float16 scale, then 32 int8 codes",
            _part("codes", "int8", Strand(2, ((32, 8),))),
            _half("scales", 0),
        ),
        _gguf(
            "q4_0",
            "a float16 scale, then codes i and i + 16 to a byte",
            _split_nibbles("uint4", 2),
            _half("scales", 0),
        ),
        _gguf(
            "q4_1",
            "a float16 scale and minimum, then codes i and i + 16 to a byte",
            _split_nibbles("uint4", 4),
            _half("scales", 0),
            _half("zero_points", 2),
        ),
        _gguf(
            "mxfp4",
            "an E8M0 scale, then E2M1 codes i and i + 16 to a byte",
            _split_nibbles("e2m1", 1),
            _part("scales", "e8m0", Strand(0)),
        ),
        _gguf(
            "q4_k",
            "256 4-bit codes, with a 6-bit scale and minimum for each 32; decode only",
            _part("codes", "uint4", Strand(16, ((4, 256), (2, 4), (32, 8)), width=4)),
            _half("d", 0),
            _half("dmin", 2),
            _six_bits("sub_scales", 4, 0),
            _six_bits("sub_minima", 8, 1),
            products=(("scales", "d", "sub_scales"), ("zero_points", "dmin", "sub_minima")),
        ),
        _gguf(
            "q6_k",
            "256 6-bit codes, with an int8 scale for each 16; decode only",
            _part(
                "codes",
                "uint8",
                Strand(0, ((2, 512), (2, 4), (64, 8)), width=4),
                Strand(128, ((2, 256), (4, 2), (32, 8)), width=2, shift=4),
            ),
            _part("sub_scales", "int8", Strand(192, ((16, 8),))),
            _half("d", 208),
            products=(("scales", "d", "sub_scales"),),
        ),
    )
}


def container(name: str | Container) -> Container:
    return name if isinstance(name, Container) else CONTAINERS[one_of("layout", name, CONTAINERS)]
