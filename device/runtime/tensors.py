"""Checking the tensors that a launcher is given, and making them fit for wide accesses."""

import math
from collections.abc import Sequence
from typing import cast

import torch
from torch import Tensor

from bitparity.reference.base.counting import counted
from bitparity.reference.base.errors import InputError
from bitparity.reference.formats.table import Format

# The C++ format of each dtype that kernels take or give as values.
VALUE_TYPES = {torch.float32: "FP32", torch.float16: "FP16", torch.bfloat16: "BF16"}


def value_type(argument: str, dtype: torch.dtype) -> str:
    if dtype not in VALUE_TYPES:
        raise InputError(f"{argument} has dtype {dtype}; use float32, float16 or bfloat16.")
    return VALUE_TYPES[dtype]


def code_dtype(format: Format) -> torch.dtype:
    return cast(torch.dtype, getattr(torch, format.code_dtype.name))


def stored_dtype(format: Format) -> torch.dtype:
    """A scale or zero point of up to 8 bits is its code, and a wider one a float."""
    return code_dtype(format) if format.bits <= 8 else getattr(torch, str(format.dtype))


def dense(argument: str, tensor: Tensor) -> Tensor:
    """The tensor, or a copy of it, contiguous and aligned to 16 bytes."""
    if not isinstance(tensor, Tensor):
        raise InputError(f"{argument} is a {type(tensor).__name__}; pass a torch tensor.")
    tensor = tensor.detach().resolve_neg().contiguous()
    return tensor.clone() if tensor.data_ptr() % 16 else tensor


def dense_matrix(argument: str, tensor: Tensor) -> Tensor:
    tensor = dense(argument, tensor)
    if tensor.ndim != 2:
        raise InputError(f"{argument} has shape {list(tensor.shape)}; reshape it to [rows, cols].")
    return tensor


def dense_like(argument: str, tensor: Tensor, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    tensor = dense(argument, tensor)
    if (tuple(tensor.shape), tensor.dtype) != (tuple(shape), dtype):
        raise InputError(
            f"{argument} is {tensor.dtype} {list(tensor.shape)}; give {dtype} {list(shape)}."
        )
    return tensor


def optional_like(
    argument: str, tensor: Tensor | None, shape: Sequence[int], dtype: torch.dtype
) -> Tensor | None:
    return None if tensor is None else dense_like(argument, tensor, shape, dtype)


def dense_items(argument: str, tensor: Tensor, item_bytes: int, least: int = 0) -> Tensor:
    """`dense`, for a buffer of which a kernel reads `least` items of `item_bytes`."""
    tensor = dense(argument, tensor)
    if tensor.element_size() != item_bytes:
        raise InputError(
            f"{argument} has dtype {tensor.dtype}; use one of {counted(item_bytes, 'byte')}."
        )
    if tensor.numel() < least:
        raise InputError(
            f"{argument} has {counted(tensor.numel(), 'element')}, but {least} are needed; check "
            "its layout."
        )
    return tensor


def per_expert(
    argument: str, value: Tensor | float, like: Tensor, experts: tuple[int, ...] = ()
) -> Tensor:
    """One float32 for each expert, from that or from a single number, on the device of `like`."""
    count = math.prod(experts)
    if isinstance(value, int | float):
        # Filling, unlike a copy from the host, can be captured in a graph.
        return torch.full((count,), value, dtype=torch.float32, device=like.device)
    numbers = torch.as_tensor(value, dtype=torch.float32, device=like.device).reshape(-1)
    if numbers.numel() not in (1, count):
        raise InputError(f"{argument} has {numbers.numel()} elements; give 1, or one per expert.")
    return numbers.expand(count).contiguous()


def scaling_state(
    scale: Tensor | float, amax: Tensor | float, like: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """The scale, the running amax for the kernel to update in place, and room for `1 / scale`."""
    amax = per_expert("amax", amax, like).reshape(())
    return per_expert("scale", scale, like), amax, torch.empty_like(amax)
