"""The roundings that the quick profile leaves out, on one format of each kind."""

import numpy as np
import pytest
import torch

from bitparity import device
from bitparity import reference as ref
from bitparity.device.ops import casts
from bitparity.device.runtime.targets import get_target

# Every sign, exponent and leading mantissa, on and beside the ties of 8 and 16 bits.
LOW_BITS = np.array([0, 1, 0x0FFF, 0x1000, 0x1001, 0xFFFF], np.uint32)
BITS = (np.arange(1 << 16, dtype=np.uint32)[:, None] << 16 | LOW_BITS).ravel()


@pytest.mark.parametrize(
    ("format", "rounding", "overflow"),
    [
        ("e4m3fn", "up", "nonfinite"),
        ("e4m3fnuz", "down", "saturate"),
        ("e5m2fnuz", "ties_away", "nonfinite"),
        ("e2m3", "stochastic", "saturate"),
        ("fp16", "toward_zero", "nonfinite"),
        ("fp32", "up", "saturate"),
        ("mxint8", "up", "saturate"),
        ("int8", "stochastic", "saturate"),
        ("uint4", "ties_toward_zero", "saturate"),
    ],
)
def test_a_large_arrays_build(format, rounding, overflow, monkeypatch):
    monkeypatch.setattr(casts, "is_large", lambda _: True)
    x, here = BITS.view(np.float32), get_target().device
    options = {"rounding": rounding, "overflow": overflow, "random_width": 31}
    bits = {}
    if rounding == "stochastic":
        bits["random_bits"] = np.random.default_rng(0).integers(0, 1 << 31, x.size, np.int32)
    given = {name: torch.tensor(array, device=here) for name, array in bits.items()}
    codes = device.cast(torch.tensor(x, device=here), format, **options, **given).cpu().numpy()
    expected = ref.encode(x, format, **options, **bits)
    # NaN has many codes, or none.
    numbers = ~np.isnan(x) & ~np.isnan(ref.decode(expected, format))
    assert np.array_equal(codes.view(expected.dtype)[numbers], expected[numbers])
    lost = np.isnan(ref.decode(codes.view(expected.dtype), format))
    assert np.array_equal(lost, np.isnan(ref.decode(expected, format)))
