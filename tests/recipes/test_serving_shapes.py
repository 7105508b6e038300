"""Which kernel a quantiser gets for a few rows of a model's width, and that it is right there."""

import pytest
import torch

from bitparity.conformance.adapters.in_tree import in_tree_kernel
from bitparity.conformance.core.plan import Plan
from bitparity.conformance.core.settings import PROFILES, Settings
from bitparity.conformance.engine.run import run_check
from bitparity.conformance.inputs.shapes import shapes_for
from bitparity.conformance.ops.catalogue import get_contract
from bitparity.device.ops import any_recipe, tuned_recipes
from bitparity.device.runtime.targets import get_target
from bitparity.reference.base.arrays import FLOAT_DTYPES
from bitparity.reference.recipes.table import RECIPES

CPU, GPU = torch.device("cpu"), torch.device("cuda")
ROWS, WIDTH = (1, 3, 16, 256), 7168


def shapes_of(contract):
    plan = Plan(PROFILES["quick"], FLOAT_DTYPES["bfloat16"], contract.signature.shape_multiple)
    return shapes_for(contract, plan)


def is_tuned(recipe, shape, device):
    takers = tuned_recipes.takes, tuned_recipes.takes_columns
    return any(takes(recipe, shape, device) for takes in takers)


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("quantize/fp8_row.sglang", {}),
        ("quantize/fp8_1x128.vllm", {}),
        ("quantize/fp8_tensor.vllm", {}),
        ("quantize/fp8_1x128.sglang", {}),
        ("quantize/fp8_1x128.te", {"scale_layout": "deepgemm.mn_major"}),
        ("quantize/fp8_128x128.te", {}),
        ("quantize/int8_row.vllm", {}),
        ("quantize/nvfp4.vllm", {"tensor_scale": "computed"}),
        ("dequantize/fp8_1x128.vllm", {}),
    ],
)
def test_few_rows_get_a_tuned_kernel_that_is_right_on_hard_values(name, options, monkeypatch):
    for general in ("quantize", "dequantize", "tensor_scale"):
        monkeypatch.delattr(any_recipe, general)
    kernel = in_tree_kernel(name, options, get_target("host"), None)
    heights = (128, 256) if "128x128" in name else ROWS

    def procedure(examination):
        for rows in heights:
            for case in shapes_of(kernel.contract).large_cases((rows, WIDTH)):
                assert examination.run(case)

    result = run_check(kernel, "values", Settings(), procedure=procedure).result
    assert result.status == "pass", result.reason
    assert result.elements > sum(heights) * WIDTH


@pytest.mark.parametrize(
    ("device", "width"), [(CPU, WIDTH), (CPU, 4096), (GPU, WIDTH), (GPU, 512), (GPU, 2880)]
)
def test_whatever_a_tall_array_gets_a_few_rows_get_too(device, width):
    along_rows = [r for r in RECIPES.values() if r.axis == -1 and not isinstance(r.block, tuple)]
    tuned = [recipe for recipe in along_rows if is_tuned(recipe, (1 << 14, width), device)]
    assert len(tuned) > len(along_rows) / 2
    for rows in ROWS:
        assert [r.name for r in tuned if not is_tuned(r, (rows, width), device)] == []


def test_on_the_host_the_awkward_shapes_add_no_build():
    for name in RECIPES:
        shapes = shapes_of(get_contract(f"quantize/{name}"))
        for shape in (shapes.plain(), *shapes.awkward()):
            assert not tuned_recipes.is_worth_a_build(shape, CPU), (name, shape)
