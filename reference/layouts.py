"""The table of layouts."""

from bitparity.reference.errors import InputError, one_of
from bitparity.reference.evidence import Evidence
from bitparity.reference.layout_record import Layout

LAYOUTS: dict[str, Layout] = {
    entry.name: entry
    for entry in (
        Layout(
            name="row_major",
            order="R | C",
            summary="one element after another, row by row, with no padding",
            source="TensorRT-LLM's linear layout; torchao 0.18's unswizzled scales",
            evidence=Evidence.REAL_CODE,
        ),
        Layout(
            name="column_major",
            order="C R",
            summary="one element after another, column by column, with no padding",
            source="NumPy's Fortran order",
            evidence=Evidence.REAL_CODE,
        ),
        Layout(
            name="nibbles",
            columns="C c:2",
            order="R | C c",
            bits=4,
            summary="two 4-bit codes to a byte, the even column in the low nibble",
            source="NVIDIA/TensorRT-LLM cpp/tensorrt_llm/thop/fp4Op.cpp; torchao 0.18 pack_uint4",
            evidence=Evidence.REAL_CODE,
        ),
        Layout(
            name="nibbles_high_first",
            columns="C c:2",
            order="R | C c",
            bits=4,
            high_first=True,
            summary="two 4-bit codes to a byte, the even column in the high nibble",
            source="bitsandbytes-foundation/bitsandbytes csrc/kernels.cu @95f9af3",
            evidence=Evidence.SOURCE,
        ),
        Layout(
            name="scale_128x4",
            rows="R a:4 b:32",
            columns="C c:4",
            order="R C b a c",
            pads=True,
            summary="tiles of 128 rows by 4 columns, with rows 32 apart side by side",
            source="torchao 0.18 to_blocked; TensorRT-LLM block_scale_interleave",
            evidence=Evidence.REAL_CODE,
        ),
        Layout(
            name="scale_8x4",
            rows="R r:8",
            columns="C c:4",
            order="R C r c",
            pads=True,
            summary="row-major tiles of 8 rows by 4 columns",
            source="flashinfer-ai/flashinfer csrc/nv_internal/tensorrt_llm/thop/fp4Op.cpp",
            evidence=Evidence.SOURCE,
        ),
    )
}


def layout(name: str | Layout) -> Layout:
    return name if isinstance(name, Layout) else LAYOUTS[one_of("layout", name, LAYOUTS)]


def register_layout(entry: Layout) -> Layout:
    """Add a layout to the table, which also gives it its contracts."""
    if LAYOUTS.setdefault(entry.name, entry) != entry:
        raise InputError(f"another layout is already named {entry.name!r}; choose a new name.")
    return entry
