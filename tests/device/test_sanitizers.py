"""`--sanitize address` finds faults that change no output."""

import subprocess

import pytest
from command import bitparity

from bitparity import device
from bitparity.conformance.cli.launching import sanitized_workers
from bitparity.conformance.plugin.isolation import host_finding
from bitparity.reference.base.errors import SetupError
from bitparity.reports import read_record

READS_ON = """
// bitparity: contract = "cast/int8"
// bitparity: dtypes = ["float32"]
// bitparity: launch = "cast<<<ceil_div(numel, 256), 256>>>(x, codes, numel)"
__global__ void cast(const float* x, signed char* codes, long long count) {
  const long long i = 256ll * blockIdx.x + threadIdx.x;
  const volatile float value = x[i];
  if (i < count) codes[i] = min(max(__float2int_rn(value), -128), 127);
}
"""

FAULTS = """
__device__ int item(const int* volatile items, long long i) { return items[i]; }
template <class T>
__global__ void faults(int* x, long long fault) {
  __shared__ T tile[32];
  T own[4] = {};
  __syncthreads();
  x[0] = item(tile, 31 + (fault == 1)) + item(own, 3 + (fault == 2));
  x[0] = item((int*)bitparity_host::grid->dynamic_shared, 15 + (fault == 3));
  x[0] = *(long long*)(x + (fault == 4));
  x[0] = 1u << (31 + (fault == 5));
  x[0] = int(1e9f * (fault == 6 ? 3 : 2));
}
"""
FINDINGS = [
    None,
    "global-buffer-overflow",
    "stack-buffer-overflow",
    "use-after-poison",
    "misaligned address",
    "shift exponent 32",
    "outside the range of representable values",
]
EACH_IN_A_FORK = f"""
import os, pathlib, sys, types, numpy
# The package's own __init__ imports torch, which is slow under a sanitiser.
sys.modules["bitparity.device"] = package = types.ModuleType("bitparity.device")
package.__path__ = {device.__path__}
from bitparity.device.runtime.host import launch
from bitparity.device.runtime.program import Program
program = Program(pathlib.Path("faults.cu").absolute(), ("faults<int>",))
for fault in range({len(FINDINGS)}):
    if os.fork() == 0:
        os.dup2(os.open(str(fault), os.O_CREAT | os.O_WRONLY), 2)
        x = numpy.zeros(4, numpy.int32)
        arguments = numpy.uint64([x.ctypes.data, fault])
        launch(program, "faults<int>", (2, 1, 1), (64, 1, 1), arguments, 64)
        os._exit(0)
    print(os.wait()[1] != 0)
"""


@pytest.fixture
def sanitized_python():
    try:
        with sanitized_workers("address", [], 1) as arguments:
            yield arguments[0].partition("python=")[2]
    except SetupError as error:
        pytest.skip(str(error))


@pytest.mark.slow
@pytest.mark.usefixtures("sanitized_python")
def test_a_read_past_the_end_is_reported_with_its_line_and_input(tmp_path):
    (tmp_path / "wild.cu").write_text(READS_ON)
    options = ("--device", "cpu", "--sanitize", "address", "-k", "shapes")
    done = bitparity("check", "wild.cu", *options, cwd=tmp_path)
    assert done.returncode == 1, done.stderr
    (result,) = read_record(tmp_path / "bitparity-report").results
    assert result.status == "crash"
    assert "heap-buffer-overflow wild.cu:7" in result.reason
    assert result.failure.saved_as


@pytest.mark.slow
def test_each_kind_of_memory_stays_guarded_across_a_barrier(sanitized_python, tmp_path):
    (tmp_path / "faults.cu").write_text(FAULTS)
    ended = subprocess.check_output([sanitized_python, "-c", EACH_IN_A_FORK], cwd=tmp_path)
    assert ended.split() == [b"False"] + [b"True"] * (len(FINDINGS) - 1)
    for fault, expected in enumerate(FINDINGS):
        said = (tmp_path / str(fault)).read_text()
        assert expected in (host_finding(said) or said) if expected else not said


def test_a_python_kernel_is_refused_since_nothing_would_watch_it(call, tmp_path):
    (tmp_path / "mine.py").write_text("def cast(x): ...")
    options = ("--contract", "cast/int8", "--device", "cpu", "--sanitize", "address")
    status, printed = call("check", "mine.py:cast", *options)
    assert (status, "watches only CUDA sources" in " ".join(printed.split())) == (2, True)
