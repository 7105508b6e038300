"""Where a library loses a value, its recipe keeps it and its contract fails the library."""

import numpy as np
import pytest
from recipe_peers import QUANTIZERS

from bitparity import reference as ref
from bitparity.conformance import assert_matches
from bitparity.conformance.judging.judge import judge
from bitparity.conformance.ops.catalogue import get_contract
from bitparity.reference.recipes.table import RECIPES


@pytest.mark.parametrize(
    ("name", "values", "scale"),
    [
        ("mxfp4.gguf", [7.9999995], 127),
        ("mxfp4.gguf", [2.0**-126], 0),
        ("mxfp4.gguf", [np.nan, 1], 255),
        ("mxfp4.ct", [np.nan, 1], 255),
        ("mxfp4.ct", [2.98e38], 253),
        ("fp8_row.torchao", [0], 0),
        ("fp8_row.torchao_training", [448.00003 / 2**20], 2.0**19),
        ("int4_asymmetric.ct", [15 * 2.0**124, -15 * 2.0**124], 2.0**125),
    ],
)
def test_the_library_fails_where_the_recipe_departs_from_it(name, values, scale):
    x = np.zeros((1, 128), np.float32)
    x[0, : len(values)] = values
    assert ref.quantize(x, name).scales[0, 0] == scale
    contract = get_contract(f"quantize/{name}", {"code_layout": "row_major"})
    with np.errstate(all="ignore"):
        returned = dict(
            zip(contract.signature.storage({"x": x}), QUANTIZERS[name].run(x), strict=True)
        )
    assert any(each.mismatches for each in judge(contract, {"x": x}, returned))


@pytest.mark.parametrize(
    "name",
    [
        name
        for name, recipe in RECIPES.items()
        if recipe.scale_format != "fp16" and recipe.rounding != "stochastic"
    ],
)
def test_zeros_decode_to_zeros_at_every_magnitude(name):
    """A float16 scale is left out, since it overflows."""
    recipe = ref.recipe(name)
    if recipe.block in ("tensor", (128, 128)) or recipe.axis == 0:
        recipe = recipe if recipe.static else ref.recipe(recipe, block="axis", axis=-1)
    x = np.zeros((160, 256), np.float32)
    x[1:, 0] = 2.0 ** np.arange(-149, 10)
    values = ref.dequantize(ref.quantize(x, recipe))
    assert np.isfinite(values).all()
    assert not values[:, 16:].any()


@pytest.mark.parametrize(
    ("name", "x", "codes", "scale", "cause"),
    [
        ("fp8_tensor.vllm", [2.0**-124, 0], [0x7E, 0x7E], 2.0**-124 / 448, "overflows"),
        ("int8_row.vllm", [2.0**-124, -(2.0**-126)], [127, -128], 2.0**-124 / 127, "overflows"),
        ("int8_1x128.sglang_fast", [127 * 2.0**120] * 128, [0] * 128, 2.0**120, "is flushed"),
    ],
)
def test_a_value_lost_at_either_end_is_named(name, x, codes, scale, cause):
    dtype = np.int8 if name.startswith("int8") else np.uint8
    outputs = np.array([codes], dtype), np.float32([[scale]])
    with pytest.raises(AssertionError, match=cause):
        assert_matches(f"quantize/{name}", np.float32([x]), outputs)
