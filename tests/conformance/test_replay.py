"""A saved input is called again, and only on a kernel that the user has chosen."""

import os
import re
import shlex
import shutil

import numpy as np
import pytest
from command import bitparity, forked

from bitparity.conformance.core.plan import Case
from bitparity.conformance.engine import origins, saved
from bitparity.conformance.engine.declaring import make_kernel
from bitparity.conformance.engine.run import Outcome, blank_result
from bitparity.device.runtime.program import KERNEL_FOLDER

ZEROS = """import numpy as np
def gptq(qweight, qzeros, scales, g_idx):
    return np.zeros((len(g_idx), scales.shape[1]), np.float16)
def silu(x):
    return np.zeros((len(x), x.shape[1] // 2), np.uint8), np.ones((len(x), 1), np.float32)
"""
WRONG = """import torch
from bitparity.conformance import implements

@implements("cast/e5m2", dtypes=["float32"])
def doubles(x):
    return (2 * x).to(torch.float8_e5m2)

@implements("cast/e5m2", dtypes=["float32"])
def complains(x):
    raise OSError(f"no table beside {__file__}, nor at {torch.__file__}")
"""
MARKS = "open('imported', 'w').close()\ndef cast(x): ...\n"
LAUNCH = "cast<<<1, 32>>>(x, codes)"


@pytest.fixture(autouse=True)
def no_earlier_runs(tmp_path, monkeypatch):
    monkeypatch.setenv("BITPARITY_CACHE_DIR", str(tmp_path / "cache"))


def save_failure(path, contract="cast/e5m2", without=None, change=dict, **fields):
    kernel = make_kernel(print, contract, framework="numpy")
    inputs = change(kernel.contract.ordinary((32, 32), np.dtype(np.float32)))
    inputs.pop(without, None)
    header = saved.header_for(kernel, "values", Case("ordinary", inputs), "plain")
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(saved.dump(header.model_copy(update=fields), inputs))
    return path


@pytest.fixture
def replay(call, tmp_path, monkeypatch):
    monkeypatch.setattr("bitparity.conformance.engine.run._mismatch", _undiagnosed)
    (tmp_path / "all_zeros.py").write_text(ZEROS)

    def run(contract, function, without=None):
        path = save_failure(tmp_path / "failure.npz", contract, without)
        return call("replay", path, "--kernel", f"{tmp_path / 'all_zeros.py'}:{function}")

    return run


def _undiagnosed(examination, check):
    return Outcome(blank_result(examination.kernel, check, "fail"))


@pytest.mark.parametrize(
    ("contract", "function"), [("checkpoint/gptq", "gptq"), ("fused/silu_mul_quantize", "silu")]
)
def test_inputs_that_are_kept_under_other_names_than_the_arguments(replay, contract, function):
    status, printed = replay(contract, function)
    assert (status, " differ" in printed) == (1, True)


def test_a_file_that_lacks_an_input_is_a_wrong_call(replay):
    status, printed = replay("checkpoint/gptq", "gptq", without="scales")
    assert status == 2
    assert "checkpoint/gptq takes codes, zero_points, scales, g_idx" in printed


def test_a_stored_index_past_the_last_group_wraps_around(call, tmp_path):
    (tmp_path / "right.py").write_text(
        "from bitparity.reference import gptq\n"
        "def f(qweight, qzeros, scales, g_idx):\n"
        "    assert g_idx.max() < len(scales)\n"
        "    return gptq.dequantize(qweight, qzeros, scales, g_idx, bits=4, version=1)\n"
    )

    def past_the_end(inputs):
        return inputs | {"g_idx": inputs["g_idx"] + 3}

    path = save_failure(tmp_path / "a.npz", "checkpoint/gptq", change=past_the_end)
    status, printed = call("replay", path, "--kernel", "right.py:f")
    assert (status, "It passes now" in printed) == (0, True), printed


def test_the_timeout_has_the_limit_of_a_run(call):
    assert "up to a week" in call("replay", "any.npz", "--timeout", 8 * 24 * 3600)[1]


@pytest.mark.parametrize(
    "origin",
    [
        "theirs.py:cast",
        "report/theirs.py:cast",
        "{here}/theirs.py:cast",
        "theirs:cast",
        "os:system",
        f"theirs.cu:{LAUNCH}",
        "in-tree:kernels",
        "in-tree:{here}/kernels",
    ],
)
def test_code_that_came_with_a_report_is_not_loaded(call, tmp_path, origin):
    origin = origin.format(here=tmp_path)
    path = save_failure(tmp_path / "report/failures/a.npz", origin=origin)
    for folder in (tmp_path, tmp_path / "report"):
        (folder / "theirs.py").write_text(MARKS)
    (tmp_path / "theirs.cu").write_text("#error compiled")
    shutil.copytree(KERNEL_FOLDER, tmp_path / "kernels")
    # That the user has checked a namesake elsewhere says nothing of this one.
    (tmp_path / "mine").mkdir()
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(tmp_path / "mine")
        origins.remember([origin], tmp_path / "mine/report")
    status, printed = call("replay", path)
    assert (status, f"add --kernel {shlex.quote(origin)}" in printed) == (2, True)
    assert not (tmp_path / "imported").exists()


@pytest.mark.slow
def test_a_library_is_not_looked_for_in_the_current_folder(tmp_path):
    (tmp_path / "gguf.py").write_text(MARKS)
    done = bitparity(
        "replay", save_failure(tmp_path / "a.npz", origin="library:gguf"), cwd=tmp_path
    )
    assert "cannot be found again" in done.stderr
    assert not (tmp_path / "imported").exists()


def test_a_launch_line_is_never_taken_from_the_file(call, tmp_path):
    (tmp_path / "mine.cu").write_text("__global__ void cast(const float* x, char* codes) {}")
    path = save_failure(tmp_path / "a.npz", declarations={"launch": LAUNCH, "dtypes": "float32"})
    assert "does not say how to check" in call("replay", path, "--kernel", "mine.cu")[1]


def test_a_failure_replays_where_it_was_found_and_holds_no_absolute_path(call, tmp_path):
    project, report = tmp_path / "project", tmp_path / "elsewhere/report"
    project.mkdir()
    (project / "wrong.py").write_text(WRONG)
    done = forked("check", project / "wrong.py", "-k", "values", "--out", report, cwd=project)
    command = shlex.split(re.search(r"Replay: bitparity (.*doubles.*)", done.stdout)[1])
    # As printed, but from a third folder.
    status, printed = call(*command)
    assert (status, "FAILED doubles" in printed) == (1, True)

    # torch's path becomes relative if it shares a top folder with the project, as under /tmp.
    said = (report / "summary.md").read_text()
    assert re.search(r"beside wrong\.py, nor at (\.\.\.|\.\./\S+)/__init__\.py", said)
    texts = [path.read_text() for path in report.glob("*.*")]
    texts += [saved.load(path)[0].model_dump_json() for path in report.glob("failures/*")]
    for folder in (tmp_path, os.path.dirname(np.__path__[0])):
        assert not [text for text in texts if str(folder) in text]

    downloaded = shutil.copytree(report, tmp_path / "downloaded")
    copy = downloaded / "failures" / os.path.basename(command[1])
    assert "add --kernel wrong.py:doubles" in call("replay", copy)[1]
    assert "FAILED doubles" in call("replay", copy, "--kernel", project / "wrong.py")[1]
    assert "FAILED doubles" in forked("replay", copy, cwd=project).stdout


@pytest.mark.parametrize(
    ("origin", "stored"),
    [
        ("{here}/my kernels/k.py:f", "my kernels/k.py:f"),
        ("{here}/../k.py:f", "../k.py:f"),
        ("/nowhere/else/k.py:f", ".../k.py:f"),
        ("/nowhere/k.cu:k<<<numel / 2, 1>>>(x)", ".../k.cu:k<<<numel / 2, 1>>>(x)"),
        ("k.cu:k<<<numel /2, 1>>>(x)", "k.cu:k<<<numel /2, 1>>>(x)"),
        ("in-tree:{here}/kernels", "in-tree:kernels"),
        ("in-tree:", "in-tree:"),
    ],
)
def test_an_origin_is_stored_without_its_absolute_path(tmp_path, monkeypatch, origin, stored):
    monkeypatch.chdir(tmp_path)
    origin = origin.format(here=tmp_path)
    kernel = make_kernel(print, "cast/e5m2", origin=origin)
    assert saved.header_for(kernel, "values", Case("", {}), "plain").origin == stored
