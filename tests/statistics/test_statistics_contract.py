"""`stats/tensor` passes every sound float32 method, and names the unsound ones."""

import math

import numpy as np
import pytest
import torch

from bitparity import device
from bitparity.conformance import check
from bitparity.conformance.judging.judge import judge
from bitparity.conformance.ops.catalogue import get_contract
from bitparity.device.ops.statistics import tensor_moments
from bitparity.device.runtime.targets import get_target
from bitparity.reference.bounds.statistics import value_bounds
from bitparity.reference.recipes.statistics import Moments, value_moments
from zoo.specimen import causes_in


def in_torch(x):
    x = x.float().flatten()
    magnitudes = x.abs()
    least = torch.where(magnitudes == 0, math.inf, magnitudes).min()
    amax = magnitudes.max()
    return {
        "min": x.min(),
        "max": x.max(),
        "mean": x.mean(),
        "std": x.std() if len(x) > 1 else torch.tensor(math.nan),
        "l1_norm": magnitudes.sum(),
        "l2_norm": torch.linalg.vector_norm(x),
        "cur_amax": amax,
        "dynamic_range": torch.where(amax == 0, 0, amax.log2() - least.log2()),
    }


def with_losses(x, scale):
    x = x.float()
    codes = (x * scale).clamp(-448, 448).to(torch.float8_e4m3fn)
    return in_torch(x) | {
        "underflows%": (codes.view(torch.uint8) == 0).float().mean() * 100,
        "nonzero_underflows%": ((codes.float() == 0) & (x != 0)).sum() * 100 / x.numel(),
        "overflows%": (x.abs() > 448 * (1 / scale)).sum() / x.numel() * 100,
        "mse": (codes.float() / scale - x).square().mean(),
    }


def one_by_one(x):
    """The least accurate order of adding."""
    x = x.astype(np.float32).ravel()
    n, total = np.float32(x.size), lambda terms: np.cumsum(terms)[-1]
    mean = total(x) / n
    std = np.sqrt(total((x - mean) ** 2) / (n - 1))
    return mean, std, total(np.abs(x)), np.sqrt(total(x * x))


def welford(x):
    """64 running means, which are then merged in turn."""
    x = x.astype(np.float32).ravel()
    count, mean, squares = np.zeros((3, 64), np.float32)
    for start in range(0, x.size, 64):
        row = x[start : start + 64]
        lanes = slice(len(row))
        count[lanes] += 1
        gap = row - mean[lanes]
        mean[lanes] += gap / count[lanes]
        squares[lanes] += gap * (row - mean[lanes])
    for lane in range(1, min(64, x.size)):
        gap, both = mean[lane] - mean[0], count[0] + count[lane]
        squares[0] += squares[lane] + gap * gap * count[0] * count[lane] / both
        count[0], mean[0] = both, mean[0] + gap * (count[lane] / both)
    return mean[0] if x.size else math.nan, np.sqrt(squares[0] / max(count[0] - 1, 0))


CORRECT = [
    (in_torch, {}),
    (with_losses, {"format": "e4m3fn"}),
    (one_by_one, {"framework": "numpy", "outputs": ["mean", "std", "l1_norm", "l2_norm"]}),
    (welford, {"framework": "numpy", "outputs": ["mean", "std"], "dtypes": ["float32"]}),
]
OF_VALUES = ["values", "boundaries", "tiny", "nonfinite", "shapes"]


@pytest.mark.sampled(every=2)
@pytest.mark.parametrize(("kernel", "keywords"), CORRECT, ids=[k.__name__ for k, _ in CORRECT])
def test_a_sound_method_raises_no_alarm(kernel, keywords):
    verdict = check(kernel, "stats/tensor", only=OF_VALUES, **keywords)
    assert verdict.passed, str(verdict)


def changed(name, compute):
    return lambda x: in_torch(x) | {name: compute(x.float().flatten())}


def from_raw_sums(x):
    return ((x.square().sum() - x.sum() * x.mean()) / (len(x) - 1)).sqrt()


def merged_without_the_means(x):
    """Halves whose variances are averaged, as if they had one mean."""
    return (sum(half.var() for half in (x[x.numel() // 2 :], x[: x.numel() // 2])) / 2).sqrt()


FAULTS = [
    (changed("std", lambda x: x.std(correction=0)), "boundaries", {"population-std"}),
    (changed("std", from_raw_sums), "boundaries", {"variance-cancels"}),
    (changed("std", merged_without_the_means), "boundaries", set()),
    (changed("cur_amax", torch.max), "boundaries", {"signed-amax"}),
    (changed("max", lambda x: x.max().clamp(min=0)), "boundaries", set()),
    (changed("l1_norm", lambda x: x[:-1].abs().sum()), "boundaries", {"sum_3:without-last-term"}),
    (changed("l2_norm", lambda x: x.half().square().float().sum().sqrt()), "boundaries", set()),
    (changed("mean", lambda x: x.mean().bfloat16().float()), "boundaries", {"coarse"}),
    (
        changed("dynamic_range", lambda x: x.abs().max().log2() - x.abs().min().log2()),
        "tiny",
        {"zeros-in-range"},
    ),
    (
        lambda x: device.tensor_stats(x.flatten()[: x.numel() // 8 * 8]),
        "shapes",
        {"partial-tile"},
    ),
]


@pytest.mark.sampled(every=2)
@pytest.mark.filterwarnings("ignore:var")
@pytest.mark.parametrize(("kernel", "only", "causes"), FAULTS)
def test_a_planted_fault_fails(kernel, only, causes):
    verdict = check(kernel, "stats/tensor", only=only, dtypes=["float32"])
    assert [result.status for result in verdict.results] == ["fail"]
    assert causes_in(verdict) == causes, str(verdict)


@pytest.mark.parametrize(("name", "passes"), [("min", True), ("mean", True), ("l1_norm", False)])
def test_only_a_zero_whose_sign_depends_on_the_order_may_be_negative(name, passes):
    contract, inputs = get_contract("stats/tensor"), {"x": np.zeros(4, np.float32)}
    (comparison,) = judge(contract, inputs, {name: np.asarray(-0.0, np.float32)})
    assert (comparison.mismatches == 0) is passes


def test_the_other_underflows_are_named():
    def kernel(x, scale):
        return {"underflows%": with_losses(x, scale)["nonzero_underflows%"]}

    declared = {"format": "e4m3fn", "outputs": ["underflows%"], "dtypes": ["bfloat16"]}
    assert causes_in(check(kernel, "stats/tensor", only="tiny", **declared)) == {
        "underflows-without-zeros"
    }


@pytest.mark.parametrize(("mean", "spread"), [(0, 1), (1e6, 1), (0, 1e-30), (0, 1e30)])
def test_the_kernels_moments_are_far_closer_than_the_contract_asks(mean, spread):
    x = mean + spread * torch.randn(50_001, generator=torch.Generator().manual_seed(0))
    got, wanted = Moments(**tensor_moments(x.to(get_target().device))), value_moments(x.numpy())
    assert got.of_values() == pytest.approx(wanted.of_values(), rel=1e-5, abs=0)


@pytest.mark.parametrize(("short_by", "excused"), [(2.0**-22, True), (2.0**-16, False)])
def test_std_may_overflow_only_within_rounding_of_the_limit(short_by, excused):
    # The count times the squares of [a, -a] is 4 a**2, which leaves float32 at a = 2**63.
    x = np.float32([1, -1]) * np.float32(2.0**63 * (1 - short_by))
    assert value_bounds(x, value_moments(x)).may_overflow["std"] is excused


@pytest.mark.gpu
def test_the_kernel_counts_past_2_to_31():
    x = torch.ones(2**31 + 12_345, dtype=torch.bfloat16, device="cuda")
    x[-1], x[-9000] = -3, 2
    moments = tensor_moments(x)
    assert [moments[name] for name in ("lowest", "highest", "total")] == [-3, 2, len(x) - 3]
