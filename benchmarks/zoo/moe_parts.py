"""Mixtures of experts in torch. Their defaults are right, and each field is a step to spoil."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

Step = Callable[..., Tensor]


def same(tensor: Tensor) -> Tensor:
    return tensor


def stable_top(keys: Tensor, count: int) -> Tensor:
    return keys.nan_to_num(-9.0).sort(dim=-1, descending=True, stable=True).indices[..., :count]


@dataclass(frozen=True)
class Router:
    top_k: int = 2
    score: Step = lambda logits: logits.float().softmax(-1)
    top: Step = stable_top
    groups: int = 1
    top_groups: int = 1
    best_in_group: int = 2
    masked: float = -torch.inf
    weighs_by_keys: bool = False
    finish: Step = lambda weights: weights / weights.sum(-1, keepdim=True)

    def __call__(self, logits: Tensor, bias: Tensor | None = None) -> tuple[Tensor, Tensor]:
        scores = self.score(logits)
        keys = open_keys = scores if bias is None else scores + bias
        if self.groups > 1:
            by_group = keys.unflatten(1, (self.groups, keys.shape[1] // self.groups))
            kept = self.top(by_group.topk(self.best_in_group).values.sum(-1), self.top_groups)
            is_kept = functional.one_hot(kept, self.groups).any(1)
            open_keys = by_group.nan_to_num(-9.0).where(is_kept[..., None], self.masked).flatten(1)
        ids = self.top(open_keys, self.top_k)
        return self.finish((keys if self.weighs_by_keys else scores).gather(1, ids)).float(), ids


@dataclass(frozen=True)
class Sorter:
    experts: int = 64
    block: int = 16
    blocks_for: Callable[[int, int], int] = lambda count, block: -(-count // block)
    padding: Callable[[int], int] = lambda pairs: pairs
    entries: Step = lambda pairs: pairs.flip(0)

    def __call__(self, topk_ids: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        runs, owners = [topk_ids.new_empty(0)], []
        for expert in topk_ids.unique().tolist():
            pairs = self.entries((topk_ids.flatten() == expert).nonzero()[:, 0].int())
            blocks = self.blocks_for(len(pairs), self.block)
            spare = blocks * self.block - len(pairs)
            runs.append(functional.pad(pairs, (0, spare), value=self.padding(topk_ids.numel())))
            owners += [expert] * blocks
        total = torch.tensor([len(owners) * self.block], dtype=torch.int32)
        return torch.cat(runs), torch.tensor(owners, dtype=torch.int32), total


def through_fp8(values: Tensor, block: int, floor: float = 1e-10) -> Tensor:
    groups = values.float().unflatten(1, (values.shape[1] // block, block))
    scales = groups.abs().amax(-1, keepdim=True).clamp(min=floor) / 448
    return ((groups / scales).clamp(-448, 448).to(torch.float8_e4m3fn).float() * scales).flatten(1)


def dequantized(codes: Tensor, scales: Tensor) -> Tensor:
    return codes.float() * scales.repeat_interleave(128, 0).repeat_interleave(128, 1)


@dataclass(frozen=True)
class LoopedLayer:
    """One expert after another, in float32 throughout. FP8 comes in blocks."""

    local: Step = lambda ids, expert_map: expert_map[ids].where(ids >= 0, -1)
    served: Step = same
    source: Step = lambda tokens, slots: tokens
    split: Callable[[Tensor], tuple[Tensor, ...]] = lambda both: both.chunk(2, 1)
    activation: Step = functional.silu
    requantize: Step = lambda h: through_fp8(h, 128)
    w2_scales: Step = lambda scales, expert: scales[expert]
    weights: Step = same
    weighs_the_input: bool = False
    depth: Callable[[int], int] = lambda size: size

    def __call__(
        self, x: Tensor, w13: Tensor, w2: Tensor, weights: Tensor, ids: Tensor, *more: Tensor
    ) -> Tensor:
        is_fp8, has_map = w13.element_size() == 1, len(more) % 2
        experts = self.local(ids.long(), more[-1]) if has_map else ids
        rows = through_fp8(x, 128) if is_fp8 else x.float()
        out, weights = torch.zeros_like(rows), self.weights(weights)
        for expert in experts[experts >= 0].unique().tolist():
            tokens, slots = self.served((experts == expert).nonzero()).T
            first = dequantized(w13[expert], more[0][expert]) if is_fp8 else w13[expert].float()
            second = (
                dequantized(w2[expert], self.w2_scales(more[1], expert))
                if is_fp8
                else w2[expert].float()
            )
            own, weight = rows[self.source(tokens, slots)], weights[tokens, slots, None]
            gate, up = self.split((own * weight if self.weighs_the_input else own) @ first.T)
            h, depth = self.activation(gate) * up, self.depth(up.shape[1])
            result = (self.requantize(h) if is_fp8 else h)[:, :depth] @ second[:, :depth].T
            out.index_add_(0, tokens, result if self.weighs_the_input else result * weight)
        return out.to(x.dtype)


def sorted_layer(
    x: Tensor, w13: Tensor, w2: Tensor, weights: Tensor, ids: Tensor, *more: Tensor
) -> Tensor:
    """Another way: it sorts the pairs, scales each block's sum, and rounds after every step."""
    experts = ids.flatten().long()
    if len(more) % 2:
        experts = torch.cat([more[-1], more[-1].new_tensor([-1])])[experts].long()
    order = experts.argsort()
    remote, *counts = torch.bincount(experts + 1, minlength=len(w13) + 1).tolist()

    def linear(a: Tensor, w: Tensor, scales: Tensor | None) -> Tensor:
        if scales is None:
            return a.float() @ w.float().T
        blocks = a.float().view(len(a), -1, 128).transpose(0, 1)
        a_scales = blocks.abs().amax(2, keepdim=True).clamp(min=1e-4) * (1 / 448)
        codes = (blocks * a_scales.reciprocal()).clamp(-448, 448).to(torch.float8_e4m3fn).float()
        sums = codes @ w.float().view(len(w), -1, 128).permute(1, 2, 0)
        return (sums * a_scales * scales.T.repeat_interleave(128, 1)[:, None]).sum(0)

    rows = x.new_zeros((ids.numel(), x.shape[1]))
    for expert, pairs in enumerate(order[remote:].split(counts)):
        if len(pairs):
            first, second = (each[expert] for each in more[:2]) if len(more) > 1 else (None, None)
            both = linear(x[pairs // ids.shape[1]], w13[expert], first).to(x.dtype)
            h = functional.silu(both[:, : w2.shape[2]]) * both[:, w2.shape[2] :]
            rows[pairs] = (linear(h, w2[expert], second) * weights.flatten()[pairs, None]).to(
                x.dtype
            )
    return rows.view(*ids.shape, x.shape[1]).sum(1)
