"""Faults that show only under a gain, a weight or a scale of an unusual size or sign."""

import pytest
import torch

from bitparity.conformance import check
from zoo.attention_parts import Tiled
from zoo.gemm_parts import WeightOnly, gptq_weights, same
from zoo.moe_parts import LoopedLayer


def rmsnorm(read):
    def kernel(x, gamma):
        rsigma = (x.float().square().mean(-1, keepdim=True) + 1e-5).rsqrt()
        return (x.float() * rsigma * read(gamma.float())).to(x.dtype), rsigma[:, 0]

    return kernel


def rmsnorm_backward(read):
    def kernel(dz, x, rsigma, gamma):
        y, d = x.float() * rsigma.view(-1, 1), dz.float() * read(gamma.float())
        dx = rsigma.view(-1, 1) * (d - (d * y).mean(-1, keepdim=True) * y)
        return dx.to(x.dtype), (dz.float() * y).sum(0).to(gamma.dtype)

    return kernel


def attention(read):
    tiled, one = Tiled(read=lambda cached: read(cached.float())), torch.ones(())
    return lambda *given: tiled(*given[:-1], one, one, given[-1])


def fp8_attention(read):
    return Tiled(scales=lambda k_scale, v_scale: (k_scale, read(v_scale)))


def combine(read):
    return lambda rows, weights: (rows.float() * read(weights)[..., None]).sum(1).to(rows.dtype)


def layer(read):
    return LoopedLayer(weights=read)


def int8_weights(read):
    return lambda x, weight, scales: WeightOnly()(x, weight, read(scales))


def gptq(read):
    return lambda codes, zeros, scales, g_idx: gptq_weights(codes, zeros, read(scales), g_idx)


def gelu_gradient(read):
    def kernel(a, b, a_scale, b_scale, pre_activation):
        d = a.float() @ b.float().T * a_scale * b_scale
        return torch.ops.aten.gelu_backward(d, read(pre_activation.float()), approximate="tanh")

    return kernel


CLAIMS = {
    rmsnorm: ("fused/rmsnorm_plain", {}),
    rmsnorm_backward: ("fused/rmsnorm_backward", {}),
    attention: ("attention/paged", {"format": "input", "dtypes": ["bfloat16"]}),
    fp8_attention: ("attention/paged", {"dtypes": ["bfloat16"]}),
    combine: ("moe/combine", {}),
    layer: ("moe/layer", {"dtypes": ["bfloat16"]}),
    int8_weights: ("gemm/weight_only", {"layout": "row_major"}),
    gptq: ("checkpoint/gptq", {}),
    gelu_gradient: ("gemm/fp8", {"gradient": True, "activation": "gelu"}),
}


def statuses_of(make, read):
    contract, options = CLAIMS[make]
    verdict = check(make(read), contract, only=["values", "boundaries"], **options)
    return {result.status for result in verdict.results} - {"skip"}


@pytest.mark.parametrize("make", CLAIMS)
def test_a_kernel_that_takes_it_as_it_is_passes(make):
    assert statuses_of(make, same) == {"pass"}


@pytest.mark.parametrize(
    ("make", "read"),
    [
        (rmsnorm, lambda gamma: gamma.clamp(-64, 64)),
        (rmsnorm_backward, lambda gamma: gamma.clamp(-64, 64)),
        (attention, lambda cached: cached.clamp(-65504, 65504)),
        (fp8_attention, lambda v_scale: v_scale.clamp_min(1e-6)),
        (combine, lambda weights: weights.clamp_max(1)),
        (combine, lambda weights: weights * (weights > 1e-4)),
        (layer, lambda weights: weights.clamp_max(1)),
        (layer, lambda weights: weights * (weights > 1e-4)),
        (int8_weights, torch.abs),
        (gptq, torch.abs),
        (gelu_gradient, lambda x: x.where(x.abs() < 10, torch.nan)),
    ],
)
def test_a_kernel_that_takes_only_the_usual_ones_fails(make, read):
    assert "fail" in statuses_of(make, read)
