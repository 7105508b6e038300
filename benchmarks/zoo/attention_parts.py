"""Paged attention in torch, written in two ways. The second has parts that a fault replaces."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

Tensor = torch.Tensor
LOG2_E = 1.4426950408889634


@sdpa_kernel(SDPBackend.MATH)
def by_sdpa(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    block_table: Tensor,
    query_starts: Tensor,
    kv_lengths: Tensor,
    k_scale: Tensor,
    v_scale: Tensor,
    softmax_scale: Tensor,
) -> Tensor:
    """Each sequence is gathered and dequantised to q's dtype, and torch does the rest."""
    out, starts = torch.empty(q.shape, dtype=q.dtype, device=q.device), query_starts.tolist()
    for number, length in enumerate(kv_lengths.tolist()):
        own = slice(starts[number], starts[number + 1])
        pages = block_table[number, : -(-length // k_cache.shape[1])].long()
        k, v = (
            (cache[pages].flatten(0, 1)[:length].float() * scale).to(q.dtype).transpose(0, 1)
            for cache, scale in ((k_cache, k_scale), (v_cache, v_scale))
        )
        queries = q[own].transpose(0, 1)
        mask = torch.ones(queries.shape[1], length, dtype=torch.bool, device=q.device)
        out[own] = scaled_dot_product_attention(
            queries[None],
            k[None],
            v[None],
            attn_mask=mask.tril(length - queries.shape[1]),
            scale=float(softmax_scale),
            enable_gqa=True,
        )[0].transpose(0, 1)
    return out


def _page_of(table: Tensor, row: int, keys: Tensor, page_size: int) -> Tensor:
    return table[row, keys // page_size].long()


def _causal(positions: Tensor, keys: Tensor) -> Tensor:
    return keys <= positions


@dataclass(frozen=True)
class Tiled:
    """An online softmax over tiles of keys, with its weights rounded as a tensor core needs them.

    It takes the contract's default arguments, then any sinks. With FP8 queries, `q_scale` comes
    before the other scales.
    """

    tile: int = 128
    splits: int = 1
    backward: bool = False
    softcap: float | None = None
    returns_lse: bool = False
    # The maximum is kept until it is 2**lag too low, and the weights are multiplied by 2**offset.
    lag: float = 0
    offset: float = 0
    weight_dtype: torch.dtype | None = None
    read: Callable[[Tensor], Tensor] = Tensor.float
    page_of: Callable[[Tensor, int, Tensor, int], Tensor] = _page_of
    value_page_of: Callable[[Tensor, int, Tensor, int], Tensor] | None = None
    kv_head_of: Callable[[Tensor, int], Tensor] = lambda heads, kv_heads: (
        heads // (len(heads) // kv_heads)
    )
    length_of: Callable[[int, int], int] = lambda length, page_size: length
    first_position: Callable[[int, int], int] = lambda queries, length: length - queries
    sees: Callable[[Tensor, Tensor], Tensor] = _causal
    # Whether it loads whole pages, and leaves it to a weight of zero to hide their unused slots.
    loads_whole_pages: bool = False
    scales: Callable[[Tensor, Tensor], tuple[Tensor, Tensor]] = lambda k, v: (k, v)
    softmax_scale: Callable[[Tensor, int], Tensor | float] = lambda scale, head_dim: scale
    dot: Callable[[Tensor, Tensor], Tensor] = torch.matmul
    first_maximum: float = -torch.inf
    rescales_sum: bool = True
    sink_in_every_split: bool = False
    store_lse: Callable[[Tensor], Tensor] = lambda log2_sum: log2_sum / LOG2_E
    store: Callable[[Tensor, torch.dtype], Tensor] = Tensor.to

    def __call__(self, q: Tensor, k_cache: Tensor, v_cache: Tensor, *rest: Tensor) -> object:
        table, starts, lengths, *scales = rest
        is_fp8 = q.element_size() == 1
        q_scale = scales.pop(0) if is_fp8 else 1.0
        k_scale, v_scale = self.scales(*scales[:2])
        scale, sinks = self.softmax_scale(scales[2], q.shape[2]) * q_scale, scales[3:]
        page_size, kv_heads = k_cache.shape[1:3]
        heads = self.kv_head_of(torch.arange(q.shape[1]), kv_heads)
        k_scale, v_scale = (each.expand(kv_heads)[heads, None, None] for each in (k_scale, v_scale))
        out, lse = torch.zeros(q.shape), torch.zeros(q.shape[:2])
        for row, given in enumerate(lengths.tolist()):
            own, length = slice(*starts[row : row + 2].tolist()), self.length_of(given, page_size)
            keys = torch.arange(length + -length % page_size * self.loads_whole_pages)
            k, v = (
                self.read(
                    cache[page_of(table, row, keys, page_size) % len(cache), keys % page_size]
                )
                for cache, page_of in (
                    (k_cache, self.page_of),
                    (v_cache, self.value_page_of or self.page_of),
                )
            )
            k, v = k.transpose(0, 1)[heads], v.transpose(0, 1)[heads]
            scores = self.dot(q[own].float().transpose(0, 1), k.mT) * (scale * k_scale)
            if self.softcap:
                scores = self.softcap * torch.tanh(scores / self.softcap)
            positions = torch.arange(own.stop - own.start)[:, None]
            positions += self.first_position(len(positions), length)
            scores = scores.masked_fill(~self.sees(positions, keys) | (keys >= length), -torch.inf)
            mean, log2_sum = self._merged(scores * LOG2_E, v, self.weight_dtype or q.dtype, sinks)
            out[own], lse[own] = (mean * v_scale).transpose(0, 1), log2_sum[..., 0].T
        out = self.store(out, torch.bfloat16 if is_fp8 else q.dtype)
        return (out, self.store_lse(lse)) if self.returns_lse else out

    def _merged(
        self, scores: Tensor, v: Tensor, dtype: torch.dtype, sinks: list[Tensor]
    ) -> tuple[Tensor, Tensor]:
        parts = zip(
            scores.tensor_split(self.splits, 2), v.tensor_split(self.splits, 1), strict=True
        )
        results = [self._online(*part, dtype) for part in parts]
        for sink in sinks * (self.splits if self.sink_in_every_split else 1):
            mean, log2_sum = results[0]
            results.append(
                (torch.zeros_like(mean), (sink[:, None, None] * LOG2_E).expand_as(log2_sum))
            )
        means, log2_sums = (torch.stack(each) for each in zip(*results, strict=True))
        top = log2_sums.amax(0).nan_to_num(neginf=0)
        weights = torch.exp2(log2_sums - top)
        total = weights.sum(0)
        return (means * weights).sum(0) / total.clamp(min=1e-30), top + torch.log2(total)

    def _online(self, scores: Tensor, v: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
        top = torch.full((*scores.shape[:2], 1), self.first_maximum)
        total, sums = torch.zeros_like(top), torch.zeros(*scores.shape[:2], v.shape[2])
        starts = range(0, scores.shape[2], self.tile)
        for start in reversed(starts) if self.backward else starts:
            tile = scores[..., start : start + self.tile]
            highest = tile.amax(-1, keepdim=True)
            new_top = torch.where(highest > top + self.lag, highest, top)
            finite_top = new_top.nan_to_num(neginf=0)
            shrink, p = torch.exp2(top - finite_top), torch.exp2(tile - finite_top) * 2**self.offset
            held = p.clamp(max=torch.finfo(dtype).max).to(dtype).float()
            total = total * (shrink if self.rescales_sum else 1) + p.sum(-1, keepdim=True)
            sums = sums * shrink + held @ v[:, start : start + self.tile]
            top = new_top
        mean = torch.where(total == 0, 0, sums / total)
        return mean, top + torch.log2(total / 2**self.offset)
