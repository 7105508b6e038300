"""How a launcher divides its work, and what it fuses, changes no bit."""

import pytest
import torch

from bitparity import device
from bitparity.conformance.calling.frameworks import as_integers
from bitparity.device.codegen.declarations import Arithmetic
from bitparity.device.ops import casts, rows
from bitparity.device.runtime import launching
from bitparity.reference.recipes.table import RECIPES

ROUNDED = Arithmetic(intermediate_dtype="input")
ALONG_ROWS = [
    name
    for name, recipe in RECIPES.items()
    if recipe.axis == -1 and not isinstance(recipe.block, tuple) and recipe.rounding != "stochastic"
]


def values(target, height, width):
    """Rows of very different sizes, with a run of zeros."""
    x = torch.randn(height, width, generator=torch.Generator().manual_seed(0))
    x *= torch.logspace(-3, 2, height)[:, None]
    x[0, :300] = 0
    return x.bfloat16().to(target.device)


def assert_same_bits(got, expected):
    for one, other in zip(got, expected, strict=True):
        assert torch.equal(as_integers(one), as_integers(other))


@pytest.mark.slow
@pytest.mark.parametrize("recipe", ALONG_ROWS[::8])
def test_a_fused_recipe_equals_its_two_steps(recipe, target):
    step = rows.gated(values(target, 3, 8192), arithmetic=ROUNDED)
    expected = device.quantize(rows.to_values(step)[0], recipe, 0.5)
    assert_same_bits(rows.to_recipe(step, recipe, 0.5), expected)


@pytest.mark.parametrize(
    ("recipe", "launches"),
    [("fp8_static.vllm", 1), ("fp8_1x128.te", 1), ("fp8_tensor.te", 2)],
)
def test_behind_a_norm_a_scale_takes_no_pass_of_its_own(recipe, launches, target, monkeypatch):
    x = values(target, 3, 4096)
    step = rows.normed(x, x[1], arithmetic=ROUNDED)
    expected = device.quantize(rows.to_values(step)[0], recipe, 0.5)
    launched, launch = [], launching.launch
    monkeypatch.setattr(launching, "launch", lambda *a, **k: launched.append(launch(*a, **k)))
    assert_same_bits(rows.to_recipe(step, recipe, 0.5), expected)
    assert len(launched) == launches


@pytest.mark.parametrize(
    "call",
    [
        lambda x: rows.to_recipe(rows.gated(x), "fp8_1x128.vllm", scale_layout="scale_128x4"),
        lambda x: rows.to_recipe(rows.gated(x), "fp8_1x128.deepgemm"),
        lambda x: rows.to_values(rows.gated(x[:, :-6]), amax=0.0),
        lambda x: rows.to_values(rows.normed(x, x[1])),
        lambda x: device.quantize(x, "fp8_1x128.deepgemm"),
        lambda x: device.quantize(x, "fp8_row.vllm"),
        lambda x: device.quantize(x, "fp8_tensor.te"),
        lambda x: casts.scaled_cast(x[:, :-3], 3.0),
    ],
)
def test_the_number_of_processors_changes_no_bit(call, target, monkeypatch):
    x = values(target, 24, 7168)
    results = []
    for processors in (1, 3, 7, 132):
        monkeypatch.setattr(launching, "processors_of", lambda device, count=processors: count)
        results.append(call(x))
    for result in results[1:]:
        assert_same_bits(result, results[0])


@pytest.mark.parametrize("shape", [(300, 528), (129, 16), (5, 40)])
def test_wide_patches_transpose_too(shape, target, monkeypatch):
    monkeypatch.setattr(casts, "_LEAST_FOR_WIDE_PATCHES", 0)
    codes = as_integers(values(target, *shape)).to(torch.uint8)
    assert torch.equal(casts.transpose(codes), codes.T)


@pytest.mark.parametrize(("in_place", "left"), [(False, 1.0), (True, 3.0)])
def test_a_cast_updates_amax_in_place_only_if_asked(in_place, left, target):
    x, amax = torch.tensor([-3.0, 2.0]).to(target.device), torch.ones(()).to(target.device)
    assert device.scaled_cast(x, 1.0, amax, in_place=in_place)[1] == 3
    assert amax == left


@pytest.mark.gpu
def test_kernels_that_start_early_see_all_that_the_last_one_wrote(target):
    def chain(after_each):
        y = x
        for _ in range(50):
            y = rows.to_values(rows.normed(y, x[1], residual=x))[0]
            after_each()
            codes, _, scale_inv = device.scaled_cast(y, scale, amax, in_place=True)
            after_each()
            y = device.decode(codes, "e4m3fn", scale=scale_inv, out_dtype=x.dtype)
            after_each()
        return y

    x = values(target, 256, 7168)
    scale, amax = torch.tensor([3.0, 0.0], device=target.device)
    expected, graph = chain(torch.cuda.synchronize), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        got = chain(lambda: None)
    graph.replay()
    assert_same_bits([got], [expected])
