"""A function in a contract's place, on the command line."""

import shutil
from functools import partial

import pytest
from command import forked
from typer.testing import CliRunner

from bitparity.conformance.cli.commands import app
from bitparity.reports import read_record

REFERENCE = """
import torch

def axpy(x, y, alpha):
    y += alpha * x
    out = (y > 0).long()
    return out

def inputs(rows=4, cols=64):
    return torch.randn(rows, cols), torch.randn(rows, cols), 0.5
"""
KERNELS = """
import os
import torch

def right(x, y, alpha):
    return (y.add_(x, alpha=alpha) > 0).long()

def halved(x, y, alpha):
    return right(x, y, alpha / 2)

def crashes(x, y, alpha):
    return os.abort() if len(x) == 3 else right(x, y, alpha)
"""
CUDA = """
// bitparity: contract = "reference.py:axpy"
// bitparity: example = "inputs"
// bitparity: launch = "axpy<<<ceil_div(numel, 256), 256>>>(x, y, alpha, out, rows * cols)"
__global__ void axpy(const float* x, float* y, float alpha, int64_t* out, int64_t n) {
  const int64_t i = blockIdx.x * int64_t{256} + threadIdx.x;
  if (i < n) out[i] = (y[i] += alpha * x[i]) > 0;
}
"""
AGAINST = ("--contract", "reference.py:axpy", "--example", "inputs")


@pytest.fixture
def folder(tmp_path):
    for name, text in {"reference.py": REFERENCE, "kernels.py": KERNELS, "axpy.cu": CUDA}.items():
        (tmp_path / name).write_text(text)
    return tmp_path


def results_in(folder):
    return {(r.kernel, r.check): r for r in read_record(folder / "bitparity-report").results}


@pytest.mark.slow
def test_failures_and_crashes_are_reported_and_replay(folder):
    kernels = [f"kernels.py:{name}" for name in ("right", "halved", "crashes")]
    ran = forked("check", *kernels, *AGAINST, "-k", "shapes", "-n", 1, cwd=folder)
    results = results_in(folder)
    assert [each.status for each in results.values()] == ["pass", "fail", "crash"], ran.stdout
    assert results["crashes", "shapes"].failure.saved_as
    assert "function/axpy" in (folder / "bitparity-report/index.html").read_text()

    saved = folder / "bitparity-report" / results["halved", "shapes"].failure.saved_as
    again = forked("replay", saved, cwd=folder)
    assert (again.returncode, "reference.py:5" in again.stdout) == (1, True), again.stderr
    mended = "kernels.py:right against reference.py:axpy with inputs"
    assert "It passes now" in forked("replay", saved, "--kernel", mended, cwd=folder).stdout


@pytest.mark.slow
def test_a_cuda_file_names_its_reference(folder):
    ran = forked("check", folder / "axpy.cu", "-k", "values or memory", "-n", 1, cwd=folder.parent)
    assert ran.returncode == 0, ran.stdout + ran.stderr
    assert "2 pass" in ran.stdout


@pytest.mark.slow
def test_compare_is_a_command(folder):
    example = ("--example", "reference.py:inputs", "-k", "values", "-n", 1)
    ran = forked("compare", "kernels.py:right", "kernels.py:halved", *example, cwd=folder)
    assert ran.returncode == 1, ran.stderr
    assert results_in(folder)["halved", "values"].contract == "same_bits/right"


@pytest.mark.slow
def test_an_export_is_verified_only_against_a_function_that_is_named(folder, monkeypatch):
    monkeypatch.chdir(folder)
    command = CliRunner().invoke
    export = ["export", "reference.py:axpy", "--example", "inputs", "--skip", "sizes"]
    assert " ".join(AGAINST) in command(app, export, catch_exceptions=False).stdout
    shutil.copytree("bitparity-cases/expected", "bitparity-cases/outputs", dirs_exist_ok=True)
    assert "not loaded unasked" in str(command(app, ["verify", "bitparity-cases"]).exception)
    verify = ["verify", "bitparity-cases", *AGAINST]
    assert command(app, verify, catch_exceptions=False).exit_code == 0
    shutil.copy(
        "bitparity-cases/expected/0001.safetensors", "bitparity-cases/outputs/0000.safetensors"
    )
    assert command(app, verify, catch_exceptions=False).exit_code == 1


def test_a_function_is_explained_and_its_kernel_timed(folder, monkeypatch):
    monkeypatch.chdir(folder)
    command = partial(CliRunner().invoke, app, catch_exceptions=False)
    explained = command(["explain", "reference.py:axpy", "--example", "inputs"]).stdout
    assert "y    float32 [rows, cols], updated in place" in explained
    shapes = ["--set", "shapes=[(8, 64)]", "--target", "host", "--size", "256"]
    timed = command(["bench", "kernels.py:right", *AGAINST, *shapes])
    assert (timed.exit_code, "function/axpy right 8x64" in timed.stdout) == (0, True), timed.stdout
