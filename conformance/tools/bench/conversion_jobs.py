"""Casts, quantisers and layouts, both ways, beside torch, torchao or torch.compile."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor

from bitparity import device
from bitparity.conformance.tools.bench.job import (
    CHECKED_ROWS,
    Arguments,
    Call,
    Job,
    Peer,
    Workbench,
    compiled,
    last_rows_of,
)
from bitparity.reference.layouts.record import Layout
from bitparity.reference.layouts.table import layout as get_layout
from bitparity.reference.recipes.table import RECIPES

_TORCHAO = "torchao, compiled"
_BLOCK_SCALED = ("mxfp8_e4m3.floor", "mxfp4.floor", "nvfp4.torchao", "nvfp4.te", "nvfp4.trtllm")
# With the rows and columns that share a scale; None is all of them.
_FLOAT_SCALED = {
    "fp8_1x128.deepgemm": (1, 128),
    "fp8_1x128.vllm": (1, 128),
    "int8_1x128.vllm": (1, 128),
    "fp8_128x1.deepgemm": (128, 1),
    "fp8_128x128.deepgemm": (128, 128),
    "fp8_row.vllm": (1, None),
    "int8_row.vllm": (1, None),
    "fp8_tensor.te": (None, None),
}
# One for each other path through the kernels.
_OTHER_PATHS = (
    *("mxfp6_e2m3.floor", "nvfp4_16x16.te", "nf4.bnb", "q4_0.gguf", "q8_0.gguf"),
    *("int8_asymmetric_row.vllm", "int4.gptq", "int8.ft"),
)
# The other ones of vLLM, SGLang and TransformerEngine, whose kernels are their peers.
_OF_LIBRARIES = (
    *("fp8_static.vllm", "int8_static.vllm", "fp8_tensor.vllm", "fp8_1x128_ue8m0.vllm"),
    *("fp8_row.sglang", "fp8_1x128.sglang", "fp8_1x128.te", "fp8_128x128.te"),
    *("fp8_1x128.vllm@0.36", "int8_row.vllm_triton", "fp8_e5m2_tensor.te", "fp8_e5m2_1x128.te"),
)
_FOR_DEEPGEMM = {
    "fp8_1x128.sglang@1.0": "deepgemm.mn_major",
    "fp8_1x128_ue8m0.sglang@1.0": "deepgemm.ue8m0",
}
_DEQUANTIZED = (
    *("mxfp8_e4m3.floor", "mxfp4.floor", "nvfp4.torchao"),
    *("fp8_128x128.deepgemm", "fp8_row.vllm", "int4.gptq", "nf4.bnb"),
)
_LAYOUTS = (
    *("scale_128x4", "scale_8x4", "column_major", "nibbles"),
    *("ft.sm80.int4", "ft.sm80.int8", "marlin.int4", "gptq.int4", "awq.int4"),
    *("stream_6bit", "gptq.int3"),
)


def casts(bench: Workbench) -> Iterator[Job]:
    def cast(format: str, dtype: str = "bfloat16", **options: str) -> Job:
        return Job(
            contract=f"cast/{format}",
            options=options,
            label=f"from {dtype}",
            arguments=lambda: (bench.gaussian(dtype=getattr(torch, dtype)),),
        )

    def decode(format: str, dtype: str) -> Job:
        def in_torch(codes: Tensor) -> Call:
            return partial(codes.view(torch.float8_e4m3fn).to, torch.bfloat16)

        return Job(
            contract=f"decode/{format}",
            options={"out_dtype": dtype},
            arguments=lambda: (device.cast(bench.gaussian(), format),),
            # The claims of torch decode to float32 only.
            peers={"torch": in_torch} if (format, dtype) == ("e4m3fn", "bfloat16") else {},
        )

    yield from map(cast, ("e4m3fn", "e5m2", "e4m3fnuz", "e2m1", "e2m3", "int8"))
    yield from (cast(format, "float32") for format in ("e4m3fn", "bf16"))
    yield from (cast("e5m2", rounding=rounding) for rounding in ("toward_zero", "ties_away"))
    for format in ("e4m3fn", "e2m1"):
        yield from (decode(format, dtype) for dtype in ("bfloat16", "float32"))


def quantizers(bench: Workbench) -> Iterator[Job]:
    def job(recipe: str, **fields: Any) -> Job:
        return Job(
            contract=f"quantize/{recipe}", arguments=partial(_values, bench, recipe), **fields
        )

    for recipe in _BLOCK_SCALED:
        in_torchao = recipe.endswith((".floor", ".torchao"))
        yield job(recipe, peers={_TORCHAO: partial(_torchao, recipe)} if in_torchao else {})
        yield job(recipe, options={"scale_layout": "scale_128x4"})
    for recipe, (rows, columns) in _FLOAT_SCALED.items():
        cell = rows or bench.shape[0], columns or bench.shape[1]
        peers = {"torch.compile": compiled(partial(_quantize_in_torch, cell, "int8" in recipe))}
        yield job(recipe, peers=peers, checked_output=last_rows_of if rows == 1 else None)
    yield Job(
        contract="quantize/fp8_row.vllm",
        label="after ReLU",
        arguments=lambda: (bench.gaussian().relu_(),),
        checked_output=last_rows_of,
    )
    yield from map(job, (*_OTHER_PATHS, *_OF_LIBRARIES))
    for recipe, layout in _FOR_DEEPGEMM.items():
        yield job(recipe, options={"scale_layout": layout})


def dequantizers(bench: Workbench) -> Iterator[Job]:
    for recipe in _DEQUANTIZED:
        peer = partial(_torchao_dequantizer, recipe)
        yield Job(
            contract=f"dequantize/{recipe}",
            options={"out_dtype": "bfloat16"},
            arguments=partial(_quantized, bench, recipe),
            checked=_last_codes_and_their_scales,
            checked_output=last_rows_of,
            peers={_TORCHAO: peer} if recipe.startswith("mx") else {},
        )


def layouts(bench: Workbench) -> Iterator[Job]:
    for layout in map(get_layout, _LAYOUTS):
        peers: dict[str, Peer] = {}
        if 8 % (layout.bits or 8) == 0:
            peers["torch.compile"] = partial(_pack_in_torch, layout)
        if layout.name == "scale_128x4":
            peers["torchao, Triton"] = _torchao_interleave
        yield Job(
            contract=f"pack/{layout.name}", arguments=partial(_array, bench, layout), peers=peers
        )
        yield Job(
            contract=f"unpack/{layout.name}",
            arguments=partial(_buffer, bench, layout),
            checked=partial(_as_fewer_rows, layout),
        )


def _values(bench: Workbench, recipe: str) -> Arguments:
    x = bench.gaussian()
    return (x, device.tensor_scale(x, recipe)) if RECIPES[recipe].tensor_scale else (x,)


def _quantized(bench: Workbench, recipe: str) -> Arguments:
    x, *tensor_scale = _values(bench, recipe)
    return *device.quantize(x, recipe, *tensor_scale), *tensor_scale


def _last_codes_and_their_scales(arguments: Arguments) -> Arguments:
    share = len(arguments[0]) / CHECKED_ROWS
    return tuple(a[-round(len(a) / share) :] if a.ndim else a for a in arguments)


def _quantize_in_torch(cell: tuple[int, int], to_int8: bool, x: Tensor) -> object:
    cells = x.float().view(len(x) // cell[0], cell[0], -1, cell[1])
    amax = cells.abs().amax(dim=(1, 3), keepdim=True)
    scales = amax.clamp(min=1e-4) / (127 if to_int8 else 448)
    scaled = cells / scales
    return scaled.round().to(torch.int8) if to_int8 else scaled.to(torch.float8_e4m3fn), scales


def _torchao_dequantizer(recipe: str, codes: Tensor, scales: Tensor) -> Call:
    from torchao.prototype.mx_formats.mx_tensor import to_dtype

    dtype = torch.float4_e2m1fn_x2 if recipe.startswith("mxfp4") else torch.float8_e4m3fn
    codes = codes if recipe.startswith("mxfp4") else codes.view(dtype)
    return compiled(lambda codes, scales: to_dtype(codes, scales, dtype, 32, torch.bfloat16))(
        codes, scales.view(torch.float8_e8m0fnu)
    )


def _torchao(recipe: str, *arguments: Tensor) -> Call:
    from torchao.prototype.mx_formats.config import ScaleCalculationMode
    from torchao.prototype.mx_formats.mx_tensor import to_mx
    from torchao.prototype.mx_formats.nvfp4_tensor import nvfp4_quantize

    if recipe == "nvfp4.torchao":
        return compiled(lambda x, scale: nvfp4_quantize(x, 16, scale))(*arguments)
    dtype = torch.float4_e2m1fn_x2 if recipe.startswith("mxfp4") else torch.float8_e4m3fn
    return compiled(lambda x: to_mx(x, dtype, 32, ScaleCalculationMode.FLOOR))(*arguments)


def _array(bench: Workbench, layout: Layout) -> Arguments:
    least, most = layout.code_range
    dtype = torch.int8 if least < 0 else torch.uint8
    shape = bench.size, bench.size
    return (torch.randint(least, most + 1, shape, dtype=dtype, device=bench.target.device),)


def _buffer(bench: Workbench, layout: Layout) -> Arguments:
    (array,) = _array(bench, layout)
    return device.pack(array, layout), tuple(array.shape)


def _as_fewer_rows(layout: Layout, arguments: Arguments) -> Arguments:
    """The start of the buffer, read as that of a lower matrix."""
    buffer, (rows, columns) = arguments
    shape = CHECKED_ROWS, columns
    start = buffer.reshape(-1)[: buffer.numel() // rows * CHECKED_ROWS]
    return start.view(layout.buffer_shape(shape)), shape


def _pack_in_torch(layout: Layout, array: Tensor) -> Call:
    shape, bits, offset = tuple(array.shape), layout.bits or 8, layout.offset
    sizes, stored = layout.digit_sizes(shape), layout.buffer_shape(shape)
    split, order = list(sizes.values()), [list(sizes).index(name) for name in layout.memory_order]
    word, in_word = getattr(torch, layout.word), 8 * layout.word_bytes // bits
    transposed = layout.transposed

    def pack(array: Tensor) -> Tensor:
        fields = (array + offset).to(word).view(split).permute(order).reshape(-1, in_word)
        words = fields[:, 0]
        for place in range(1, in_word):
            words = words | fields[:, place] << bits * place
        return (words.reshape(stored[::-1]).T if transposed else words).contiguous()

    return compiled(pack)(array)


def _torchao_interleave(array: Tensor) -> Call:
    from torchao.prototype.mx_formats.kernels import triton_mx_block_rearrange

    return partial(triton_mx_block_rearrange, array)
