"""Installing beside somebody's own torch, and working without any package of CUDA's."""

import os
import tomllib

import pytest
import torch
from command import ROOT, bitparity
from packaging.requirements import Requirement

from bitparity import reference as ref
from bitparity.conformance import check
from bitparity.device.runtime import foreign, packages
from bitparity.reports import read_record

PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
BASE = list(map(Requirement, PROJECT["dependencies"]))
CUDA = list(map(Requirement, PROJECT["optional-dependencies"]["cuda"]))
KERNEL = """
import torch
from bitparity.conformance import implements

@implements("cast/bf16", dtypes=["float32"], device="auto")
def forgets_the_last(x):
    y = torch.empty(x.numel(), dtype=torch.bfloat16, device=x.device)
    y[:-1] = x.flatten()[:-1]
    return y.view(x.shape)

@implements("cast/bf16", dtypes=["float32"], device="auto")
def correct(x):
    return x.bfloat16()
"""


def test_the_dependencies_leave_torch_and_cuda_alone():
    theirs = [each for each in BASE if each.name.startswith(("torch", "triton", "cuda", "nvidia"))]
    assert list(map(str, theirs)) == ["torch"]


@pytest.mark.parametrize(
    ("toolkit", "bindings"),
    [("12.6.3", "12.9.4"), ("12.8.1", "12.9.4"), ("13.0.2", "13.0.3"), ("14.0.0", "14.0.0")],
)
def test_the_cuda_extra_takes_what_is_installed(toolkit, bindings):
    installed = {"cuda-toolkit": toolkit, "cuda-bindings": bindings, "cuda-pathfinder": "1.4.2"}
    assert {each.name: installed[each.name] in each.specifier for each in CUDA} == dict.fromkeys(
        installed, True
    )


def test_an_old_torch_is_refused_by_name(monkeypatch):
    monkeypatch.setattr(torch, "__version__", "2.9.1+cu128")
    with pytest.raises(ref.SetupError, match=r"torch is 2\.9\.1\+cu128, but .* 2\.11 or later"):
        check(lambda x: x.bfloat16(), "cast/bf16")
    monkeypatch.setattr(torch, "__version__", "2.11.0a0+eb65b36.nv26.2")
    packages.require_torch()


@pytest.fixture
def without_cuda(tmp_path):
    """The command, where an empty package hides the real `cuda`."""
    (tmp_path / "absent/cuda").mkdir(parents=True)
    (tmp_path / "absent/cuda/__init__.py").touch()
    path = os.pathsep.join(filter(None, [str(tmp_path / "absent"), os.environ.get("PYTHONPATH")]))
    return lambda *words: bitparity(*words, cwd=tmp_path, env=os.environ | {"PYTHONPATH": path})


@pytest.mark.slow
def test_a_python_kernel_needs_no_cuda_package(without_cuda, tmp_path):
    """On a GPU, if there is one."""
    (tmp_path / "kernels.py").write_text(KERNEL)
    done = without_cuda("check", "kernels.py", "-k", "memory or (streams and correct)")
    assert done.returncode == 1, done.stderr
    results = read_record(tmp_path / "bitparity-report").results
    assert {(each.kernel, each.check): each.status for each in results} == {
        ("forgets_the_last", "memory"): "fail",
        ("correct", "memory"): "pass",
        ("correct", "streams"): "pass" if torch.cuda.is_available() else "skip",
    }


@pytest.mark.slow
def test_a_cu_kernel_without_them_gets_one_message(without_cuda):
    done = without_cuda("check", ROOT / "examples/cuda_mxfp8.cu")
    assert done.returncode == 2
    (line,) = done.stderr.splitlines()
    assert "cannot be imported" in line
    assert ", and .cu kernels need that; pip install 'cuda-bindings" in line


def test_a_missing_header_is_named_with_torchs_version_of_cuda(tmp_path, monkeypatch):
    """A CUDA build of torch brings only the runtime's headers."""
    (tmp_path / "cuda_fp16.h").touch()
    monkeypatch.setattr(torch.version, "cuda", "12.8")
    monkeypatch.setattr("cuda.pathfinder.find_nvidia_header_directory", {"cudart": tmp_path}.get)
    with pytest.raises(ref.SetupError) as raised:
        foreign.cuda_folders.__wrapped__()
    assert str(raised.value) == (
        "CUDA's header cuda/std/cstdint is not installed, and .cu kernels need that; pip install "
        "'cuda-bindings==12.*' 'cuda-toolkit[nvrtc,cudart,cccl,nvcc]==12.8.*'"
    )
