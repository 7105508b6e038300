"""Quantisers as users write them pass the generic recipes, on a GPU if there is one."""

import os

import pytest
import torch
from command import ROOT, bitparity

from bitparity.conformance import check
from bitparity.reports import read_record
from zoo import ordinary

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
# A compiler or an interpreter makes the other checks slow on a CPU.
OF_VALUES = ["values", "boundaries", "tiny", "nonfinite"]


@pytest.mark.sampled(every=8)
@pytest.mark.parametrize(
    ("kernel", "family", "way"),
    [
        (ordinary.per_tensor_fp8, "fp8_tensor", "amax is at least 1e-12"),
        (ordinary.to_float8, "fp8_tensor", "code = x * (448 * (1 / amax))"),
        (ordinary.per_token_fp8, "fp8_row", "the scale is at least 1e-08"),
        (ordinary.per_group_fp8, "fp8_1x128", "amax is at least 0.0001"),
        (ordinary.per_block_fp8, "fp8_128x128", "scale = 1.0 if"),
        (ordinary.per_token_int8, "int8_row", "code = x / scale"),
        (ordinary.per_group_int8, "int8_1x128", "code = x * (1 / scale)"),
        (ordinary.nvfp4_activation, "nvfp4", "code = x * (encode_scale / scale)"),
    ],
    ids=lambda each: getattr(each, "__name__", ""),
)
def test_torch(kernel, family, way):
    verdict = check(kernel, f"quantize/{family}", dtypes=["bfloat16", "float32"], device=DEVICE)
    assert verdict.passed, verdict
    assert way in str(verdict)


@pytest.mark.slow
def test_a_kernel_that_computes_its_tensor_scale():
    declared = {"dtypes": ["bfloat16"], "device": DEVICE, "tensor_scale": "computed"}
    verdict = check(ordinary.nvfp4_weight, "quantize/nvfp4_decode_scale", **declared)
    assert verdict.passed, verdict


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kernel", "family"),
    [(ordinary.per_token_fp8, "fp8_row"), (ordinary.per_group_int8, "int8_1x128")],
    ids=["fp8_row", "int8_1x128"],
)
def test_compiled_torch(kernel, family):
    declared = {"dtypes": ["bfloat16"], "device": DEVICE}
    only = OF_VALUES if DEVICE == "cpu" else None
    verdict = check(torch.compile(kernel), f"quantize/{family}", only=only, **declared)
    assert verdict.passed, verdict


def test_a_compiled_kernel_never_falls_back_on_eager_torch():
    eager_calls = []

    def kernel(x):
        if not torch.compiler.is_compiling():
            eager_calls.append(x.shape)
        return ordinary.per_group_fp8(x)

    compiled = torch.compile(kernel, backend="eager", dynamic=False)
    assert check(compiled, "quantize/fp8_1x128", dtypes=["bfloat16"], only="shapes").passed
    assert eager_calls == []


@pytest.mark.slow
def test_triton(tmp_path):
    pytest.importorskip("triton")
    on_a_cpu = DEVICE == "cpu"
    done = bitparity(
        *("check", ROOT / "benchmarks/zoo/ordinary_triton.py", "-n", 1, "--out", "report"),
        *(("-k", "tiny or nonfinite") if on_a_cpu else ()),
        cwd=tmp_path,
        env=os.environ | {"TRITON_INTERPRET": str(int(on_a_cpu))},
    )
    assert done.returncode == 0, done.stdout + done.stderr
    results = read_record(tmp_path / "report").results
    assert len({each.kernel for each in results if each.status == "pass"}) == 3
