"""References as other projects write them, and the ways in which Python reaches past a tracer."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from bitparity.conformance import assert_matches, check
from bitparity.conformance.calling.examination import Examination
from bitparity.conformance.core.settings import Settings
from bitparity.conformance.engine.declaring import make_kernel
from bitparity.conformance.inputs.shapes import shapes_for
from bitparity.reference import InputError


def gaussian(*shape, dtype=torch.bfloat16):
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape))).to(dtype)


def torchao_nvfp4():
    from torchao.prototype.mx_formats.nvfp4_tensor import nvfp4_quantize

    return lambda x: nvfp4_quantize(x, 16, x.abs().max().float() / 2688)[::-1], [gaussian(8, 128)]


def transformers_mxfp4():
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    blocks = (gaussian(2, 8, 4, 16) * 40 + 128).clamp(0, 255).to(torch.uint8)
    return convert_moe_packed_tensors, [blocks, blocks[..., 0] // 16 + 120]


def top_p():
    def keep(logits):
        p, order = logits.float().softmax(-1).sort(-1, descending=True)
        p = p * (p.cumsum(-1) - p < 0.9)
        return torch.zeros_like(p).scatter(-1, order, p / p.sum(-1, keepdim=True))

    return keep, [gaussian(4, 200) * 3]


def straight_through():
    class Round(torch.autograd.Function):
        @staticmethod
        def forward(context, x):
            return x.round()

    return lambda x: Round.apply(x.float() * 4) / 4, [gaussian(8, 64)]


def compiled():
    return torch.compile(lambda x: F.silu(x) * x, backend="eager"), [gaussian(8, 64)]


def under_inference_mode():
    @torch.inference_mode()
    def function(x, w):
        y = F.linear(F.layer_norm(x.float(), (64,)), w)
        y *= 3
        return y.bfloat16()

    return function, [gaussian(8, 64), gaussian(16, 64).float()]


def guarded(x):
    assert x.isfinite().all()
    amax = x.float().abs().max()
    scale = amax / 448 if amax > 0 else torch.ones(())
    return (x.float() / scale).to(torch.float8_e4m3fn), scale


def with_a_guard():
    return guarded, [gaussian(8, 64)]


def lengths_in_numpy():
    def pooled(x, starts):
        return torch.stack([part.amax(0) for part in x.split(list(np.diff(starts.numpy())))])

    return pooled, [gaussian(8, 64), torch.tensor([0, 3, 8])]


def fused_attention():
    return F.scaled_dot_product_attention, [gaussian(1, 2, n, 64) for n in (4, 300)] + [
        gaussian(2, 300, 64)[None]
    ]


def layer_norm_gradients(x, gamma, dy):
    x, gamma = (each.detach().float().requires_grad_() for each in (x, gamma))
    F.layer_norm(x, gamma.shape, gamma).backward(dy.float())
    return x.grad.bfloat16(), gamma.grad.bfloat16()


def backward_pass():
    return layer_norm_gradients, [gaussian(8, 128), gaussian(128), gaussian(1, 8, 128)[0]]


@pytest.mark.sampled(every=4)
@pytest.mark.parametrize(
    "make",
    [
        *(torchao_nvfp4, transformers_mxfp4, top_p, straight_through, compiled),
        *(under_inference_mode, with_a_guard, lengths_in_numpy, fused_attention, backward_pass),
    ],
)
def test_its_own_result_passes_and_a_changed_one_fails(make):
    function, arguments = make()
    returned = function(*arguments)
    first, *others = returned if isinstance(returned, tuple) else [returned]
    assert_matches(function, arguments, (first, *others))
    first = first.clone()
    first.view(torch.uint8).view(-1)[first.itemsize - 1] ^= 0x42
    with pytest.raises(AssertionError, match="FAILED"):
        assert_matches(function, arguments, (first, *others))


def test_right_values_in_other_places_get_a_cause():
    function, arguments = transformers_mxfp4()
    with pytest.raises(AssertionError, match="Likely cause") as caught:
        assert_matches(function, arguments, function(*arguments).roll(1, -1))
    assert "(empty)" not in str(caught.value)


def test_a_failure_shows_the_value_that_is_rounded_and_only_real_arguments():
    def quantize(x, limit=448):
        groups = x.float().unflatten(-1, (-1, 32))
        scales = groups.abs().amax(-1, keepdim=True).clamp(min=1e-10) / 448
        codes = (groups / scales).clamp(-limit, limit).to(torch.float8_e4m3fn)
        return codes.flatten(-2), scales.squeeze(-1)

    verdict = check(
        lambda x: quantize(x, 240),
        quantize,
        example=lambda rows=4: (gaussian(rows, 64),),
        only="values",
    )
    (failure,) = (each.failure for each in verdict.results)
    assert failure.output == "codes"
    assert [each.name for each in failure.inputs] == ["x"]
    (unrounded,) = (line for line in failure.lines if line.label.endswith("codes, unrounded"))
    assert unrounded.note.startswith(("between ", "exact in e4m3fn"))


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x: torch.from_numpy(x.float().numpy() * 2), "NumPy's arithmetic"),
        (lambda x: torch.from_numpy(np.sin(np.asarray(x.float()))), "NumPy's arithmetic"),
        (lambda x: torch.from_numpy(np.from_dlpack(x.float()) * 2), "memory to code"),
        (lambda x: x * bool(x.data_ptr()), "memory to code"),
        (lambda x: x / x.abs().max().item(), "reads a computed value"),
    ],
)
def test_what_leaves_torch_is_refused_with_its_line(function, message):
    x = gaussian(8, 64)
    with pytest.raises(InputError, match=rf"(?s)test_real_references.py:\d+.*{message}"):
        assert_matches(function, x, function(x))


def by_hand(x, gamma, dy, terms=2):
    x, dy = x.float(), dy.float()
    centred = x - x.mean(-1, keepdim=True)
    rstd = (centred.square().mean(-1, keepdim=True) + 1e-5).rsqrt()
    normal, scaled = centred * rstd, dy * gamma.float()
    parts = normal * (scaled * normal).mean(-1, keepdim=True), scaled.mean(-1, keepdim=True)
    return ((scaled - sum(parts[:terms])) * rstd).bfloat16(), (dy * normal).sum(0).bfloat16()


@pytest.mark.slow
def test_a_backward_kernel_is_checked_against_autograd():
    def inputs(rows=8, cols=128):
        return (torch.randn(rows, cols).bfloat16(), gaussian(cols), gaussian(rows, cols))

    how = {"example": inputs, "only": "values"}
    assert check(by_hand, layer_norm_gradients, **how)
    assert not check(lambda x, gamma, dy: by_hand(x, gamma, dy, 1), layer_norm_gradients, **how)


def test_a_guard_is_followed_for_each_input():
    def without_the_guard(x):
        scale = x.float().abs().max() / 448
        return (x.float() / scale).to(torch.float8_e4m3fn), scale

    how = {"example": (gaussian(8, 64),), "only": "tiny"}
    assert check(guarded, guarded, **how)
    assert not check(without_the_guard, guarded, **how)


def test_a_variance_taken_in_one_pass_fails():
    def layer_norm(x):
        return F.layer_norm(x.float(), x.shape[-1:]).to(x.dtype)

    def kernel(x, in_one_pass):
        h = x.float()
        mean = h.mean(-1, keepdim=True)
        variance = (h if in_one_pass else h - mean).square().mean(-1, keepdim=True)
        variance = variance - mean * mean if in_one_pass else variance
        return ((h - mean) * (variance + 1e-5).rsqrt()).to(x.dtype)

    def inputs(rows=4, cols=4096):
        return (gaussian(rows, cols, dtype=torch.float16),)

    how = {"example": inputs, "only": "boundaries"}
    assert check(lambda x: kernel(x, False), layer_norm, **how)
    assert check(lambda x: F.layer_norm(x, x.shape[-1:]), layer_norm, **how)
    assert "a large common offset" in str(check(lambda x: kernel(x, True), layer_norm, **how))


def to_int8(x, most=None, rounded=torch.round):
    scales = x.float()[:, :most].abs().amax(-1, keepdim=True) / 127
    return rounded(x / scales).clamp(-127, 127).to(torch.int8).flatten(), scales.squeeze(-1)


def test_a_wrong_scale_is_shown_before_the_codes_that_follow_from_it():
    x = gaussian(8, 96)
    with pytest.raises(AssertionError, match=r"At scales\["):
        assert_matches(to_int8, x, to_int8(x, most=64))


def test_the_values_shown_start_from_the_kernels_own_scale():
    x = torch.tensor([[127 * 64.0, 64 * 2.5, *range(0, 64 * 62, 64)]])
    with pytest.raises(AssertionError, match="expected") as caught:
        assert_matches(to_int8, x, to_int8(x, rounded=lambda y: (y + 0.5).floor()))
    assert "may be 2 to 3" not in str(caught.value)


def test_a_gradient_may_have_either_zero():
    def gradient(x, dy):
        x = x.detach().requires_grad_()
        return torch.autograd.grad(x * x, x, dy)[0]

    x, dy = gaussian(4, 8, dtype=torch.float32), torch.zeros(4, 8)
    assert_matches(gradient, (x, dy), -2 * x * dy)
    with pytest.raises(AssertionError, match="sign of zero"):
        assert_matches(lambda x, dy: 2 * x * dy, (x, dy), -2 * x * dy)


def test_attention_is_tried_on_as_many_keys_as_can_be_judged_and_on_few_heads():
    def inputs(seq_len=64, heads=2):
        return (gaussian(1, heads, seq_len, 32),) * 3

    attention = F.scaled_dot_product_attention
    examination = Examination(make_kernel(attention, attention, example=inputs), Settings())
    shapes = shapes_for(examination.contract, next(iter(examination.plans())))
    tried = [shape for shape in shapes.production() if not shapes.why_not(shape)]
    assert 2048 < max(keys for keys, _ in tried) < 8192
    assert max(heads for _, heads in tried) == 8


def test_a_width_that_is_named_after_experts_still_gets_those_of_real_models():
    def inputs(rows=4, expert_width=512):
        return (gaussian(rows, expert_width),)

    examination = Examination(make_kernel(torch.neg, torch.neg, example=inputs), Settings())
    shapes = shapes_for(examination.contract, next(iter(examination.plans())))
    assert max(width for _, width in shapes.production()) > 16384
