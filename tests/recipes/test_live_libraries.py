"""Recipes against the libraries themselves, on the inputs that separate each from its siblings.

Every block must match, except those of a kind that the recipe's notes say the library loses.
test_library_defects.py shows that it does lose them.
"""

import ml_dtypes
import numpy as np
import pytest
from recipe_inputs import hard_cases
from recipe_peers import DECODERS, QUANTIZERS, to_torch

from bitparity import reference as ref
from bitparity.conformance.judging.judge import correct_outputs, judge
from bitparity.conformance.ops.catalogue import get_contract
from bitparity.reference.base.evidence import Evidence
from bitparity.reference.recipes.blocking import Blocking
from bitparity.reference.recipes.table import RECIPES

RECORDED_ONLY = {"fp4_ue8m0.trtllm_cpu", "fp4_ue4m3.trtllm_cpu", "int8.ft", "int4.ft"}


def test_evidence_says_real_code_only_where_a_test_compares_with_it():
    claimed = {name for name, entry in RECIPES.items() if entry.evidence == Evidence.REAL_CODE}
    assert claimed == set(QUANTIZERS) | RECORDED_ONLY


@pytest.mark.sampled(every=3)
@pytest.mark.parametrize(
    ("name", "dtype"), [(name, dtype) for name, peer in QUANTIZERS.items() for dtype in peer.dtypes]
)
def test_quantizer(name, dtype):
    peer = QUANTIZERS[name]
    contract = get_contract(f"quantize/{name}", {"code_layout": "row_major"})
    compared = total = 0
    for case in hard_cases(contract, dtype, peer.checks):
        inputs = {name: peer.sample(array) for name, array in case.inputs.items()}
        blocking = Blocking.of(contract.recipe, inputs["x"].shape)
        with np.errstate(all="ignore"):
            blocks = blocking.split(inputs["x"].astype(np.float64))
            lost = peer.loses(blocks, ml_dtypes.finfo(inputs["x"].dtype)).reshape(blocking.grid)
            returned = dict(
                zip(contract.signature.storage(inputs), peer.run(*inputs.values()), strict=True)
            )
        for comparison in judge(contract, inputs, returned):
            excused = blocking.spread(lost) if comparison.output == "codes" else lost
            wrong = np.argwhere(comparison.wrong & ~excused)
            assert not len(wrong), (
                f"{case.label}: {comparison.output}{wrong[0]}, "
                f"{contract.trace(inputs, comparison.output, tuple(wrong[0]))}, got "
                f"{comparison.actual[tuple(wrong[0])]}"
            )
        if case.label == "ordinary values":
            # The contract also accepts the scale that a GPU gives; a CPU must give the reference's.
            scales = returned["scales"].reshape(lost.shape)
            np.testing.assert_array_equal(
                scales[~lost], correct_outputs(contract, inputs)["scales"][~lost]
            )
        compared, total = compared + np.count_nonzero(~lost), total + lost.size
    assert compared > total / 2


@pytest.mark.parametrize("name", DECODERS)
def test_decoder(name):
    contract = get_contract(f"dequantize/{name}", {"code_layout": "row_major"})
    for case in hard_cases(contract):
        with np.errstate(all="ignore"):
            values = DECODERS[name](*contract.signature.arguments(case.inputs))
        (comparison,) = judge(contract, case.inputs, {"values": values})
        wrong = np.argwhere(comparison.wrong)
        assert not len(wrong), (
            f"{case.label}: {contract.trace(case.inputs, 'values', tuple(wrong[0]))} "
            f"{values[tuple(wrong[0])]}"
        )


@pytest.mark.parametrize("dtype", [np.float32, np.float16, ml_dtypes.bfloat16])
def test_compressed_tensors_global_scale(dtype):
    helpers = pytest.importorskip("compressed_tensors.quantization.utils.helpers")
    for amax in (0, *np.geomspace(1e-7, 6e4, 200)):
        x = np.full((1, 16), amax, dtype)
        theirs = helpers.generate_gparam(to_torch(x).min(), to_torch(x).max())
        assert ref.quantize(x, "nvfp4.ct", tensor_scale="computed").encode_scale == theirs.item()
