"""Checking the arguments that the GEMMs have in common."""

import torch
from torch import Tensor

from bitparity.device.runtime.launching import Argument
from bitparity.device.runtime.tensors import dense, optional_like
from bitparity.reference.base.counting import counted
from bitparity.reference.base.errors import InputError

FP8_TYPES = {torch.float8_e4m3fn: "E4M3", torch.float8_e5m2: "E5M2"}
ACTIVATIONS = ("identity", "relu", "gelu", "silu")  # in the order of activations.cuh


def operand(name: str, tensor: Tensor, rank: int = 2) -> Tensor:
    tensor = dense(name, tensor)
    if tensor.ndim != rank:
        wanted = "a matrix" if rank == 2 else "a matrix for each expert"
        raise InputError(f"{name} has shape {list(tensor.shape)}; give {wanted}.")
    return tensor


def division(
    rows: Tensor | None, offsets: Tensor | None
) -> tuple[tuple[int, ...], Tensor | None, Tensor | None]:
    """The axis of experts, if there is one, and their checked row counts and ends."""
    if rows is not None and offsets is not None:
        raise InputError("rows and offsets are both given; leave out one of them.")
    given = offsets if rows is None else rows
    experts = () if given is None else (given.numel(),)
    counts = optional_like("rows", rows, experts, torch.int32)
    return experts, counts, optional_like("offsets", offsets, experts, torch.int32)


def require_experts(name: str, tensor: Tensor, experts: tuple[int, ...]) -> None:
    if tensor.ndim == 3 and (len(tensor),) != experts:
        raise InputError(
            f"{name} has {counted(len(tensor), 'expert')}, not {experts[0]}; give as many of each."
        )


def require_depth(depth: int, b_depth: int, reading: str, multiple: int = 16) -> None:
    if depth != b_depth:
        raise InputError(f"{reading}, a has K = {depth} and b has K = {b_depth}; they must agree.")
    if depth % multiple or not depth:
        raise InputError(f"K is {depth}; give a positive multiple of {multiple}.")


def scale_and_stride(
    name: str, scale: Tensor | None, count: int, like: Tensor
) -> tuple[Argument, Argument]:
    """One scale or `count` of them, and the step from one row's to the next."""
    if scale is None:
        return None, 0
    scale = torch.as_tensor(scale, dtype=torch.float32, device=like.device).contiguous()
    if scale.numel() not in (1, count):
        raise InputError(
            f"{name} has {scale.numel()} elements; give 1, or one for each of {count} rows."
        )
    return scale, int(scale.numel() > 1)


def require_sizes(rows: int, columns: int, depth: int, multiple: int) -> None:
    """For a kernel that holds each size in 32 bits."""
    if columns % multiple or depth % multiple:
        raise InputError(f"N is {columns} and K is {depth}; give multiples of {multiple}.")
    if max(rows, columns, depth) > 1 << 30:
        raise InputError(f"M, N, K are {rows}, {columns}, {depth}; the limit of each is 2**30.")
