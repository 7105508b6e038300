"""Mixtures of experts with planted faults."""

from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from zoo.moe_baselines import library_tests
from zoo.moe_parts import LoopedLayer, Router, Sorter, stable_top, through_fp8
from zoo.specimen import planted

ROUTE, ALIGN, COMBINE, LAYER = (f"moe/{name}" for name in ("route", "align", "combine", "layer"))
BF16 = {"dtypes": ["bfloat16"]}
BLOCKS = {"scales": "block", **BF16}
GROUPED = {"top_k": 8, "scoring": "sigmoid", "bias": True, "groups": 8, "top_groups": 4, **BF16}

grouped = partial(Router, 8, lambda logits: logits.float().sigmoid(), groups=8, top_groups=4)


def unshifted_softmax(logits: Tensor) -> Tensor:
    powers = logits.float().exp()
    return powers / powers.sum(-1, keepdim=True)


def repeated_argmax(keys: Tensor, count: int) -> Tensor:
    """A comparison with NaN is false, so such a token keeps the first expert each time."""
    ids = stable_top(keys, count)
    return ids.where(~keys.isnan().any(-1, keepdim=True), 0)


def weighted_sum(rows: Tensor, weights: Tensor, slots: int | None = None) -> Tensor:
    return (rows.float() * weights[..., None])[:, :slots].sum(1)


def truncated_sum(rows: Tensor, weights: Tensor) -> Tensor:
    bits = weighted_sum(rows, weights).view(torch.int32) & -0x10000
    return bits.view(torch.float32).to(rows.dtype)


def masked_by_product(rows: Tensor, weights: Tensor, ids: Tensor, expert_map: Tensor) -> Tensor:
    """A weight of zero does not hide the NaN in a row that nothing has written."""
    return weighted_sum(rows, weights * (expert_map[ids.long()] >= 0)).to(rows.dtype)


def reads_inverse(rows: Tensor, places: Tensor, weights: Tensor) -> Tensor:
    inverse = places.flatten().argsort().view(places.shape)
    return weighted_sum(rows[inverse], weights).to(rows.dtype)


def contiguous_shard(ids: Tensor, expert_map: Tensor) -> Tensor:
    """It numbers the local experts in their global order, whatever the map says."""
    is_local = expert_map >= 0
    return (is_local.cumsum(0) - 1).where(is_local, -1)[ids]


_PLANTED = [
    planted(
        "routing",
        "moe-bias-in-weights",
        ROUTE,
        grouped(weighs_by_keys=True),
        "bias-in-weights",
        **GROUPED,
    ),
    planted(
        "routing",
        "moe-group-by-best",
        ROUTE,
        grouped(best_in_group=1),
        "group_score=max",
        **GROUPED,
    ),
    planted(
        "routing",
        "moe-groups-masked-with-0",
        ROUTE,
        grouped(masked=0.0),
        "groups-masked-with-zero",
        "wrong-expert",
        **GROUPED,
    ),
    planted(
        "routing",
        "moe-factor-lost",
        ROUTE,
        grouped(),
        "scaling_factor=1.0",
        scaling_factor=2.5,
        **GROUPED,
    ),
    planted(
        "routing",
        "moe-weights-sorted-alone",
        ROUTE,
        grouped(finish=lambda w: (w / w.sum(-1, keepdim=True)).sort().values),
        "weights-misordered",
        **GROUPED,
    ),
    planted(
        "routing",
        "moe-scores-in-bfloat16",
        ROUTE,
        Router(score=lambda logits: logits.softmax(-1)),
        "score_dtype=input",
        **BF16,
    ),
    planted(
        "routing",
        "moe-ties-to-the-last",
        ROUTE,
        Router(top=lambda keys, k: keys.shape[1] - 1 - stable_top(keys.flip(1), k)),
        "ties=higher_index",
        **BF16,
    ),
    planted(
        "routing",
        "moe-softmax-unshifted",
        ROUTE,
        Router(score=unshifted_softmax),
        "exp-overflow",
        **BF16,
    ),
    planted(
        "routing",
        "moe-nan-repeats-an-expert",
        ROUTE,
        Router(top=repeated_argmax),
        "nan-routing",
        **BF16,
    ),
    planted(
        "tail/shape",
        "moe-at-most-256-experts",
        ROUTE,
        Router(top=lambda keys, k: stable_top(keys[:, :256], k)),
        "wrong-expert",
        **BF16,
    ),
    planted(
        "tail/shape",
        "moe-full-run-padded",
        ALIGN,
        Sorter(blocks_for=lambda count, block: count // block + 1),
        "full-run-padded",
    ),
    planted("layout", "moe-padded-with-0", ALIGN, Sorter(padding=lambda pairs: 0), "wrong-padding"),
    planted(
        "tail/shape",
        "moe-pairs-in-16-bits",
        ALIGN,
        Sorter(entries=lambda pairs: pairs & 0xFFFF),
        "wrong-token",
    ),
    planted("rounding", "moe-sum-truncated", COMBINE, truncated_sum, "sum-truncated", **BF16),
    planted(
        "tail/shape",
        "moe-at-most-8-slots",
        COMBINE,
        lambda rows, weights: weighted_sum(rows, weights, 8).to(rows.dtype),
        "missing-expert",
        **BF16,
    ),
    planted(
        "memory",
        "moe-remote-rows-read",
        COMBINE,
        masked_by_product,
        "skipped-rows-read",
        remote=True,
        **BF16,
    ),
    planted(
        "layout",
        "moe-places-inverted",
        COMBINE,
        reads_inverse,
        "places-inverted",
        permuted=True,
        **BF16,
    ),
    planted(
        "layout",
        "moe-up-before-gate",
        LAYER,
        LoopedLayer(split=lambda both: both.chunk(2, 1)[::-1]),
        "gate_up=up_first",
        **BF16,
    ),
    planted(
        "routing",
        "moe-weight-on-the-input",
        LAYER,
        LoopedLayer(weighs_the_input=True),
        "weight_on=input",
        **BF16,
    ),
    planted(
        "rounding",
        "moe-weights-in-bfloat16",
        LAYER,
        LoopedLayer(weights=lambda weights: weights.bfloat16().float()),
        "sum_dtype=input",
        **BF16,
    ),
    planted(
        "routing",
        "moe-capacity-of-128",
        LAYER,
        LoopedLayer(served=lambda pairs: pairs[:128]),
        "missing-expert",
        **BF16,
    ),
    planted(
        "routing",
        "moe-slot-1-of-previous-token",
        LAYER,
        LoopedLayer(source=lambda tokens, slots: (tokens - (slots == 1).long()).clamp(min=0)),
        "wrong-token",
        "later-rows",
        **BF16,
    ),
    planted(
        "routing",
        "moe-map-taken-as-in-order",
        LAYER,
        LoopedLayer(local=contiguous_shard),
        "wrong-expert",
        remote=True,
        **BF16,
    ),
    planted(
        "routing",
        "moe-padding-id-wraps",
        LAYER,
        LoopedLayer(local=lambda ids, expert_map: expert_map[ids]),
        "padding-id-wraps",
        remote=True,
        padding_ids=True,
        **BF16,
    ),
    planted(
        "tail/shape",
        "moe-drops-intermediate-tail",
        LAYER,
        LoopedLayer(depth=lambda size: size // 64 * 64),
        "dropped-k-tail",
        **BF16,
    ),
    planted(
        "scale",
        "moe-first-experts-scales",
        LAYER,
        LoopedLayer(w2_scales=lambda scales, expert: scales[0]),
        "first-expert-scale",
        **BLOCKS,
    ),
    planted(
        "scale",
        "moe-h-not-requantised",
        LAYER,
        LoopedLayer(requantize=lambda h: h),
        "quantized=weights_and_x",
        **BLOCKS,
    ),
    planted(
        "scale",
        "moe-zero-amax-divides",
        LAYER,
        LoopedLayer(requantize=partial(through_fp8, block=128, floor=0.0)),
        "zero-amax",
        **BLOCKS,
    ),
]
FAULTS = [replace(each, usual=library_tests) for each in _PLANTED]
