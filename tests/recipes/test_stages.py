"""The stages in which a quantiser is judged, on exact values and on bounded ones."""

import numpy as np
import pytest

from bitparity.conformance.judging.judge import expected_codes
from bitparity.conformance.ops.catalogue import get_contract
from bitparity.reference.bounds.intervals import Interval

X = np.linspace(-3, 5, 64, dtype=np.float32).reshape(2, 32)


@pytest.mark.parametrize("name", ["mxfp4.floor", "q4_1.gguf", "fp8_row.sglang_fast"])
def test_bounds_of_no_width_judge_as_exact_values_do(name):
    contract = get_contract(f"quantize/{name}")
    outputs = expected_codes(contract, {"x": X})
    outputs["codes"][0, ::5] ^= 1
    exact, bounded = (
        contract.call({"x": X}, outputs, bounds).mismatches(contract.recipe)
        for bounds in (None, Interval.of(X))
    )
    assert list(exact) == list(bounded) == ["codes"]
    np.testing.assert_array_equal(exact["codes"], bounded["codes"])


def test_an_unbounded_element_frees_its_block_for_any_code_but_not_for_stray_bits():
    contract = get_contract("quantize/mxfp6_e2m3.floor")
    outputs = expected_codes(contract, {"x": X})
    outputs["codes"][:, 1] ^= 1
    outputs["codes"][0, 2] |= 0x80
    call = contract.call({"x": X}, outputs, Interval.of(X).open_where(X == -3))
    assert np.argwhere(call.mismatches(contract.recipe)["codes"]).tolist() == [[0, 2], [1, 1]]
