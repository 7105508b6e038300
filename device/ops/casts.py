"""Launchers of the casts and decoders, and of FP8's scaled cast with or without a transpose."""

import torch
from torch import Tensor

from bitparity.device.codegen.declarations import (
    IN_FLOAT32,
    Arithmetic,
    cpp_bool,
    format_type,
    fp8_type,
)
from bitparity.device.runtime.launching import (
    THREADS,
    WIDENING_THREADS,
    Entry,
    blocks_for,
    is_large,
    turns_for,
)
from bitparity.device.runtime.tensors import (
    code_dtype,
    dense,
    dense_items,
    dense_like,
    dense_matrix,
    per_expert,
    scaling_state,
    value_type,
)
from bitparity.reference.base.arrays import ceil_div
from bitparity.reference.base.errors import InputError, one_of, whole_number
from bitparity.reference.formats.table import ROUNDINGS, Format, get_format

_PIECE, _CAST_TURNS = 8, 4
_DECODED_BYTES, _DECODE_TURNS = 16, 2
_SCALED_CAST_PIECE, _GELU_PIECE, _SCALED_CAST_TURNS = 8, 16, 4
_SMALL_CAST_THREADS = 128
_TILE_ROWS, _PATCHES, _PATCH_WIDTH, _SMALL_PATCH_WIDTH = 128, 16, 8, 4  # as in transpose.cu
# Longer reads pay only where the matrix is several times larger than L2.
_WIDE_PATCH, _LEAST_FOR_WIDE_PATCHES = 16, 1 << 27
_LINES_AHEAD, _LINES_AHEAD_WITH_SLOPE = 8, 4


def _plain_format(name: object) -> Format:
    format = get_format(name)
    if format.kind == "table":
        raise InputError(
            f"format is {format.name!r}, which exists only under a block scale; use quantize or "
            "dequantize with a recipe that has it."
        )
    return format


def cast(
    x: Tensor,
    format: object,
    *,
    rounding: str = "nearest_even",
    overflow: str | None = None,
    random_bits: Tensor | None = None,
    random_width: int = 16,
) -> Tensor:
    """Round each element of `x` to `format`, and return its code.

    Stochastic rounding takes int32 `random_bits` of x's shape.
    """
    chosen = _plain_format(format)
    x = dense("x", x)
    input_type = "FP64" if x.dtype == torch.float64 else value_type("x", x.dtype)
    if one_of("rounding", rounding, ROUNDINGS) == "stochastic":
        if random_bits is None:
            raise InputError("rounding is 'stochastic'; pass random_bits, one int32 per element.")
        random_bits = dense_items("random_bits", random_bits, 4, x.numel())
    rules = ("saturate",) if chosen.specials == "none" else ("saturate", "nonfinite")
    saturate = one_of("overflow", overflow or chosen.default_overflow, rules) == "saturate"
    codes = torch.empty(x.shape, dtype=code_dtype(chosen), device=x.device)
    # More loads in flight make a longer build. float64 needs none, and the rarer roundings get
    # them only if it pays.
    for_size = rounding != "nearest_even" and is_large(x.numel())
    most = _CAST_TURNS if rounding == "nearest_even" or for_size else 1
    turns = {"FP32": most, "FP16": most, "BF16": most, "FP64": 1}
    choices = f"{format_type(chosen)}, Rounding::{rounding}, {cpp_bool(saturate)}, {_PIECE}"
    entries = {name: f"cast<{name}, {choices}, {count}>" for name, count in turns.items()}
    build = () if for_size else tuple(entries.values())
    random_width = whole_number("random_width", random_width, 1, 31)
    Entry("cast/cast.cu", entries[input_type], build).launch(
        blocks_for(x.numel(), _PIECE * turns[input_type]),
        [x, codes, random_bits, random_width, x.numel()],
    )
    return codes


def decode(
    codes: Tensor,
    format: object,
    *,
    scale: Tensor | float | None = None,
    out_dtype: torch.dtype = torch.float32,
) -> Tensor:
    """Return the value of each code, multiplied in float32 by `scale` if there is one."""
    source = _plain_format(format)
    codes = dense_items("codes", codes, source.code_dtype.itemsize)
    template = f"decode_codes<{{}}, {format_type(source)}, {_DECODED_BYTES}, {_DECODE_TURNS}>"
    entry = Entry.of_type("cast/decode.cu", template, value_type("out_dtype", out_dtype))
    values = codes.new_empty(codes.shape, dtype=out_dtype)
    multiplier = None if scale is None else per_expert("scale", scale, codes)
    blocks = blocks_for(values.nbytes, _DECODED_BYTES * _DECODE_TURNS, WIDENING_THREADS)
    entry.launch(
        blocks, [codes, values, multiplier, codes.numel()], WIDENING_THREADS, starts_early=True
    )
    return values


def scaled_cast(
    x: Tensor,
    scale: Tensor | float,
    amax: Tensor | float = 0.0,
    *,
    format: object = "e4m3fn",
    gelu: bool = False,
    in_place: bool = False,
    arithmetic: Arithmetic = IN_FLOAT32,
) -> tuple[Tensor, Tensor, Tensor]:
    """Return the saturated codes of `x * scale`, the new running amax, and `1 / scale`.

    With `gelu`, GELU of `x` takes its place. With `in_place`, a float32 `amax` on x's device is
    itself updated, which spares a copy.
    """
    x = dense("x", x)
    piece = _GELU_PIECE if gelu else _SCALED_CAST_PIECE
    step = f"Gelu<{arithmetic.math_type}>" if gelu else "Unchanged"
    choices = f"{fp8_type(format)}, {step}, {arithmetic.roundings_type}"
    template = f"scaled_cast<{{0}}, {choices}, {piece}, {_SCALED_CAST_TURNS}>"
    entry = Entry.of_type("fused/scaled_cast.cu", template, value_type("x", x.dtype))
    codes = torch.empty(x.shape, dtype=torch.uint8, device=x.device)
    scale, amax, scale_inv = scaling_state(scale, amax, x)
    amax = amax if in_place else amax.clone()
    turns = turns_for(x.numel() // piece, _SCALED_CAST_TURNS, x.device)
    # Each block costs an atomic, so only a small array gets small ones.
    threads = _SMALL_CAST_THREADS if turns == 1 else THREADS
    blocks = max(1, blocks_for(x.numel(), piece * turns, threads))
    entry.launch(
        blocks, [x, scale, codes, amax, scale_inv, x.numel(), turns], threads, starts_early=True
    )
    return codes, amax, scale_inv


def _tiles(matrix: Tensor, width: int) -> int:
    return ceil_div(len(matrix), _TILE_ROWS) * ceil_div(matrix.shape[1], _PATCHES * width)


def transpose(codes: Tensor) -> Tensor:
    codes = dense_items("codes", dense_matrix("codes", codes), 1)
    transposed = codes.new_empty(codes.shape[::-1])
    is_wide = codes.numel() >= _LEAST_FOR_WIDE_PATCHES and codes.shape[1] % _WIDE_PATCH == 0
    width = _WIDE_PATCH if is_wide else _PATCH_WIDTH
    entry = Entry("fused/transpose.cu", f"transpose<uint8, {width}>")
    entry.launch(_tiles(codes, width), [codes, transposed, *codes.shape], starts_early=True)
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
    """Codes, their transpose, the column sums if `dbias`, `amax` updated in place, and `1 / scale`.

    With `gelu_input`, `x` is first multiplied by GELU's derivative there.
    """
    x = dense_matrix("x", x)
    rows, columns = x.shape
    slope, ahead = "Unchanged", _LINES_AHEAD
    if gelu_input is not None:
        gelu_input = dense_like("gelu_input", gelu_input, x.shape, x.dtype)
        slope, ahead = f"GeluSlope<{arithmetic.math_type}>", _LINES_AHEAD_WITH_SLOPE
    width = _PATCH_WIDTH
    if not is_large(x.numel()):
        # More threads, each with less to do.
        width, ahead = _SMALL_PATCH_WIDTH, _LINES_AHEAD
    choices = f"{fp8_type(format)}, {slope}, {arithmetic.roundings_type}, {width}, {ahead}"
    entry = f"cast_transpose<{{0}}, {choices}>".format(value_type("x", x.dtype))
    codes = x.new_empty(rows, columns, dtype=torch.uint8)
    transposed = codes.new_empty(columns, rows)
    sums = x.new_empty(ceil_div(rows, _TILE_ROWS), columns, dtype=torch.float32) if dbias else None
    scale, amax, scale_inv = scaling_state(scale, amax, x)
    Entry("fused/transpose.cu", entry).launch(
        max(1, _tiles(x, width)),
        [x, gelu_input, scale, codes, transposed, sums, amax, scale_inv, rows, columns],
        starts_early=True,
    )
    summed = [] if sums is None else [column_sums(sums, x.dtype)]
    return codes, transposed, *summed, amax, scale_inv


def column_sums(partial: Tensor, dtype: torch.dtype) -> Tensor:
    """The sum over the first axis, rounded once to `dtype`."""
    sums = partial.new_empty(partial.shape[1:], dtype=dtype)
    entry = Entry.of_type("fused/column_sums.cu", "column_sums<{0}>", value_type("dtype", dtype))
    columns = sums.numel()
    entry.launch(ceil_div(columns, 32), [partial, sums, len(partial), columns], starts_early=True)
    return sums
