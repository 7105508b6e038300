"""What the shipped suite does not ask of the quantisers, above all of the general one."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from golden import assert_same_bits
from recipe_inputs import hard_cases, reference_kernel
from recipe_peers import to_torch

from bitparity import device
from bitparity import reference as ref
from bitparity.conformance import check
from bitparity.conformance.judging.judge import compare, correct_outputs
from bitparity.conformance.ops.catalogue import get_contract
from bitparity.device.ops.tuned_recipes import HOT_RECIPES
from bitparity.reference.recipes.formulas import FUNCTIONS
from bitparity.reference.recipes.table import RECIPES

CUSTOM = ref.Recipe(name="custom", element="e5m2", scale_format="fp32", block=1, scale_rule="amax")


def _mismatches(contract, recipe, dtype):
    found, width = 0, contract.given_width or 1
    for case in hard_cases(contract, dtype):
        if not contract.refuses(case.inputs):
            given = {name: to_torch(array) for name, array in case.inputs.items()}
            random = {"random_bits": given.pop("random_bits", None), "random_width": width}
            x, *scale = given.values()
            outputs = device.quantize(x, recipe, *scale, **random, code_layout="row_major")
            codes, scales = (output.numpy() for output in outputs)
            returned = {"codes": codes, "scales": scales.view(recipe.scale_type.code_dtype)}
            found += sum(each.mismatches for each in compare(contract, case.inputs, returned))
    return found


def test_every_hot_recipe_exists():
    assert set(RECIPES) >= HOT_RECIPES


@pytest.mark.parametrize(
    "name",
    ["mxint8.even", "nvfp4.trtllm", "fp4_ue4m3.trtllm_cpu", "nvfp4_stochastic.te", "q4_0.gguf"],
)
def test_it_also_runs_the_recipes_of_the_tuned_kernels(name):
    renamed = replace(ref.recipe(name), name="not hot")
    assert _mismatches(get_contract(f"quantize/{name}"), renamed, "float16") == 0


@pytest.mark.parametrize(
    "changes", [{"axis": 0}, {"block": 24}, {"block": (4, 8)}, {"block": "axis", "rounding": "up"}]
)
def test_variants_of_a_hot_recipe(changes):
    contract = get_contract("quantize/mxfp4.floor", changes)
    assert _mismatches(contract, contract.recipe, "float32") == 0


@pytest.mark.parametrize(
    "changes",
    [
        {"nan_becomes": "zero", "amax_min": 1e-3},
        {"nan_becomes": "nan", "nonfinite": "propagate", "amax_min": 1e-3, "scale_min": 0},
        {"nan_becomes": "lowest", "nonfinite": "skip_unless_all"},
    ],
)
@pytest.mark.parametrize("name", ["fp8_row.vllm", "fp8_fnuz_row.vllm", "mxfp8_e4m3.floor"])
def test_another_floor_and_rule_for_nan(name, changes):
    contract = get_contract(f"quantize/{name}", changes)
    assert (
        _mismatches(
            replace(contract, recipe=replace(contract.recipe, open_cases=())),
            contract.recipe,
            "bfloat16",
        )
        == 0
    )


@pytest.mark.parametrize("function", FUNCTIONS)
def test_each_function_of_the_formula_language(function):
    arguments = ["floor(peak)" if function == "pow2" else "peak", "3", "5"][
        : FUNCTIONS[function][0]
    ]
    recipe = replace(CUSTOM, scale_rule=f"{function}({', '.join(arguments)})")
    special = [0, -0.0, 0.5, 1.5, 2.5, 1e-40, 3.3e38, np.inf, -np.inf, np.nan]
    spread = np.random.default_rng(0).standard_normal(200) * np.geomspace(1e-3, 200, 200)
    x = np.array([[*special, *spread]], np.float32)
    assert_same_bits(
        device.quantize(to_torch(x), recipe)[1].numpy(), ref.quantize(x, recipe).scales
    )


@pytest.mark.parametrize("comparison", ["==", "!=", "<", "<=", ">", ">="])
def test_each_comparison(comparison):
    recipe = replace(CUSTOM, scale_rule=f"1 + (2 if peak {comparison} 1 else -peak)")
    x = np.array([[0, 1, 2, np.nan]], np.float32)
    assert_same_bits(
        device.quantize(to_torch(x), recipe)[1].numpy(), ref.quantize(x, recipe).scales
    )


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: device.quantize(x[:, :100], "int4.ct"), "pad it to 128"),
        (lambda x: device.quantize(x, "nvfp4_stochastic.te"), "pass random_bits"),
        (lambda x: device.quantize(x[None], "int8.ft"), "give -2"),
        (lambda x: device.quantize(x, ref.recipe("nf4.bnb", rounding="up")), "only to nearest"),
        (
            lambda x: device.quantize(x, replace(CUSTOM, scaled="x + (" * 20 + "x" + ")" * 20)),
            "nest it less",
        ),
        (
            lambda x: device.dequantize(*device.quantize(x, "q4_1.gguf")[:2], "q4_1.gguf"),
            "zero_points is missing",
        ),
        (
            lambda x: device.quantize(x, replace(CUSTOM, scale_format="nf4", scale_rounding="up")),
            "scale_rounding='up'",
        ),
        (lambda x: device.quantize(x, "int8.ft", code_layout="nibbles"), "cannot hold int8"),
        (lambda x: device.cast(x, "nf4"), "only under a block scale"),
        (lambda x: device.decode(x.byte(), "nf4"), "only under a block scale"),
        (lambda x: replace(CUSTOM, zero_point_format="uint8"), "give both or neither"),
        (lambda x: replace(CUSTOM, element="nf4", rounding="stochastic"), "no uniform steps"),
        (lambda x: replace(CUSTOM, static=True), "needs block='tensor'"),
        (lambda x: replace(CUSTOM, amax_rule="rcp(amax)"), "only scale_rule, factor and scaled"),
        (lambda x: replace(CUSTOM, amax_min=-1), "amax_min is -1"),
        (lambda x: replace(CUSTOM, nan_becomes="max"), "highest"),
        (lambda x: replace(CUSTOM, decoder="narrow(element)"), "a decoder has no x"),
    ],
)
def test_bad_input_is_refused_with_the_fix(call, message):
    with pytest.raises(ref.InputError, match=message):
        call(torch.ones(2, 128))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "output"),
    [
        ("int4.awq", 2),
        ("int4.gptq", 0),
        ("fp8_128x128.deepgemm", 1),
        ("nf4.bnb", 0),
        ("nvfp4_hadamard.te", 0),
        ("fp8_tensor.te", 1),
    ],
)
def test_one_wrong_bit_fails_and_is_reported(name, output):
    right = reference_kernel(name)

    def kernel(*arguments):
        outputs = right(*arguments)
        outputs[output].reshape(-1).view(np.uint8)[:1] ^= 4
        return outputs

    verdict = check(kernel, f"quantize/{name}", framework="numpy", dtypes="float32", only="values")
    assert [result.status for result in verdict.results if result.check == "values"] == ["fail"]


@pytest.mark.parametrize(
    "name", ["fp8_1x128.deepgemm", "fp8_128x128.te", "fp8_static.vllm", "int4.gptq", "nf4.bnb"]
)
def test_a_wrong_decoder_fails_and_is_reported(name):
    contract = get_contract(f"dequantize/{name}")

    def kernel(*arguments):
        values = correct_outputs(contract, contract.signature.inputs_from(arguments))["values"]
        values[:, 200:] *= -1
        return values

    verdict = check(kernel, contract.name, framework="numpy", only="values")
    assert [result.status for result in verdict.results if result.check == "values"] == ["fail"]


def test_the_tuned_kernel_knows_each_input_types_limit():
    recipe = ref.recipe("fp8_1x128.deepgemm", scale_rule="input_max")
    for dtype in (torch.float32, torch.float16, torch.bfloat16):
        _, scales = device.quantize(torch.ones(1, 128, dtype=dtype), recipe)
        assert scales.item() == torch.finfo(dtype).max


def test_the_tuned_kernel_keeps_a_negative_integer_out_of_the_next_nibble():
    recipe = replace(ref.recipe("fp8_1x128.deepgemm", scale_rule="1"), element="int4")
    x = torch.tensor([[-2.0, 2.0, 3.0, -8.0]]).repeat(1, 32)
    codes, _ = device.quantize(x, recipe, code_layout="nibbles")
    assert codes.tolist() == [[0x2E, 0x83] * 32]
