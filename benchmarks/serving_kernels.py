"""Kernels of vLLM and SGLang, each against a plain torch reference and with no named contract.

    bitparity check benchmarks/serving_kernels.py -n 4

It needs a GPU, vLLM and sglang-kernel.
"""

from functools import partial

import sgl_kernel
import torch
import torch.nn.functional as F
from vllm import _custom_ops as vllm

from bitparity.conformance import implements

EPS, HEAD, POSITIONS = 1e-6, 128, 2048
FP8 = torch.float8_e4m3fn


def follows(reference, example, **keywords):
    usual = {"device": "cuda", "contiguous": True, "alignment": 16}
    return implements(reference, example=example, **usual | keywords)


# Rows of whole 16-byte vectors, as every model has them.
by_row = partial(follows, multiple_of={"cols": 8})
# SGLang builds its library for sm_90 with fast math.
FAST = {"math": "approx"}


def normal(*shape):
    return torch.randn(shape).bfloat16()


def launchable(x):
    """These operators launch an empty grid for an empty input."""
    if not x.numel():
        raise ValueError("an empty input")
    return x


# Activations


def values(rows=4, cols=1024):
    return (normal(rows, cols),)


def gates_and_ups(rows=4, cols=1024):
    return (normal(rows, 2 * cols),)


def activation(operator, x, *settings, shrinks=2):
    out = x.new_empty(len(launchable(x)), x.shape[1] // shrinks)
    getattr(torch.ops._C, operator)(out, x, *settings)
    return out


def geglu(x):
    gate, up = x.chunk(2, -1)
    return F.gelu(gate) * up


def geglu_tanh(x):
    gate, up = x.chunk(2, -1)
    return F.gelu(gate, approximate="tanh") * up


def fatrelu_glu(x):
    gate, up = x.chunk(2, -1)
    return torch.where(gate > 0.5, gate, 0) * up


def clamped_swiglu(x):
    gate, up = x[:, 0::2].float().clamp(max=7), x[:, 1::2].float().clamp(-7, 7)
    return ((up + 1) * (gate * torch.sigmoid(1.702 * gate))).to(x.dtype)


def quick_gelu(x):
    return (x.float() * torch.sigmoid(1.702 * x.float())).to(x.dtype)


def squared_relu(x):
    return F.relu(x).square()


# These two add an offset of zero to `up`, which turns -0 into +0.
@by_row(geglu, gates_and_ups, zeros="any")
def vllm_gelu_and_mul(x):
    return activation("gelu_and_mul", x)


@by_row(geglu_tanh, gates_and_ups, zeros="any")
def vllm_gelu_tanh_and_mul(x):
    return activation("gelu_tanh_and_mul", x)


@by_row(fatrelu_glu, gates_and_ups)
def vllm_fatrelu_and_mul(x):
    return activation("fatrelu_and_mul", x, 0.5)


@by_row(clamped_swiglu, gates_and_ups)
def vllm_swigluoai_and_mul(x):
    return activation("swigluoai_and_mul", x, 1.702, 7.0)


@by_row(quick_gelu, values)
def vllm_gelu_quick(x):
    return activation("gelu_quick", x, shrinks=1)


@by_row(squared_relu, values)
def vllm_relu_squared(x):
    return activation("relu_squared", x, shrinks=1)


@by_row(geglu_tanh, gates_and_ups, **FAST)
def sglang_gelu_tanh_and_mul(x):
    return sgl_kernel.gelu_tanh_and_mul(launchable(x))


# Norms


def with_residual(rows=4, cols=1024):
    return normal(rows, cols), normal(rows, cols), normal(cols)


def rmsnorm(x, gamma):
    h = x.float()
    return (h * torch.rsqrt(h.pow(2).mean(-1, keepdim=True) + EPS)).to(x.dtype) * gamma


def add_rmsnorm(x, residual, gamma):
    residual += x
    x.copy_(rmsnorm(residual, gamma))


def add_gemma_norm(x, residual, gamma):
    h = x.float() + residual.float()
    residual.copy_(h)
    x.copy_(h * torch.rsqrt(h.pow(2).mean(-1, keepdim=True) + EPS) * (1 + gamma.float()))


def add_rmsnorm_to_fp8(x, residual, gamma):
    residual += x
    y = rmsnorm(residual, gamma).float()
    scale = (y.abs().amax(-1, keepdim=True) / 448).clamp(min=1 / (448 * 512))
    codes = (y / scale).clamp(-448, 448).to(FP8)
    return codes, scale


@by_row(add_rmsnorm, with_residual)
def vllm_fused_add_rms_norm(x, residual, gamma):
    vllm.fused_add_rms_norm(launchable(x), residual, gamma, EPS)


@by_row(add_rmsnorm_to_fp8, with_residual)
def vllm_add_rms_norm_per_token_quant(x, residual, gamma):
    return vllm.rms_norm_dynamic_per_token_quant(launchable(x), gamma, EPS, FP8, None, residual)


@by_row(add_rmsnorm, with_residual, **FAST)
def sglang_fused_add_rmsnorm(x, residual, gamma):
    sgl_kernel.fused_add_rmsnorm(launchable(x), residual, gamma, EPS)


@by_row(add_gemma_norm, with_residual, **FAST)
def sglang_gemma_fused_add_rmsnorm(x, residual, gamma):
    sgl_kernel.gemma_fused_add_rmsnorm(launchable(x), residual, gamma, EPS)


# Rotary embeddings


def rotations():
    angles = torch.arange(POSITIONS)[:, None] * 10000 ** -torch.linspace(0, 1, HEAD // 2)
    return torch.cat([angles.cos(), angles.sin()], -1).bfloat16()


def queries_and_keys(tokens=4, heads=4):
    positions = torch.randint(POSITIONS, (tokens,))
    return normal(tokens, 2 * heads, HEAD), normal(tokens, heads, HEAD), rotations(), positions


def packed_qkv(tokens=4, heads=4):
    positions = torch.randint(POSITIONS, (tokens,))
    return normal(tokens, 3 * heads, HEAD), normal(HEAD), normal(HEAD), rotations(), positions


def rotated(x, table, positions, interleaved=False):
    cos, sin = table[positions][:, None].chunk(2, -1)
    a, b = (x[..., 0::2], x[..., 1::2]) if interleaved else x.chunk(2, -1)
    pair = a * cos - b * sin, b * cos + a * sin
    return torch.stack(pair, -1).flatten(-2) if interleaved else torch.cat(pair, -1)


def rope_neox(q, k, table, positions):
    for x in (q, k):
        x.copy_(rotated(x, table, positions))


def rope_gptj(q, k, table, positions):
    for x in (q, k):
        x.copy_(rotated(x, table, positions, interleaved=True))


def qk_norm_rope(qkv, q_gamma, k_gamma, table, positions):
    heads = qkv.shape[1] // 3
    for x, gamma in ((qkv[:, :heads], q_gamma), (qkv[:, heads : 2 * heads], k_gamma)):
        x.copy_(rotated(rmsnorm(x, gamma), table, positions))


@follows(rope_neox, queries_and_keys)
def vllm_rotary_embedding(q, k, table, positions):
    vllm.rotary_embedding(positions, launchable(q), k, HEAD, table, True)


@follows(rope_gptj, queries_and_keys)
def vllm_rotary_embedding_gptj(q, k, table, positions):
    vllm.rotary_embedding(positions, launchable(q), k, HEAD, table, False)


@follows(rope_neox, queries_and_keys, **FAST)
def sglang_rotary_embedding(q, k, table, positions):
    sgl_kernel.rotary_embedding(positions, launchable(q), k, HEAD, table, True)


@follows(qk_norm_rope, packed_qkv)
def vllm_fused_qk_norm_rope(qkv, q_gamma, k_gamma, table, positions):
    heads = [launchable(qkv).shape[1] // 3] * 3
    gammas = q_gamma, k_gamma
    vllm.fused_qk_norm_rope(qkv.flatten(1), *heads, HEAD, EPS, *gammas, table, True, positions)


# Attention over two parts of the keys, merged


def partial_attentions(tokens=4, heads=8):
    outputs = normal(tokens, heads, HEAD), normal(tokens, heads, HEAD)
    return *outputs, 3 * torch.randn(tokens, heads), 3 * torch.randn(tokens, heads)


def merged(a, b, a_lse, b_lse):
    top = torch.maximum(a_lse, b_lse)
    a_weight, b_weight = (a_lse - top).exp(), (b_lse - top).exp()
    total = a_weight + b_weight
    out = (a * (a_weight / total)[..., None] + b * (b_weight / total)[..., None]).to(a.dtype)
    lse = total.log() + top
    return out, lse


@follows(merged, partial_attentions)
def vllm_merge_attn_states(a, b, a_lse, b_lse):
    out, lse = torch.empty_like(launchable(a)), a_lse.new_empty(a_lse.T.shape)
    vllm.merge_attn_states(out, a, a_lse.T.contiguous(), b, b_lse.T.contiguous(), lse)
    return out, lse.T


@follows(merged, partial_attentions, **FAST)
def sglang_merge_state(a, b, a_lse, b_lse):
    return sgl_kernel.merge_state_v2(launchable(a), a_lse, b, b_lse)


# Routing and sampling


def router_logits(tokens=4, experts=64):
    return (torch.randn(tokens, experts),)


def top_two(logits):
    weights, experts = logits.softmax(-1).topk(2)
    return weights, experts.int()


@follows(top_two, router_logits, multiple_of={"experts": 8}, max_shape={"experts": 512})
def vllm_topk_softmax(logits):
    weights = logits.new_empty(len(launchable(logits)), 2)
    experts, sources = (torch.empty_like(weights, dtype=torch.int32) for _ in range(2))
    vllm.topk_softmax(weights, experts, sources, logits)
    return weights, experts


def expert_outputs(rows=4, cols=1024):
    return (normal(rows, 4, cols),)


def scaled_sum(outputs):
    return (outputs.float().sum(1) * 2.5).to(outputs.dtype)


@by_row(scaled_sum, expert_outputs, **FAST)
def sglang_moe_sum_reduce(outputs):
    out = torch.empty_like(launchable(outputs)[:, 0], memory_format=torch.contiguous_format)
    sgl_kernel.moe_sum_reduce(outputs, out, 2.5)
    return out


def logits_and_history(rows=4, cols=1024):
    in_prompt, in_output = torch.rand(2, rows, cols) < 0.2
    return torch.randn(rows, cols), in_prompt, in_output, 1 + torch.rand(rows)


def penalize(logits, in_prompt, in_output, penalties):
    penalty = torch.where(in_prompt | in_output, penalties[:, None], 1)
    logits.copy_(torch.where(logits > 0, logits / penalty, logits * penalty))


@follows(penalize, logits_and_history)
def vllm_apply_repetition_penalties(logits, in_prompt, in_output, penalties):
    vllm.apply_repetition_penalties(launchable(logits), in_prompt, in_output, penalties)
