"""The record of where a paged KV cache keeps each token."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from fractions import Fraction
from functools import cached_property, lru_cache
from typing import NamedTuple, Self

from bitparity.reference.base.arrays import Shape
from bitparity.reference.base.errors import InputError
from bitparity.reference.base.evidence import Evidence
from bitparity.reference.formats.table import Format, get_format

# The digit "d" covers so many bytes of a head, and "b" so many tokens of a page.
VECTOR_BYTES = 16
TOKEN_GROUP = 4
# The digits of an item's place, most significant first: page, token, head and item.
DIGITS = "PBbHDd"


class Geometry(NamedTuple):
    """For MLA there is one head, and `head_dim` is the width of the latent."""

    pages: int
    page_size: int
    heads: int
    head_dim: int


@dataclass(frozen=True)
class Field:
    """One kind of item, which every head of every token has: codes, or the scales of some.

    `holds` names its format, if that is not the cache's. `width` is its number of values, if that
    is not `head_dim`. Scales name the field that they are `of`, and have one item for each `block`
    of its values, or for all of them.
    """

    name: str
    holds: str | None = None
    width: int | None = None
    of: str | None = None
    block: int | None = None

    @cached_property
    def format(self) -> Format:
        return get_format(self.holds)

    @property
    def item_bytes(self) -> int:
        """Two 4-bit codes make one item, the even one in the low nibble."""
        return max(self.format.bits // 8, 1)

    def count(self, head_dim: int) -> int:
        """Its codes in one head."""
        if self.of:
            return head_dim // self.block if self.block else 1
        return self.width or head_dim

    def items(self, head_dim: int) -> int:
        return self.count(head_dim) * self.format.bits // (8 * self.item_bytes)


@dataclass(frozen=True, init=False)
class Run:
    """For each value of `digits`, slowest first, its members follow one another.

    A member is another run or a field's name. A field whose items no run has counted with "D" has
    them side by side.
    """

    digits: str
    members: tuple["Run | str", ...]

    def __init__(self, digits: str, *members: "Run | str") -> None:
        vars(self).update(digits=digits, members=members)

    def names(self) -> Iterator[str]:
        for member in self.members:
            if isinstance(member, Run):
                yield from member.names()
            else:
                yield member


@dataclass(frozen=True)
class Buffer:
    """One tensor. In `shape`, "x" is the elements in 16 bytes, and "*" whatever is left."""

    name: str
    shape: str
    run: Run


class Place(NamedTuple):
    """An item lies `offset` bytes into `buffer`, plus each of its `DIGITS` times that stride."""

    buffer: str
    offset: int
    sizes: Shape
    strides: Shape


@dataclass(frozen=True, kw_only=True)
class CacheLayout:
    """Only one whose fields all have formats has places: see `holding`."""

    name: str
    fields: tuple[Field, ...]
    buffers: tuple[Buffer, ...]
    # Bytes that belong to a token, and mean nothing.
    unused: tuple[Field, ...] = ()
    # The only `head_dim`, if there is just one.
    head_dim: int | None = None
    summary: str = ""
    source: str = "declared by its user"
    evidence: Evidence = Evidence.DECLARED

    @property
    def fixes_formats(self) -> bool:
        return all(field.holds for field in self.fields)

    def holding(
        self,
        format: object,
        token_scales: bool = False,
        scale_format: str = "fp32",
        block: int | None = None,
    ) -> Self:
        """With codes of `format`. `token_scales` lie in a buffer of their own for each field."""
        fields = tuple(replace(f, holds=f.holds or get_format(format).name) for f in self.fields)
        scaled = fields if token_scales else ()
        scales = tuple(
            Field(f"{f.name}_scales", scale_format, of=f.name, block=block) for f in scaled
        )
        digits = "PBH" if self.has_heads else "PB"
        shape = " ".join(digits + "*" * bool(block))
        buffers = (Buffer(f.name, shape, Run(digits, f.name)) for f in scales)
        return replace(self, fields=fields + scales, buffers=(*self.buffers, *buffers))

    @cached_property
    def values(self) -> tuple[Field, ...]:
        """The fields that are no scales: one for each tensor that a writer is given."""
        return tuple(field for field in self.fields if not field.of)

    def field(self, name: str) -> Field:
        return next(field for field in self.fields + self.unused if field.name == name)

    def scales_of(self, field: Field) -> Field | None:
        return next((each for each in self.fields if each.of == field.name), None)

    def fields_in(self, buffer: Buffer) -> list[Field]:
        return [self.field(name) for name in buffer.run.names()]

    def format_of(self, buffer: Buffer) -> Format:
        """That of its fields if they agree, or else bytes."""
        first, *others = {field.format for field in self.fields_in(buffer)}
        return get_format("uint8") if others or first.bits < 8 else first

    @property
    def has_heads(self) -> bool:
        return "H" in self.buffers[0].shape

    @cached_property
    def multiples(self) -> Geometry:
        """What each size must be a multiple of."""
        digits = {name: text for each in self.buffers for name, text in _digits_over(each.run)}
        widths = [field.block or 1 + (field.format.bits == 4) for field in self.fields]
        widths += [VECTOR_BYTES // f.item_bytes for f in self.fields if "d" in digits[f.name]]
        page_size = TOKEN_GROUP if "b" in "".join(digits.values()) else 1
        return Geometry(1, page_size, 1, self.head_dim or math.lcm(*widths))

    def require(self, geometry: Geometry) -> None:
        for name, size, multiple in zip(Geometry._fields, geometry, self.multiples, strict=True):
            if size % multiple:
                raise InputError(
                    f"{name} is {size}, but {self.name} needs a multiple of {multiple}."
                )
        if self.head_dim not in (None, geometry.head_dim):
            raise InputError(
                f"head_dim is {geometry.head_dim}, but {self.name} holds {self.head_dim}."
            )
        if geometry.heads != 1 and not self.has_heads:
            raise InputError(f"heads is {geometry.heads}, but {self.name} holds one.")

    def places(self, geometry: Geometry) -> dict[str, Place]:
        """By field."""
        return _laid_out(self, geometry)[0]

    @cached_property
    def _element_bytes(self) -> list[int]:
        return [self.format_of(buffer).bits // 8 for buffer in self.buffers]

    def shapes(self, geometry: Geometry) -> dict[str, Shape]:
        """By buffer, in elements of `format_of` it."""
        ones = Geometry(1, self.multiples.page_size, 1, geometry.head_dim)
        shapes = {}
        for buffer, element in zip(self.buffers, self._element_bytes, strict=True):
            named = {"2": 2, "x": VECTOR_BYTES // element}
            least, sizes = (
                named | dict(zip("PBH", each, strict=False)) for each in (ones, geometry)
            )
            axes = buffer.shape.split()
            others = element * math.prod(least[axis] for axis in axes if axis != "*")
            sizes["*"] = _laid_out(self, ones)[1][buffer.name] // others
            shapes[buffer.name] = tuple(sizes[axis] for axis in axes)
        return shapes

    def geometry_of(self, shapes: Mapping[str, Shape]) -> Geometry:
        """The inverse of `shapes`. It refuses buffers that do not belong together."""
        first, step = self.buffers[0], self.multiples.head_dim
        axes, shape = first.shape.split(), tuple(shapes[first.name])
        if len(axes) != len(shape):
            raise InputError(
                f"{first.name} has shape {list(shape)}, but in {self.name} it has {len(axes)} "
                f"dimensions: {self.describe(first)}."
            )
        sizes = dict(zip(axes, shape, strict=True))
        geometry = Geometry(sizes["P"], sizes["B"], sizes.get("H", 1), step)
        if not self.head_dim:
            one, two = (
                self.shapes(geometry._replace(head_dim=n))[first.name][axes.index("*")]
                for n in (step, 2 * step)
            )
            steps = max(1 + (sizes["*"] - one) // (two - one), 0)
            geometry = geometry._replace(head_dim=step * steps)
        self.require(geometry)
        for buffer, (name, due) in zip(self.buffers, self.shapes(geometry).items(), strict=True):
            if tuple(shapes[name]) != due:
                raise InputError(
                    f"{name} has shape {list(shapes[name])}, not {list(due)}; in {self.name} it "
                    f"is {self.describe(buffer)}."
                )
        return geometry

    def describe(self, buffer: Buffer) -> str:
        """Its shape, in words."""
        return f"[{', '.join(self.axis_names(buffer))}]"

    def axis_names(self, buffer: Buffer) -> list[str]:
        step, axes = self.multiples.head_dim, buffer.shape.split()
        one, two = (
            dict(zip(axes, self.shapes(Geometry(1, 1, 1, n))[buffer.name], strict=True))
            for n in (step, 2 * step)
        )
        growth = Fraction(0 if self.head_dim else two.get("*", 0) - one.get("*", 0), step)
        times, per = growth.as_integer_ratio()
        terms = ["head_dim" + f" * {times}" * (times > 1) + f" / {per}" * (per > 1)] * bool(growth)
        terms += [str(rest)] if (rest := one.get("*", 0) - growth * step) else []
        words = {"P": "pages", "B": "page_size", "H": "heads", "*": " + ".join(terms)}
        return [words.get(axis, str(one[axis])) for axis in axes]


def _digits_over(run: Run, outer: str = "") -> Iterator[tuple[str, str]]:
    """Each field's name, with the digits of the runs that it lies in."""
    for member in run.members:
        if isinstance(member, Run):
            yield from _digits_over(member, outer + run.digits)
        else:
            yield member, outer + run.digits


@lru_cache(maxsize=256)
def _laid_out(layout: CacheLayout, geometry: Geometry) -> tuple[dict[str, Place], dict[str, int]]:
    """Each field's place, and the bytes of each buffer."""
    sizes: dict[str, dict[str, int]] = {}
    offsets: dict[str, int] = {}
    strides: dict[str, dict[str, int]] = {}
    for name, digits in (each for buffer in layout.buffers for each in _digits_over(buffer.run)):
        field = layout.field(name)
        group = TOKEN_GROUP if "b" in digits else 1
        vector = VECTOR_BYTES // field.item_bytes if "d" in digits else 1
        counts = (geometry.pages, geometry.page_size // group, group, geometry.heads)
        items = field.items(geometry.head_dim)
        sizes[name] = dict(zip(DIGITS, (*counts, items // vector, vector), strict=True))

    def length(member: Run | str, start: int, outer: str) -> int:
        if isinstance(member, str):
            item = layout.field(member).item_bytes
            offsets[member], strides[member] = start, {"D": item}
            return item * (1 if "D" in outer else sizes[member]["D"])
        step = 0
        for each in member.members:
            step += length(each, start + step, outer + member.digits)
        names = list(member.names())
        for digit in reversed(member.digits):
            for name in names:
                strides[name][digit] = step
            step *= sizes[names[0]][digit]
        return step

    lengths = {buffer.name: length(buffer.run, 0, "") for buffer in layout.buffers}
    places = {
        name: Place(
            buffer.name,
            offsets[name],
            tuple(sizes[name].values()),
            tuple(strides[name].get(digit, 0) for digit in DIGITS),
        )
        for buffer in layout.buffers
        for name in buffer.run.names()
    }
    return places, lengths
