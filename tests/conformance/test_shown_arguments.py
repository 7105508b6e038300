"""A failure lists the arguments as the kernel got them."""

import numpy as np
import pytest

from bitparity.conformance.core.plan import Case
from bitparity.conformance.judging.display import input_failure
from bitparity.conformance.ops.catalogue import contract_names, get_contract
from bitparity.reports.views.text import input_sentence


def smallest_call(name):
    contract = get_contract(name)
    shape = tuple(contract.signature.dims.values())
    return contract.signature, contract.ordinary(shape, np.dtype(np.float16))


def test_every_argument_has_its_ports_name_and_its_own_dtype_and_shape():
    for name in contract_names():
        signature, inputs = smallest_call(name)
        shown = input_failure(signature, Case("", inputs), "plain").inputs
        assert [each.name for each in shown] == signature.input_names, name
        for each, given in zip(shown, signature.arguments(inputs), strict=True):
            if not isinstance(given, tuple):
                assert (each.dtype, each.shape) == (given.dtype.name, list(given.shape)), name


@pytest.mark.parametrize(
    ("name", "changed", "value", "sentence"),
    [
        ("gemm/fp8", "a", 2**-9, "a: float8_e4m3fn [1, 16], zero except [0, 5] = 0.001953125"),
        ("gemm/int8", "a", -3, "a: int8 [1, 16], zero except [0, 5] = -3"),
        (
            "dequantize/mxfp4.floor",
            "codes",
            3,
            "codes: uint8 [1, 16], packed from e2m1 codes [1, 32], zero except [0, 5] = 3",
        ),
        (
            "dequantize/gguf.q8_0",
            "codes",
            3,
            "buffer: uint8 [1, 34], packed from codes [1, 32] and scales [1, 1], "
            "zero except codes[0, 5] = 3",
        ),
    ],
)
def test_its_elements_stay_readable(name, changed, value, sentence):
    signature, inputs = smallest_call(name)
    inputs = {name: np.zeros_like(array) for name, array in inputs.items()}
    inputs[changed][0, 5] = value
    assert input_sentence(input_failure(signature, Case("", inputs), "plain").inputs[0]) == sentence
