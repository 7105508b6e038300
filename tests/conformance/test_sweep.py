"""The sweep of every float32 counts as judging each element would. A slice of it fits a CPU."""

import numpy as np
import pytest
import torch

from bitparity import device
from bitparity.conformance.calling.examination import Examination
from bitparity.conformance.core.settings import Settings
from bitparity.conformance.engine.checks.sweep import ROW, patterns, sweep_rows
from bitparity.conformance.engine.declaring import make_kernel
from bitparity.conformance.judging.judge import judge
from zoo import parts

# From 0.5 to 0.625, which holds ties of both formats.
ROWS = np.arange(64) + 0x3F000000 // ROW


def one_pattern_wrong(x):
    return parts.e4m3(x) + (x.view(torch.int32) == 0x3F012345)


@pytest.mark.parametrize(
    ("contract", "function", "is_right"),
    [
        ("cast/e4m3fn", parts.e4m3, True),
        ("cast/mxint8", lambda x: device.cast(x, "mxint8"), True),
        ("cast/e4m3fn", one_pattern_wrong, False),
        ("cast/e4m3fn", lambda x: parts.e4m3(x.bfloat16()), False),
        ("cast/e4m3fn", lambda x: parts.e4m3(x) + 1, False),
    ],
)
def test_counts_equal_those_of_a_full_comparison(contract, function, is_right):
    examination = Examination(make_kernel(function, contract), Settings())
    sweep_rows(examination, ROWS)
    inputs = {"x": patterns(ROWS, np.arange(ROW))}
    (full,) = judge(examination.contract, inputs, examination.caller.plainly(inputs))
    counted = examination.counts["codes"]
    assert (counted.elements, counted.mismatches) == (full.elements, full.mismatches)
    assert (full.mismatches == 0) == (not examination.failing) == is_right
