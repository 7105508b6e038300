"""Launchers of the FP8 transposes."""

import torch
from torch import Tensor

from bitparity.device.codegen.fused_choices import IN_FLOAT32, Arithmetic, fp8_type, scaling_state
from bitparity.device.runtime.launching import Entry
from bitparity.device.runtime.tensors import dense_items, dense_like, dense_matrix, value_type
from bitparity.reference.base.arrays import ceil_div

_TILE = 128  # kTile in transpose.cu
_LINES_AHEAD, _LINES_AHEAD_WITH_SLOPE = 8, 4


def _tiles(matrix: Tensor) -> int:
    return ceil_div(len(matrix), _TILE) * ceil_div(matrix.shape[1], _TILE)


def transpose(codes: Tensor) -> Tensor:
    codes = dense_items("codes", dense_matrix("codes", codes), 1)
    transposed = codes.new_empty(codes.shape[::-1])
    entry = Entry("fused/transpose.cu", "transpose<uint8>")
    entry.launch(_tiles(codes), [codes, transposed, *codes.shape])
    return transposed


def cast_transpose(
    x: Tensor,
    scale: Tensor | float,
    amax: Tensor | float = 0.0,
    *,
    format: object = "e4m3fn",
    dbias: bool = False,
    gelu_input: Tensor | None = None,
    arithmetic: Arithmetic = IN_FLOAT32,
) -> tuple[Tensor, ...]:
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
    sums = x.new_empty(ceil_div(rows, _TILE), columns, dtype=torch.float32) if dbias else None
    scale, amax, scale_inv = scaling_state(scale, amax, x)
    Entry("fused/transpose.cu", entry).launch(
        max(1, _tiles(x)),
        [x, gelu_input, scale, codes, transposed, sums, amax, scale_inv, rows, columns],
    )
    summed = [] if sums is None else [column_sums(sums, x.dtype)]
    return codes, transposed, *summed, amax, scale_inv


def column_sums(partial: Tensor, dtype: torch.dtype) -> Tensor:
    """The sum over the first axis, rounded once to `dtype`."""
    sums = partial.new_empty(partial.shape[1:], dtype=dtype)
    entry = Entry.of_type("fused/column_sums.cu", "column_sums<{0}>", value_type("dtype", dtype))
    entry.launch(ceil_div(sums.numel(), 32), [partial, sums, len(partial), sums.numel()])
    return sums
