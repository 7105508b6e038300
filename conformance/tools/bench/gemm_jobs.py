"""The tensor-core GEMMs, beside cuBLAS on dequantised weights and cuBLASLt's FP8."""

from collections.abc import Iterator
from functools import partial

import torch
from torch import Tensor

from bitparity import device
from bitparity.conformance.adapters.in_tree.tensor_cores import FAST, PROMOTED, mma_sync_of
from bitparity.conformance.tools.bench.job import Arguments, Call, Job, Peer, Workbench
from bitparity.device.ops.fp8_wgmma import BLOCK
from bitparity.reference.base.arrays import round_up

# The model judges this corner of the output, and the exact product is set beside its rows.
_LAST_ROWS, _LAST_COLUMNS = 16, 384
_GROUP = 128
# Bits, rows of x, and group. The first are for the largest layer, and the second for each.
_WEIGHT_ONLY = ((4, 1, None), (4, 16, None), (8, 1, None), (8, 16, None))
_IN_GROUPS = ((4, 1, _GROUP), (4, 16, _GROUP), (4, 128, _GROUP))
# With no more rows, a product is limited by reading its weights, and is set beside a copy.
FEW_ROWS = 64
_FP8 = (("gemm/fp8", FAST), ("gemm/fp8", PROMOTED), ("gemm/block_scaled", FAST))


def gemms(bench: Workbench) -> Iterator[Job]:
    # K and N. At the default size: an 8B model's attention and its down projection, and the up
    # projection of a 70B model.
    depth, hidden = bench.size // 2, round_up(bench.size // 4, _GROUP)
    down, up = (round_up(bench.size * 7 // 8, _GROUP), hidden), (depth, bench.size * 7 // 4)
    yield from (_weight_only(bench, *each, *up) for each in _WEIGHT_ONLY)
    for layer in ((hidden, hidden), down, up):
        yield from (_weight_only(bench, *each, *layer) for each in _IN_GROUPS)
    for contract, options in _FP8:
        is_fast = contract == "gemm/fp8" and options is FAST
        yield Job(
            contract=contract,
            options=options | {"out_dtype": "bfloat16"},
            label=f"{depth}x{depth}x{depth}",
            shape_multiple=(_LAST_ROWS, BLOCK, BLOCK),
            arguments=partial(_fp8_arguments, bench, depth, contract == "gemm/block_scaled"),
            peers={"torch._scaled_mm": partial(_scaled_mm, is_fast)},
            checked=_fp8_corner,
            checked_output=_corner,
            operations=2 * depth**3,
            exact=_exact_fp8,
        )


def _weight_only(
    bench: Workbench, bits: int, rows: int, group: int | None, depth: int, columns: int
) -> Job:
    peers: dict[str, Peer] = {
        "torch.mm, bf16 [K, N]": partial(_on_dequantised, False),
        "torch.mm, bf16 [N, K]": partial(_on_dequantised, True),
    }
    if bits == 4 and bench.target.device.type == "cuda":
        # It always takes zero points, so its claim is no twin.
        peers["torch's int4 kernel"] = _torch_int4
    return Job(
        contract="gemm/weight_only",
        options=mma_sync_of(bench.target) | {"layout": f"ft.sm80.int{bits}", "group": group},
        label=f"{rows}x{columns}x{depth}",
        shape_multiple=(min(rows, _LAST_ROWS), 64, _GROUP),
        arguments=partial(_weight_only_arguments, bench, bits, group, rows, columns, depth),
        peers=peers,
        checked=_weight_only_corner,
        checked_output=_corner,
        operations=2 * rows * columns * depth if rows > FEW_ROWS else 0,
        exact=_exact_weight_only,
    )


def _corner(output: Tensor) -> Tensor:
    return output[-_LAST_ROWS:, -_LAST_COLUMNS:]


def _weight_only_corner(arguments: Arguments) -> Arguments:
    """The layout keeps the bytes of the last columns together at its end."""
    x, weight, scales = arguments
    kept = weight.numel() // scales.shape[-1] * _LAST_COLUMNS
    last_columns = weight.view(-1)[-kept:].view(len(weight), -1)
    return x[-_LAST_ROWS:], last_columns, scales[..., -_LAST_COLUMNS:]


def _fp8_corner(arguments: Arguments) -> Arguments:
    a, b, a_scale, b_scale = arguments
    if a_scale.ndim:
        a_scale, b_scale = a_scale[-_LAST_ROWS:], b_scale[-_LAST_COLUMNS // BLOCK :]
    return a[-_LAST_ROWS:], b[-_LAST_COLUMNS:], a_scale, b_scale


def _scales(bench: Workbench, *shape: int) -> Tensor:
    return (1 + torch.rand(shape, device=bench.target.device)) / 128


def _weight_only_arguments(
    bench: Workbench, bits: int, group: int | None, rows: int, columns: int, depth: int
) -> Arguments:
    half = 1 << (bits - 1)
    codes = (bench.gaussian(depth, columns) * (half / 3)).round().clamp(-half, half - 1)
    weight = device.pack(codes.to(torch.int8), f"ft.sm80.int{bits}").view(torch.int8)
    scales = _scales(bench, depth // group, columns) if group else _scales(bench, columns)
    return bench.gaussian(rows, depth), weight.view(depth, -1), scales.bfloat16()


def _codes(weight: Tensor, columns: int) -> Tensor:
    bits = 8 * weight.shape[1] // columns
    return device.unpack(weight, f"ft.sm80.int{bits}", (len(weight), columns))


def _dequantised(weight: Tensor, scales: Tensor) -> Tensor:
    """[K, N], in the type of the scales."""
    by_group = scales.view(-1, 1, scales.shape[-1])
    codes = _codes(weight, scales.shape[-1])
    return (codes.view(len(by_group), -1, codes.shape[1]) * by_group).view(codes.shape)


def _exact_weight_only(x: Tensor, weight: Tensor, scales: Tensor) -> Tensor:
    return x[-_LAST_ROWS:].double() @ _dequantised(weight, scales.double())


def _on_dequantised(k_last: bool, x: Tensor, weight: Tensor, scales: Tensor) -> Call:
    values = _dequantised(weight, scales)
    return partial(torch.mm, x, values.T.contiguous().T if k_last else values)


def _torch_int4(x: Tensor, weight: Tensor, scales: Tensor) -> Call:
    columns = scales.shape[-1]
    codes = (_codes(weight, columns).T + 8).to(torch.uint8)
    packed = torch._convert_weight_to_int4pack(
        (codes[:, ::2] << 4 | codes[:, 1::2]).contiguous(), 8
    )
    by_group = scales.expand(len(weight) // _GROUP, columns)
    with_zeros = torch.stack([by_group, torch.zeros_like(by_group)], -1)
    return partial(torch._weight_int4pack_mm, x, packed, _GROUP, with_zeros)


def _fp8_arguments(bench: Workbench, size: int, by_block: bool) -> Arguments:
    """Codes that fill the format, since a GPU draws less power, and runs faster, on small ones."""
    a, b = ((bench.gaussian(size, size) * 90).clamp(-448, 448) for _ in range(2))
    blocks = size // BLOCK
    shapes = ((size, blocks), (blocks, blocks)) if by_block else ((), ())
    scales = (_scales(bench, *shape) for shape in shapes)
    return a.to(torch.float8_e4m3fn), b.to(torch.float8_e4m3fn), *scales


def _scaled_mm(is_fast: bool, a: Tensor, b: Tensor, a_scale: Tensor, b_scale: Tensor) -> Call:
    scales = (a_scale.T.contiguous().T, b_scale.T) if a_scale.ndim else (a_scale, b_scale)
    return partial(
        torch._scaled_mm, a, b.T, *scales, out_dtype=torch.bfloat16, use_fast_accum=is_fast
    )


def _exact_fp8(a: Tensor, b: Tensor, a_scale: Tensor, b_scale: Tensor) -> Tensor:
    if a_scale.ndim:
        a_scale = a_scale[-_LAST_ROWS:].repeat_interleave(BLOCK, 1)
        b_scale = b_scale.repeat_interleave(BLOCK, 0).repeat_interleave(BLOCK, 1)
    return (a[-_LAST_ROWS:].double() * a_scale) @ (b.double() * b_scale).T
