"""`bitparity export` and `bitparity verify`."""

import json
import shutil
import subprocess

import pytest
import safetensors.torch
from command import ROOT, program, statuses
from sample_results import MXFP4

from bitparity.conformance import check
from bitparity.conformance.core.settings import Settings
from bitparity.conformance.ops.catalogue import contract_names
from bitparity.conformance.tools.exchange.exporting import export
from bitparity.conformance.tools.exchange.manifest import absent_kernel
from bitparity.reports import read_record
from zoo import parts


@pytest.fixture(scope="module")
def cases(tmp_path_factory):
    folder = tmp_path_factory.mktemp("cases")
    export(absent_kernel(MXFP4, "k", {"dtypes": "bfloat16"}), Settings(skip=("sizes",)), folder)
    return folder


@pytest.fixture
def verify(call, tmp_path):
    def run(*arguments):
        status, printed = call("verify", *arguments)
        assert status != 2, printed
        return status, {r.check: r for r in read_record(tmp_path / "bitparity-report").results}

    return run


@pytest.mark.slow
def test_the_c_example_conforms_and_a_fault_in_it_is_named(verify, tmp_path):
    source, cases = (ROOT / "examples/c_mxfp4.c").read_text(), tmp_path / "cases"
    export(absent_kernel(MXFP4, "k", {"dtypes": "bfloat16"}), Settings(), cases)

    def build_and_verify(text):
        compiler = [program("cc"), "-std=c99", "-Wall", "-Werror", "-xc", "-", "-lm", "-o", "k"]
        subprocess.run(compiler, input=text, text=True, cwd=tmp_path, check=True)
        subprocess.run([tmp_path / "k", tmp_path, *(cases / "inputs").iterdir()], check=True)
        return verify(cases, tmp_path, "--name", "in C", "--ran-on", "a simulator")

    status, results = build_and_verify(source)
    passed = [name for name, result in results.items() if result.status == "pass"]
    assert (status, passed) == (
        0,
        ["values", "boundaries", "tiny", "nonfinite", "exhaustive", "shapes", "sizes"],
    )
    assert (results["memory"].status, results["values"].target) == ("skip", "a simulator")

    status, results = build_and_verify(source.replace("code += code & 1", "code += 1"))
    assert (status, results["values"].pin) == (1, "rounding=ties_away")
    assert results["values"].failure.case.endswith("in inputs/0000.safetensors")
    assert "Among its neighbours" in (tmp_path / "bitparity-report/index.html").read_text()


def test_files_get_the_diagnosis_that_calls_get(cases, verify, tmp_path):
    kernel = parts.Mx(store_codes=lambda codes: codes[..., 1::2] | codes[..., ::2] << 4)
    for path in (cases / "inputs").iterdir():
        x = safetensors.torch.load_file(path)["x"]
        for name, output in zip(("codes", "scales"), kernel(x), strict=True):
            (tmp_path / f"{path.stem}.{name}.bin").write_bytes(output.numpy().tobytes())
    results = verify(cases, tmp_path)[1]
    for called in check(kernel, MXFP4, dtypes="bfloat16", only=["values", "tiny"]).results:
        verified = results[called.check]
        assert (verified.pin, verified.outputs) == (called.pin, called.outputs)
    assert results["values"].failure.figures.moves.actual[0][:2] == ["0:4", "0:0"]


@pytest.mark.parametrize("family", sorted({name.partition("/")[0] for name in contract_names()}))
def test_the_expected_outputs_of_every_family_are_accepted(family, call, verify, tmp_path):
    contract = contract_names(family)[-1]
    skipped = [f"--skip={name}" for name in ("values", "boundaries", "tiny", "exhaustive", "sizes")]
    status, printed = call("export", contract, "--set", "dtypes=bfloat16", *skipped)
    assert status == 0, printed
    (tmp_path / "bitparity-cases/expected").rename(tmp_path / "answers")
    status, results = verify("bitparity-cases", "answers")
    assert (status, results["shapes"].status) == (0, "pass")


def test_an_external_gemm_may_sum_as_a_tensor_core_does(call, verify, tmp_path):
    skipped = [f"--skip={name}" for name in ("boundaries", "tiny", "nonfinite", "shapes", "sizes")]
    declared = ["--set", "accumulation=hopper.wgmma"]
    for out, more in (("undeclared", []), ("hopper", declared)):
        assert call("export", "gemm/fp8", "--out", out, *skipped, *more)[0] == 0
    first = "expected/0000.safetensors"
    assert (tmp_path / "hopper" / first).read_bytes() != (
        tmp_path / "undeclared" / first
    ).read_bytes()
    assert verify("undeclared", "hopper/expected")[0] == 0


def test_missing_and_damaged_outputs_never_pass(cases, verify, tmp_path):
    outputs = shutil.copytree(cases / "expected", tmp_path / "outputs")
    last = {
        case["check"]: case["file"]
        for case in json.loads((cases / "manifest.json").read_text())["cases"]
    }
    (outputs / last["values"]).unlink()
    (outputs / last["tiny"]).write_bytes(b"not safetensors")
    shutil.copy(outputs / last["shapes"], outputs / last["boundaries"])
    status, results = verify(cases, outputs)
    assert status == 1
    assert {c for c, s in statuses(results.values()).items() if s == "error"} == {
        "values",
        "tiny",
        "boundaries",
    }
    assert f"{last['values']} (missing)" in results["values"].reason
    assert "codes has shape [3, 0]" in results["boundaries"].reason
    pins = [result.pin for result in results.values() if result.failed]
    assert ({pin.partition("#")[0] for pin in pins}, len(set(pins))) == ({"missing-outputs"}, 3)


@pytest.mark.parametrize("output", ["codes", "scales"])
def test_two_answers_for_one_case_are_refused(cases, call, tmp_path, output):
    outputs = shutil.copytree(cases / "expected", tmp_path / "outputs")
    (outputs / f"0003.{output}.bin").write_bytes(b"what the kernel really gave")
    status, printed = call("verify", cases, outputs)
    assert status == 2
    assert f"two answers for 1 case: 0003.safetensors and 0003.{output}.bin" in printed


def test_a_wrong_call_gets_one_message(cases, call, tmp_path):
    def refusal(*arguments):
        status, printed = call(*arguments)
        assert status == 2
        return printed

    assert "is not empty" in refusal("export", MXFP4, "--out", cases)
    assert "holds no outputs" in refusal("verify", cases)
    assert "a folder that `bitparity export` wrote" in refusal("verify", tmp_path)
    copy = shutil.copytree(cases, tmp_path / "copy")
    shutil.copy(copy / "inputs/0001.safetensors", copy / "inputs/0000.safetensors")
    assert "changed since the export" in refusal("verify", copy, cases / "expected")
    assert "reference's own answers" in refusal("verify", cases, cases / "expected")
    (copy / "manifest.json").write_text('{"version": 2}')
    assert "upgrade bitparity" in refusal("verify", copy)
