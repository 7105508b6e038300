"""What the usual tests catch: one `randn` input, compared with a correct reference."""

import numpy as np
import torch

from bitparity.conformance.calling.caller import Caller
from bitparity.conformance.core.codes import values_of
from bitparity.conformance.core.plan import narrow
from bitparity.conformance.engine.api import kernels_of
from bitparity.conformance.judging.judge import expected_codes, judge
from bitparity.reference.base.arrays import FLOAT_DTYPES
from zoo.specimen import Specimen

SHAPE = (128, 256)
# A step of E4M3, and the tolerance most often chosen for it.
RTOL = ATOL = 0.125


def usual_tests(specimen: Specimen) -> tuple[bool, bool]:
    """Whether `assert_close` on the outputs' values fails, and whether exact equality does."""
    keywords = {key: value for key, value in specimen.keywords.items() if key != "only"}
    keywords |= {"device": "cuda"} if specimen.needs_gpu else {}
    (kernel,) = kernels_of(specimen.build(), specimen.contract, keywords)
    contract = kernel.contract
    x = np.random.default_rng(0).standard_normal(
        (2, *SHAPE) if contract.signature.experts else SHAPE
    )
    inputs = contract.from_values(narrow(x, FLOAT_DTYPES[kernel.dtypes[0]]))
    comparisons = judge(contract, inputs, Caller(kernel).plainly(inputs))
    expected = expected_codes(contract, inputs)
    close = equal = True
    for each in (comparison for comparison in comparisons if comparison.output in expected):
        wanted, got = (
            torch.tensor(values_of(each.format, codes))
            for codes in (expected[each.output], each.actual)
        )
        close &= torch.allclose(got, wanted, RTOL, ATOL, equal_nan=True)
        equal &= np.array_equal(expected[each.output], each.actual)
    return not close, not equal
