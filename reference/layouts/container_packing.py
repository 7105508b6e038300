"""Moving a whole Quantized into a container's blocks and back."""

import math
from collections.abc import Mapping

import numpy as np

from bitparity.reference.base.arrays import Array, Shape, as_integers, bits_of
from bitparity.reference.base.errors import InputError
from bitparity.reference.formats.casts import as_codes, decode
from bitparity.reference.layouts.container_record import Container, Strand
from bitparity.reference.recipes.quantized import Quantized
from bitparity.reference.recipes.record import Recipe
from bitparity.reference.recipes.table import recipe as get_recipe

_STORED_ALIKE = ("element", "scale_format", "zero_point_format", "block", "tensor_scale")


def pack_blocks(q: object, container: Container) -> Array:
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


def unpack_blocks(buffer: Array, container: Container, shape: Shape) -> Quantized:
    return quantized_from(read_parts(buffer, container, shape), container)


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
    needed = math.prod(container.buffer_shape(shape))
    if buffer.size < needed:
        raise InputError(
            f"buffer has {buffer.size} elements, but shape {shape} takes {needed} in "
            f"{container.name}; check the shape and the layout."
        )
    stored = as_integers("buffer", buffer.reshape(-1)[:needed], -128, 255, "bytes")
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
