"""Recorded outputs of the real libraries. tests/data/README.md says how each was made."""

from functools import cache
from pathlib import Path

import numpy as np

_DATA = Path(__file__).parents[1] / "data"


@cache
def _recordings():
    arrays = {}
    for name in ("peers.npz", "layouts.npz", "popxl.npz", "hopper_gemm.npz", "gpu_quantizers.npz"):
        with np.load(_DATA / name, allow_pickle=False) as stored:
            arrays |= dict(stored)
    return arrays


def recording(key):
    return _recordings()[key]


def cases_starting(*prefixes):
    return sorted({key.partition("/")[0] for key in _recordings() if key.startswith(prefixes)})


def golden(case):
    """The case's arrays, by field."""
    fields = {
        key.partition("/")[2]: array
        for key, array in _recordings().items()
        if key.startswith(f"{case}/")
    }
    assert fields, f"no recording is called {case}"
    return fields


def assert_same_bits(actual, expected):
    """Equal shapes, dtypes and bits, except that any NaN equals any NaN."""
    actual, expected = np.asarray(actual), np.asarray(expected)
    assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
    unsigned = f"u{actual.itemsize}"
    with np.errstate(invalid="ignore"):
        both_nan = (actual != actual) & (expected != expected)
    np.testing.assert_array_equal(
        np.where(both_nan, 0, actual.view(unsigned)), np.where(both_nan, 0, expected.view(unsigned))
    )
