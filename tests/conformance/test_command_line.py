import json
import shutil

import numpy as np
import pytest
import torch
from command import ROOT, bitparity, forked, statuses
from safetensors.torch import save_file

from bitparity.conformance import check
from bitparity.conformance.adapters.loading import load_kernels
from bitparity.conformance.ops.catalogue import contract_names
from bitparity.device.runtime.program import KERNEL_FOLDER
from bitparity.reports import read_record
from zoo import parts


def test_a_one_line_fault_in_a_kernel_fails_the_run_and_is_shown(call, tmp_path):
    edited = shutil.copytree(KERNEL_FOLDER, tmp_path / "kernels")
    source = (edited / "quantize/quantize.cu").read_text()
    (edited / "quantize/quantize.cu").write_text(
        source.replace("matrix.clear_padding(scales, experts);", "")
    )
    chosen = "quantize/mxfp4.floor+scale_layout-scale_128x4:bitparity:shapes"
    done = forked(
        "run", "--target", "host", "--kernels", edited, "-k", chosen, "-n", 1, cwd=tmp_path
    )
    assert done.returncode == 1, done.stderr
    assert "it never writes the padding of scales" in done.stdout
    assert "1/1" in done.stderr

    report = tmp_path / "bitparity-report"
    (result,) = read_record(report).results
    assert (result.id, result.status, result.target) == (chosen, "fail", "host")
    assert json.loads((report / "results.json").read_text())["schema"] == 1
    assert "says nothing about a GPU" in (report / "index.html").read_text()
    for view in ("index.html", "junit.xml", "summary.md"):
        assert "never writes the padding" in (report / view).read_text()

    saved = report / result.failure.saved_as
    with np.load(saved, allow_pickle=False) as arrays:
        assert arrays["x"].shape == (1, 32)
    assert forked("replay", saved, cwd=tmp_path).returncode == 1
    (edited / "quantize/quantize.cu").write_text(source)
    status, printed = call("replay", saved)
    assert status == 0
    assert "It passes now" in printed


@pytest.mark.slow
def test_real_weights_pass_by_their_hub_name(call, tmp_path):
    pattern = "tensors and (nvfp4.trtllm or mxfp4.floor or fused)"
    status, printed = call("run", "--tensors", "distilbert/distilgpt2", "-k", pattern, "-n", 1)
    assert status == 0, printed
    for result in read_record(tmp_path / "bitparity-report").results:
        assert result.status == "pass"
        assert "a sample of" in result.notes[0]


def test_tensors_come_from_a_file_or_a_folder_in_any_shape(tmp_path):
    tensors = {
        "scalar": torch.tensor(1.5),
        "bias": torch.full((7,), 2.5, dtype=torch.bfloat16),
        "conv": torch.full((2, 3, 3, 3), 77.0, dtype=torch.float16),
        "ids": torch.arange(5),
    }
    save_file(tensors, tmp_path / "model.safetensors")
    for source in (tmp_path, tmp_path / "model.safetensors"):
        verdict = check(
            parts.Mx(), "quantize/mxfp4.floor", only="tensors", tensors=source, profile="exhaustive"
        )
        assert verdict.passed
        assert verdict.results[0].notes == ["Tried all 62 elements in 3 tensors."]
    wrong_at_77 = check(
        lambda x: parts.e4m3(x) + (x == 77), "cast/e4m3fn", only="tensors", tensors=tmp_path
    )
    assert wrong_at_77.results[0].failure.case == "conv[0:2]"


@pytest.mark.slow
def test_the_examples_pass(tmp_path):
    good = [f"examples/{name}" for name in ("torch_mxfp4.py", "triton_mxfp4.py", "cuda_mxfp8.cu")]
    done = bitparity("check", *good, "--out", tmp_path, cwd=ROOT)
    assert done.returncode == 0, done.stdout + done.stderr
    results = read_record(tmp_path).results
    assert sum(result.check == "memory" and result.status == "pass" for result in results) == 3


def test_a_plain_function_is_checked_with_options_from_the_command_line(tmp_path):
    (tmp_path / "e5m2.py").write_text("import torch\ndef cast(x): return x.to(torch.float8_e5m2)\n")
    options = ["--contract", "cast/e5m2", "--set", "dtypes=float16,bfloat16", "--skip", "shapes"]
    done = forked("check", "e5m2:cast", *options, cwd=tmp_path)
    assert done.returncode == 0, done.stdout + done.stderr
    results = read_record(tmp_path / "bitparity-report").results
    assert statuses(results)["shapes"] == "skip"
    assert results[0].declarations == {"dtypes": ["float16", "bfloat16"]}


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["run", "--target", "cuda:99"], "target is 'cuda:99', but"),
        (["run", "--profile", "quik"], "Did you mean 'quick'"),
        (["run", "-k", "mxfp4.flor"], "'mxfp4.flor'. Did you mean 'mxfp4.floor'"),
        (["run", "-k", "values or (cast and tiney)"], "'tiney'. Did you mean 'tiny'"),
        (["run", "-k", "not quantise"], "'quantise'. Did you mean 'quantize'"),
        (["run", "-k", "strides and repeat"], "-k selects nothing"),
        (["run", "-k", "tiny or valeus", "--tx", "popen"], "'valeus'. Did you mean 'values'"),
        (["run", "-k", "a and"], "no pytest expression"),
        (["run", "--tensors", "missing.safetensors"], "does not exist"),
        (["run", "--tensors", "~no-such-user/weights"], "does not exist"),
        (["run", "--tensors", "damaged.safetensors"], "damaged.safetensors is damaged"),
        (["run", "--out", "damaged.safetensors/report"], "cannot be written"),
        (["run", "--library", "torhcao"], "Did you mean 'torchao'"),
        (["run", "--known-failures", "missing.toml"], "cannot read missing.toml"),
        (["run", "--target", "host", "--sanitize", "memcheck"], "no kernel runs on a GPU"),
        (["run", "--shard", "0/2"], "write I/N"),
        (["run", "--shard", "1/2", "-k", "cast/e5m2:bitparity:tiny"], "only 1 check is selected"),
        (["run", "--tx", "gpu-box"], "is no gateway"),
        (["run", "--tx", "popen", "-n", "2"], "neither -n nor --sanitize"),
        (["check", "missing.py"], "missing.py does not exist"),
        (["check", "./"], "./ is a folder"),
        (["check", "broken.py"], "broken.py cannot be imported at line 1: ZeroDivisionError"),
        (["check", "plain.py"], "has no function with @implements"),
        (["check", "plain.py:cats", "--contract", "cast/e5m2"], "Did you mean 'cast'"),
        (["check", "plain.py:cast", "--set", "rounding"], "write KEY=VALUE"),
        (["check", "plain.cu:k"], "does not say how to check k"),
        (
            [
                "check",
                "plain.cu",
                "--contract",
                "cast/e5m2",
                "--set",
                "launch=k<T><<<1, 32>>>(x, code)",
            ],
            "Did you mean 'codes'",
        ),
        (
            [
                "check",
                "plain.cu",
                "--contract",
                "cast/e5m2",
                "--set",
                "launch=k<T><<<1, 32>>>(x.grad)",
            ],
            "cannot hold",
        ),
        (
            ["check", "plain.cu", "--contract", "cast/e5m2", "--set", "launch=k<<<1, 32>>>(x)"],
            "reads one type of value",
        ),
        (["replay", "damaged.safetensors"], "cannot be read as a saved failure"),
        (["explain", "quantize/mxfp4"], "Did you mean 'quantize/mxfp4."),
        (["list", "recipe"], "Did you mean 'recipes'"),
    ],
)
def test_a_wrong_call_gets_one_message_and_status_2(call, tmp_path, arguments, message):
    (tmp_path / "damaged.safetensors").write_bytes(b"\x40" + bytes(7) + b"{")
    (tmp_path / "broken.py").write_text("1 / 0")
    (tmp_path / "plain.py").write_text("def cast(x): ...")
    (tmp_path / "plain.cu").write_text("__global__ void k() {}")
    status, printed = call(*arguments)
    assert status == 2
    assert message in printed
    assert "Traceback" not in printed


@pytest.mark.slow
def test_no_compiler_gets_one_message(tmp_path):
    done = bitparity("run", "--target", "host", cwd=tmp_path, env={"PATH": ""})
    assert done.returncode == 2
    assert done.stderr.startswith("bitparity: target 'host' needs a C++17 compiler")


@pytest.mark.slow
def test_every_contract_is_listed_and_explained(call):
    listed = call("list", "contracts")[1].split()
    for name in contract_names():
        assert name in listed
        status, printed = call("explain", name)
        assert status == 0
        assert {"Signature", "Source", "Evidence"} <= set(printed.splitlines()), name
    assert "encode_scale * (amax * rcp(6))" in call("explain", "nvfp4.trtllm")[1]
    assert "drops the scale's mantissa" in call("explain", "dequantize/fp4_ue4m3.trtllm_cpu")[1]


@pytest.mark.parametrize(
    "contract",
    [
        "quantize/nvfp4.te",
        "dequantize/mxfp4.floor",
        "fused/cast",
        "unpack/scale_128x4",
        "gemm/int8",
        "fused/rmsnorm_backward",
    ],
)
def test_a_stub_loads_and_fails_until_it_is_filled_in(call, tmp_path, contract):
    for flags, suffix, reason in (
        ([], "py", "NotImplementedError"),
        (["--cuda"], "cu", "never writes"),
    ):
        stub = tmp_path / f"stub.{suffix}"
        stub.write_text(call("new", contract, *flags)[1])
        (kernel,) = load_kernels(str(stub), None, {})
        assert reason in str(check(kernel.function, contract, only="values", dtypes="float32"))


@pytest.mark.parametrize(
    ("contract", "parameters"),
    [
        ("fused/rmsnorm_plain", "const T* x, const T* gamma, T* y, float* rsigma,"),
        ("fused/cast_back", "const uint8_t* codes, const float* scale_inv, T* values,"),
        ("quantize/q8_0.gguf", "const T* x, int8_t* codes, uint16_t* scales,"),
        ("unpack/awq.int4", "const int32_t* buffer, uint8_t* array,"),
        ("unpack/nibbles --set experts=true", "const uint8_t* buffer, uint8_t* array,"),
        ("gemm/fp8 --set a_format=fp16 --set out_dtype=float16", "const T* a, const T* b, T* d,"),
    ],
)
def test_a_cuda_stub_has_the_types_that_it_will_be_given(call, contract, parameters):
    assert parameters in call("new", *contract.split(), "--cuda")[1]
