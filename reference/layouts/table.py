"""The table of layouts: the plain ones and those of narrow codes, then scales and weights."""

import math
from dataclasses import replace
from functools import partial

from bitparity.reference.base.errors import InputError, one_of, whole_number
from bitparity.reference.base.evidence import Evidence
from bitparity.reference.layouts.containers import CONTAINERS
from bitparity.reference.layouts.record import Layout
from bitparity.reference.layouts.scale_layouts import SCALE_LAYOUTS
from bitparity.reference.layouts.weight_layouts import WEIGHT_LAYOUTS

_COMPRESSED_TENSORS = "compressed-tensors 0.21 pack_to_int32"

_codes = partial(Layout, order="R | C c", role="codes", evidence=Evidence.SOURCE)


def _stream(bits: int) -> Layout:
    count = 8 // math.gcd(bits, 8)
    fp6 = "; AMD Quark's Pack_fp6" if bits == 6 else ""
    return _codes(
        name=f"stream_{bits}bit",
        columns=f"C c:{count}",
        bits=bits,
        summary=f"{bits}-bit codes end to end along each row, low bits first"
        + (": densely packed FP6" if fp6 else ""),
        source=f"NVIDIA/cutlass include/cutlass/subbyte_reference.h{fp6}",
    )


def _compressed_tensors(bits: int) -> Layout:
    return Layout(
        name=f"compressed_tensors.int{bits}",
        order="R | C",
        pads=True,
        bits=bits,
        word="int32",
        signed=True,
        offset=1 << (bits - 1),
        role="codes",
        summary=f"weight_packed: signed [N, K] codes, {bits} bits each, streamed along K",
        source=_COMPRESSED_TENSORS,
        evidence=Evidence.REAL_CODE,
    )


def _compressed_tensors_zeros(bits: int) -> Layout:
    return replace(
        _compressed_tensors(bits),
        name=f"compressed_tensors.int{bits}.zeros",
        order="C | R",
        transposed=True,
        role="zero_points",
        summary=f"weight_zero_point: signed [N, groups] codes, {bits} bits each, streamed along N",
        source=f"{_COMPRESSED_TENSORS} with packed_dim=0",
    )


_CODE_LAYOUTS = (
    _codes(
        name="nibbles",
        columns="C c:2",
        bits=4,
        summary="two 4-bit codes to a byte, the even column in the low nibble",
        source="NVIDIA/TensorRT-LLM cpp/tensorrt_llm/thop/fp4Op.cpp; torchao 0.18 pack_uint4",
        evidence=Evidence.REAL_CODE,
    ),
    _codes(
        name="nibbles_high_first",
        columns="C c:2",
        bits=4,
        high_first=True,
        summary="two 4-bit codes to a byte, the even column in the high nibble",
        source="bitsandbytes-foundation/bitsandbytes csrc/kernels.cu @95f9af3",
    ),
    # The streams of 4 and 8 bits are `nibbles` and `row_major`.
    *map(_stream, (2, 3, 5, 6, 7)),
    _codes(
        name="gpt_oss.blocks",
        columns="C c:32",
        order="R | C | c",
        bits=4,
        summary="the bytes of nibbles, shaped [rows, blocks, 16]; its scales are row_major",
        source="openai/gpt-oss gpt_oss/torch/weights.py",
    ),
    *map(_compressed_tensors, range(2, 9)),
    *map(_compressed_tensors_zeros, (4, 8)),
)


_PLAIN = (
    Layout(
        name="row_major",
        order="R | C",
        summary="one element after another, row by row, with no padding",
        notes=("FP6 codes held one to a byte, in its low six bits, are in this layout.",),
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
)

LAYOUTS: dict[str, Layout] = {
    entry.name: entry for entry in (*_PLAIN, *_CODE_LAYOUTS, *SCALE_LAYOUTS, *WEIGHT_LAYOUTS)
}


def layout(name: str | Layout) -> Layout:
    """Look up a layout by its name."""
    if isinstance(name, Layout):
        return name
    if one_of("layout", name, [*LAYOUTS, *CONTAINERS]) in CONTAINERS:
        raise InputError(
            f"layout is {name!r}, which holds codes and scales together; give it to pack() or "
            "unpack(), and name a layout of one array here."
        )
    return LAYOUTS[name]


def gptq_layouts(bits: int, version: int) -> tuple[Layout, Layout]:
    """Those of `qweight` and of `qzeros`."""
    name = f"gptq.int{one_of('bits', str(bits), ('2', '3', '4', '8'))}"
    return layout(name), layout(f"{name}.zeros_v{whole_number('version', version, 1, 2)}")


def register_layout(entry: Layout) -> Layout:
    """Register a layout under its name, which also creates its `pack` and `unpack` contracts."""
    if entry.name in CONTAINERS or LAYOUTS.setdefault(entry.name, entry) != entry:
        raise InputError(f"another layout is already named {entry.name!r}; choose a new name.")
    return entry
