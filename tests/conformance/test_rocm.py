"""A ROCm build of torch, mocked: its tensors are on the CPU, and its runtime is a few callbacks."""

import ctypes
from contextlib import nullcontext
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest
import torch
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_map

from bitparity import reference as ref
from bitparity.conformance import check
from bitparity.conformance.calling import streams
from bitparity.conformance.calling.caller import Caller
from bitparity.conformance.engine import environment
from bitparity.conformance.engine.declaring import make_kernel
from bitparity.conformance.judging.judge import judge
from bitparity.conformance.ops.catalogue import get_contract
from bitparity.conformance.ops.gemm.sums.summation import generation_of
from bitparity.device.runtime import driver, gpu

CACHES = (driver._library, gpu.architecture, generation_of, environment._machine)
STREAM = 0x7F00_0000_0001


class OnTheCpu(TorchFunctionMode):
    def __torch_function__(self, func, types, args=(), kwargs=None):
        def moved(each):
            return "cpu" if isinstance(each, torch.device) and func is not torch.device else each

        return func(*tree_map(moved, args), **tree_map(moved, kwargs or {}))


@pytest.fixture
def rocm(monkeypatch):
    """One gfx90a, whose allocator has a cached segment of which the second half is free."""
    seen = SimpleNamespace(segment=np.zeros(64, np.uint8), delays=[], status=0)
    seen.properties = SimpleNamespace(gcnArchName="gfx90a:sramecc+:xnack-")
    blocks = [{"state": state, "size": 32} for state in ("active_allocated", "inactive")]
    segment = {"device": 0, "segment_pool_id": (0, 0), "address": seen.segment.ctypes.data}
    pointer, size = ctypes.c_void_p, ctypes.c_size_t

    @ctypes.CFUNCTYPE(ctypes.c_int, pointer, ctypes.c_ubyte, size, pointer)
    def memset(address, byte, count, stream):
        ctypes.memset(address, byte, count)
        return seen.status

    @ctypes.CFUNCTYPE(ctypes.c_int, pointer, pointer, size)
    def launch(stream, function, argument):
        seen.delays.append((stream, function, argument))
        return seen.status

    load, hip = ctypes.CDLL, SimpleNamespace(hipMemsetD8Async=memset, hipLaunchHostFunc=launch)
    monkeypatch.setattr(
        ctypes, "CDLL", lambda path: hip if path == torch._C.__file__ else load(path)
    )
    monkeypatch.setattr(torch.version, "hip", "7.0.51831")
    answers = {
        "is_available": True,
        "device_count": 1,
        "get_device_name": "AMD Instinct MI250X",
        "get_device_capability": (9, 0),
        "get_device_properties": seen.properties,
        "memory_snapshot": [segment | {"blocks": blocks}],
        "Stream": SimpleNamespace(cuda_stream=STREAM),
        "current_stream": SimpleNamespace(cuda_stream=STREAM),
        "synchronize": None,
        "device": nullcontext(),
        "stream": nullcontext(),
    }
    for name, answer in answers.items():
        monkeypatch.setattr(torch.cuda, name, mock.Mock(return_value=answer))
    for each in CACHES:
        each.cache_clear()
    with OnTheCpu():
        yield seen
    for each in CACHES:
        each.cache_clear()


def to_bf16(x):
    return x.bfloat16()


ON_THE_GPU = {"device": "cuda", "dtypes": ["float32"]}


def test_a_torch_kernel_is_checked_under_poison(rocm):
    verdict = check(to_bf16, "cast/bf16", only=["values", "memory"], **ON_THE_GPU)
    assert verdict.passed, str(verdict)
    assert not rocm.segment[:32].any()
    assert rocm.segment[32:].all()
    rocm.status = 101
    with pytest.raises(ref.SetupError, match="refuses hipMemsetD8Async, with error 101"):
        driver.fill(rocm.segment.ctypes.data, 0, 1, torch.cuda.current_stream())


def test_a_side_stream_is_held_up_by_hip(rocm):
    kernel = make_kernel(to_bf16, "cast/bf16", **ON_THE_GPU)
    inputs = kernel.contract.ordinary((4, 8), np.dtype(np.float32))
    outputs = streams.on_a_side_stream(Caller(kernel), inputs)
    assert not any(each.mismatches for each in judge(kernel.contract, inputs, outputs))
    sleep = ctypes.cast(ctypes.CDLL(None).usleep, ctypes.c_void_p).value
    assert rocm.delays == [(STREAM, sleep, 25_000)]


def test_the_machine_is_described_as_amds(rocm):
    assert environment.machine_of(make_kernel(to_bf16, "cast/bf16", **ON_THE_GPU)) == {
        "gpu": "AMD Instinct MI250X",
        "architecture": "gfx90a",
        "driver": "HIP 7.0.51831",
    }


@pytest.mark.parametrize(
    ("architecture", "generation", "words"),
    [("gfx942:xnack-", "cdna3", "24 fraction bits, in 2 interleaved"), ("gfx90a", None, "13 frac")],
)
def test_a_gpu_gets_the_models_of_its_generation(rocm, architecture, generation, words):
    rocm.properties.gcnArchName = architecture
    assert generation_of("cuda:0") == generation
    summation = get_contract("gemm/fp8").specialize("cuda:0", {}).summation
    assert words in summation.weakest("e4m3fnuz").describe()


@pytest.mark.parametrize("command", ["run", "probe"])
def test_cuda_sources_are_refused_with_one_message(rocm, call, command):
    rocm.properties.gcnArchName = "gfx942"
    status, printed = call(command)
    assert status == 2
    assert "is a ROCm build, and .cu kernels need an NVIDIA GPU" in printed
