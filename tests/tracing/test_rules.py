"""What the rules leave open, and what they do not: ties, exponents, products and codes."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from bitparity.conformance import assert_matches
from bitparity.conformance.calling.caller import name_outputs
from bitparity.conformance.calling.frameworks import array_from
from bitparity.conformance.judging.judge import correct_outputs, judge
from bitparity.conformance.tracing.making import traced_contract
from bitparity.reference import InputError, decode, encode, matmul

FP8 = torch.float8_e4m3fn


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def fails(function, inputs, outputs, **options):
    """Both in place and on the host. The search for a cause, which takes longer, is left out."""
    contract = traced_contract(function, inputs, options, {})
    signature = contract.signature
    got = name_outputs(outputs, signature.output_names)
    settled, is_right = contract.judged_in_place(got)
    assert not is_right
    returned = {name: signature.as_stored(name, array_from(x)) for name, x in got.items()}
    verdicts = judge(settled, signature.example_inputs((), None), returned)
    assert any(each.mismatches for each in verdicts)


def route(logits, in_order=True):
    weights, experts = logits.softmax(-1).topk(2, sorted=in_order)
    return weights / weights.sum(-1, keepdim=True), experts.int()


def routed(logits, *experts):
    ids = torch.tensor([experts])
    return logits.gather(1, ids).softmax(-1), ids.int()


def test_a_tie_in_a_top_k_may_go_either_way():
    logits = torch.tensor([[0.0, 1, 3, 1, -2]])
    assert_matches(route, logits, routed(logits, 2, 1))
    assert_matches(route, logits, routed(logits, 2, 3))
    for experts in ((2, 0), (1, 3), (1, 2), (2, 2)):
        fails(route, logits, routed(logits, *experts))
    weights, ids = routed(logits, 2, 1)
    fails(route, logits, (weights, ids + torch.tensor([0, 5]).int()))


def test_an_unsorted_top_k_has_any_order_with_its_own_weights():
    logits = torch.tensor([[0.0, 2, 3, 1, -2]])
    assert_matches(route, (logits, False), routed(logits, 1, 2))
    fails(route, (logits, False), (routed(logits, 2, 1)[0], routed(logits, 1, 2)[1]))
    fails(route, (logits, False), routed(logits, 2, 3))


def test_the_first_indices_of_a_sort_are_judged_as_a_top_k():
    def first(x, y):
        ids = x.argsort(dim=-1, descending=True)[:, :2]
        return ids, y.gather(1, ids)

    x, y = torch.tensor([[1.0, 5, 1, 0]]), torch.tensor([[10.0, 11, 12, 13]])
    assert_matches(first, (x, y), (torch.tensor([[1, 2]]), torch.tensor([[11.0, 12]])))
    fails(first, (x, y), (torch.tensor([[1, 2]]), torch.tensor([[11.0, 10]])))
    fails(first, (x, y), (torch.tensor([[1, 3]]), torch.tensor([[11.0, 13]])))


def test_argmax_takes_the_first_of_equal_values_and_either_of_near_ones():
    x = torch.tensor([[1.0, 7, 7, 2]])
    fails(lambda x: x.argmax(-1), x, torch.tensor([2]))
    assert_matches(lambda x: x.exp().argmax(-1), x, torch.tensor([2]))
    fails(lambda x: x.exp().argmax(-1), x, torch.tensor([3]))


def test_a_hidden_choice_is_open_only_between_the_tied_elements():
    def chosen(scores, x):
        return x * F.one_hot(scores.topk(2).indices, 64).sum(1)

    scores, x = torch.zeros(1, 64), torch.ones(1, 64)
    scores[0, :3] = torch.tensor([2.0, 1, 1])
    for second in (1, 2, 3):
        y = torch.zeros(1, 64).index_fill(1, torch.tensor([0, second]), 1)
        (fails if second == 3 else assert_matches)(chosen, (scores, x), y)


def test_indices_are_not_passed_on_scores_that_are_too_wide():
    def best(x):
        return (x / 3 * 3 - x).topk(2).indices

    x = torch.randn(8, 16)
    with pytest.raises(AssertionError, match="too wide"):
        assert_matches(best, x, best(x))


def test_a_few_rows_of_a_cache_are_not_passed_if_they_are_too_wide():
    def write(cache, x):
        return cache.index_put((torch.tensor([3]),), x / 3 * 3 - x)

    given = torch.randn(64, 16), torch.randn(1, 16)
    with pytest.raises(AssertionError, match="too wide"):
        assert_matches(write, given, write(*given))


@pytest.mark.parametrize("scaled", [lambda amax: amax / 448, lambda amax: amax * (1 / 448)])
def test_a_scale_that_is_a_power_of_two_is_not_doubled(scaled):
    def scale(x):
        return scaled(x.float()).log2().ceil().exp2()

    amax = torch.tensor([448.0, 56, 3.5, 450, 446]).bfloat16()
    right = torch.tensor([1, 2**-3, 2**-7, 2, 1])
    assert_matches(scale, amax, right)
    for place in range(3):
        fails(scale, amax, right * (1 + (torch.arange(5) == place)))


def test_ieee_division_settles_a_tie_on_which_its_two_forms_agree():
    def codes(x, scale):
        return (x / scale).round().to(torch.int8)

    x, scale = torch.arange(64.0) * 6, torch.tensor(3.0)
    x[0] = 7.5
    away = codes(x, scale) + (torch.arange(64) == 0)
    assert_matches(codes, (x, scale), away)
    assert_matches(codes, (x, scale), (x * (1 / scale)).round().to(torch.int8), math="ieee")
    fails(codes, (x, scale), away, math="ieee")


def test_a_nan_that_is_cast_to_an_integer_frees_only_its_own_element():
    def codes(x):
        return (x / x.abs().amax(-1, keepdim=True) * 127).round().to(torch.int8)

    x = torch.randn(2, 64)
    x[0] = 0
    got = codes(x)
    got[0] = -127
    assert_matches(codes, x, got)
    got[1, 5] += 2
    fails(codes, x, got)
    with pytest.raises(AssertionError, match="cannot be judged"):
        assert_matches(codes, x[:1], got[:1])


def test_explicit_additions_may_come_in_any_order():
    a, b, c = torch.randn(3, 1024)
    assert not torch.equal(a + b + c, a + (b + c))
    assert_matches(lambda a, b, c: a + b + c, (a, b, c), a + (b + c))
    fails(lambda a, b, c: a + b + c, (a, b, c), a + (b + c).half())


def test_a_scale_feeds_the_codes_however_it_is_laid_out():
    def quantize(x, error=1.0):
        scale = x.square().sum(-1, keepdim=True).sqrt()
        return x / (scale * error) if error != 1 else x / scale, scale.view(2, 4).T

    x = torch.randn(8, 1024)
    assert_matches(quantize, x, quantize(x))
    fails(quantize, x, quantize(x, 1 + 2**-18))


def test_a_product_of_matrices_in_any_order():
    a, b, bias = torch.randn(16, 256).bfloat16(), torch.randn(32, 256).bfloat16(), torch.randn(32)

    def linear(a, b, bias):
        return F.linear(a.float(), b.float(), bias).bfloat16()

    halves = [x.float() @ y.float().T for x, y in zip(a.chunk(2, 1), b.chunk(2, 1), strict=True)]
    assert_matches(linear, (a, b, bias), (halves[1] + bias + halves[0]).bfloat16())
    fails(linear, (a, b, bias), (halves[0].bfloat16() + halves[1] + bias).bfloat16())
    fails(linear, (a, b, bias), linear(a[:, :-1], b[:, :-1], bias))


def test_a_product_of_small_integers_is_exact():
    a, b = torch.randint(-8, 8, (2, 16, 512)).float()
    fails(lambda a, b: a @ b.T, (a, b), (a @ b.T).nextafter(torch.tensor(1e9)))


def test_a_declared_tensor_core_is_held_to_its_bits():
    def product(a, b):
        return a.float() @ b.float().T

    a, b = torch.randn(2, 8, 256).to(FP8)
    codes = (x.view(torch.uint8).numpy().view("float8_e4m3fn") for x in (a, b))
    modelled = torch.from_numpy(matmul(*codes, "hopper.wgmma", promote_every=128))
    assert_matches(product, (a, b), modelled, accumulation="hopper.wgmma", promote_every=128)
    fails(product, (a, b), modelled, accumulation="hopper.wgmma")
    fails(product, (a, b), modelled)


def test_an_undeclared_fp8_tensor_core_is_too_wide_for_a_long_sum():
    a, b = torch.randn(2, 8, 2048).to(FP8)
    got = a.float() @ b.float().T
    with pytest.raises(AssertionError, match=r"too wide(.|\n)*Declare the kernel's `accumulation`"):
        assert_matches(lambda a, b: a.float() @ b.float().T, (a, b), got, device="cuda")


def test_encode_and_decode_take_tensors():
    x = torch.randn(4, 64).bfloat16() * 3
    codes = encode(x, "e2m1", rounding="toward_zero")
    expected = encode(x.float().numpy(), "e2m1", rounding="toward_zero")
    assert np.array_equal(codes.numpy(), expected)
    assert np.array_equal(decode(codes, "e2m1").numpy(), decode(expected, "e2m1"))
    assert_matches(lambda x: encode(x, "e2m1", rounding="toward_zero"), x, codes)
    fails(lambda x: encode(x, "e2m1"), x, codes)
    with pytest.raises(InputError, match="random_bits cannot be given with a tensor"):
        encode(x, "e2m1", rounding="stochastic", random_bits=codes)


def test_a_nan_keeps_a_code_of_nan_among_bytes():
    def to_bytes(x):
        return x.to(FP8).view(torch.uint8)

    x = torch.tensor([float("nan"), *range(31)])
    for code in (0x7F, 0xFF, 0x7E):
        got = to_bytes(x).index_fill(0, torch.tensor(0), code)
        (fails if code == 0x7E else assert_matches)(to_bytes, x, got)


def test_rope_in_complex_numbers():
    def rope(x, angles):
        pairs = torch.view_as_complex(x.float().unflatten(-1, (-1, 2)))
        turns = torch.polar(torch.ones_like(angles), angles)[:, None]
        return torch.view_as_real(pairs * turns).flatten(2).to(x.dtype)

    x, angles = torch.randn(8, 2, 64).bfloat16(), torch.rand(8, 32) * 6
    a, b, cos, sin = x[..., 0::2], x[..., 1::2], angles.cos()[:, None], angles.sin()[:, None]
    turned = torch.stack([a * cos - b * sin, b * cos + a * sin], -1).flatten(2).bfloat16()
    assert_matches(rope, (x, angles), turned)
    fails(rope, (x, -angles), turned)


def write_slots(keys, cache, slots, scale, first=0):
    for token, slot in enumerate(slots.tolist()):
        if slot >= first:
            cache[slot // 4, slots[token] % 4] = (keys[token] / scale.item()).to(FP8).float()


def slotted(tokens=4):
    slots = torch.randperm(16)[:tokens] - 1
    return torch.randn(tokens, 8), torch.zeros(4, 4, 8), slots, torch.rand(()) + 0.5


def test_a_loop_may_read_its_inputs_into_python():
    given = *slotted()[:2], torch.tensor([5, -1, 8, 9]), torch.tensor(0.3)
    for first, verdict in ((0, assert_matches), (6, fails)):
        cache = given[1].clone()
        write_slots(given[0], cache, *given[2:], first)
        verdict(write_slots, given, cache)


def test_it_is_traced_again_for_other_values():
    keys, cache, _, scale = slotted()
    contract = traced_contract(write_slots, (keys, cache, torch.arange(4), scale), {}, {})
    for slots in ([0, 1, 2, 3], [7, -1, 2, 9], [0, 1, 2, 3]):
        inputs = contract.signature.example_inputs((), None) | {"slots": np.array(slots)}
        written = cache.clone()
        write_slots(keys, written, torch.tensor(slots), scale)
        assert np.array_equal(correct_outputs(contract, inputs)["cache"], written.numpy())


def test_only_the_fast_functions_may_flush_subnormals():
    x = torch.tensor([-1e-39, 1e-39, *range(62)])
    flushed = torch.where(x.abs() < 1e-38, 0, x).log1p()
    assert_matches(torch.log1p, x, flushed, math="approx")
    fails(torch.log1p, x, flushed)


def test_a_fast_logarithm_may_err_at_a_power_of_two_unless_it_gives_an_exponent():
    x = torch.arange(-64.0, 0).exp2()
    low = x.log2().nextafter(torch.tensor(-99.0))
    assert_matches(torch.log2, x, low, math="approx")
    fails(lambda x: x.log2().floor(), x, low.floor(), math="approx")


def test_a_cast_that_overflows_may_saturate():
    def narrowed(x):
        return x.to(torch.float8_e5m2)

    x = torch.tensor([1e6, *range(31)])
    assert_matches(narrowed, x, narrowed(x.clamp(max=57344)))
    fails(narrowed, x, narrowed(x.clamp(max=49152)))


def test_the_sign_of_zero_can_be_left_open_and_a_failure_says_how():
    x, up = torch.randn(2, 8, 32).bfloat16()
    up[:, 0] = -0.0
    with pytest.raises(AssertionError, match='zeros="any"'):
        assert_matches(lambda x, up: x * up, (x, up), x * (up + 0.0))
    for stored in (lambda y: y, lambda y: encode(y, "e2m1"), lambda y: y.to(FP8).view(torch.uint8)):
        call = lambda x, up, stored=stored: stored(x * up), (x, up)
        assert_matches(*call, stored(x * (up + 0.0)), zeros="any")
        fails(*call, stored(x * (up + 0.0)))
        fails(*call, stored(x * up.masked_fill(up == 0, 1)), zeros="any")
