"""The weight-only GEMM, on the GPU if there is one and else on the host's twin of mma.sync."""

from dataclasses import replace

import pytest
import torch

from bitparity import device
from bitparity.conformance import assert_matches
from bitparity.conformance.adapters.in_tree import in_tree_kernel
from bitparity.conformance.adapters.in_tree.tensor_cores import mma_sync_of
from bitparity.conformance.calling.frameworks import tensor_from
from bitparity.conformance.core.settings import Settings
from bitparity.conformance.engine.run import run_check
from bitparity.device.ops import weight_only_mma
from bitparity.device.runtime.launching import kernels_from
from bitparity.device.runtime.program import KERNEL_FOLDER
from bitparity.device.runtime.targets import get_target
from bitparity.reference.base.arrays import FLOAT_DTYPES
from bitparity.reference.base.errors import InputError
from zoo.cuda_faults import edited_copy

TARGET, HOST = get_target(), get_target("host")


def packed(codes, bits):
    return device.pack(codes, f"ft.sm80.int{bits}").view(torch.int8).view(len(codes), -1)


def problem(bits, dtype, rows, columns, depth, group=None, extras=False, on=TARGET):
    generator = torch.Generator().manual_seed(rows)

    def gaussian(*shape):
        return torch.randn(shape, generator=generator).to(on.device, dtype)

    half = 1 << (bits - 1)
    codes = torch.randint(-half, half, (depth, columns), generator=generator, dtype=torch.int8)
    per_group = (depth // group, columns) if group else (columns,)
    inputs = [gaussian(rows, depth), packed(codes.to(on.device), bits), gaussian(*per_group) / 64]
    options = mma_sync_of(on) | {"layout": f"ft.sm80.int{bits}", "group": group}
    if extras:
        inputs += [gaussian(*per_group) / 16, gaussian(columns)]
        options |= {"zero_points": "float", "bias": True}
    return inputs, options


# Each number of rows takes another build. The columns leave idle warps, and K a short last stage,
# a short last run, or fewer runs than teams.
@pytest.mark.parametrize(
    ("bits", "dtype", "sizes", "group", "activation"),
    [
        (4, torch.bfloat16, (1, 64, 4096), None, None),
        (8, torch.float16, (3, 64, 4096), None, None),
        (8, torch.bfloat16, (16, 320, 448), 64, "identity"),
        (4, torch.float16, (13, 704, 1152), 128, "relu"),
        (4, torch.bfloat16, (45, 192, 512), 256, "silu"),
        (8, torch.float16, (20, 64, 320), None, "identity"),
        (4, torch.bfloat16, (70, 448, 320), 64, None),
    ],
)
def test_every_output_equals_the_models(bits, dtype, sizes, group, activation):
    inputs, options = problem(bits, dtype, *sizes, group, extras=bool(activation))
    chosen = {"activation": activation or "identity"}
    y = device.weight_only_gemm(*inputs, group=group, **chosen)
    assert_matches("gemm/weight_only", inputs, y, **options, **chosen)


@pytest.mark.parametrize("split_k", [1, 3, 7, 100])
def test_it_splits_k_as_it_is_told(split_k):
    """Large terms that cancel across K leave sums whose last bits show the order."""
    inputs, options = problem(4, torch.float16, 2, 64, 1664, 128)
    x, weight, scales = inputs
    scales[0] *= 4096
    scales[-1], x[:, -128:] = -scales[0], x[:, :128]
    strips = weight.view(16, 13, -1)
    strips[:, -1] = strips[:, 0]
    y = device.weight_only_gemm(*inputs, group=128, split_k=split_k)
    assert_matches("gemm/weight_only", inputs, y, **options | {"split_k": split_k})
    assert not torch.equal(y, device.weight_only_gemm(*inputs, group=128))


@pytest.mark.parametrize("limits", [(1, 227 << 10), (3, 163 << 10), (132, 99 << 10)])
def test_the_size_of_the_gpu_changes_no_bit(limits, monkeypatch):
    inputs, _ = problem(4, torch.bfloat16, 33, 128, 640, 64, extras=True, on=HOST)
    expected = device.weight_only_gemm(*inputs, group=64)
    monkeypatch.setattr(weight_only_mma, "_HOST_LIMITS", limits)
    assert torch.equal(device.weight_only_gemm(*inputs, group=64), expected)


def test_an_empty_sum_leaves_the_bias():
    inputs, _ = problem(4, torch.bfloat16, 2, 64, 64, extras=True)
    x, weight, scales, zeros, bias = inputs
    y = device.weight_only_gemm(x[:, :0], weight[:0], scales, zeros, bias)
    assert torch.equal(y, bias.expand(2, -1))


@pytest.mark.parametrize("experts", [True, "contiguous"])
def test_each_expert_has_its_own_rows_and_weights(experts):
    options = mma_sync_of(TARGET) | {"experts": experts, "group": 64, "bias": True}
    kernel = in_tree_kernel("gemm/weight_only", options, TARGET, None)
    inputs = kernel.contract.ordinary((3, 9, 64, 128), FLOAT_DTYPES["bfloat16"])
    given = [tensor_from(a).to(TARGET.device) for a in kernel.contract.signature.arguments(inputs)]
    assert_matches("gemm/weight_only", given, kernel.function(*given), **options)


def test_it_keeps_to_its_memory():
    options = mma_sync_of(TARGET) | {"group": 128, "zero_points": "float", "bias": True}
    kernel = replace(
        in_tree_kernel("gemm/weight_only", options, TARGET, None), dtypes=("bfloat16",)
    )
    assert run_check(kernel, "memory", Settings()).result.status == "pass"


def test_a_weight_is_rounded_once_with_its_zero():
    """3 * (1 + 2^-7) is a tie in bfloat16, which the smallest of zeros breaks."""
    x = torch.eye(1, 64, dtype=torch.bfloat16, device=TARGET.device)
    weight = packed(torch.full((64, 64), 3, dtype=torch.int8, device=TARGET.device), 4)
    zeros = torch.tensor([0, -(2.0**-100), 2.0**-100, 0] * 16).to(x)
    y = device.weight_only_gemm(x, weight, torch.full_like(zeros, 1 + 2**-7), zeros)
    assert y[0, :3].tolist() == [3 + 2 / 64, 3 + 1 / 64, 3 + 2 / 64]


@pytest.mark.parametrize(
    "edit",
    [
        ("lane % 8 * 2 + lane / 8 % 2;", "lane % 16;"),
        ("wait_for_copies<S::kInRing - 2>", "wait_for_copies<S::kInRing - 1>"),
        ("      meet_block();\n      fetch();", "      fetch();\n      meet_block();"),
    ],
    ids=["columns out of order", "a wait too short", "a stage refilled too soon"],
)
def test_the_twins_show_a_fault_of_layout_or_ordering(edit):
    inputs, _ = problem(4, torch.bfloat16, 1, 64, 4096, on=HOST)
    with kernels_from(edited_copy(KERNEL_FOLDER, "gemm/weight_only_mma.cu", *edit)):
        faulty = device.weight_only_gemm(*inputs)
    assert (faulty != device.weight_only_gemm(*inputs)).float().mean() >= 0.5


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda x, w, s: {"activation": "geglu"}, "a gated activation takes two products"),
        (lambda x, w, s: {"activation": "tanh"}, "unknown activation"),
        (lambda x, w, s: {"x": x[None]}, r"x has shape \[1, 2, 128\]; give a matrix"),
        (lambda x, w, s: {"weight": w.view(-1)}, "weight has shape .*give a matrix"),
        (lambda x, w, s: {"x": x.float()}, "use float16 or bfloat16"),
        (lambda x, w, s: {"weight": w.int()}, "packed bytes as int8"),
        (lambda x, w, s: {"x": x[:, :64]}, "x has K = 64"),
        (lambda x, w, s: {"scales": s[:48]}, "scales has N = 48"),
        (lambda x, w, s: {"scales": s.half()}, "scales is torch.float16"),
        (lambda x, w, s: {"scales": s[0]}, r"scales is torch.bfloat16 \[\]"),
        (lambda x, w, s: {"scales": s[:32], "weight": w[:, :16]}, "give multiples of 64"),
        (lambda x, w, s: {"group": 64}, r"give torch.bfloat16 \[2, 64\]"),
        (lambda x, w, s: {"group": 32}, "give 64, 128 or a larger power of two"),
        (lambda x, w, s: {"split_k": 0}, "split_k is 0"),
        (lambda x, w, s: {"bias": s[:32]}, r"bias is torch.bfloat16 \[32\]"),
        (lambda x, w, s: {"zero_points": w[0]}, "zero_points is torch.int8"),
    ],
)
def test_a_wrong_call_is_refused(change, message):
    (x, weight, scales), _ = problem(4, torch.bfloat16, 2, 64, 128)
    arguments = {"x": x, "weight": weight, "scales": scales} | change(x, weight, scales)
    with pytest.raises(InputError, match=message):
        device.weight_only_gemm(**arguments)
