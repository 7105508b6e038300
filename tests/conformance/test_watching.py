"""`bitparity check --watch`, as somebody edits a kernel."""

import os
import queue
import shutil
import signal
import subprocess
import threading
import time
from contextlib import suppress

import psutil
import pytest
from command import COMMAND, ROOT, assert_says_incomplete, write_green_report

from bitparity.reports import read_record

KERNEL = """
import torch
from bitparity.conformance import implements
import gains

@implements("cast/e5m2", dtypes=["float32"])
def cast(x):
    from later import convert
    return convert(x * gains.GAIN)
"""
RIGHT = {
    "kernel.py": KERNEL,
    "gains.py": "GAIN = 1\n",
    "later.py": "import torch\nconvert = lambda x: x.to(torch.float8_e5m2)\n",
}
HANGS = """
import ctypes, pathlib, subprocess
def convert(x):
    subprocess.Popen(["sleep", "600"])
    pathlib.Path("hanging").touch()
    ctypes.PyDLL(None).sleep(600)
"""
PATIENCE_SECONDS = 120


class Watcher:
    def __init__(self, folder, *arguments, **environment):
        self.folder, self._lines = folder, queue.Queue()
        (folder / "tmp").mkdir()
        self.process = psutil.Popen(
            [*COMMAND, "check", *arguments, "--watch", "-k", "values"],
            cwd=folder,
            env=os.environ | {"TMPDIR": str(folder / "tmp"), **environment},
            start_new_session=True,
            # A shell that runs the tests in the background has them ignore SIGINT.
            preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            encoding="utf-8",
        )
        threading.Thread(target=self._read, daemon=True).start()

    def _read(self):
        for line in self.process.stdout:
            self._lines.put(line)
        self._lines.put(None)

    def until_idle(self):
        """What it prints up to the end of a check."""
        lines = []
        while not (lines and lines[-1].startswith("Watching")):
            lines.append(self._lines.get(timeout=PATIENCE_SECONDS))
            assert lines[-1] is not None, "".join(lines[:-1])
        return "".join(lines)

    def save(self, name, text):
        """By renaming, as vim and JetBrains' editors do."""
        (self.folder / ".saving~").write_text(text)
        (self.folder / ".saving~").replace(self.folder / name)

    def after_saving(self, name, text):
        self.save(name, text)
        return self.until_idle()

    def hang(self):
        (self.folder / "hanging").unlink(missing_ok=True)
        self.save("later.py", HANGS)
        deadline = time.monotonic() + PATIENCE_SECONDS
        while not (self.folder / "hanging").exists():
            assert time.monotonic() < deadline
            time.sleep(0.02)
        return self.process.children(recursive=True)

    @property
    def passed(self):
        return read_record(self.folder / "bitparity-report").passed

    def kill(self):
        with suppress(ProcessLookupError):
            os.killpg(self.process.pid, signal.SIGKILL)
        self.process.wait()


@pytest.fixture
def watching(tmp_path):
    started = []

    def start(files, *arguments, **environment):
        for name, text in files.items():
            (tmp_path / name).write_text(text)
        started.append(Watcher(tmp_path, *arguments, **environment))
        return started[-1]

    yield start
    for each in started:
        each.kill()


def test_each_save_is_checked_as_it_is_with_torch_imported_once(watching, tmp_path):
    profiled = {"PYTHONPROFILEIMPORTTIME": "1", "PYTHONDONTWRITEBYTECODE": ""}
    watcher = watching(RIGHT, "kernel.py", **profiled)
    printed = watcher.until_idle()
    assert "Watching kernel.py, gains.py, later.py." in printed
    assert watcher.passed

    # In place, with the size and the time that a bytecode cache would take for the old file's.
    gains = tmp_path / "gains.py"
    before = gains.stat()
    with gains.open("r+") as file:
        file.write("GAIN = 2\n")
        file.flush()
        os.utime(gains, ns=(before.st_atime_ns, before.st_mtime_ns))
    printed += watcher.until_idle()
    assert "FAILED" in printed
    assert not watcher.passed

    printed += watcher.after_saving("gains.py", RIGHT["gains.py"])
    assert watcher.passed
    imported = [line.rpartition("|")[2].strip() for line in printed.splitlines()]
    assert imported.count("torch") == 1

    children = watcher.process.children(recursive=True)
    os.killpg(watcher.process.pid, signal.SIGINT)
    assert watcher.process.wait(PATIENCE_SECONDS) == 130
    assert not any(child.is_running() for child in children)
    assert watcher.passed


@pytest.mark.slow
def test_it_outlives_broken_code_and_leaves_no_green_report(watching, tmp_path):
    watcher = watching(RIGHT, "kernel.py", "--timeout", "2")
    watcher.until_idle()
    for broken, message in [
        ("def (", "SyntaxError"),
        ("import ctypes; ctypes.string_at(0)", "died while importing kernel.py"),
        ("import os; os._exit(0)", "exited with status 0 while importing"),
        ("while True: time = __import__('time').sleep(1)", "ran past 10 s while importing"),
        ("from absent import GAIN", "No module named 'absent'"),
    ]:
        write_green_report(tmp_path / "bitparity-report")
        assert message in watcher.after_saving("gains.py", broken)
        assert_says_incomplete(tmp_path / "bitparity-report")
    watcher.after_saving("absent.py", "GAIN = 1")
    assert watcher.passed
    crashes = "import ctypes\nconvert = lambda x: ctypes.string_at(0)"
    assert "Segmentation fault" in watcher.after_saving("later.py", crashes)
    assert len(watcher.process.children(recursive=True)) == 1


@pytest.mark.slow
def test_a_save_restarts_a_hanging_check_and_ctrl_c_ends_one(watching, tmp_path):
    watcher = watching(RIGHT, "kernel.py")
    watcher.until_idle()
    _, *of_the_check = watcher.hang()
    assert_says_incomplete(tmp_path / "bitparity-report")
    printed = watcher.after_saving("later.py", RIGHT["later.py"])
    assert watcher.passed
    assert (printed.count("Checking again, for later.py."), "Incomplete" in printed) == (2, False)
    assert not any(each.is_running() for each in of_the_check)

    children = watcher.hang()
    os.killpg(watcher.process.pid, signal.SIGINT)
    assert watcher.process.wait(PATIENCE_SECONDS) == 130
    assert not any(child.is_running() for child in children)
    assert_says_incomplete(tmp_path / "bitparity-report")
    assert not list((tmp_path / "tmp").glob("bitparity-*"))


@pytest.mark.slow
def test_a_header_in_another_folder_is_watched(watching, tmp_path):
    (tmp_path / "include").mkdir()
    source = (ROOT / "examples/cuda_mxfp8.cu").read_text()
    files = {"k.cu": f'#include "include/a.cuh"\n{source}', "include/a.cuh": ""}
    watcher = watching(files, "k.cu", "--device", "cpu", "--set", "dtypes=['bfloat16']")
    assert "Watching k.cu, include/a.cuh." in watcher.until_idle()
    assert watcher.passed
    assert "not today" in watcher.after_saving("include/a.cuh", "#error not today\n")
    assert not watcher.passed
    shutil.rmtree(tmp_path / "include")
    watcher.until_idle()
    (tmp_path / "include").mkdir()
    watcher.after_saving("include/a.cuh", "")
    assert watcher.passed


@pytest.mark.slow
def test_source_that_a_kernel_generates_is_no_save(watching):
    generates = "import pathlib\npathlib.Path('made.py').write_text('GAIN = 1')\nfrom made import *"
    watcher = watching(RIGHT | {"gains.py": generates}, "kernel.py")
    printed = watcher.until_idle()
    assert ("made.py" in printed, "Checking again" in printed) == (False, False)
    assert watcher.passed


def test_workers_that_it_cannot_follow_are_refused(call, tmp_path):
    write_green_report(tmp_path / "bitparity-report")
    status, printed = call("check", "k.cu", "--watch", "--sanitize", "address")
    assert (status, "--watch goes with neither" in printed) == (2, True)
    assert_says_incomplete(tmp_path / "bitparity-report")
