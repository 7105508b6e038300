"""A wrong table entry would pass on both sides, so siblings must be seen to differ."""

from collections import defaultdict

import numpy as np
import pytest
from recipe_inputs import hard_cases, reference_kernel

from bitparity.conformance import identify
from bitparity.conformance.judging.judge import compare, expected_codes
from bitparity.conformance.ops.catalogue import get_contract
from bitparity.reference.recipes.table import RECIPES


def _family(recipe):
    """Recipes of one family can stand in for each other."""
    formats = (
        recipe.element_type.bits,
        recipe.element_type.code_dtype,
        recipe.scale_format,
        recipe.zero_point_format,
    )
    return (
        formats,
        recipe.block,
        recipe.axis,
        recipe.tensor_scale is None,
        recipe.static,
        recipe.rounding == "stochastic",
    )


FAMILIES = defaultdict(list)
for entry in RECIPES.values():
    if not entry.ways:
        FAMILIES[_family(entry)].append(entry.name)
WITH_SIBLINGS = [name for names in FAMILIES.values() if len(names) > 1 for name in names]


def _answer(name, inputs):
    """The recipe's answer to another's inputs, or None if it refuses them."""
    contract, own = get_contract(f"quantize/{name}"), {"x": inputs["x"]}
    for given in {"encode_scale", "decode_scale"} & set(inputs):
        own[contract.given_scale] = np.asarray(
            inputs[given] if given == contract.given_scale else 1 / inputs[given]
        )
    return None if contract.refuses(own) else expected_codes(contract, own)


def _accepted_siblings(name):
    contract = get_contract(f"quantize/{name}")
    left = set(FAMILIES[_family(RECIPES[name])]) - {name}
    for dtype in ("float32", "bfloat16"):
        for case in hard_cases(contract, dtype):
            if not left:
                return left
            if contract.refuses(case.inputs):
                left = {other for other in left if _answer(other, case.inputs) is None}
                continue
            answers = {other: _answer(other, case.inputs) for other in left}
            left = {
                other
                for other, answer in answers.items()
                if answer
                and not any(each.mismatches for each in compare(contract, case.inputs, answer))
            }
    return left


# With rcp rounded correctly, these siblings lie within the range that its error leaves open.
WITHIN_RANGE = {
    "nvfp4.flashinfer_kv": {"nvfp4.vllm"},
    "nvfp4.vllm": {"nvfp4.flashinfer_kv"},
    "int8_1x128.sglang_fast": {"int8_1x128.sglang"},
    "int8_1x128.sglang_triton": {
        f"int8_1x128.{each}" for each in ("sglang", "sglang_fast", "vllm", "vllm@0.36")
    },
}
# So do these in float32, the one dtype that `identify` is given below.
ALSO_IDENTIFIED = {
    "fp8_1x128.vllm_triton": {"fp8_1x128.sglang@1.0"},
    "int8_1x128.sglang_triton": {"int8_1x128.sglang_fast"},
}


@pytest.mark.sampled(every=3)
@pytest.mark.parametrize("name", WITH_SIBLINGS)
def test_a_recipes_own_inputs_reject_each_sibling(name):
    assert _accepted_siblings(name) == WITHIN_RANGE.get(name, set())


@pytest.mark.sampled(every=27)
@pytest.mark.parametrize("name", WITH_SIBLINGS)
def test_identify_names_the_recipe(name):
    dtype = "bfloat16" if RECIPES[name].depends_on_dtype else "float32"
    found = identify(reference_kernel(name), framework="numpy", dtypes=[dtype])
    wanted = {name, *ALSO_IDENTIFIED.get(name, ())}
    assert {str(match) for match in found.matches} == {f"quantize/{each}" for each in wanted}


@pytest.mark.sampled(every=3)
@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("nf4.bnb_cpu", {"code_layout": "nibbles_high_first"}),
        ("fp8_1x128.sglang", {"scale_layout": "column_major"}),
        ("nvfp4.ct", {"scale_layout": "scale_128x4", "tensor_scale": "computed"}),
    ],
)
def test_identify_finds_the_layouts_too(name, options):
    found = identify(reference_kernel(name, **options), framework="numpy", dtypes=["bfloat16"])
    assert (f"quantize/{name}", options) in [
        (each.contract, each.options) for each in found.matches
    ]
