import numpy as np
import pytest
import torch

from bitparity import device
from bitparity import reference as ref
from bitparity.device.runtime import host
from bitparity.device.runtime.launching import launch
from bitparity.device.runtime.program import KERNEL_FOLDER, CompileError, Program
from bitparity.device.runtime.targets import get_target
from bitparity.reference.recipes.arithmetic import evaluate

SOURCE = """
__global__ void reverse_tiles(const int* x, int* y) {
  extern __shared__ int tile[];
  const int base = (blockIdx.y * gridDim.x + blockIdx.x) * 64, own = threadIdx.y * 16 + threadIdx.x;
  tile[own] = x[base + own];
  __syncthreads();
  y[base + own] = tile[63 - own];
}
__global__ void warp_operations(int* y) {
  const int lane = threadIdx.x;
  y[lane] = __shfl_down_sync(~0u, lane, 3, 8);
  y[32 + lane] = __shfl_sync(~0u, lane * 2, 5);
  y[64 + lane] = __ballot_sync(~0u, lane % 8 == 1);
  atomicAdd(y + 96, lane);
}
__global__ void stuck(int* y) {
  if (threadIdx.x) __syncthreads();
  else y[0] = __shfl_xor_sync(~0u, 1, 1);
}
"""


@pytest.fixture(scope="module")
def program(tmp_path_factory):
    path = tmp_path_factory.mktemp("kernels") / "probes.cu"
    path.write_text(SOURCE)
    return Program(path, ("reverse_tiles", "warp_operations", "stuck"), foreign=True)


@pytest.fixture
def here():
    return get_target().device


def test_barriers_shared_memory_and_two_dimensional_indices(program, here):
    x = torch.arange(6 * 64, dtype=torch.int32, device=here)
    y = torch.zeros_like(x)
    launch(program, "reverse_tiles", (3, 2), [x, y], block=(16, 4), shared_bytes=256)
    assert torch.equal(y, x.view(6, 64).flip(1).flatten())


def test_shuffles_votes_and_atomics(program, here):
    y = torch.zeros(97, dtype=torch.int32, device=here)
    launch(program, "warp_operations", 1, [y], block=32)
    shifted = [lane + 3 if lane % 8 < 5 else lane for lane in range(32)]
    assert y.tolist() == shifted + [10] * 32 + [0x02020202] * 32 + [496]


def test_the_host_reports_a_deadlock_and_goes_on(program):
    y = torch.zeros(97, dtype=torch.int32)
    with pytest.raises(RuntimeError, match="deadlock"):
        launch(program, "stuck", 1, [y], block=32)
    launch(program, "warp_operations", 1, [y], block=32)
    assert y[96] == 496


def test_the_host_refuses_a_grid_that_a_gpu_would(program):
    with pytest.raises(RuntimeError, match="invalid launch configuration"):
        launch(
            program, "warp_operations", (1, 65536), [torch.zeros(97, dtype=torch.int32)], block=32
        )


def test_a_compile_error_names_the_file_and_line(tmp_path, here):
    (tmp_path / "broken.cu").write_text("\n__global__ void k(int* y) { y[0] = nonsense; }")
    with pytest.raises(CompileError, match=r"broken\.cu[:(]2"):
        launch(Program(tmp_path / "broken.cu", ("k",)), "k", 1, [torch.zeros(1, device=here)])


def test_no_compiler_is_named(monkeypatch):
    monkeypatch.delenv("CXX", raising=False)
    monkeypatch.setenv("PATH", "")
    with pytest.raises(ref.SetupError, match=r"needs a C\+\+17 compiler.*install one"):
        host.compiler_command()


def test_a_missing_gpu_is_never_replaced_by_the_host():
    with pytest.raises(ref.SetupError, match="target is 'cuda:99', but"):
        get_target("cuda:99")
    with pytest.raises(ref.InputError, match="Did you mean 'host'"):
        get_target("hots")


def test_rcp_stays_within_what_the_reference_allows(here):
    source = (
        "__global__ void rcp(float* x) { x += blockIdx.x * 256 + threadIdx.x; *x = "
        "approximate_reciprocal(*x); }"
    )
    program = Program(KERNEL_FOLDER / "common/instructions.cuh", ("rcp",), source)
    every_exponent = np.arange(1 << 16, dtype=np.uint32) << 16
    mantissas = (
        np.arange(0, 1 << 23, 1 if here.type == "cuda" else 64, dtype=np.uint32) | 0x3F800000
    )
    x = np.concatenate([every_exponent, mantissas]).view(np.float32)
    x = np.where(np.isnan(x), np.float32(1), x)
    result = torch.tensor(x, device=here)
    launch(program, "rcp", len(x) // 256, [result])
    low, high = (evaluate("rcp(x)", {"x": x}, side) for side in (-1, 1))
    assert ((low <= result.cpu().numpy()) & (result.cpu().numpy() <= high)).all()


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: device.cast(torch.ones(2, dtype=torch.int32), "e2m1"), "x has dtype torch.int32"),
        (lambda: device.cast(np.ones(2), "e2m1"), "x is a ndarray; pass a torch tensor"),
        (lambda: device.quantize(torch.ones(2, 48), "mxfp4.floor"), "48.*block of 32"),
        (lambda: device.quantize(torch.ones(1, 16) * 1024, "fp4_ue4m3.trtllm_cpu"), "1024 or more"),
        (
            lambda: device.dequantize(
                *[torch.ones(2, 16, dtype=torch.uint8)] * 2,
                "mxfp4.floor",
                scale_layout="scale_128x4",
            ),
            "512 are needed",
        ),
    ],
)
def test_launchers_name_bad_input(call, message):
    with pytest.raises(ref.InputError, match=message):
        call()
