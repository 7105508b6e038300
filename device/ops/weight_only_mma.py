"""The launcher of the weight-only GEMM on mma.sync."""

import math
from dataclasses import dataclass
from functools import lru_cache

import numpy as np
import torch
from torch import Tensor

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
# The default, and the length of which each run of K is a multiple.
SPLIT_K, SPLIT_K_TILE = 4, 128

# As in weight_only_mma.cu.
_WARP_COLUMNS = 32
# The group_shift under which every tile is in the first group.
_ONE_GROUP = 30
_MOST_EXPERTS = 65535
# Few multiprocessors, so that small problems fill blocks on the host as large ones do on a GPU.
_HOST_LIMITS = (2, 227 * 1024)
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
    split_k: int = SPLIT_K,
) -> Tensor:
    """Compute activation(x @ (codes * scales + zero_points) + bias), for 16-bit x [M, K].

    `weight` is bytes in layout ft.sm80.int8 of shape [K, N], or in ft.sm80.int4 of shape
    [K, N / 2]. `scales` and `zero_points` are [N], or [K / group, N]. `rows` or `offsets` make it
    a product for each expert. K is summed in `split_k` runs, as under the contract's option of
    that name. With 1 it is a single chain, which is slower where M and N are small.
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
    group_shift, split_k = _group_shift(group), whole_number("split_k", split_k, 1)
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
    run = max(ceil_div(depth, SPLIT_K_TILE * split_k), 1) * SPLIT_K_TILE
    limits = gpu.limits(x.device.index) if x.device.type == "cuda" else _HOST_LIMITS
    # Only the device knows how many rows an expert has. Most have few.
    likely = min(most, 32) if experts else most
    block = _block_for(bits, math.prod(experts), likely, columns, ceil_div(depth, run), *limits)
    blocks = ceil_div(columns, block.warps * _WARP_COLUMNS) * ceil_div(most, block.rows)
    numbers = most, columns, depth, group_shift, activation_number, run // MULTIPLE, block.warps
    entry = f"weight_only_mma<{VALUE_TYPES[x.dtype]}, {bits}, {block.rows}, {block.tiles}>"
    Entry("gemm/weight_only_mma.cu", entry).launch(
        (blocks, *experts),
        [*pointers, y, *map(np.int32, numbers), counts, ends],
        block=(32, block.teams, block.warps + block.fetchers),
        shared_bytes=block.shared_bytes,
        starts_early=True,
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
    """`rows` of x, `teams` that each have `warps` to multiply, and `tiles` of k in a stage."""

    bits: int
    rows: int
    warps: int
    teams: int = 1
    tiles: int = 2

    @property
    def fetchers(self) -> int:
        """The warps that copy, in each team."""
        return 1 if self.teams == 4 or self.warps == 7 else 2

    @property
    def shared_bytes(self) -> int:
        """The totals, and each team's ring as `Stage` lays it out."""
        width, stages = self.warps * _WARP_COLUMNS, 2 if self.rows > 32 else 3
        tile = 128 * self.rows + (8 * self.bits + 4) * width
        return 4 * self.rows * width + self.teams * stages * self.tiles * tile

    def fits(self, room: int) -> bool:
        """In shared memory, and within the kernel's launch bounds."""
        most_warps = 8 if self.rows == 128 else 12
        warps = self.teams * (self.warps + self.fetchers)
        return warps <= most_warps and self.shared_bytes <= room


@lru_cache(maxsize=1024)
def _block_for(
    bits: int, products: int, rows: int, columns: int, runs: int, processors: int, room: int
) -> _Block:
    """A block that gives each multiprocessor an even share. No choice here changes a bit."""
    across = columns // _WARP_COLUMNS

    def waves(height: int, warps: int) -> int:
        return ceil_div(products * ceil_div(rows, height) * ceil_div(across, warps), processors)

    # A taller block dequantises each weight less often, but leaves fewer warps to share out.
    height = 8 if rows <= 8 else 16 if rows <= 16 else 32
    for taller, least in ((64, 2), (128, 6)):
        has_work = rows > taller // 2 and waves(taller, 1) >= least
        if has_work and _Block(bits, taller, least).fits(room):
            height = taller

    # The narrowest of those that need the fewest waves.
    widths = (warps for warps in range(1, 9) if _Block(bits, height, warps).fits(room))
    warps = min(widths, key=lambda warps: waves(height, warps))

    # Then as many teams, and as deep a stage, as there is room for.
    choices = (
        _Block(bits, height, warps, teams, tiles)
        for teams in (4, 2, 1)
        for tiles in (4, 2)
        if teams <= max(runs, 1)
    )
    return next(block for block in choices if block.fits(room))
