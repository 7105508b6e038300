"""A kernel that takes its process down costs one result, not the run."""

import subprocess
import sys

import pytest
from command import bitparity, statuses

from bitparity.reports import read_record

KERNELS = """
import ctypes, torch
from bitparity.conformance import implements

@implements("cast/e5m2", dtypes=["float32"])
def dies_on_nan(x):
    if x.isnan().any():
        ctypes.string_at(0)
    return x.to(torch.float8_e5m2)

@implements("cast/e5m2", dtypes=["float32"])
def hangs_when_empty(x):
    if x.numel() == 0:
        ctypes.PyDLL(None).sleep(600)  # holds the GIL
    return x.to(torch.float8_e5m2)
"""

# One of the first two workers dies. Its replacement is dealt the last check while it imports, and
# goes on only once xdist has begun to shut down, which is when the other gets its own last check.
LATE = """
import os, pathlib, time, torch
def wait_for(name):
    while not os.path.exists(name):
        time.sleep(0.05)
if os.environ.get("PYTEST_XDIST_WORKER") == "gw2":
    pathlib.Path("importing").touch()
    wait_for("shutting down")

checks = set()
def f(x):
    if os.environ["PYTEST_XDIST_WORKER"] != "gw1":
        os._exit(1)
    wait_for("importing")
    checks.add(os.environ["PYTEST_CURRENT_TEST"])
    if len(checks) == 2:
        pathlib.Path("shutting down").touch()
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


@pytest.fixture(autouse=True)
def outside_a_worker(monkeypatch):
    monkeypatch.delenv("PYTEST_XDIST_WORKER", raising=False)


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "kernels.py").write_text(KERNELS)
    return tmp_path


@pytest.mark.slow
def test_a_crash_and_a_hang_are_reported_with_their_inputs(folder):
    skipped = "--skip=memory", "--skip=sizes"
    done = bitparity("check", "kernels.py", "--timeout", 8, *skipped, cwd=folder)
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
    assert "died while calling dies_on_nan: Segmentation fault" in replayed.stderr


@pytest.mark.parametrize(
    ("statement", "said"),
    [
        ("os._exit(0)", "The process exited"),
        ("raise KeyboardInterrupt", "It raised KeyboardInterrupt"),
        ("os.kill(os.getpid(), 15)", "It was sent SIGTERM"),
    ],
)
def test_any_way_out_of_a_call_gives_a_result(call, tmp_path, statement, said):
    (tmp_path / "leaves.py").write_text(f"import os\ndef f(x): {statement}")
    code, printed = call("check", tmp_path / "leaves.py:f", "--contract=cast/e5m2", "-k", "values")
    record = read_record(tmp_path / "bitparity-report")
    assert (code, record.complete, statuses(record.results)) == (1, True, {"values": "crash"})
    assert said in printed


@pytest.mark.slow
def test_a_replacement_that_starts_late_and_crashes_loses_no_result(call, tmp_path):
    (tmp_path / "late.py").write_text(LATE)
    chosen = "--contract=cast/e5m2", "-k", "values or boundaries or tiny or nonfinite"
    status, printed = call("check", tmp_path / "late.py:f", *chosen, "-n2")
    record = read_record(tmp_path / "bitparity-report")
    assert (status, record.complete, len(record.results)) == (1, True, 4), printed
    assert sum(result.status == "crash" for result in record.results) == 2


@pytest.mark.slow
@pytest.mark.parametrize(
    ("worker", "ending", "status", "said"),
    [
        ("gw0", "os._exit(0)", 2, "the worker gw0 did not start (it exited, crashed or hung)"),
        ("gw0", "ctypes.PyDLL(None).sleep(600)", 2, "the worker gw0 did not start"),
        ("gw1", "os._exit(0)", 1, "the worker gw1 died outside any check"),
        ("gw1", "1 / 0", 1, "cannot be imported at line 3: ZeroDivisionError"),
    ],
)
def test_an_import_that_fails_only_in_a_worker(call, tmp_path, worker, ending, status, said):
    (tmp_path / "k.py").write_text(
        "import ctypes, os\n"
        f"if os.environ.get('PYTEST_XDIST_WORKER') == {worker!r}:\n"
        f"    {ending}\n"
        "def f(x): os._exit(0)"
    )
    chosen = "--contract=cast/e5m2", "-k", "values or tiny", "--timeout=0.5"
    code, printed = call("check", tmp_path / "k.py:f", *chosen)
    assert (code, said in printed, "Traceback" in printed) == (status, True, False), printed
    assert not read_record(tmp_path / "bitparity-report").complete


@pytest.mark.slow
def test_a_wild_store_is_a_crash_on_either_target(call, tmp_path):
    (tmp_path / "wild.cu").write_text(
        WILD_STORE.replace("STORE_AT", "x[i] != x[i] ? 1ll << 46 : i")
    )
    status, _ = call("check", "wild.cu", "--skip=sizes")
    found = statuses(read_record(tmp_path / "bitparity-report").results)
    assert status == 1
    assert found.pop("nonfinite") == "crash"
    assert set(found.values()) == {"pass", "skip"}


@pytest.mark.gpu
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


@pytest.mark.slow
def test_plain_pytest_collects_kernels_under_their_ids(folder):
    (folder / "test_mine.py").write_text(
        "from kernels import dies_on_nan\nalias = dies_on_nan\ndef test_something_else(): pass\n"
    )
    options = ["-n1", "-rA", "--parity-out=report", "--parity-skip=shapes", "--parity-skip=sizes"]
    done = subprocess.run(
        [sys.executable, "-m", "pytest", *options], cwd=folder, capture_output=True, text=True
    )
    assert "PASSED test_mine.py::cast/e5m2:dies_on_nan:values" in done.stdout
    assert "FAILED test_mine.py::cast/e5m2:dies_on_nan:nonfinite" in done.stdout
    assert "PASSED test_mine.py::test_something_else" in done.stdout
    results = read_record(folder / "report").results
    assert (len(results), statuses(results)["nonfinite"]) == (13, "crash")


@pytest.mark.slow
def test_checks_that_xdist_gives_up_on_leave_the_record_incomplete(folder):
    (folder / "test_mine.py").write_text("from kernels import dies_on_nan")
    options = ["-n1", "--max-worker-restart=0", "--parity-out=report", "-k", "nonfinite or shapes"]
    subprocess.run([sys.executable, "-m", "pytest", *options], cwd=folder, capture_output=True)
    record = read_record(folder / "report")
    assert (record.complete, statuses(record.results)) == (False, {"nonfinite": "crash"})
