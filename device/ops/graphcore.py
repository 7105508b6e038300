"""Launchers of Graphcore's casts under a power of two."""

import torch
from torch import Tensor

from bitparity.device.codegen.declarations import format_type
from bitparity.device.runtime.launching import Entry, blocks_for
from bitparity.device.runtime.tensors import (
    VALUE_TYPES,
    dense,
    dense_items,
    value_type,
)
from bitparity.reference.base.errors import InputError, whole_number
from bitparity.reference.recipes.tensor_scale_rules import LOG2_SCALES, float8


def cast(
    x: Tensor, format: object, log2_scale: Tensor | int = 0, *, nan_on_overflow: bool = True
) -> Tensor:
    """The codes of `x * 2**log2_scale`. A tensor's scale is trusted to be in [-32, 32)."""
    x = dense("x", x)
    codes = torch.empty(x.shape, dtype=torch.uint8, device=x.device)
    scale = _on_device(log2_scale, x)
    entry = _entry("to_float8", value_type("x", x.dtype), format)
    entry.launch(blocks_for(x.numel()), [x, scale, codes, x.numel(), nan_on_overflow])
    return codes


def decode(
    codes: Tensor,
    format: object,
    log2_scale: Tensor | int = 0,
    *,
    out_dtype: torch.dtype = torch.float32,
) -> Tensor:
    """The codes' values, times `2**log2_scale`."""
    codes = dense_items("codes", codes, 1)
    entry = _entry("from_float8", value_type("out_dtype", out_dtype), format)
    scale, values = _on_device(log2_scale, codes), codes.new_empty(codes.shape, dtype=out_dtype)
    entry.launch(blocks_for(codes.numel()), [codes, scale, values, codes.numel()])
    return values


def _entry(kernel: str, values: str, format: object) -> Entry:
    codes, kernels = format_type(float8(format)), ("to_float8", "from_float8")
    build = [f"{each}<{name}, {codes}>" for each in kernels for name in VALUE_TYPES.values()]
    return Entry("cast/graphcore.cu", f"{kernel}<{values}, {codes}>", build)


def _on_device(log2_scale: Tensor | int, like: Tensor) -> Tensor:
    if not isinstance(log2_scale, Tensor):
        value = whole_number("log2_scale", log2_scale, *LOG2_SCALES)
        return torch.full((), value, dtype=torch.int32, device=like.device)
    if log2_scale.dtype != torch.int32 or log2_scale.numel() != 1:
        raise InputError(
            f"log2_scale is {log2_scale.dtype} {list(log2_scale.shape)}; give one int32."
        )
    return log2_scale
