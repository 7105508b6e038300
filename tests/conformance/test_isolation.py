"""A kernel that takes its process down costs one result, not the run."""

import os
import signal
import subprocess
import sys
import time

import pytest
import torch
from command import COMMAND, bitparity, statuses

from bitparity.reports import read_record

KERNELS = """
import ctypes, pathlib, torch
from bitparity.conformance import implements

@implements("cast/e5m2", dtypes=["float32"])
def dies_on_nan(x):
    if x.isnan().any():
        ctypes.string_at(0)
    return x.to(torch.float8_e5m2)

@implements("cast/e5m2", dtypes=["float32"])
def hangs_when_empty(x):
    if x.numel() == 0:
        pathlib.Path("hanging").touch()
        ctypes.PyDLL(None).sleep(600)  # holds the GIL
    return x.to(torch.float8_e5m2)
"""

WILD_STORE = """
// bitparity: contract = "cast/int8"
// bitparity: dtypes = ["float32"]
// bitparity: launch = "cast<<<ceil_div(numel, 256), 256>>>(x, codes, numel)"
__global__ void cast(const float* x, signed char* codes, long long count) {
  const long long i = 256ll * blockIdx.x + threadIdx.x;
  if (i < count) codes[STORE_AT] = min(max(__float2int_rn(x[i]), -128), 127);
}
"""


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "kernels.py").write_text(KERNELS)
    return tmp_path


def test_a_crash_and_a_hang_are_reported_with_their_inputs(folder):
    done = bitparity("check", "kernels.py", "--timeout", 8, "--skip", "memory", cwd=folder)
    assert done.returncode == 1, done.stderr
    record = read_record(folder / "bitparity-report")
    failed = {(result.kernel, result.check): result for result in record.results if result.failed}
    assert record.complete
    assert set(failed) == {("dies_on_nan", "nonfinite"), ("hangs_when_empty", "shapes")}
    assert sum(result.status == "pass" for result in record.results) == 12

    crash, hang = failed.values()
    assert (crash.status, crash.failure.inputs[0].shown[0].value) == ("crash", "NaN")
    assert "Segmentation fault" in crash.reason
    assert (hang.status, hang.failure.inputs[0].shape) == ("timeout", [0, 1])
    replayed = bitparity("replay", crash.failure.saved_as, cwd=folder / "bitparity-report")
    assert replayed.returncode == 1
    assert "died of SIGSEGV" in replayed.stdout


def test_ctrl_c_still_writes_the_report(folder):
    # A shell that runs the tests in the background has them ignore SIGINT.
    with_sigint = (
        "import os, signal, sys; signal.signal(2, signal.SIG_DFL); os.execv(sys.argv[1], "
        "sys.argv[1:])"
    )
    running = subprocess.Popen(
        [sys.executable, "-c", with_sigint, *COMMAND, "check", "kernels.py:hangs_when_empty"],
        cwd=folder,
        start_new_session=True,
        stdout=subprocess.PIPE,
        text=True,
    )
    while not (folder / "hanging").exists():
        assert running.poll() is None
        time.sleep(0.1)
    os.killpg(running.pid, signal.SIGINT)
    assert "Incomplete" in running.communicate(timeout=120)[0]
    assert running.returncode == 130
    record = read_record(folder / "bitparity-report")
    assert (record.complete, record.passed, statuses(record.results)["values"]) == (
        False,
        False,
        "pass",
    )


def test_a_wild_store_is_a_crash_on_either_target(call, tmp_path):
    (tmp_path / "wild.cu").write_text(
        WILD_STORE.replace("STORE_AT", "x[i] != x[i] ? 1ll << 46 : i")
    )
    status, _ = call("check", "wild.cu")
    found = statuses(read_record(tmp_path / "bitparity-report").results)
    assert status == 1
    assert found.pop("nonfinite") == "crash"
    assert set(found.values()) == {"pass", "skip"}


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_the_sanitizer_finds_a_read_that_changes_no_output(tmp_path):
    reads_on = WILD_STORE.replace(
        "  if (i <", "  *(const volatile float*)(x + i);\n  if (i <"
    ).replace("STORE_AT", "i")
    (tmp_path / "wild.cu").write_text(reads_on)
    done = bitparity(
        "check", "wild.cu", "--sanitize", "memcheck", "-k", "shapes or boundaries", cwd=tmp_path
    )
    if "compute-sanitizer" in done.stderr and done.returncode == 2:
        pytest.skip(done.stderr)
    boundaries, shapes = read_record(tmp_path / "bitparity-report").results
    assert (boundaries.status, shapes.failed) == ("pass", True)
    assert "Invalid __global__ read" in done.stdout


def test_plain_pytest_collects_kernels_under_their_ids(folder):
    (folder / "test_mine.py").write_text(
        "from kernels import dies_on_nan\nalias = dies_on_nan\ndef test_something_else(): pass\n"
    )
    options = ["-n1", "-rA", "--parity-out=report", "--parity-skip=shapes"]
    done = subprocess.run(
        [sys.executable, "-m", "pytest", *options], cwd=folder, capture_output=True, text=True
    )
    assert "PASSED test_mine.py::cast/e5m2:dies_on_nan:values" in done.stdout
    assert "FAILED test_mine.py::cast/e5m2:dies_on_nan:nonfinite" in done.stdout
    assert "PASSED test_mine.py::test_something_else" in done.stdout
    results = read_record(folder / "report").results
    assert (len(results), statuses(results)["nonfinite"]) == (12, "crash")
