"""Recipes against recorded outputs of the real libraries."""

from dataclasses import replace
from functools import cache
from pathlib import Path

import library_recordings
import ml_dtypes
import numpy as np
import pytest
from golden import assert_same_bits, golden, recording

from bitparity import reference as ref
from bitparity.conformance import assert_matches
from bitparity.reference.base.evidence import Evidence
from bitparity.reference.caches.schemes import CACHE_RECIPES
from bitparity.reference.recipes.table import RECIPES

ON_AN_H100 = {
    "vllm.e4m3fn.row": "fp8_row.vllm",
    "vllm.e4m3fn.128": "fp8_1x128.vllm@0.36",
    "vllm.int8.128": "int8_1x128.vllm@0.36",
    "sglang.e4m3fn.row": "fp8_row.sglang_fast",
    "sglang.e4m3fn.128": "fp8_1x128.sglang_fast",
}

RECORDINGS = sorted((Path(__file__).parents[1] / "data" / "recordings").glob("*.npz"))
# The recorded calls that show a defect of docs/findings.md: (file, kernel, recipe, case).
DEFECTS = set()


@cache
def calls_in(path):
    return library_recordings.load(path)


def refused_among(calls, recipe=None):
    refused = set()
    for call in calls:
        try:
            call.judge(recipe)
        except AssertionError:
            refused.add((call.kernel, call.recipe, call.case))
    return refused


@pytest.mark.parametrize("path", RECORDINGS, ids=lambda path: path.stem)
def test_a_recipe_gives_the_librarys_bits_wherever_it_has_no_defect(path):
    refused = {(path.stem, *each) for each in refused_among(calls_in(path))}
    assert refused == {each for each in DEFECTS if each[0] == path.stem}


@pytest.mark.sampled(every=2)
@pytest.mark.parametrize(
    ("file", "recipe", "nearest"),
    [
        ("vllm-0.36", "fp8_tensor.vllm@0.36", "fp8_tensor.vllm"),
        ("vllm-0.36", "fp8_1x128.vllm@0.36", "fp8_1x128.vllm"),
        ("vllm-0.36", "fp8_1x128_ue8m0.vllm_log2", "fp8_1x128_ue8m0.vllm"),
        ("vllm-0.36", "fp8_1x128.vllm_rmsnorm@0.36", "fp8_1x128.vllm_fused"),
        ("vllm-0.36", "fp8_1x128.vllm_masked", "fp8_1x128.vllm_fused"),
        ("vllm-0.24", "fp8_1x128.vllm", "fp8_1x128.vllm@0.36"),
        ("vllm-0.24", "mla_656.vllm", "mla_656.power_of_two"),
        ("vllm-0.36", "indexer.vllm_ue8m0", "indexer.vllm"),
        ("vllm-0.36", "int8_token.vllm_triton", "int8_row.vllm"),
        ("sglang-1.0", "fp8_1x128.sglang@1.0", "fp8_1x128.sglang_fast"),
        ("sglang-1.0", "int8_1x128.sglang_fast", "int8_1x128.sglang"),
        ("sglang-kernel-0.4-precise", "fp8_row.sglang", "fp8_row.sglang_fast"),
        ("transformer-engine-2.21", "fp8_1x128.te", "fp8_1x128.te_fp32"),
        ("flashinfer-0.7", "fp8_1x128.vllm@0.36", "fp8_1x128.vllm"),
        ("deepgemm-2.9", "fp8_1x128.deepgemm", "fp8_1x128.vllm"),
    ],
)
def test_a_recording_tells_a_recipe_from_its_nearest(file, recipe, nearest):
    (path,) = (each for each in RECORDINGS if each.stem == file)
    calls = [call for call in calls_in(path) if call.recipe == recipe]
    assert refused_among(calls, nearest)


@pytest.mark.parametrize(
    ("file", "rule", "other"),
    [
        ("transformer-engine-2.21-scales", "current.te", {"power_of_two": True}),
        ("transformer-engine-2.21-scales", "current.te", {"epsilon": 1e-30}),
        ("transformer-engine-2022", "delayed.te_2022", {"margin": 1}),
    ],
)
def test_a_recording_tells_a_scale_rule_from_its_other_options(file, rule, other):
    (path,) = (each for each in RECORDINGS if each.stem == file)
    calls = [call for call in calls_in(path) if call.recipe == rule and not call.options]
    assert refused_among(replace(call, options=other) for call in calls)


def assert_follows(case, recipe, **options):
    assert_matches(
        f"quantize/{recipe}", recording("x").view(ml_dtypes.bfloat16), golden(case), **options
    )


@pytest.mark.parametrize(("case", "recipe"), ON_AN_H100.items())
def test_a_gpu_kernel_follows_its_recipe(case, recipe):
    assert_follows(case, recipe)


@pytest.mark.parametrize("case", [*ON_AN_H100, "triton.e4m3fn.128", "inductor.e4m3fn.row"])
def test_a_gpu_kernel_passes_the_generic_recipe(case):
    _, element, block = case.split(".")
    family = f"{element.replace('e4m3fn', 'fp8')}_{block.replace('128', '1x128')}"
    assert_follows(case, family, rounding="toward_zero" if element == "int8" else "nearest_even")


def test_evidence_says_hardware_only_where_there_is_a_recording():
    recipes = RECIPES | CACHE_RECIPES
    claimed = {name for name, entry in recipes.items() if entry.evidence == Evidence.HARDWARE}
    recorded = {call.recipe for path in RECORDINGS for call in calls_in(path)} & set(recipes)
    stronger = {name for name in recorded if recipes[name].evidence == Evidence.REAL_CODE}
    families = {name for name in recorded if recipes[name].evidence == Evidence.FAMILY}
    assert claimed == {*ON_AN_H100.values(), *recorded} - stronger - families


@pytest.mark.parametrize(
    ("case", "recipe", "told"),
    [
        ("vllm.e4m3fn.128", "fp8_1x128.vllm", r"follows fp8_1x128.vllm@0.36 \(vLLM from 0.33"),
        ("vllm.int8.128", "int8_1x128.vllm", "follows int8_1x128.vllm@0.36"),
        ("sglang.e4m3fn.row", "fp8_row.sglang", r"follows fp8_row.sglang_fast \(SGLang on sm_90"),
        ("sglang.e4m3fn.128", "fp8_1x128.sglang", "follows fp8_1x128.sglang_fast"),
    ],
)
def test_a_failure_names_the_version_that_the_kernel_follows(case, recipe, told):
    with pytest.raises(AssertionError, match=told):
        assert_follows(case, recipe)


@pytest.mark.parametrize("name", ["q8_0", "q4_0", "q4_1", "mxfp4"])
def test_gguf(name):
    case = golden(f"gguf_{name}")
    q = ref.quantize(case["x"], f"{name}.gguf")
    codes = q.codes.reshape(-1, 32).view(np.uint8)
    per_block = [q.scales] if q.zero_points is None else [q.scales, q.zero_points]
    fields = [array.reshape(-1, 1).view(np.uint8) for array in per_block]
    fields.append(codes if name == "q8_0" else codes[:, :16] | codes[:, 16:] << 4)
    assert_same_bits(np.hstack(fields).reshape(len(q.codes), -1), case["bytes"])
    assert_same_bits(ref.dequantize(q), case["dequant"])


@pytest.mark.parametrize("element", ["int8", "int4"])
def test_faster_transformer(element):
    case = golden(f"ft_{element}")
    q = ref.quantize(case["x"], f"{element}.ft")
    assert_same_bits(q.codes, case["codes"])
    assert_same_bits(q.scales[0], case["scales"])


def test_awq_decoder():
    case = golden("awq_int4")

    def fields(words):
        nibbles = words[..., None] >> 4 * np.array([0, 4, 1, 5, 2, 6, 3, 7]) & 15
        return nibbles.reshape(len(words), -1).astype(np.uint8)

    q = ref.Quantized(
        fields(case["qweight"]),
        case["scales"].astype(np.float32),
        ref.recipe("int4.awq", block=32),
        fields(case["qzeros"]),
    )
    assert_same_bits(ref.dequantize(q).astype(np.float16), case["dequant"])
