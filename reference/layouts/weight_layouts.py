"""Layouts of weight-only GEMMs. Codes are [K, N]; scales and zero points are [groups, N]."""

import math
from dataclasses import replace
from functools import partial

from bitparity.reference.base.evidence import Evidence
from bitparity.reference.layouts.record import Layout

_FT = "NVIDIA/FasterTransformer cutlass_kernels/cutlass_preprocessors.cc @df4a753"
_TRTLLM = "NVIDIA/TensorRT-LLM cutlass_kernels/cutlass_preprocessors.cpp @70bb5d5"
_GPTQ = "AutoGPTQ/AutoGPTQ auto_gptq/nn_modules/qlinear/qlinear_cuda.py @9f7d370"
_GPTQ_V2 = "ModelCloud/GPTQModel gptqmodel/utils/model.py @f4c327a"
_MARLIN = "IST-DASLab/marlin marlin/__init__.py @2f6d7c1"
_VLLM_MARLIN = "vllm-project/vllm quantization/utils/marlin_utils_test.py @00c457b"
_MARLIN_ZEROS = "ModelCloud/GPTQModel gptqmodel/utils/marlin.py"

_PERMUTE = "permute the rows, so that a thread's elements of an MMA tile are adjacent"
_TRANSPOSE = "transpose to [N, K]"
_INTERLEAVE = "interleave columns, 64 rows at a time, to fill 128 bytes"
_BIAS = "make the codes unsigned, and put each word's even elements before its odd ones"

# Unsigned codes in int32 words.
_words = partial(Layout, word="int32", signed=False, role="weights", evidence=Evidence.REAL_CODE)
_halves = partial(Layout, item="fp16", role="scales", source=_MARLIN)


def _preprocessed(last: Layout, orders: dict[str, str]) -> Layout:
    """`last` with its steps. `orders` gives the digits after each step before the bias."""
    earlier = [replace(last, order=order, offset=0, summary=step) for step, order in orders.items()]
    steps = enumerate([*earlier, replace(last, summary=_BIAS)], 1)
    return replace(
        last, steps=tuple(replace(step, name=f"{last.name} step {n}") for n, step in steps)
    )


def _mixed_gemm(bits: int) -> tuple[Layout, ...]:
    """`preprocess_weights_for_mixed_gemm`. A word's elements are the digits `a` and `e`."""
    pairs = 16 // bits
    sm70 = Layout(
        name=f"ft.sm70.int{bits}",
        columns=f"C a:{pairs} e:2",
        order="R C e a",
        bits=bits,
        signed=True,
        offset=1 << (bits - 1),
        role="weights",
        summary="FasterTransformer for Volta: row-major, each word interleaved",
        source=_FT,
        evidence=Evidence.REAL_CODE,
    )
    sm80 = replace(
        sm70,
        name=f"ft.sm80.int{bits}",
        rows=f"R m:{8 // pairs} a:{pairs} b:4 e:2",
        columns=f"C i:{pairs}",
        order="C R i m b e a",
        multiple=(64, 64),
        summary="FasterTransformer and TensorRT-LLM for sm75 to sm89: interleaved columns",
        notes=("TensorRT-LLM uses it from sm120 on too, and for experts on sm90.",),
    )
    sm90 = replace(
        sm70,
        name=f"trtllm.sm90.int{bits}",
        rows=f"R a:{pairs} b:4 e:2",
        columns="C",
        order="C R b e a",
        multiple=(256 // bits, 256 // bits),
        summary="TensorRT-LLM for Hopper: as for sm80, without interleaving columns",
        source=_TRTLLM,
        evidence=Evidence.SOURCE,
    )
    return (
        _preprocessed(sm70, {}),
        _preprocessed(
            sm80,
            {_PERMUTE: "R m b a e C i", _TRANSPOSE: "C i R m b a e", _INTERLEAVE: "C R i m b a e"},
        ),
        _preprocessed(sm90, {_PERMUTE: "R b a e C", _TRANSPOSE: "C R b a e"}),
    )


def _gptq(bits: int) -> tuple[Layout, ...]:
    whole_words = 32 // math.gcd(bits, 32)
    weights = _words(
        name=f"gptq.int{bits}",
        bits=bits,
        order="C | R r",
        rows=f"R r:{whole_words}",
        transposed=True,
        summary=f"qweight: {bits}-bit codes streamed down each column",
        notes=("Rows keep their order under act-order; g_idx gives each row's group.",),
        source=_GPTQ,
    )
    v2 = _words(
        name=f"gptq.int{bits}.zeros_v2",
        bits=bits,
        order="R | C c",
        columns=f"C c:{whole_words}",
        role="zero_points",
        summary=f"qzeros of gptq_v2: {bits}-bit codes streamed along each row",
        source=_GPTQ_V2,
        evidence=Evidence.SOURCE,
    )
    v1 = replace(
        v2,
        name=f"gptq.int{bits}.zeros_v1",
        offset=-1,
        summary="qzeros of the first format: as v2, less one, so it cannot hold 0",
        notes=(
            "Given a 0, AutoGPTQ's packer fills the rest of the word with ones.",
            f"Readers disagree on a field of all ones: {1 << bits} or 0. unpack gives 0.",
        ),
        source=_GPTQ,
        evidence=Evidence.REAL_CODE,
    )
    return weights, v1, v2


def _marlin(bits: int) -> tuple[Layout, ...]:
    weights = _words(
        name=f"marlin.int{bits}",
        bits=bits,
        order="R | C l q w e v h" if bits == 4 else "R | C l q w v e h",
        rows="R h:2 q:4 e:2",
        columns="C w:4 v:2 l:8",
        summary="tiles of 16 x 64 in the order of the MMA lanes",
        notes=(
            "The original kernel also needs multiples of 128 x 256.",
            "Under act-order, the rows are sorted by g_idx first.",
        ),
        source=_MARLIN if bits == 4 else _VLLM_MARLIN,
        evidence=Evidence.REAL_CODE if bits == 4 else Evidence.HARDWARE,
    )
    zeros = _words(
        name=f"marlin.int{bits}.zeros",
        bits=bits,
        order="R | C b w e a",
        columns=f"C w:{bits // 4} a:{16 // bits} e:2 b:8",
        role="zero_points",
        summary="the column order of marlin.scales, then each word's even elements first",
        source=_MARLIN_ZEROS,
        evidence=Evidence.HARDWARE if bits == 4 else Evidence.SOURCE,
    )
    return weights, zeros


def _tinygemm(inner_k_tiles: int) -> Layout:
    return _words(
        name=f"tinygemm.int4.k{inner_k_tiles}",
        bits=4,
        order="C | R | l q | j e h",
        rows=f"R j:{inner_k_tiles // 2} h:4 q:4 e:2",
        columns="C l:8",
        pads="columns",
        summary=f"torch's int4 weights on CUDA, with innerKTiles = {inner_k_tiles}",
        notes=("torch's packer is given the transposed codes, [N, K], in nibbles_high_first.",),
        source="pytorch/pytorch aten/src/ATen/native/cuda/int4mm.cu @1088f0d",
    )


WEIGHT_LAYOUTS = (
    *_mixed_gemm(4),
    *_mixed_gemm(8),
    *(entry for bits in (2, 3, 4, 8) for entry in _gptq(bits)),
    _words(
        name="awq.int4",
        bits=4,
        order="R | C e a",
        columns="C a:4 e:2",
        summary="qweight and qzeros: eight columns to a word, the even ones first",
        source="casper-hansen/AutoAWQ awq/utils/packing_utils.py @88e4c76",
    ),
    *_marlin(4),
    *_marlin(8),
    _halves(
        name="marlin.scales",
        columns="C a:8 b:8",
        order="R | C b a",
        summary="scales of groups: each 64 columns transposed as 8 x 8",
        evidence=Evidence.REAL_CODE,
    ),
    _halves(
        name="marlin.channel_scales",
        columns="C a:4 b:4 e:2",
        order="R | C b a e",
        summary="one scale per column: the pairs of each 32 columns transposed as 4 x 4",
        evidence=Evidence.SOURCE,
    ),
    *map(_tinygemm, (2, 4, 8)),
)
