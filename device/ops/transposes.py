"""Launchers of the FP8 transposes."""

from pathlib import Path

import torch

from bitparity.device.codegen.fused_choices import IN_FLOAT32, Arithmetic, fp8_type, scaling_state
from bitparity.device.runtime.launching import launch
from bitparity.device.runtime.program import KERNEL_FOLDER, Program, for_each_type
from bitparity.device.runtime.tensors import dense_items, dense_like, dense_matrix, value_type

_TILE = 128  # kTile in transpose.cu
_LINES_AHEAD, _LINES_AHEAD_WITH_SLOPE = 8, 4


def _tiles(size: int) -> int:
    return -(-size // _TILE)


def transpose(codes: torch.Tensor, *, sources: Path = KERNEL_FOLDER) -> torch.Tensor:
    codes = dense_items("codes", dense_matrix("codes", codes), 1)
    rows, columns = codes.shape
    transposed = codes.new_empty(columns, rows)
    program = Program(sources / "fused/transpose.cu", ("transpose<uint8>",))
    blocks = _tiles(rows) * _tiles(columns)
    launch(program, program.entries[0], blocks, [codes, transposed, rows, columns])
    return transposed


def cast_transpose(
    x: torch.Tensor,
    scale: torch.Tensor | float,
    amax: torch.Tensor | float = 0.0,
    *,
    format: object = "e4m3fn",
    dbias: bool = False,
    gelu_input: torch.Tensor | None = None,
    arithmetic: Arithmetic = IN_FLOAT32,
    sources: Path = KERNEL_FOLDER,
) -> tuple[torch.Tensor, ...]:
    """Codes, their transpose, the column sums if `dbias`, the new running amax and `1 / scale`.

    With `gelu_input`, `x` is first multiplied by GELU's derivative there.
    """
    x = dense_matrix("x", x)
    rows, columns = x.shape
    slope, ahead = "Unchanged", _LINES_AHEAD
    if gelu_input is not None:
        gelu_input = dense_like("gelu_input", gelu_input, x.shape, x.dtype)
        slope, ahead = f"GeluSlope<{arithmetic.math_type}>", _LINES_AHEAD_WITH_SLOPE
    choices = f"{fp8_type(format)}, {slope}, {arithmetic.roundings_type}, {ahead}"
    entry = f"cast_transpose<{{0}}, {choices}>".format(value_type("x", x.dtype))
    codes = x.new_empty(rows, columns, dtype=torch.uint8)
    transposed = codes.new_empty(columns, rows)
    sums = x.new_empty(_tiles(rows), columns, dtype=torch.float32) if dbias else None
    scale, amax, scale_inv = scaling_state(scale, amax, x)
    launch(
        Program(sources / "fused/transpose.cu", (entry,)),
        entry,
        max(1, _tiles(rows) * _tiles(columns)),
        [x, gelu_input, scale, codes, transposed, sums, amax, scale_inv, rows, columns],
    )
    summed = [] if sums is None else [column_sums(sums, x.dtype, sources)]
    return codes, transposed, *summed, amax, scale_inv


def column_sums(partial: torch.Tensor, dtype: torch.dtype, sources: Path) -> torch.Tensor:
    """The sum over the first axis, rounded once to `dtype`."""
    sums = partial.new_empty(partial.shape[1:], dtype=dtype)
    template = "column_sums<{}>"
    launch(
        for_each_type(sources / "fused/column_sums.cu", template),
        template.format(value_type("dtype", dtype)),
        -(-sums.numel() // 32),
        [partial, sums, len(partial), sums.numel()],
    )
    return sums
