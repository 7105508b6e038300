"""`subnormals="flushed"`: kernels that are built with fast math."""

import pytest
import torch

from bitparity.conformance import check

ONLY_VALUES = {"dtypes": "bfloat16", "skip": ["shapes", "sizes", "strides", "memory", "repeat"]}


def flushing_below(least):
    return lambda t: torch.where(t.abs() < least, t * 0, t)


def add_layernorm(flush):
    def kernel(x, residual, gamma, beta):
        h = flush(flush(x.float()) + flush(residual.float()))
        mu = flush(h.mean(-1, keepdim=True))
        d = flush(h - mu)
        rsigma = torch.rsqrt(flush(d * d).mean(-1, keepdim=True) + 1e-5)
        y = flush(flush(flush(d * rsigma) * flush(gamma.float())) + flush(beta.float()))
        return y.to(x.dtype), mu[:, 0], rsigma[:, 0], h.to(x.dtype)

    return kernel, "fused/layernorm_plain", {"residual": True}


def rmsnorm(flush):
    def kernel(x, gamma):
        h = flush(x.float())
        rsigma = torch.rsqrt(flush(h * h).mean(-1, keepdim=True) + 1e-5)
        return flush(flush(h * rsigma) * (0 + flush(gamma.float()))).to(x.dtype)

    return kernel, "fused/rmsnorm_plain", {"outputs": ["y"]}


def swiglu(flush):
    def kernel(x):
        gate, up = flush(x.float()).chunk(2, -1)
        return flush(flush(gate * flush(torch.sigmoid(gate))) * up).to(x.dtype)

    return kernel, "fused/silu_mul_plain", {}


@pytest.mark.parametrize("make", [add_layernorm, rmsnorm, swiglu])
def test_a_kernel_that_flushes_is_told_the_option_under_which_it_passes(make):
    kernel, contract, options = make(flushing_below(2.0**-126))
    assert 'subnormals="flushed"' in str(check(kernel, contract, **options, **ONLY_VALUES))
    verdict = check(kernel, contract, subnormals="flushed", **options, **ONLY_VALUES)
    assert verdict.passed, str(verdict)


@pytest.mark.sampled(every=2)
@pytest.mark.parametrize("make", [rmsnorm, swiglu])
def test_the_option_does_not_let_a_kernel_lose_larger_values(make):
    kernel, contract, options = make(flushing_below(2.0**-100))
    assert not check(kernel, contract, subnormals="flushed", **options, **ONLY_VALUES).passed
