"""Launchers of the elementwise kernels."""

from pathlib import Path

import torch

from bitparity.device.declarations import cpp_bool, format_type
from bitparity.device.launching import blocks_for, launch
from bitparity.device.program import KERNEL_FOLDER, for_each_type
from bitparity.device.tensors import (
    code_dtype,
    dense,
    dense_items,
    per_expert,
    value_type,
)
from bitparity.reference.errors import InputError, one_of, whole_number
from bitparity.reference.formats import ROUNDINGS, Format, get_format

_PIECE = 8
_SCALED_CAST_PIECE, _SCALED_CAST_TURNS = 8, 4


def cast(
    x: torch.Tensor,
    format: object,
    *,
    rounding: str = "nearest_even",
    overflow: str | None = None,
    random_bits: torch.Tensor | None = None,
    random_width: int = 16,
    sources: Path = KERNEL_FOLDER,
) -> torch.Tensor:
    """One code per element. Stochastic rounding takes int32 `random_bits` of x's shape."""
    target = get_format(format)
    x = dense("x", x)
    input_type = "FP64" if x.dtype == torch.float64 else value_type("x", x.dtype)
    if one_of("rounding", rounding, ROUNDINGS) == "stochastic":
        if random_bits is None:
            raise InputError("rounding is 'stochastic'; pass random_bits, one int32 per element.")
        random_bits = dense_items("random_bits", random_bits, 4, x.numel())
    rules = ("saturate",) if target.specials == "none" else ("saturate", "nonfinite")
    saturate = one_of("overflow", overflow or target.default_overflow, rules) == "saturate"
    codes = torch.empty(x.shape, dtype=code_dtype(target), device=x.device)
    template = (
        f"cast<{{}}, {format_type(target)}, Rounding::{rounding}, {cpp_bool(saturate)}, {_PIECE}>"
    )
    program = for_each_type(sources / "cast.cu", template, types=("FP32", "FP16", "BF16", "FP64"))
    arguments = [
        x,
        codes,
        random_bits,
        whole_number("random_width", random_width, 1, 31),
        x.numel(),
    ]
    launch(program, template.format(input_type), blocks_for(x.numel(), _PIECE), arguments)
    return codes


def decode(
    codes: torch.Tensor,
    format: object,
    *,
    out_dtype: torch.dtype = torch.float32,
    sources: Path = KERNEL_FOLDER,
) -> torch.Tensor:
    source = get_format(format)
    codes = dense_items("codes", codes, source.code_dtype.itemsize)
    template = f"decode_codes<{{}}, {format_type(source)}, {_PIECE}>"
    entry = template.format(value_type("out_dtype", out_dtype))
    values = torch.empty(codes.shape, dtype=out_dtype, device=codes.device)
    program = for_each_type(sources / "decode.cu", template)
    launch(program, entry, blocks_for(codes.numel(), _PIECE), [codes, values, codes.numel()])
    return values


def scaled_cast(
    x: torch.Tensor,
    scale: torch.Tensor | float,
    amax: torch.Tensor | float = 0.0,
    *,
    format: object = "e4m3fn",
    sources: Path = KERNEL_FOLDER,
) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """The saturated codes of `x * scale`, the new running amax, and `1 / scale`."""
    x = dense("x", x)
    target = _eight_bit_float(get_format(format))
    piece, turns = _SCALED_CAST_PIECE, _SCALED_CAST_TURNS
    template = f"scaled_cast<{{}}, {format_type(target)}, {piece}, {turns}>"
    entry = template.format(value_type("x", x.dtype))
    codes = torch.empty(x.shape, dtype=torch.uint8, device=x.device)
    new_amax = per_expert("amax", amax, x).reshape(()).clone()
    scale_inv = torch.empty_like(new_amax)
    launch(
        for_each_type(sources / "scaled_cast.cu", template),
        entry,
        max(1, blocks_for(x.numel(), piece * turns)),
        [x, per_expert("scale", scale, x), codes, new_amax, scale_inv, x.numel()],
    )
    return codes, new_amax, scale_inv


def _eight_bit_float(format: Format) -> Format:
    if format.bits != 8 or format.kind != "float":
        raise InputError(f"format is {format.name!r}; use an FP8 format, such as 'e4m3fn'.")
    return format
