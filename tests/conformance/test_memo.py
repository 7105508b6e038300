"""The checks of one kernel share their inputs and references, and never a wrong verdict."""

import numpy as np
import pytest
import torch

from bitparity.conformance.calling import examination as examining
from bitparity.conformance.calling import memo
from bitparity.conformance.core.settings import Settings
from bitparity.conformance.engine.declaring import make_kernel
from bitparity.conformance.engine.run import run_check


@pytest.fixture
def references(monkeypatch):
    runs = []
    monkeypatch.setattr(examining, "judge", lambda *a, f=examining.judge: runs.append(1) or f(*a))
    return runs


def cast(flip):
    def function(x):
        return x.to(torch.float8_e5m2).view(torch.uint8) ^ flip()

    return make_kernel(function, "cast/e5m2", dtypes=["float32"])


def test_the_same_bits_are_counted_again_but_not_judged_again(references):
    kernel = cast(lambda: 0)
    first = run_check(kernel, "shapes", Settings()).result
    references.clear()
    again = run_check(kernel, "shapes", Settings()).result
    assert (again.status, again.outputs, references) == ("pass", first.outputs, [])


def test_other_bits_for_the_same_input_are_judged():
    flips = [0]
    kernel = cast(lambda: flips[0])
    statuses = []
    for flips[0] in (0, 1, 0):
        statuses.append(run_check(kernel, "strides", Settings()).result.status)
    assert statuses == ["pass", "fail", "pass"]


def test_what_is_past_the_room_is_not_kept(monkeypatch):
    monkeypatch.setattr(memo, "_MOST_BYTES", 1000)
    examination, dtype = examining.Examination(cast(lambda: 0), Settings()), np.dtype(np.float32)
    assert examination.ordinary((10, 10), dtype) is examination.ordinary((10, 10), dtype)
    assert examination.ordinary((10, 16), dtype) is not examination.ordinary((10, 16), dtype)
