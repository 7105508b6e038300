"""Judging a stochastic quantiser that draws its own random bits."""

import numpy as np
import pytest
from recipe_inputs import hard_cases

from bitparity import reference as ref
from bitparity.conformance import check
from bitparity.conformance.judging.judge import judge
from bitparity.conformance.ops.catalogue import get_contract

NAME, OPTIONS = "nvfp4_stochastic.te", {"random_bits": "own", "random_width": 8}
CONTRACT = get_contract(f"quantize/{NAME}", OPTIONS)


def _fair(generator, shape):
    return generator.integers(0, 256, shape)


def _kernel(draw):
    generator = np.random.default_rng(0)

    def kernel(x, encode_scale):
        bits = draw(generator, x.shape).astype(np.uint8)
        q = ref.quantize(x, NAME, encode_scale=encode_scale, random_bits=bits)
        return ref.pack(q.codes, "nibbles"), q.scales

    return kernel


def _wrong_outputs(kernel, checks=()):
    wrong = set()
    for case in hard_cases(CONTRACT, "bfloat16", checks):
        returned = dict(zip(("codes", "scales"), kernel(**case.inputs), strict=True))
        wrong |= {each.output for each in judge(CONTRACT, case.inputs, returned) if each.mismatches}
    return wrong


@pytest.mark.slow
def test_fair_bits_pass_every_check():
    declared = {"framework": "numpy", "dtypes": ["bfloat16"], "deterministic": False}
    verdict = check(_kernel(_fair), CONTRACT.name, **OPTIONS, **declared)
    assert verdict.passed, verdict


def test_four_elements_may_share_their_bits():
    def shared(generator, shape):
        return _fair(generator, (shape[0], shape[1] // 4)).repeat(4, axis=1)

    assert _wrong_outputs(_kernel(shared), ["boundaries", "tiny"]) == set()


@pytest.mark.parametrize(
    "draw",
    [
        lambda generator, shape: np.full(shape, 128),
        lambda generator, shape: _fair(generator, shape) // 2,
    ],
    ids=["rounds to nearest", "top bit stuck"],
)
def test_biased_bits_fail_although_each_code_is_a_neighbour(draw):
    assert _wrong_outputs(_kernel(draw)) == {"bias of codes"}


def test_a_code_beyond_the_neighbours_fails():
    def kernel(x, encode_scale):
        codes, scales = _kernel(_fair)(x, encode_scale)
        codes[0, 0] ^= 4
        return codes, scales

    assert _wrong_outputs(kernel) == {"codes"}
