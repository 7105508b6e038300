"""The tuned kernels on recipes that reach them only with a large array."""

import numpy as np
import pytest
import torch
from golden import assert_same_bits
from recipe_peers import to_torch

from bitparity import device
from bitparity import reference as ref
from bitparity.conformance.engine import run_check
from bitparity.conformance.in_tree import in_tree_kernel
from bitparity.conformance.settings import Settings
from bitparity.device import any_recipe, column_blocks, tuned_recipes
from bitparity.device.targets import get_target


@pytest.fixture(autouse=True)
def every_array_is_large(monkeypatch):
    monkeypatch.setattr(tuned_recipes, "is_large", lambda _: True)
    monkeypatch.setattr(column_blocks, "is_large", lambda _: True)


@pytest.mark.parametrize(
    "contract",
    [
        *("quantize/fp8_row.torchao", "quantize/fp8_1x128.te", "quantize/int8_row.vllm"),
        *("quantize/fp8_static.vllm", "dequantize/fp8_static.vllm"),
        *("quantize/int4.awq", "dequantize/int4.awq"),
        *("quantize/q4_1.gguf", "dequantize/q4_1.gguf"),
    ],
)
def test_hard_values(contract):
    kernel = in_tree_kernel(contract, {}, get_target("host"), None)
    recipe, shape = kernel.contract.recipe, (128, 256)
    assert tuned_recipes.takes(recipe, shape) or column_blocks.takes(recipe, shape)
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
    ],
)
def test_each_block_has_its_own_scale(name, shape, monkeypatch):
    monkeypatch.delattr(any_recipe, "quantize")
    monkeypatch.delattr(any_recipe, "dequantize")
    x = np.random.default_rng(0).standard_normal(shape, np.float32)
    expected = ref.quantize(x, name)
    codes, scales = device.quantize(to_torch(x), name)
    assert_same_bits(codes.numpy(), expected.codes)
    assert_same_bits(scales.numpy(), expected.scales)
    assert_same_bits(device.dequantize(codes, scales, name).numpy(), ref.dequantize(expected))


def test_scales_too_wide_for_a_layouts_fields_are_refused():
    with pytest.raises(ref.InputError, match="use one of 1 byte"):
        device.quantize(torch.ones(4, 512), "fp8_1x128.deepgemm", scale_layout="deepgemm.ue8m0")
