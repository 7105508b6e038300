"""What users write about a kernel: `--set`, a launch line's sizes, a known failure's options."""

import numpy as np
import pytest

from bitparity.conformance import cuda_kernel
from bitparity.conformance.adapters import raw_cuda
from bitparity.conformance.adapters.key_values import parse_keywords
from bitparity.conformance.calling.caller import Caller
from bitparity.conformance.engine.api import kernels_of
from bitparity.conformance.engine.declaring import make_kernel
from bitparity.conformance.engine.known import KnownFailure
from bitparity.conformance.engine.run import blank_result
from bitparity.conformance.ops.catalogue import get_contract
from bitparity.conformance.ops.quantize.suspects import quantize_suspects

FLOAT32 = np.dtype(np.float32)


def test_a_value_that_python_cannot_build_stays_text():
    assert parse_keywords(["block={[1]}"]) == {"block": "{[1]}"}


@pytest.mark.parametrize("contract", ["checkpoint/gptq", "unpack/gguf.q4_0", "unpack/nibbles"])
def test_rows_and_cols_of_a_launch_line_are_those_of_the_unpacked_matrix(
    tmp_path, monkeypatch, contract
):
    launched = []
    monkeypatch.setattr(raw_cuda, "launch_program", lambda *given, **_: launched.append(given[3]))
    (tmp_path / "k.cu").write_text("")
    function = cuda_kernel(tmp_path / "k.cu", contract, "k<<<1, 1>>>(rows, cols)", device="cpu")
    (kernel,) = kernels_of(function, None, {})
    Caller(kernel).plainly(kernel.contract.ordinary((64, 96), FLOAT32))
    assert launched == [[64, 96]]


def known(contract, **options):
    return KnownFailure(
        contract=contract, kernel="*", check="*", pin="crash", reason="known", options=options
    )


def test_a_list_in_a_known_failure_matches_an_option_that_is_a_tuple():
    kernel = make_kernel(print, "quantize/fp8_128x128.te")
    result = blank_result(kernel, "values", "fail")
    assert known("quantize/*", block=[128, 128]).applies_to(result, {})
    assert not known("quantize/*", block=[64, 128]).applies_to(result, {})


@pytest.mark.parametrize("pattern", ["quantize/*", "*"])
def test_a_known_failure_meets_a_contract_that_only_a_worker_has_registered(pattern):
    result = blank_result(make_kernel(print, "cast/e5m2"), "values", "crash")
    result.contract = "acme/unknown_here"
    assert not known(pattern, rounding="up").applies_to(result, {})


@pytest.mark.parametrize(("name", "axis"), [("fp8_row.vllm", 1), ("int4.gptq", -2)])
def test_either_spelling_of_an_axis_has_the_same_suspects(name, axis):
    plain, spelt = (get_contract(f"quantize/{name}", given) for given in ({}, {"axis": axis}))
    causes = [suspect.id for suspect in quantize_suspects(plain)]
    assert any(cause.startswith("recipe=") for cause in causes)
    assert [suspect.id for suspect in quantize_suspects(spelt)] == causes
