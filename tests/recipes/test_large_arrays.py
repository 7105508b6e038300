"""The tuned kernels on recipes that reach them only with a large or a wide array."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from golden import assert_same_bits
from recipe_peers import to_torch

from bitparity import device
from bitparity import reference as ref
from bitparity.conformance.adapters.in_tree import in_tree_kernel
from bitparity.conformance.core.settings import Settings
from bitparity.conformance.engine.run import run_check
from bitparity.device.ops import any_recipe, tuned_recipes
from bitparity.device.runtime.targets import get_target
from bitparity.reference.formats.table import TABLE_FORMATS

CPU = torch.device("cpu")


@pytest.fixture(autouse=True)
def every_array_is_large(monkeypatch):
    monkeypatch.setattr(tuned_recipes, "is_large", lambda _: True)


def assert_quantizes_as_the_reference(x, recipe):
    expected = ref.quantize(x, recipe)
    arrays = expected.codes, None if recipe.static else expected.scales, expected.zero_points
    outputs = device.quantize(to_torch(x), recipe, code_layout="row_major")
    for output, array in zip(outputs, (a for a in arrays if a is not None), strict=True):
        assert_same_bits(output.numpy(), array)


@pytest.mark.sampled(every=4)
@pytest.mark.parametrize(
    "contract",
    [
        *("quantize/fp8_row.torchao", "quantize/fp8_1x128.te", "quantize/int8_row.vllm"),
        *("quantize/fp8_static.vllm", "dequantize/fp8_static.vllm"),
        *("quantize/int8_row.vllm_triton", "quantize/fp8_1x128_ue8m0.sglang@1.0"),
        *("quantize/int4.awq", "dequantize/int4.awq"),
        *("quantize/q4_1.gguf", "dequantize/q4_1.gguf"),
        *("quantize/fp4.bnb", "dequantize/fp4.bnb", "quantize/mxfp4.gguf"),
    ],
)
def test_hard_values(contract):
    kernel = in_tree_kernel(contract, {}, get_target("host"), None)
    recipe, shape = kernel.contract.recipe, (128, 256)
    takers = tuned_recipes.takes, tuned_recipes.takes_columns
    assert any(takes(recipe, shape, CPU) for takes in takers)
    for check in ("values", "tiny", "nonfinite"):
        assert run_check(kernel, check, Settings()).result.status == "pass"


@pytest.mark.parametrize(
    ("name", "shape"),
    [
        ("fp8_row.vllm", (2, 3, 32768)),
        ("fp8_row.vllm", (2, 3, 2056)),
        ("fp8_tensor.te", (3, 9, 4104)),
        ("fp8_128x128.deepgemm", (2, 256, 384)),
        ("mxfp8_e4m3_columns.te", (160, 2056)),
        (ref.recipe("mxfp8_e4m3.floor", block=(16, 16)), (2, 48, 80)),
        ("int8.ft", (1096, 136)),
        (ref.recipe("int4.ft", axis=-2), (3, 640, 8)),
    ],
)
def test_each_block_has_its_own_scale(name, shape, monkeypatch):
    monkeypatch.delattr(any_recipe, "quantize")
    monkeypatch.delattr(any_recipe, "dequantize")
    x = np.random.default_rng(0).standard_normal(shape, np.float32)
    expected = ref.quantize(x, name)
    codes, scales = device.quantize(to_torch(x), name, code_layout="row_major")
    assert_same_bits(codes.numpy(), expected.codes)
    assert_same_bits(scales.numpy(), expected.scales)
    values = device.dequantize(codes, scales, name, code_layout="row_major")
    assert_same_bits(values.numpy(), ref.dequantize(expected))


@pytest.mark.parametrize("tuned", [True, False])
@pytest.mark.parametrize(
    ("name", "changes"),
    [
        ("nf4.bnb_cpu", {"scale_rule": "rceil"}),
        ("fp8_row.sglang", {"scale_rule": "floor"}),
        ("fp8_static.vllm", {"scaled": "x / amax"}),
        ("int8_static.vllm", {"zero_point_rule": "3", "zero_point_format": "int8"}),
    ],
)
def test_unusual_variants_in_every_binade(name, changes, tuned, monkeypatch):
    monkeypatch.setattr(tuned_recipes, "is_large", lambda _: tuned)
    recipe = replace(ref.recipe(name), name="variant", **changes)
    x = np.float32(np.linspace(-1.3, 1, 64) * 2.0 ** np.arange(-149, 127)[:, None])
    assert_quantizes_as_the_reference(x, recipe)


def test_the_filling_of_a_row_is_not_its_lowest_value():
    x = np.random.default_rng(0).uniform(3, 4, (2, 2056)).astype(np.float32) * np.float32(
        [[1], [-1]]
    )
    expected = ref.quantize(x, "int8_asymmetric_row.vllm")
    outputs = device.quantize(to_torch(x), "int8_asymmetric_row.vllm")
    for output, name in zip(outputs, ("codes", "scales", "zero_points"), strict=True):
        assert_same_bits(output.numpy(), getattr(expected, name))


def test_a_long_blocks_peak_is_its_first_wherever_it_lies():
    recipe = ref.recipe("q4_0.gguf", block=128)
    x = np.random.default_rng(0).uniform(-1, 1, (128, 128)).astype(np.float32)
    x[:, -1] = -3
    np.fill_diagonal(x, 3)
    assert tuned_recipes.takes(recipe, x.shape, CPU)
    assert_quantizes_as_the_reference(x, recipe)


@pytest.mark.parametrize("element", TABLE_FORMATS)
def test_each_side_of_each_threshold_of_a_table(element):
    recipe = replace(ref.recipe("nf4.bnb_cpu", scale_rule="1"), element=element)
    thresholds = np.float32(recipe.element_type.thresholds)
    beside = [np.nextafter(thresholds, np.float32(end)) for end in (-2, 2)]
    x = np.concatenate([thresholds, *beside, np.linspace(-1.5, 1.5, 3000), [np.inf, -np.inf]])
    x = np.resize(x.astype(np.float32), (64, 64))
    assert tuned_recipes.takes(recipe, x.shape, CPU)
    assert_quantizes_as_the_reference(x, recipe)


def test_scales_too_wide_for_a_layouts_fields_are_refused():
    with pytest.raises(ref.InputError, match="use one of 1 byte"):
        device.quantize(torch.ones(4, 512), "fp8_1x128.deepgemm", scale_layout="deepgemm.ue8m0")
