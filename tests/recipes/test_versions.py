"""A kernel that claims the wrong version, floor or rule for NaN is told the right one."""

import pytest
from command import forked
from recipe_inputs import reference_kernel

from bitparity.conformance import check

USUAL = {"framework": "numpy", "dtypes": ["bfloat16"]}


@pytest.mark.parametrize(
    ("claimed", "followed", "only", "told"),
    [
        ("fp8_1x128.vllm@0.36", "fp8_1x128.vllm", "values", "vLLM up to 0.32"),
        ("fp8_tensor.vllm", "fp8_tensor.vllm@0.36", "tiny", "vLLM from 0.34"),
        ("fp8_1x128.vllm", "fp8_1x128.vllm_fused", "tiny", "fp8_1x128.vllm_fused"),
    ],
)
def test_another_version(claimed, followed, only, told):
    verdict = check(reference_kernel(followed), f"quantize/{claimed}", only=only, **USUAL)
    cause = verdict.results[0].failure.cause
    assert cause.declare == {"contract": f"quantize/{followed}"}
    assert told in cause.text


@pytest.mark.sampled(every=2)
@pytest.mark.parametrize(
    ("options", "only"),
    [
        ({"amax_min": 1e-6}, "tiny"),
        ({"scale_min": 1e-8, "amax_min": 0.0}, "tiny"),
        ({"nan_becomes": "zero"}, "nonfinite"),
        ({"nonfinite": "propagate", "nan_becomes": "nan"}, "nonfinite"),
    ],
)
def test_another_floor_or_rule_for_nan(options, only):
    kernel, claim = reference_kernel("fp8_1x128.vllm", **options), "quantize/fp8_1x128.vllm"
    assert check(kernel, claim, only=only, **USUAL).results[0].failure.cause.declare == options
    assert check(kernel, claim, only=only, **USUAL, **options).passed


@pytest.mark.slow
def test_k_takes_a_version_as_it_is_written(tmp_path):
    chosen = "dequantize/fp8_1x128.vllm@0.36 and tiny"
    done = forked("run", "--target", "host", "-k", chosen, "-n", 1, cwd=tmp_path)
    assert done.returncode == 0, done.stderr
    assert "1 pass" in done.stdout
