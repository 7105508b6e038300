"""Hopper's FP8 GEMM and the probe's kernels: compiled everywhere, and run where they can be."""

import pytest
import torch

from bitparity import device
from bitparity.conformance import assert_matches
from bitparity.conformance.adapters.in_tree import in_tree_kernel
from bitparity.conformance.adapters.in_tree.tensor_cores import FAST, PROMOTED
from bitparity.conformance.core.settings import Settings
from bitparity.conformance.engine.run import run_check
from bitparity.device.ops.fp8_wgmma import why_unavailable
from bitparity.device.ops.single_instructions import program_for
from bitparity.device.runtime.nvrtc import compile_for
from bitparity.device.runtime.program import KERNEL_FOLDER, Program
from bitparity.device.runtime.targets import get_target
from bitparity.reference.base.errors import InputError, SetupError

TARGET = get_target()
UNAVAILABLE = why_unavailable(TARGET.device)


def operands(rows, columns, depth, on="cpu"):
    torch.manual_seed(0)
    return [(torch.randn(n, depth) * 30).to(on, torch.float8_e4m3fn) for n in (rows, columns)]


def test_it_compiles_for_hopper():
    entries = (
        "fp8_wgmma<E4M3, E5M2, FP32, Summing::fast>",
        "fp8_wgmma<E5M2, E4M3, FP16, Summing::promoted>",
        "fp8_wgmma<E4M3, E4M3, BF16, Summing::block_scaled>",
    )
    program = Program(KERNEL_FOLDER / "gemm/fp8_wgmma.cu", entries)
    assert set(compile_for(program, "sm_90a").symbols) == set(entries)


@pytest.mark.parametrize("architecture", ["sm_80", "sm_89", "sm_90a", "sm_100a", "sm_120a"])
def test_the_probes_instructions_exist_where_it_runs_them(architecture):
    program = program_for(architecture)
    assert set(compile_for(program, architecture).symbols) == set(program.entries)


def test_it_is_skipped_on_the_host_with_the_reason():
    kernel = in_tree_kernel("gemm/fp8", PROMOTED, get_target("host"), None)
    result = run_check(kernel, "values", Settings()).result
    assert (result.status, result.elements) == ("skip", 0)
    assert "needs Hopper's wgmma" in result.reason
    with pytest.raises(SetupError, match="needs Hopper's wgmma"):
        device.hopper_gemm(*operands(4, 16, 32), 1.0, 1.0)


@pytest.mark.parametrize(
    "options", [{"form": "NN"}, {"activation": "gelu"}, {"promote_every": 64}, {"a_format": "bf16"}]
)
def test_it_claims_no_options_that_it_lacks(options):
    assert in_tree_kernel("gemm/fp8", FAST | options, TARGET, None) is None


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda a, b: {"a": a.half()}, "use float8_e4m3fn or float8_e5m2"),
        (lambda a, b: {"a": a[0]}, "give a matrix"),
        (lambda a, b: {"b": b[:, :16]}, "a has K = 32 and b has K = 16"),
        (lambda a, b: {"a": a[:, :0], "b": b[:, :0]}, "K is 0"),
        (lambda a, b: {"b": b[:8]}, "give multiples of 16"),
        (lambda a, b: {"a_scale": None}, "missing"),
        (lambda a, b: {"b_scale": torch.ones(3)}, "give 1, or one for each of 16 rows"),
        (lambda a, b: {"summing": "block_scaled"}, r"give torch.float32 \[4, 1\]"),
        (lambda a, b: {"b": b.to("meta")}, "move them all to one device"),
        (lambda a, b: {"summing": "split"}, "unknown summing"),
        (lambda a, b: {"out_dtype": torch.int8}, "use float32, float16 or bfloat16"),
    ],
)
def test_a_wrong_call_is_refused(change, message):
    a, b = operands(4, 16, 32)
    arguments = {"a": a, "b": b, "a_scale": torch.ones(()), "b_scale": torch.ones(())}
    with pytest.raises(InputError, match=message):
        device.hopper_gemm(**arguments | change(a, b))


# The second shape gives every block of threads several tiles, with tails in M, N and K.
@pytest.mark.gpu
@pytest.mark.skipif(bool(UNAVAILABLE), reason=UNAVAILABLE)
@pytest.mark.parametrize("sizes", [(56, 272, 4096), (4100, 4112, 144)])
@pytest.mark.parametrize("summing", ["fast", "promoted", "block_scaled"])
def test_its_outputs_equal_the_models(summing, sizes):
    rows, columns, depth = sizes
    contract, shapes = "gemm/fp8", [(rows, 1), (columns, 1)]
    options = (PROMOTED if summing == "promoted" else FAST) | {"scales": "row"}
    if summing == "block_scaled":
        depth -= depth % 128
        contract, options = "gemm/block_scaled", FAST
        shapes = [(rows, depth // 128), (-(-columns // 128), depth // 128)]
    inputs = operands(rows, columns, depth, TARGET.device)
    inputs += [torch.rand(shape, device=TARGET.device) + 0.5 for shape in shapes]
    assert_matches(contract, inputs, device.hopper_gemm(*inputs, summing=summing), **options)
