"""Launchers of the mixture-of-experts kernels, which run on any GPU and on the host."""

import numpy as np
import torch
from torch import Tensor

from bitparity.device.runtime.launching import Entry, blocks_for
from bitparity.device.runtime.tensors import (
    dense,
    dense_like,
    dense_matrix,
    optional_like,
    value_type,
)
from bitparity.reference.base.arrays import ceil_div, round_up
from bitparity.reference.base.counting import counted
from bitparity.reference.base.errors import InputError, one_of, whole_number
from bitparity.reference.moe.table import GROUP_SCORES, SCORINGS

_MOST_CHOSEN = 64  # kMost in route.cu
_MOST_INDEX = 2**31 - 1
_ALIGN = ("count_pairs", "lay_out_runs", "place_pairs")
_WARP = 32


def moe_route(
    logits: Tensor,
    bias: Tensor | None = None,
    *,
    top_k: int,
    scoring: str = "softmax",
    groups: int = 1,
    top_groups: int | None = None,
    group_score: str = "max",
    renormalize: bool = True,
    scaling_factor: float = 1.0,
) -> tuple[Tensor, Tensor]:
    """Choose each token's experts, and return `topk_weights` and `topk_ids`, best first.

    Of equal scores, the lower index wins.
    """
    logits = dense_matrix("logits", logits)
    tokens, experts = logits.shape
    bias = optional_like("bias", bias, (experts,), torch.float32)
    whole_number("top_k", top_k, 1, _MOST_CHOSEN)
    whole_number("groups", groups, 1, _MOST_CHOSEN)
    kept = whole_number("top_groups", groups if top_groups is None else top_groups, 1, groups)
    if experts % groups:
        raise InputError(
            f"logits has {counted(experts, 'expert')}; give a multiple of the {groups} groups."
        )
    if top_k > (available := experts // groups * kept):
        raise InputError(
            f"top_k is {top_k}, but there are {counted(available, 'expert')} to choose from."
        )
    is_softmax = one_of("scoring", scoring, SCORINGS) == "softmax"
    best_in_group = GROUP_SCORES[one_of("group_score", group_score, GROUP_SCORES)]
    weights = logits.new_empty((tokens, top_k), dtype=torch.float32)
    ids = torch.empty_like(weights, dtype=torch.int32)
    sizes = [tokens, experts, top_k, is_softmax, groups, kept, best_in_group, renormalize]
    Entry.of_type("moe/route.cu", "route<{0}>", value_type("logits", logits.dtype)).launch(
        blocks_for(tokens), [logits, bias, weights, ids, *sizes, np.float32(scaling_factor)]
    )
    return weights, ids


def moe_align(
    topk_ids: Tensor,
    expert_map: Tensor | None = None,
    *,
    num_experts: int,
    block_size: int,
    remote_pairs: str = "marked",
) -> tuple[Tensor, Tensor, Tensor]:
    """Sort the pairs of token and expert by expert, in blocks of `block_size`.

    It returns `sorted_ids`, `expert_ids` and `padded_total`. A pair whose id is -1 is left out.
    """
    whole_number("num_experts", num_experts, 1)
    whole_number("block_size", block_size, 1)
    is_marked = one_of("remote_pairs", remote_pairs, ("marked", "dropped")) == "marked"
    expert_map = optional_like("expert_map", expert_map, (num_experts,), torch.int32)
    topk_ids, expert_map, _ = assignment(topk_ids, expert_map, num_experts)
    keys, labels = (None, expert_map) if is_marked else (expert_map, None)
    return sort_pairs(topk_ids, keys, labels, num_experts, block_size)


def moe_combine(
    rows: Tensor,
    topk_weights: Tensor | None = None,
    *,
    places: Tensor | None = None,
    topk_ids: Tensor | None = None,
    expert_map: Tensor | None = None,
) -> Tensor:
    """Add up each token's `rows` [tokens, top_k, hidden], or the rows of a matrix at `places`.

    A pair is left out if its id is -1, or its expert remote.
    """
    rows = dense("rows", rows)
    if rows.ndim != (3 if places is None else 2):
        wanted = "[tokens, top_k, hidden]" if places is None else "[pairs, hidden] beside places"
        raise InputError(f"rows has shape {list(rows.shape)}; give {wanted}.")
    if expert_map is not None and topk_ids is None:
        raise InputError("expert_map is given without topk_ids; pass both.")
    pairs = rows.shape[:2] if places is None else dense_matrix("places", places).shape
    topk_weights = optional_like("topk_weights", topk_weights, pairs, torch.float32)
    known = _MOST_INDEX
    if topk_ids is not None:
        topk_ids = dense_like("topk_ids", topk_ids, pairs, torch.int32)
        topk_ids, expert_map, known = assignment(topk_ids, expert_map, known)
    if places is not None:
        places = dense_like("places", places, pairs, torch.int32)
        require_indices("places", places, -1 if topk_ids is not None else 0, len(rows), "rows")
    return sum_rows(rows, (pairs[0], pairs[1]), places, topk_weights, topk_ids, expert_map, known)


def assignment(
    topk_ids: Tensor, expert_map: Tensor | None, local_experts: int
) -> tuple[Tensor, Tensor | None, int]:
    """Both tensors, checked, and the number of experts that an id may name."""
    topk_ids = dense_like(
        "topk_ids", topk_ids, dense_matrix("topk_ids", topk_ids).shape, torch.int32
    )
    known = local_experts
    if expert_map is not None:
        known = dense("expert_map", expert_map).numel()
        expert_map = dense_like("expert_map", expert_map, (known,), torch.int32)
        require_indices("expert_map", expert_map, -1, local_experts, "local experts")
    require_indices("topk_ids", topk_ids, -1, known, "experts")
    return topk_ids, expert_map, known


def require_indices(argument: str, indices: Tensor, least: int, count: int, what: str) -> None:
    """It waits for the device, which a graph cannot. There the kernels skip such an index."""
    if indices.is_cuda and torch.cuda.is_current_stream_capturing():
        return
    if len(wrong := ((indices < least) | (indices >= count)).nonzero()):
        at = wrong[0].tolist()
        limit = (
            f"there are {count} {what}" if count < _MOST_INDEX else f"that is none of the {what}"
        )
        raise InputError(f"{argument}{at} is {indices[tuple(at)].item()}, but {limit}.")


def sort_pairs(
    topk_ids: Tensor, keys: Tensor | None, labels: Tensor | None, experts: int, block: int
) -> tuple[Tensor, Tensor, Tensor]:
    """By expert, or by its entry in `keys`. A block is named by its entry in `labels`."""
    pairs = topk_ids.numel()
    room = round_up(pairs + min(experts, pairs) * (block - 1), block)
    if room > _MOST_INDEX:
        raise InputError(f"topk_ids has {pairs} pairs, whose places do not fit in int32.")
    sorted_ids = topk_ids.new_full((room,), pairs)
    expert_ids = topk_ids.new_full((ceil_div(room, block),), -1)
    total, cursors = topk_ids.new_empty(1), topk_ids.new_zeros(experts)
    count, lay_out, place = (Entry("moe/align.cu", name, _ALIGN) for name in _ALIGN)
    count.launch(blocks_for(pairs), [topk_ids, keys, cursors, pairs, experts])
    lay_out.launch(1, [cursors, labels, expert_ids, total, experts, block], block=_WARP)
    place.launch(blocks_for(pairs), [topk_ids, keys, cursors, sorted_ids, pairs, experts])
    return sorted_ids, expert_ids, total


def sum_rows(
    rows: Tensor,
    pairs: tuple[int, int],
    places: Tensor | None,
    weights: Tensor | None,
    topk_ids: Tensor | None,
    expert_map: Tensor | None,
    known: int,
) -> Tensor:
    (tokens, top_k), hidden = pairs, rows.shape[-1]
    out = rows.new_empty((tokens, hidden))
    sizes = [tokens, top_k, hidden, rows.shape[:-1].numel(), known]
    Entry.of_type("moe/combine.cu", "combine<{0}>", value_type("rows", rows.dtype)).launch(
        blocks_for(out.numel()), [rows, places, weights, topk_ids, expert_map, out, *sizes]
    )
    return out
