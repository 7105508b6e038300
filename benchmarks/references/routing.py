"""Choosing a token's experts, and adding up what they give."""

from typing import Any

import torch
from torch import Tensor

from references.specimen import (
    divided,
    kernel_of,
    normal,
    summed,
)

Tensors = tuple[Tensor, ...]


def topk_softmax(logits: Tensor, k: int) -> Tensors:
    weights, ids = torch.topk(torch.softmax(logits.float(), -1), k)
    weights = weights / weights.sum(-1, keepdim=True)
    ids = ids.int()
    return weights, ids


def router_logits(tokens: int = 32, experts: int = 64, k: int = 4) -> tuple[Any, ...]:
    return normal(tokens, experts), k


def _largest(how: str, scores: Tensor, k: int) -> Tensor:
    """One at a time. Of equal scores, the stepwise kernel takes the last."""
    scores, chosen = scores.clone(), []
    for _ in range(k):
        last = scores.shape[-1] - 1 - scores.flip(-1).argmax(-1, keepdim=True)
        chosen.append(last if how == "stepwise" else scores.argmax(-1, keepdim=True))
        scores.scatter_(-1, chosen[-1], -torch.inf)
    return torch.cat(chosen, -1)


@kernel_of(
    topk_softmax,
    router_logits,
    ("weights in bfloat16", "adds 1e-4 to the sum", "8-bit keys"),
    (1e-2, 1e-2),
    max_shape={"experts": 512},
)
def _(how: str, logits: Tensor, k: int) -> Tensors:
    terms = (logits.float() - logits.float().amax(-1, keepdim=True)).exp()
    scores = divided(how, terms, summed(how, terms))
    ids = _largest(how, (scores * 255).round() if how == "8-bit keys" else scores, k)
    weights = (scores.bfloat16().float() if how == "weights in bfloat16" else scores).gather(
        -1, ids
    )
    return divided(
        how, weights, summed(how, weights) + 1e-4 * (how == "adds 1e-4 to the sum")
    ), ids.int()


def biased_sigmoid_topk(logits: Tensor, bias: Tensor) -> Tensors:
    scores = logits.sigmoid()
    ids = torch.topk(scores + bias, 8, sorted=False).indices
    weights = scores.gather(1, ids)
    weights = 2.5 * weights / weights.sum(-1, keepdim=True)
    return weights, ids


def with_bias(tokens: int = 32, experts: int = 256) -> Tensors:
    return torch.randn(tokens, experts), torch.randn(experts) / 50


@kernel_of(
    biased_sigmoid_topk,
    with_bias,
    ("bias in the weights", "bias in bfloat16", "last expert never chosen"),
    (2e-2, 0),
    in_any_order=True,
    max_shape={"experts": 512},
)
def _(how: str, logits: Tensor, bias: Tensor) -> Tensors:
    scores = 1 / (1 + (-logits).exp())
    keys = scores + (bias.bfloat16().float() if how == "bias in bfloat16" else bias)
    ids = _largest(how, keys[:, :-1] if how == "last expert never chosen" else keys, 8)
    ids = ids.sort().values if how == "stepwise" else ids
    weights = (keys if how == "bias in the weights" else scores).gather(1, ids)
    return divided(how, weights * 2.5, summed(how, weights)), ids


def combine_experts(results: Tensor, weights: Tensor, shared: Tensor) -> Tensor:
    return ((results.float() * weights[..., None]).sum(1) + shared).to(results.dtype)


def expert_results(tokens: int = 8, k: int = 4, hidden: int = 1024) -> Tensors:
    return normal(tokens, k, hidden), torch.randn(tokens, k).softmax(-1), normal(tokens, hidden)


@kernel_of(
    combine_experts,
    expert_results,
    ("sums in bfloat16", "eight experts at most", "weights in float16"),
    (2e-2, 0),
)
def _(how: str, results: Tensor, weights: Tensor, shared: Tensor) -> Tensor:
    weights = weights.half().float() if how == "weights in float16" else weights
    order = range(min(weights.shape[1], 8) if how == "eight experts at most" else weights.shape[1])
    total = torch.zeros_like(shared, dtype=torch.float32)
    for each in reversed(order) if how == "stepwise" else order:
        total = torch.addcmul(total, results[:, each].float(), weights[:, each, None])
        total = total.bfloat16().float() if how == "sums in bfloat16" else total
    return (shared + total).to(results.dtype)
