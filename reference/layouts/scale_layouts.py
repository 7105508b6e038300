"""Layouts of block scales. Each takes the row-major matrix that `quantize` gives."""

from functools import partial

from bitparity.reference.base.evidence import Evidence
from bitparity.reference.layouts.record import Layout

_DEEPGEMM = "deepseek-ai/DeepGEMM tests/test_layout.py @54e2261"
_BEHIND_A_VIEW = "This is the memory behind the strided view that DeepGEMM returns"
_TE = "NVIDIA/TransformerEngine transformer_engine/pytorch/tensor/{}_tensor.py @d0067d0"
_FLASHINFER = "flashinfer-ai/flashinfer flashinfer/utils.py @fb28d72"

_scales = partial(Layout, role="scales", pads=True, evidence=Evidence.SOURCE)


def _shuffled(block: int) -> tuple[Layout, Layout]:
    """trtllm-gen's shuffleMatrixA, and the scales that go with it."""
    digits = f"i:8 j:{block // 8}"
    when = f"For an epilogue_tile_m that is {'a' if block == 32 else 'no'} multiple of 128."
    rows = Layout(
        name=f"trtllm_gen.rows{block}",
        rows=f"R {digits}",
        order="R j i | C",
        role="weights",
        summary=(
            f"whole rows of bytes, each {block} in the order 0, {block // 8}, "
            f"{block // 4}, ..., 1, ..."
        ),
        notes=(when, "It takes [N, K] weights; pack 4-bit codes into nibbles first."),
        source=_FLASHINFER,
        evidence=Evidence.REAL_CODE,
    )
    scales = _scales(
        name=f"trtllm_gen.scales{block}",
        rows=f"R a:4 b:{32 // block} {digits}",
        columns="C c:4",
        order="R C b j i a c",
        pads="columns",
        summary=f"the row shuffle of {rows.name}, then scale_128x4",
        notes=(when,),
        source=_FLASHINFER,
        evidence=Evidence.HARDWARE,
    )
    return rows, scales


def _te(name: str, order: str, multiple: tuple[int, int], summary: str) -> Layout:
    source = _TE.format("nvfp4" if name == "transposed" else "mxfp8")
    return _scales(
        name=f"te.{name}",
        order=order,
        multiple=multiple,
        summary=f"{summary}, padded",
        source=source,
    )


SCALE_LAYOUTS = (
    _scales(
        name="scale_128x4",
        rows="R a:4 b:32",
        columns="C c:4",
        order="R C b a c",
        summary="tiles of 128 rows by 4 columns, with rows 32 apart side by side",
        source="torchao 0.18 to_blocked; TensorRT-LLM block_scale_interleave",
        evidence=Evidence.REAL_CODE,
    ),
    _scales(
        name="scale_8x4",
        rows="R r:8",
        columns="C c:4",
        order="R C r c",
        summary="row-major tiles of 8 rows by 4 columns",
        source="flashinfer-ai/flashinfer csrc/nv_internal/tensorrt_llm/thop/fp4Op.cpp",
    ),
    _scales(
        name="scale_cdna4",
        rows="R a:2 b:16",
        columns="C c:2 d:4",
        order="R C d b c a",
        pads=False,
        summary="AMD CDNA4's tiles of 32 output channels by 8 blocks",
        notes=("Triton takes and returns the transposed view of the matrix.",),
        source=(
            "triton-lang/triton "
            "triton_kernels/tensor_details/layout_details/cdna4_scale.py @02cca62"
        ),
    ),
    _scales(
        name="deepgemm.mn_major",
        order="C | R",
        multiple=(4, 1),
        item="fp32",
        summary="float32 scales column by column, each column aligned to 16 bytes",
        notes=(
            f"{_BEHIND_A_VIEW}; it leaves the padding unwritten.",
            "TransformerEngine stores its rowwise 1x128 and columnwise 128x128 scales this way.",
        ),
        source=_DEEPGEMM,
        evidence=Evidence.HARDWARE,
    ),
    _scales(
        name="deepgemm.ue8m0",
        columns="C c:4",
        order="C | R c",
        multiple=(4, 1),
        bits=8,
        word="int32",
        summary="four E8M0 scales of a row to an int32, and the words MN-major",
        notes=(f"{_BEHIND_A_VIEW}.",),
        source=_DEEPGEMM,
        evidence=Evidence.HARDWARE,
    ),
    _te("rowwise", "R | C", (128, 4), "MXFP8 and NVFP4 scales of blocks along rows: row-major"),
    _te("columnwise", "R | C", (4, 128), "MXFP8 scales of blocks along columns: row-major"),
    _te("transposed", "C | R", (4, 128), "NVFP4 scales of blocks along columns: transposed"),
    _scales(
        name="te.blockwise",
        order="R | C",
        multiple=(1, 4),
        item="fp32",
        summary="float32 scales of 128x128 and 128x1 blocks: row-major, padded",
        source=_TE.format("float8_blockwise"),
        evidence=Evidence.HARDWARE,
    ),
    *_shuffled(16),
    *_shuffled(32),
)
