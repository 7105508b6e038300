"""Quantisers and dequantisers, beside torchao or plain torch under torch.compile."""

from collections.abc import Callable, Iterator
from functools import partial

import torch

from bitparity import device
from bitparity.conformance.tools.bench.job import (
    CHECKED_ROWS,
    Arguments,
    Job,
    Peer,
    Workbench,
    compiled,
)

_RECIPES = ("mxfp8_e4m3.floor", "mxfp4.floor", "nvfp4.torchao", "nvfp4.te", "nvfp4.trtllm")
# With the rows and columns that share a scale; None is all of them.
_FLOAT_SCALED = {
    "fp8_1x128.deepgemm": (1, 128),
    "fp8_1x128.vllm": (1, 128),
    "fp8_128x1.deepgemm": (128, 1),
    "fp8_128x128.deepgemm": (128, 128),
    "fp8_row.vllm": (1, None),
    "int8_row.vllm": (1, None),
    "fp8_tensor.te": (None, None),
}
# One for each other path through the kernels.
_WITHOUT_PEERS = (
    *("mxfp6_e2m3.floor", "nvfp4_16x16.te", "nf4.bnb", "q4_0.gguf", "q8_0.gguf"),
    *("int8_asymmetric_row.vllm", "int4.gptq", "int8.ft"),
)
_DEQUANTIZED = (
    *("mxfp8_e4m3.floor", "mxfp4.floor", "nvfp4.torchao"),
    *("fp8_128x128.deepgemm", "fp8_row.vllm", "int4.gptq", "nf4.bnb"),
)


def jobs(bench: Workbench) -> Iterator[Job]:
    for recipe in _RECIPES:
        job = partial(
            Job, contract=f"quantize/{recipe}", arguments=partial(_arguments, bench, recipe)
        )
        in_torchao = recipe.endswith((".floor", ".torchao"))
        yield job(peers=[Peer("torchao, compiled", partial(_torchao, recipe))] * in_torchao)
        yield job(options={"scale_layout": "scale_128x4"})
    for recipe, (rows, columns) in _FLOAT_SCALED.items():
        cell = rows or bench.size, columns or bench.size
        yield Job(
            contract=f"quantize/{recipe}",
            arguments=partial(_arguments, bench, recipe),
            peers=[Peer("torch.compile", compiled(partial(_in_torch, cell, "int8" in recipe)))],
            checked_output=_last_rows if rows == 1 else None,
        )
    yield Job(
        contract="quantize/fp8_row.vllm",
        label="after ReLU",
        arguments=lambda: (bench.gaussian().relu_(),),
        checked_output=_last_rows,
    )
    for recipe in _WITHOUT_PEERS:
        yield Job(contract=f"quantize/{recipe}", arguments=partial(_arguments, bench, recipe))
    for recipe in _DEQUANTIZED:
        peer = Peer("torchao, compiled", partial(_torchao_dequantizer, recipe))
        yield Job(
            contract=f"dequantize/{recipe}",
            options={"out_dtype": "bfloat16"},
            arguments=partial(_quantized, bench, recipe),
            checked=_last_codes_and_their_scales,
            checked_output=_last_rows,
            peers=[peer] * recipe.startswith("mx"),
        )


def _arguments(bench: Workbench, recipe: str) -> Arguments:
    x = bench.gaussian()
    return (x, device.tensor_scale(x, recipe)) if recipe.startswith("nvfp4") else (x,)


def _last_rows(output: torch.Tensor) -> torch.Tensor:
    """Size can decide which kernel runs, so the timed call is judged where rows stand alone."""
    return output[-CHECKED_ROWS:]


def _quantized(bench: Workbench, recipe: str) -> Arguments:
    x, *tensor_scale = _arguments(bench, recipe)
    return *device.quantize(x, recipe, *tensor_scale), *tensor_scale


def _last_codes_and_their_scales(arguments: Arguments) -> Arguments:
    share = len(arguments[0]) / CHECKED_ROWS
    return tuple(a[-round(len(a) / share) :] if a.ndim else a for a in arguments)


def _in_torch(cell: tuple[int, int], to_int8: bool, x: torch.Tensor) -> object:
    cells = x.float().view(len(x) // cell[0], cell[0], -1, cell[1])
    amax = cells.abs().amax(dim=(1, 3), keepdim=True)
    scales = amax.clamp(min=1e-4) / (127 if to_int8 else 448)
    scaled = cells / scales
    return scaled.round().to(torch.int8) if to_int8 else scaled.to(torch.float8_e4m3fn), scales


def _torchao_dequantizer(
    recipe: str, codes: torch.Tensor, scales: torch.Tensor
) -> Callable[[], object]:
    from torchao.prototype.mx_formats.mx_tensor import to_dtype

    dtype = torch.float4_e2m1fn_x2 if recipe.startswith("mxfp4") else torch.float8_e4m3fn
    codes = codes if recipe.startswith("mxfp4") else codes.view(dtype)
    return compiled(lambda codes, scales: to_dtype(codes, scales, dtype, 32, torch.bfloat16))(
        codes, scales.view(torch.float8_e8m0fnu)
    )


def _torchao(recipe: str, *arguments: torch.Tensor) -> Callable[[], object]:
    from torchao.prototype.mx_formats.config import ScaleCalculationMode
    from torchao.prototype.mx_formats.mx_tensor import to_mx
    from torchao.prototype.mx_formats.nvfp4_tensor import nvfp4_quantize

    if recipe == "nvfp4.torchao":
        return compiled(lambda x, scale: nvfp4_quantize(x, 16, scale))(*arguments)
    dtype = torch.float4_e2m1fn_x2 if recipe.startswith("mxfp4") else torch.float8_e4m3fn
    return compiled(lambda x: to_mx(x, dtype, 32, ScaleCalculationMode.FLOOR))(*arguments)
