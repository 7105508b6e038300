"""However a command ends, it says so, leaves no earlier verdict, and leaves nothing running."""

import os
import signal
import subprocess
import sys
import time
from contextlib import contextmanager, suppress

import psutil
import pytest
from command import COMMAND, assert_says_incomplete, bitparity, statuses, write_green_report

from bitparity.conformance.cli import supervisor
from bitparity.reports import read_record

KERNELS = """
import ctypes, os, pathlib, subprocess, sys, torch
from bitparity.conformance import implements

@implements("cast/e5m2", dtypes=["float32"])
def hangs_on_nan(x):
    if x.isnan().any():
        subprocess.Popen([sys.executable, "-c", "import time; time.sleep(600)"])
        pathlib.Path("hanging").touch()
        if "HOLD_THE_GIL" in os.environ:
            ctypes.PyDLL(None).sleep(600)
        else:
            import time; time.sleep(600)
    return x.to(torch.float8_e5m2)
"""
CHOSEN = "-k", "values or nonfinite"
# A shell that runs the tests in the background has them ignore SIGINT.
WITH_SIGINT = (
    "import os, signal, sys; signal.signal(2, signal.SIG_DFL); os.execv(sys.argv[1], sys.argv[1:])"
)


@contextmanager
def hanging(command, folder, **environment):
    """A run over a green report, once its second check hangs, and the processes under it."""
    (folder / "test_kernels.py").write_text(KERNELS)
    (folder / "tmp").mkdir()
    write_green_report(folder / "report")
    running = psutil.Popen(
        [sys.executable, "-c", WITH_SIGINT, *command, *CHOSEN],
        cwd=folder,
        env=os.environ | {"TMPDIR": str(folder / "tmp"), **environment},
        start_new_session=True,
        stdout=subprocess.PIPE,
        text=True,
    )
    try:
        while not (folder / "hanging").exists():
            assert running.poll() is None
            time.sleep(0.1)
        yield running, running.children(recursive=True)
    finally:
        with suppress(ProcessLookupError):
            os.killpg(running.pid, signal.SIGKILL)


def are_gone(processes):
    alive = psutil.wait_procs(processes, timeout=1)[1]
    return all(each.status() == psutil.STATUS_ZOMBIE for each in alive)


@pytest.mark.sampled(every=4)
@pytest.mark.parametrize(
    ("send", "number"),
    [
        (os.killpg, signal.SIGINT),
        (os.kill, signal.SIGTERM),
        (os.killpg, signal.SIGTERM),
        (os.kill, signal.SIGKILL),
    ],
)
def test_a_signal_leaves_the_partial_report_and_nothing_else(tmp_path, send, number):
    command = [*COMMAND, "check", "test_kernels.py", "--out", "report"]
    with hanging(command, tmp_path, HOLD_THE_GIL="1") as (running, processes):
        send(running.pid, number)
        assert "Incomplete" in running.communicate(timeout=120)[0]
        assert running.returncode == (-number if number == signal.SIGKILL else 128 + number)
        assert are_gone(processes)
    assert_says_incomplete(tmp_path / "report")
    assert statuses(read_record(tmp_path / "report").results) == {"values": "pass"}
    assert not list((tmp_path / "tmp").iterdir())


@pytest.mark.slow
def test_a_running_folder_is_incomplete_and_taken_until_the_run_is_killed(call, tmp_path):
    command = [*COMMAND, "check", "test_kernels.py", "--out", "report"]
    write_green_report(tmp_path / "other")
    with hanging(command, tmp_path):
        status, printed = call("check", "test_kernels.py", "--out", "report")
        assert (status, "another run is writing to report" in printed) == (2, True)
    assert_says_incomplete(tmp_path / "report")
    assert call("report", "other", "--out", "report")[0] == 0


@pytest.mark.slow
def test_plain_pytest_writes_its_report_on_sigterm(tmp_path):
    command = [sys.executable, "-m", "pytest", "--parity-out=report"]
    with hanging(command, tmp_path) as (running, _):
        running.terminate()
        assert running.wait(timeout=120) == pytest.ExitCode.INTERRUPTED
    assert_says_incomplete(tmp_path / "report")
    assert statuses(read_record(tmp_path / "report").results) == {"values": "pass"}


@pytest.mark.parametrize(
    ("conftest", "option"), [("import os; os._exit(0)", "-q"), ("", "--no-such-option")]
)
def test_plain_pytest_leaves_no_green_report_if_it_cannot_start(tmp_path, conftest, option):
    (tmp_path / "conftest.py").write_text(conftest)
    write_green_report(tmp_path / "report")
    environment = {k: v for k, v in os.environ.items() if not k.startswith("PYTEST_")}
    command = [sys.executable, "-m", "pytest", "--parity-out=report", option]
    subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True)
    assert_says_incomplete(tmp_path / "report")


ENDINGS = {
    "ctypes.string_at(0)": "died while {}: Segmentation fault",
    "os._exit(0)": "exited with status 0 while {}",
    "ctypes.PyDLL(None).sleep(600)": " s while {}; if need be, raise --timeout",
}


@pytest.mark.slow
@pytest.mark.parametrize("ending", ENDINGS)
def test_the_end_of_a_process_in_an_import_gets_one_message(tmp_path, ending):
    (tmp_path / "k.py").write_text(
        "import ctypes, os, subprocess\n"
        f"print(subprocess.Popen(['sleep', '600']).pid, flush=True)\n{ending}"
    )
    write_green_report(tmp_path / "bitparity-report")
    timeout = 0.4 if "sleep" in ending else 60
    done = bitparity("check", "k.py", "--timeout", timeout, cwd=tmp_path)
    (message,) = done.stderr.splitlines()
    assert (done.returncode, ENDINGS[ending].format("importing k.py") in message) == (2, True)
    assert_says_incomplete(tmp_path / "bitparity-report")
    assert not psutil.pid_exists(int(done.stdout))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("ending", "command"),
    [
        ("os._exit(0)", ["bench", "--target", "host", "--contract", "cast/e4m3fn", "k.py:f"]),
        ("ctypes.PyDLL(None).sleep(600)", ["identify", "k.py:f", "cast", "--timeout", 1]),
    ],
)
def test_so_does_one_in_a_call_that_has_no_worker(tmp_path, ending, command):
    (tmp_path / "k.py").write_text(f"import ctypes, os\ndef f(x): {ending}")
    done = bitparity(*command, cwd=tmp_path)
    assert (done.returncode, ENDINGS[ending].format("calling f") in done.stderr) == (1, True)


@pytest.mark.parametrize(
    "statement",
    [
        "raise SystemExit(0)",
        "raise KeyboardInterrupt",
        "raise GeneratorExit",
        "import pytest; pytest.skip('no GPU', allow_module_level=True)",
        "import pytest; pytest.exit('done', 0)",
    ],
)
def test_anything_that_an_import_raises_gets_one_message(call, tmp_path, statement):
    (tmp_path / "raises.py").write_text(statement)
    status, printed = call("check", "raises.py")
    assert (status, printed.count("\n"), "raises.py cannot be imported" in printed) == (2, 1, True)


def test_an_exit_that_nothing_catches_is_no_success(call, tmp_path):
    (tmp_path / "lazy.py").write_text(
        "def __getattr__(name):\n    raise SystemExit(0) if name == 'f' else AttributeError(name)"
    )
    status, printed = call("identify", "lazy.py:f")
    assert (status, "called sys.exit(0)" in printed) == (2, True)


@pytest.mark.slow
def test_what_happens_at_exit_changes_no_status(tmp_path, monkeypatch, capfd):
    monkeypatch.setattr(supervisor, "_GRACE_SECONDS", 0.1)
    monkeypatch.setattr(supervisor, "adopt_orphans", lambda: None)
    for ending in ("os._exit, 0", "time.sleep, 600"):
        (tmp_path / "k.py").write_text(f"import atexit, os, time\natexit.register({ending})\n1 / 0")
        assert supervisor.supervise(["identify", f"{tmp_path}/k.py:f"]) == 2
        assert "ZeroDivisionError" in capfd.readouterr().err
