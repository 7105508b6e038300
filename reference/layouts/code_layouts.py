"""Layouts of narrow codes, packed along each row."""

import math

from bitparity.reference.base.evidence import Evidence
from bitparity.reference.layouts.record import Layout

_COMPRESSED_TENSORS = "compressed-tensors 0.21 pack_to_int32"


def _stream(bits: int) -> Layout:
    count = 8 // math.gcd(bits, 8)
    fp6 = "; AMD Quark's Pack_fp6" if bits == 6 else ""
    return Layout(
        name=f"stream_{bits}bit",
        columns=f"C c:{count}",
        order="R | C c",
        bits=bits,
        role="codes",
        summary=f"{bits}-bit codes end to end along each row, low bits first"
        + (": densely packed FP6" if fp6 else ""),
        source=f"NVIDIA/cutlass include/cutlass/subbyte_reference.h{fp6}",
        evidence=Evidence.SOURCE,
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
    return Layout(
        name=f"compressed_tensors.int{bits}.zeros",
        order="C | R",
        pads=True,
        bits=bits,
        word="int32",
        transposed=True,
        signed=True,
        offset=1 << (bits - 1),
        role="zero_points",
        summary=f"weight_zero_point: signed [N, groups] codes, {bits} bits each, streamed along N",
        source=f"{_COMPRESSED_TENSORS} with packed_dim=0",
        evidence=Evidence.REAL_CODE,
    )


CODE_LAYOUTS = (
    Layout(
        name="nibbles",
        columns="C c:2",
        order="R | C c",
        bits=4,
        role="codes",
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
        role="codes",
        summary="two 4-bit codes to a byte, the even column in the high nibble",
        source="bitsandbytes-foundation/bitsandbytes csrc/kernels.cu @95f9af3",
        evidence=Evidence.SOURCE,
    ),
    # The streams of 4 and 8 bits are `nibbles` and `row_major`.
    *map(_stream, (2, 3, 5, 6, 7)),
    Layout(
        name="gpt_oss.blocks",
        columns="C c:32",
        order="R | C | c",
        bits=4,
        role="codes",
        summary="the bytes of nibbles, shaped [rows, blocks, 16]; its scales are row_major",
        source="openai/gpt-oss gpt_oss/torch/weights.py",
        evidence=Evidence.SOURCE,
    ),
    *map(_compressed_tensors, range(2, 9)),
    *map(_compressed_tensors_zeros, (4, 8)),
)
