"""The launcher of the weight-only GEMM on mma.sync."""

import math
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from bitparity.device.codegen.declarations import cpp_bool
from bitparity.device.ops.gemm_arguments import (
    ACTIVATIONS,
    division,
    operand,
    require_experts,
    require_sizes,
)
from bitparity.device.runtime import gpu
from bitparity.device.runtime.launching import Entry
from bitparity.device.runtime.tensors import VALUE_TYPES, dense, optional_like
from bitparity.reference.base.arrays import ceil_div
from bitparity.reference.base.errors import InputError, SetupError, one_of, whole_number

MULTIPLE = 64  # of N and of K

# As in weight_only_mma.cu.
_WARP_COLUMNS, _MOST_MULTIPLIERS, _FETCHING_THREADS, _STAGES = 16, 16, 64, 3
# The group_shift under which every tile is in the first group.
_ONE_GROUP = 30
_MOST_EXPERTS = 65535
# Few multiprocessors, so that small problems fill blocks on the host as large ones do on a GPU.
_HOST_LIMITS = (2, 99 * 1024)
_GATED = ("geglu", "reglu", "siglu", "swiglu")


def why_unavailable(device: torch.device) -> str:
    """Empty if the kernel runs there."""
    if device.type == "cuda" and torch.cuda.get_device_capability(device) < (8, 0):
        return f"it needs the mma.sync of sm_80, and the GPU is {gpu.architecture(device.index)}"
    return ""


def weight_only_gemm(
    x: Tensor,
    weight: Tensor,
    scales: Tensor,
    zero_points: Tensor | None = None,
    bias: Tensor | None = None,
    *,
    group: int | None = None,
    activation: str = "identity",
    rows: Tensor | None = None,
    offsets: Tensor | None = None,
) -> Tensor:
    """Compute activation(x @ (codes * scales + zero_points) + bias), for 16-bit x [M, K].

    `weight` is bytes in layout ft.sm80.int8 of shape [K, N], or in ft.sm80.int4 of shape
    [K, N / 2]. `scales` and `zero_points` are [N], or [K / group, N]. `rows` or `offsets` make it
    a product for each expert.
    """
    experts, counts, ends = division(rows, offsets)
    x, weight = (
        operand("x", x, 2 if rows is None else 3),
        operand("weight", weight, 2 + len(experts)),
    )
    require_experts("x", x, experts)
    require_experts("weight", weight, experts)
    if math.prod(experts) > _MOST_EXPERTS:
        raise InputError(f"weight has {len(weight)} experts; the limit is {_MOST_EXPERTS}.")
    if x.dtype not in (torch.float16, torch.bfloat16):
        raise InputError(f"x has dtype {x.dtype}; use float16 or bfloat16.")
    if activation in _GATED:
        raise InputError(
            f"activation is {activation!r}, but a gated activation takes two products; call this "
            "once for each, and multiply the results."
        )
    activation_number = ACTIVATIONS.index(one_of("activation", activation, ACTIVATIONS))
    (most, depth), columns = x.shape[-2:], (0, *dense("scales", scales).shape)[-1]
    group_shift = _group_shift(group)
    per_group = *experts, *(() if group is None else (ceil_div(depth, group),)), columns
    pointers = [
        x,
        weight,
        optional_like("scales", scales, per_group, x.dtype),
        optional_like("zero_points", zero_points, per_group, x.dtype),
        optional_like("bias", bias, (*experts, columns), x.dtype),
    ]
    bits = _bits_of(weight, depth, columns)
    require_sizes(most, columns, depth, MULTIPLE)
    if reason := why_unavailable(x.device):
        raise SetupError(f"the weight-only GEMM cannot run here: {reason}.")

    y = (x.new_empty if rows is None else x.new_zeros)((*x.shape[:-1], columns))
    if not y.numel():
        return y
    block = _block_for(bits, most, columns, x.device)
    choices = f"{bits}, {block.rows // 8}, {block.tiles}, {cpp_bool(experts)}"
    blocks = ceil_div(columns, block.warps * _WARP_COLUMNS) * ceil_div(most, block.rows)
    numbers = map(np.int32, (most, columns, depth, group_shift, activation_number))
    Entry("gemm/weight_only_mma.cu", f"weight_only_mma<{VALUE_TYPES[x.dtype]}, {choices}>").launch(
        (blocks, *experts),
        [*pointers, y, *numbers, counts, ends],
        block=32 * block.warps + _FETCHING_THREADS,
        shared_bytes=block.shared_bytes(bits),
    )
    return y


def _bits_of(weight: Tensor, depth: int, columns: int) -> int:
    if weight.dtype not in (torch.int8, torch.uint8):
        raise InputError(f"weight has dtype {weight.dtype}; give its packed bytes as int8.")
    for bits in (8, 4):
        if (weight.shape[-2], weight.shape[-1] * 8) == (depth, columns * bits):
            return bits
    raise InputError(
        f"weight has shape {list(weight.shape)}, but x has K = {depth} and scales has "
        f"N = {columns}; give [K, N] for int8, or [K, N / 2] for int4."
    )


def takes_group(group: int | None) -> bool:
    return group is None or (group >= MULTIPLE and group.bit_count() == 1)


def _group_shift(group: int | None) -> int:
    if group is None:
        return _ONE_GROUP
    if not takes_group(size := whole_number("group", group, 1, 1 << 30)):
        raise InputError(f"group is {group}; give 64, 128 or a larger power of two, or None.")
    return (size // MULTIPLE).bit_length() - 1


@dataclass(frozen=True)
class _Block:
    """The rows of x, the multiplying warps, and the tiles of k in a stage."""

    rows: int
    warps: int
    tiles: int

    def shared_bytes(self, bits: int) -> int:
        """As `Stage` lays it out."""
        lines = self.rows + self.warps * bits
        return _STAGES * (lines * (128 * self.tiles + 16) + self.warps * 64 * self.tiles)


def _block_for(bits: int, rows: int, columns: int, device: torch.device) -> _Block:
    """The narrowest blocks that need no more waves than the widest would."""
    processors, room = gpu.limits(device.index) if device.type == "cuda" else _HOST_LIMITS
    block_rows = 8 if rows <= 8 else 16 if rows <= 16 else 32
    across = columns // _WARP_COLUMNS
    warps = across * ceil_div(rows, block_rows)
    # Wide blocks of int8 have enough bytes in flight with half the depth, and run faster so.
    tiles = 2 if bits == 8 and warps > 8 * processors else 4
    widths = range(1, _MOST_MULTIPLIERS + 1)
    widest = max(w for w in widths if _Block(block_rows, w, tiles).shared_bytes(bits) <= room)
    waves = ceil_div(warps, widest * processors)
    return _Block(block_rows, min(ceil_div(warps, waves * processors), across), tiles)
