"""The table of containers: GGUF's blocks."""

from dataclasses import replace

from bitparity.reference.base.errors import one_of
from bitparity.reference.base.evidence import Evidence
from bitparity.reference.formats.table import get_format
from bitparity.reference.layouts.container_record import Container, Part, Strand
from bitparity.reference.recipes.record import Recipe
from bitparity.reference.recipes.table import recipe

_SOURCE = "gguf 0.19 gguf/quants.py"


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


def _gguf(name: str, summary: str, *parts: Part) -> Container:
    return Container(
        name=f"gguf.{name}",
        recipe=recipe(f"{name}.gguf"),
        parts=parts,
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
        Container(
            name="gguf.q4_k",
            recipe=_Q4_K,
            parts=(
                _part("codes", "uint4", Strand(16, ((4, 256), (2, 4), (32, 8)), width=4)),
                _half("d", 0),
                _half("dmin", 2),
                _six_bits("sub_scales", 4, 0),
                _six_bits("sub_minima", 8, 1),
            ),
            products=(("scales", "d", "sub_scales"), ("zero_points", "dmin", "sub_minima")),
            summary="256 4-bit codes, with a 6-bit scale and minimum for each 32; decode only",
            source=_SOURCE,
            evidence=Evidence.REAL_CODE,
        ),
        Container(
            name="gguf.q6_k",
            recipe=_Q6_K,
            parts=(
                _part(
                    "codes",
                    "uint8",
                    Strand(0, ((2, 512), (2, 4), (64, 8)), width=4),
                    Strand(128, ((2, 256), (4, 2), (32, 8)), width=2, shift=4),
                ),
                _part("sub_scales", "int8", Strand(192, ((16, 8),))),
                _half("d", 208),
            ),
            products=(("scales", "d", "sub_scales"),),
            summary="256 6-bit codes, with an int8 scale for each 16; decode only",
            source=_SOURCE,
            evidence=Evidence.REAL_CODE,
        ),
    )
}


def container(name: str | Container) -> Container:
    return name if isinstance(name, Container) else CONTAINERS[one_of("layout", name, CONTAINERS)]
