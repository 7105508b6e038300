"""Moving an array into a layout and back, or a whole Quantized into a container's blocks."""

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from bitparity.reference.base.arrays import (
    Array,
    Shape,
    as_array,
    as_integers,
    bits_of,
    chunks,
    round_up,
    row_major,
)
from bitparity.reference.base.counting import counted
from bitparity.reference.base.errors import InputError, flag, whole_number
from bitparity.reference.formats.casts import as_codes, decode
from bitparity.reference.layouts.containers import CONTAINERS, Container, Strand
from bitparity.reference.layouts.record import Layout
from bitparity.reference.layouts.table import layout as get_layout
from bitparity.reference.recipes.quantized import Quantized
from bitparity.reference.recipes.record import Recipe
from bitparity.reference.recipes.table import recipe as get_recipe

_STORED_ALIKE = ("element", "scale_format", "zero_point_format", "block", "tensor_scale")


def pack(array: ArrayLike | Quantized, layout: str | Layout) -> Array:
    """Store `array` in a layout, with zero padding. Each expert (leading axis) is padded alone.

    A layout of bit fields gives its own words and, unless it has an offset, stores negative
    integers in two's complement. Any other keeps the dtype. A container, such as "gguf.q8_0",
    takes a whole Quantized and gives uint8.
    """
    if isinstance(layout, str) and layout in CONTAINERS:
        return _pack_blocks(array, CONTAINERS[layout])
    if isinstance(array, Quantized):
        raise InputError(
            f"array is a Quantized, but {get_layout(layout).name} holds one array; pack its "
            f"codes or its scales."
        )
    layout = get_layout(layout)
    elements = as_array("array", array)
    if elements.dtype.kind in "OUS":
        raise InputError(f"array has dtype {elements.dtype}; pass codes or scales as numbers.")
    shape = elements.shape
    full_rows, full_columns = layout.padded(shape)
    if layout.bits is not None:
        elements = _as_fields(elements, layout, layout.bits)
    experts, (rows, columns) = math.prod(shape[:-2]), (1, *shape)[-2:]
    padded = np.zeros((experts, full_rows, full_columns), elements.dtype)
    padded[:, :rows, :columns] = elements.reshape(experts, rows, columns)
    split = padded.reshape(experts, *layout.digit_sizes(shape).values())
    stored = row_major(split.transpose(_permutation(layout))).reshape(-1)
    if layout.bits is not None:
        stored = _words_from(stored, layout, layout.bits, shape)
    return stored.reshape(layout.buffer_shape(shape))


def unpack(
    buffer: ArrayLike, layout: str | Layout, shape: Sequence[int], *, signed: bool = False
) -> Any:
    """Read an array of `shape` from `buffer`. The buffer may have any shape, and be longer.

    `signed` reads bit fields as two's complement, in a layout that takes codes of either kind.
    A container gives a Quantized whose codes have that shape.
    """
    if isinstance(layout, str) and layout in CONTAINERS:
        parts = read_parts(as_array("buffer", buffer), CONTAINERS[layout], as_shape(shape))
        return quantized_from(parts, CONTAINERS[layout])
    layout = get_layout(layout)
    logical = as_shape(shape)
    padded = unpack_with_padding(as_array("buffer", buffer), layout, logical)
    rows, columns = (1, *logical)[-2:]
    return codes_from(padded[..., :rows, :columns].reshape(logical).copy(), layout, signed)


def convert(
    buffer: ArrayLike,
    source: str | Layout,
    target: str | Layout,
    shape: Sequence[int],
    *,
    add: int = 0,
    transpose: bool = False,
) -> Array:
    """Repack a buffer, which holds codes of `shape`, from the layout `source` to `target`.

    `add` goes between signed and unsigned codes, and `transpose` between [K, N] and [N, K].
    A source that holds either kind is read as signed if `add` is half its range, or if `add`
    is 0 and the target is signed.
    """
    source, target = get_layout(source), get_layout(target)
    add = whole_number("add", add, -255, 255)
    signed = add == 1 << (source.format.bits - 1) if add else bool(target.signed)
    codes = unpack(buffer, source, shape, signed=signed)
    if add:
        codes = as_integers("buffer", codes, -128, 255, "codes").astype(np.int16) + add
    if flag("transpose", transpose):
        codes = np.atleast_2d(codes).swapaxes(-1, -2)
    return pack(codes, target)


def as_shape(shape: Sequence[int]) -> Shape:
    if not isinstance(shape, Sequence):
        raise InputError(f"shape is {shape!r}; give the unpacked shape, such as (rows, columns).")
    return tuple(whole_number("each size in shape", size, 0) for size in shape)


def unpack_with_padding(buffer: Array, layout: Layout, shape: Shape) -> Array:
    """The matrices in `buffer`, each at its padded size. Bit fields are as stored."""
    full = layout.padded(shape, "the unpacked array")
    if layout.bits is None:
        stored = _leading(buffer, math.prod(layout.buffer_shape(shape)), layout, shape)
    else:
        lines, fields = _lines(buffer, layout, shape), layout.extents(shape)[-1]
        period = math.lcm(layout.bits, 8)
        lines = _widened(lines, round_up(lines.shape[1], period // 8))
        stored = _split_fields(lines, layout.bits, layout.high_first)
        stored = stored.reshape(len(lines), lines.shape[1] * 8 // layout.bits)[:, :fields]
    sizes = layout.digit_sizes(shape)
    split = stored.reshape(math.prod(shape[:-2]), *(sizes[name] for name in layout.memory_order))
    return row_major(split.transpose(np.argsort(_permutation(layout)))).reshape(*shape[:-2], *full)


def codes_from(fields: Array, layout: Layout, signed: bool) -> Array:
    """Stored fields as codes. A field that no code gives wraps around."""
    if layout.bits is None:
        return fields
    if layout.offset:
        fields = (fields - np.uint8(layout.offset % 256)) & ((1 << layout.bits) - 1)
    if signed if layout.signed is None else layout.signed:
        spare = 8 - layout.bits
        return np.asarray((fields << spare).view(np.int8) >> spare)
    return fields


def spare_bits(buffer: Array, layout: Layout, shape: Shape) -> Array:
    """For each line, the bits between its last field and the end of its last word."""
    used = layout.extents(shape)[-1] * (layout.bits or 8)
    if not used % (8 * layout.word_bytes):
        return np.zeros((0, 0), np.uint8)
    tails = _lines(buffer, layout, shape)[:, used // 8 :]
    bits = np.unpackbits(tails, axis=1, bitorder="big" if layout.high_first else "little")
    return bits[:, used % 8 :]


def _leading(buffer: Array, needed: int, layout: Layout | Container, shape: Shape) -> Array:
    if buffer.size < needed:
        raise InputError(
            f"buffer has {counted(buffer.size, 'element')}, but shape {shape} takes {needed} in "
            f"{layout.name}; check the shape and the layout."
        )
    return np.ascontiguousarray(buffer.reshape(-1)[:needed])


def _lines(buffer: Array, layout: Layout, shape: Shape) -> Array:
    """The bytes of each line. Words may be given as such, or as their bytes."""
    *outer, fields = layout.extents(shape)
    experts, lines, words = math.prod(shape[:-2]), math.prod(outer), layout.words_for(fields)
    size = layout.word_bytes
    if 1 < buffer.itemsize < size:
        raise InputError(
            f"buffer has dtype {buffer.dtype}, but {layout.name} holds {layout.word} words; "
            "view it as those, or as bytes."
        )
    needed = experts * lines * words * (size if buffer.itemsize == 1 else 1)
    stored = _leading(buffer, needed, layout, shape)
    if stored.itemsize > 1:
        least, most, holder = (0, 255, "bytes") if size == 1 else (-(2**31), 2**32 - 1, "words")
        stored = as_integers("buffer", stored, least, most, holder).astype(f"<u{size}")
    stored = stored.view(f"<u{size}")
    if layout.transposed:
        stored = row_major(stored.reshape(experts, words, lines).swapaxes(1, 2))
    return stored.reshape(-1).view(np.uint8).reshape(experts * lines, words * size)


def _words_from(stored: Array, layout: Layout, bits: int, shape: Shape) -> Array:
    *outer, fields = layout.extents(shape)
    experts, lines, words = math.prod(shape[:-2]), math.prod(outer), layout.words_for(fields)
    filled = round_up(fields, math.lcm(bits, 8 * layout.word_bytes) // bits)
    whole = _widened(stored.reshape(experts * lines, fields), filled)
    stream = _join_fields(whole, bits, layout.high_first).view(layout.word)
    joined = stream.reshape(experts, lines, layout.words_for(filled))[..., :words]
    return row_major(joined.swapaxes(1, 2) if layout.transposed else joined)


def _widened(lines: Array, length: int) -> Array:
    missing = length - lines.shape[1]
    return np.pad(lines, ((0, 0), (0, missing))) if missing else lines


def _permutation(layout: Layout) -> list[int]:
    names = list(layout.digits)
    return [0, *(1 + names.index(name) for name in layout.memory_order)]


def _as_fields(elements: Array, layout: Layout, bits: int) -> Array:
    if layout.signed is None:
        signed = elements.dtype.kind == "i" and elements.size and elements.min() < 0
        least = -(1 << (bits - 1)) if signed else 0
        most = least + (1 << bits) - 1
        holder = f"{'signed ' if signed else ''}{bits}-bit codes"
    else:
        least, most = layout.code_range
        stored_as = f", which stores code {layout.offset:+d}," if layout.offset else ""
        holder = f"the codes of {layout.name}{stored_as}"
    fields = as_integers("array", elements, least, most, holder).astype(np.uint8, copy=False)
    if layout.offset:
        fields = fields + np.uint8(layout.offset % 256)
    return fields & ((1 << bits) - 1)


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


def _split_bytes(stream: Array, bits: int, high_first: bool) -> Array:
    """Each byte is widened to a word with a field in each of its bytes, so no store is strided."""
    count = 8 // bits
    words = np.empty(stream.size, f"<u{count}")
    for part in chunks(stream.size, count):
        wide, spread = stream[part].astype(words.dtype), words[part]
        spread[...] = 0
        for field, _, shift in _overlaps(bits, high_first):
            spread |= _shifted(wide, 8 * field - shift) & ((1 << bits) - 1 << 8 * field)
    return words.view(np.uint8)


def _split_fields(stream: Array, bits: int, high_first: bool) -> Array:
    if 8 % bits == 0:
        return _split_bytes(stream.reshape(-1), bits, high_first)
    period = math.lcm(bits, 8)
    groups = stream.reshape(-1, period // 8)
    fields = np.zeros((len(groups), period // bits), np.uint8)
    for field, byte, shift in _overlaps(bits, high_first):
        fields[:, field] |= _shifted(groups[:, byte], -shift)
    return fields.reshape(-1) & ((1 << bits) - 1)


def _pack_blocks(q: object, container: Container) -> Array:
    if container.decode_only:
        raise InputError(
            f"layout is {container.name!r}, which is decode only: its scales are products, which "
            "cannot be split again. Use unpack()."
        )
    if not isinstance(q, Quantized):
        raise InputError(
            f"array is a {type(q).__name__}, but {container.name} holds codes and scales together; "
            f"pass quantize(x, {container.recipe.name!r})."
        )
    shape = np.shape(q.codes)
    _require_alike(get_recipe(q.recipe), container, len(shape))
    parts = {}
    for part in container.parts:
        given, wanted = getattr(q, part.name), container.part_shape(part.name, shape)
        if given is None or np.shape(given) != wanted:
            found = "is missing" if given is None else f"has shape {np.shape(given)}"
            raise InputError(f"{part.name} {found}; codes of shape {shape} need shape {wanted}.")
        parts[part.name] = as_codes(part.name, given, part.format)
    return write_parts(parts, container)


def write_parts(parts: Mapping[str, Array], container: Container) -> Array:
    shape = parts["codes"].shape
    blocks = np.zeros((math.prod(container.blocks(shape)), container.block_bytes), np.uint8)
    for part in container.parts:
        codes = bits_of(parts[part.name]).reshape(-1, part.count)
        for strand in part.strands:
            fields = codes[:, strand.first :][:, : strand.count] >> strand.shift
            fields = fields.astype(np.uint8) & ((1 << strand.width) - 1)
            byte, bit = places(strand)
            # Elements that start at the same bit never share a byte.
            for start in np.unique(bit):
                blocks[:, byte[bit == start]] |= fields[:, bit == start] << start
    return blocks.reshape(container.buffer_shape(shape))


def read_parts(buffer: Array, container: Container, shape: Shape) -> dict[str, Array]:
    stored = _leading(buffer, math.prod(container.buffer_shape(shape)), container, shape)
    stored = as_integers("buffer", stored, -128, 255, "bytes")
    blocks, parts = stored.astype(np.uint8, copy=False).reshape(-1, container.block_bytes), {}
    for part in container.parts:
        codes = np.zeros((len(blocks), part.count), part.format.code_dtype)
        unsigned = bits_of(codes)
        for strand in part.strands:
            byte, bit = places(strand)
            fields = (blocks[:, byte] >> bit & ((1 << strand.width) - 1)).astype(unsigned.dtype)
            unsigned[:, strand.first : strand.first + strand.count] |= fields << strand.shift
        parts[part.name] = codes.reshape(container.part_shape(part.name, shape))
    return parts


def quantized_from(parts: Mapping[str, Array], container: Container) -> Quantized:
    fields = {
        part.name: parts[part.name].view(np.float16 if part.bits > 8 else part.format.code_dtype)
        for part in container.parts
    }
    for name, of_block, of_sub_blocks in container.products:
        factors = np.repeat(
            decode(parts[of_block], "fp16"), container.by_name[of_sub_blocks].count, axis=-1
        )
        # Eleven bits times eight are exact in float32.
        with np.errstate(invalid="ignore"):
            fields[name] = factors * parts[of_sub_blocks]
    return Quantized(fields["codes"], fields["scales"], container.recipe, fields.get("zero_points"))


def places(strand: Strand) -> tuple[Array, Array]:
    """The byte and the bit at which each element of the strand starts."""
    starts = np.array(8 * strand.byte + strand.bit)
    for count, apart in strand.steps:
        starts = np.add.outer(starts, apart * np.arange(count))
    return starts.reshape(-1) // 8, (starts.reshape(-1) % 8).astype(np.uint8)


def _require_alike(given: Recipe, container: Container, rank: int) -> None:
    """Another recipe will do if the container's reader would give its values."""
    own = container.recipe
    differing = [name for name in _STORED_ALIKE if getattr(given, name) != getattr(own, name)]
    plain = given.decoder == "element * scale" and own.element_type.signed
    if given.decoder != own.decoder and not plain:
        differing.append("decoder")
    if given.axis not in (-1, rank - 1):
        differing.append("axis")
    if differing:
        field = differing[0]
        raise InputError(
            f"array was quantised with {field}={getattr(given, field)!r}, but {container.name} "
            f"holds {field}={getattr(own, field)!r}; quantise with {own.name!r}."
        )
