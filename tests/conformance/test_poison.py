"""Unwritten memory is caught however a kernel allocates. This pins torch's private interfaces."""

import numpy as np
import pytest
import torch

from bitparity.conformance import check
from bitparity.device.runtime.targets import get_target
from zoo import parts


def leave_the_padding(scales: torch.Tensor) -> torch.Tensor:
    return parts.swizzle(scales, torch.empty)


def allocating_with(empty):
    def interleave(scales):
        rows, columns = -(-scales.shape[0] // 128), -(-scales.shape[1] // 4)
        padded = empty((128 * rows, 4 * columns), np.uint8)
        padded[: scales.shape[0], : scales.shape[1]] = scales
        return padded.reshape(rows, 4, 32, columns, 4).swapaxes(1, 3).ravel()

    return interleave


def assert_caught_every_time(kernel, **keywords):
    for _ in range(3):
        (result,) = check(kernel, "pack/scale_128x4", only="memory", **keywords).results
        assert result.status == "fail"
        assert result.failure.cause.id == "unwritten-padding"


@pytest.fixture
def device():
    return get_target().device


def test_torch_empty(device):
    assert_caught_every_time(leave_the_padding, device=device)


def test_inside_a_custom_operator(device):
    operator = torch.library.custom_op(
        "bitparity_tests::interleave", leave_the_padding, mutates_args=()
    )
    assert_caught_every_time(lambda scales: operator(scales), device=device)


def test_numpy_empty():
    assert_caught_every_time(allocating_with(np.empty), framework="numpy")


@pytest.mark.gpu
def test_cupy_empty():
    cupy = pytest.importorskip("cupy")
    assert_caught_every_time(allocating_with(cupy.empty), framework="cupy")
    verdict = check(
        lambda x: cupy.rint(x).clip(-128, 127).astype(cupy.int8),
        "cast/int8",
        framework="cupy",
        dtypes=["float32", "float16"],
    )
    assert verdict.passed, str(verdict)


@pytest.mark.slow
def test_below_the_dispatcher(device):
    def from_raw_storage(scales):
        def allocate(shape, dtype, device):
            storage = torch.UntypedStorage(shape[0] * shape[1], device=device)
            return scales.new_empty(0).set_(storage).view(shape)

        return parts.swizzle(scales, allocate)

    assert_caught_every_time(from_raw_storage, device=device)


def test_a_compiled_kernel_stays_compiled(device):
    def backend(graph, example_inputs):
        return lambda *arguments: [each + 1 for each in graph(*arguments)]

    # Only the compiled version adds the 1 back.
    compiled = torch.compile(lambda x: parts.e4m3(x) - 1, backend=backend, dynamic=True)
    verdict = check(
        lambda x: compiled(x.flatten()).view(x.shape),
        "cast/e4m3fn",
        dtypes="float32",
        only="memory",
        device=device,
    )
    assert verdict.passed, str(verdict)
