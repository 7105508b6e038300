"""Launchers of Graphcore's casts under a power of two."""

from pathlib import Path

import torch

from bitparity.device.codegen.declarations import format_type
from bitparity.device.runtime.launching import Argument, blocks_for, launch
from bitparity.device.runtime.program import KERNEL_FOLDER, Program
from bitparity.device.runtime.tensors import VALUE_TYPES, dense, dense_items, value_type
from bitparity.reference.base.errors import InputError, whole_number
from bitparity.reference.recipes.tensor_scale_rules import LOG2_SCALES, float8


def cast(
    x: torch.Tensor,
    format: object,
    log2_scale: torch.Tensor | int = 0,
    *,
    nan_on_overflow: bool = True,
    sources: Path = KERNEL_FOLDER,
) -> torch.Tensor:
    """The codes of `x * 2**log2_scale`. A tensor's scale is trusted to be in [-32, 32)."""
    x = dense("x", x)
    codes = torch.empty(x.shape, dtype=torch.uint8, device=x.device)
    arguments: list[Argument] = [x, _on_device(log2_scale, x), codes, x.numel(), nan_on_overflow]
    _launch(f"to_float8<{value_type('x', x.dtype)}", format, x.numel(), arguments, sources)
    return codes


def decode(
    codes: torch.Tensor,
    format: object,
    log2_scale: torch.Tensor | int = 0,
    *,
    out_dtype: torch.dtype = torch.float32,
    sources: Path = KERNEL_FOLDER,
) -> torch.Tensor:
    codes, kernel = (
        dense_items("codes", codes, 1),
        f"from_float8<{value_type('out_dtype', out_dtype)}",
    )
    values = torch.empty(codes.shape, dtype=out_dtype, device=codes.device)
    arguments: list[Argument] = [codes, _on_device(log2_scale, codes), values, codes.numel()]
    _launch(kernel, format, codes.numel(), arguments, sources)
    return values


def _launch(
    kernel: str, format: object, count: int, arguments: list[Argument], sources: Path
) -> None:
    last = f", {format_type(float8(format))}>"
    entries = (
        f"{way}_float8<{name}{last}" for way in ("to", "from") for name in VALUE_TYPES.values()
    )
    launch(
        Program(sources / "cast/graphcore.cu", tuple(entries)),
        kernel + last,
        blocks_for(count),
        arguments,
    )


def _on_device(log2_scale: torch.Tensor | int, like: torch.Tensor) -> torch.Tensor:
    if not isinstance(log2_scale, torch.Tensor):
        value = whole_number("log2_scale", log2_scale, *LOG2_SCALES)
        return torch.full((), value, dtype=torch.int32, device=like.device)
    if log2_scale.dtype != torch.int32 or log2_scale.numel() != 1:
        raise InputError(
            f"log2_scale is {log2_scale.dtype} {list(log2_scale.shape)}; give one int32."
        )
    return log2_scale
