"""Division by a shared divisor gives IEEE's bits wherever it says that it does."""

import numpy as np
import pytest
import torch

from bitparity.device.runtime.launching import blocks_for, launch
from bitparity.device.runtime.program import KERNEL_FOLDER, Program
from bitparity.device.runtime.targets import get_target

PROGRAM = Program(
    KERNEL_FOLDER / "quantize/quantize.cu",
    ("divide_each<false>", "divide_each<true>"),
    """
    template <bool kTinyIsZero>
    __global__ void divide_each(const float* a, const float* b, float* q, bool* exact, int64 n) {
      const int64 i = piece_index();
      if (i >= n) return;
      SharedDivision<kTinyIsZero> divide;
      q[i] = divide(a[i], b[i]);
      exact[i] = divide.is_exact();
    }
    """,
)


def promised_and_right(a, b, tiny_is_zero=False):
    """Where the kernel promises its quotient, after checking each of those."""
    a, b = (np.float32(each).ravel() for each in np.broadcast_arrays(a, b))
    operands = [torch.tensor(each, device=get_target().device) for each in (a, b)]
    quotients = torch.empty_like(operands[0])
    exact = torch.empty_like(quotients, dtype=torch.bool)
    entry = PROGRAM.entries[tiny_is_zero]
    launch(PROGRAM, entry, blocks_for(a.size), [*operands, quotients, exact, a.size])
    promised = exact.cpu().numpy()
    with np.errstate(under="ignore"):
        expected = a[promised] / b[promised]
    got = quotients.cpu().numpy()[promised]
    if tiny_is_zero:
        got, expected = (np.where(abs(q) < 2.0**-49, np.copysign(0, q), q) for q in (got, expected))
    assert got.tobytes() == expected.tobytes()
    return promised


@pytest.mark.parametrize("shift", [24, 25])
def test_the_quotients_nearest_to_a_tie(shift):
    # a / b misses the tie m / 2**shift by k / (b * 2**shift) where b * m = a * 2**shift + k.
    b = np.random.default_rng(shift).integers(1 << 23, 1 << 24, (4000, 1)) | 1
    k = np.arange(-7, 8, 2)
    m = np.array([[pow(int(each), -1, 1 << shift)] for each in b[:, 0]]) * k % 2**shift | 1 << 24
    a = (b * m - k) >> shift
    a = np.where(a <= 1 << 24, a, 0)
    assert (np.float32(a) * (1 / np.float32(b)) != np.float32(a) / np.float32(b)).mean() > 0.1
    assert promised_and_right([a, -a], b).all()


@pytest.mark.parametrize("tiny_is_zero", [False, True])
def test_any_bits(tiny_is_zero):
    a, b = np.random.default_rng(0).integers(0, 1 << 32, (2, 1 << 19), np.uint32).view(np.float32)
    assert promised_and_right(a, b, tiny_is_zero).mean() > 0.05


def test_quotients_that_just_underflow():
    steps = np.arange(1, 300)[:, None]
    b = np.float32(2 * steps).view(np.int32) + np.arange(-3, 4, dtype=np.int32)
    assert promised_and_right(steps * -(2.0**-149), b.view(np.float32)).any()


def test_a_tiny_quotient_keeps_its_sign():
    a = np.arange(-40, 41)[:, None] * 2.0**-149
    b = 2.0 ** np.linspace(-50, 50, 4001)
    assert promised_and_right(a, b, tiny_is_zero=True).all()


def test_zeros_keep_their_sign_and_take_no_detour():
    assert promised_and_right([[0.0], [-0.0]], [1e-10 / 448, 0.1, 3, 1e9]).all()


def test_nothing_is_promised_of_special_values():
    assert not promised_and_right([[1.0], [0.0]], [0, -0.0, -3, np.inf, np.nan, 1e-40]).any()
    assert not promised_and_right([np.inf, -np.inf, np.nan, 3e38, 1e-40], 0.3).any()
