"""A cause claims no more than the evidence shows."""

import pytest
import torch

from bitparity.conformance import check
from zoo.fused_parts import Te

NO_ACCUMULATOR_FAULTS = {
    "first row left out": lambda v: v[1:].sum(0),
    "a gain": lambda v: v.sum(0) * 1.01,
    "truncated": lambda v: (v.sum(0).view(torch.int32) & -65536).view(torch.float32),
}


@pytest.mark.parametrize("fault", NO_ACCUMULATOR_FAULTS)
def test_other_faults_of_a_sum_are_not_blamed_on_its_accumulator(fault):
    kernel = Te(summed=lambda v, *_: NO_ACCUMULATOR_FAULTS[fault](v)).cast_transpose_dbias
    verdict = check(kernel, "fused/cast_transpose_dbias", dtypes="bfloat16", only="values")
    assert verdict.results[0].failure.cause.kind == "unexplained"
