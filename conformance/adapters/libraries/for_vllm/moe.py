"""vLLM's top-k, its sort by expert, its sum, and its Triton layer."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor

from bitparity.conformance.adapters.libraries.claiming import LateModule, claimer, refusing_empty
from bitparity.conformance.ops.catalogue import get_contract

ops = LateModule("vllm._custom_ops")
aligning = LateModule("vllm.model_executor.layers.fused_moe.moe_align_block_size")
fused_moe = LateModule("vllm.model_executor.layers.fused_moe.fused_moe")

Keywords = dict[str, Any]

_FLAT_ROUTERS: list[Keywords] = [
    {},
    {"top_k": 8, "renormalize": False},
    {"top_k": 4, "bias": True},
    {"top_k": 8, "scoring": "sigmoid", "bias": True, "scaling_factor": 2.5},
]
_GROUPED: Keywords = {"top_k": 8, "scoring": "sigmoid", "bias": True, "scaling_factor": 2.5}
_IN_GROUPS: Keywords = {"groups": 8, "top_groups": 4}
# Past 32 experts in a group, another kernel runs, which holds its scores in the logits' type.
_GROUPS: list[tuple[Keywords, Keywords]] = [
    ({}, {}),
    (_IN_GROUPS, {"max_shape": {"num_experts": 256}}),
    (_IN_GROUPS | {"score_dtype": "input"}, {}),
]
_SKIPPING: Keywords = {"remote": True, "padding_ids": True}
_ALIGNMENTS: list[Keywords] = [
    {},
    {"num_experts": 256, "block_size": 128, "padding_ids": True},
    {"num_experts": 160, "block_size": 64, "remote": True},
    {"num_experts": 32, "remote_pairs": "dropped", **_SKIPPING},
]
_LAYERS: list[Keywords] = [
    {},
    {"scales": "block"},
    {"scales": "row", "remote": True},
    {"scales": "tensor", "weight_on": "gate_up"},
    {"gate_up": "interleaved", "activation": "swiglu_oai", "bias": True},
]
# vLLM's names for the ports of `moe/layer`, where they differ.
_ARGUMENTS = {
    "x": "hidden_states",
    "w13": "w1",
    "w13_scale": "w1_scale",
    "b13": "w1_bias",
    "b2": "w2_bias",
    "x_scale": "a1_scale",
    "h_scale": "a2_scale",
}


def kernels(device: str) -> Iterator[Callable[..., Any]]:
    claim = refusing_empty(claimer("vllm", device, contiguous=True, alignment=16))
    for options in _FLAT_ROUTERS:
        name = f"topk_{options.get('scoring', 'softmax')}"
        yield claim("moe/route", name, partial(_topk, _every("moe/route", options)), **options)
    for groups, declared in _GROUPS:
        function = partial(_grouped_topk, _every("moe/route", _GROUPED | groups))
        yield claim("moe/route", "grouped_topk", function, **_GROUPED, **groups, **declared)
    for options in _ALIGNMENTS:
        function = partial(_align, _every("moe/align", options))
        yield claim("moe/align", "moe_align_block_size", function, **options)
    for options in ({}, _SKIPPING):
        yield claim("moe/combine", "moe_sum", _sum, weighted=False, **options)
    for options in _LAYERS:
        names = get_contract("moe/layer", options).signature.input_names
        function = partial(_layer, _every("moe/layer", options), names)
        # Triton builds its kernel anew for each dtype, which is most of a run's time.
        dtypes = ["float16" if options.get("scales") == "row" else "bfloat16"]
        # Its sort takes fewer than 1,024 experts, and half of them are remote.
        sizes = {"max_shape": {"num_experts": 496}} if options.get("remote") else {}
        yield claim("moe/layer", "fused_experts", function, dtypes=dtypes, **sizes, **options)


def _every(contract: str, options: Keywords) -> Keywords:
    """The options with their defaults."""
    return get_contract(contract, options).options.values()


def _topk(options: Keywords, logits: Tensor, bias: Tensor | None = None) -> tuple[Tensor, Tensor]:
    weights = logits.new_empty((len(logits), options["top_k"]), dtype=torch.float32)
    ids, sources = (torch.empty_like(weights, dtype=torch.int32) for _ in range(2))
    arguments = weights, ids, sources, logits, options["renormalize"], bias
    if options["scoring"] == "softmax":
        ops.topk_softmax(*arguments)
    else:
        ops.topk_sigmoid(*arguments, options["scaling_factor"])
    return weights, ids


def _grouped_topk(options: Keywords, logits: Tensor, bias: Tensor) -> Any:
    names = "groups", "top_groups", "top_k", "renormalize", "scaling_factor"
    return ops.grouped_topk(logits, *(options[name] for name in names), bias, scoring_func=1)


def _align(options: Keywords, topk_ids: Tensor, expert_map: Tensor | None = None) -> Any:
    return aligning.moe_align_block_size(
        topk_ids,
        options["block_size"],
        options["num_experts"],
        expert_map,
        ignore_invalid_experts=options.get("remote_pairs") == "dropped",
    )


def _sum(rows: Tensor, *assignment: Tensor) -> Tensor:
    out = rows.new_empty((len(rows), rows.shape[2]))
    ops.moe_sum(rows, out, *assignment)
    return out


def _layer(options: Keywords, names: list[str], *arguments: Tensor) -> Any:
    given = {_ARGUMENTS.get(name, name): each for name, each in zip(names, arguments, strict=True)}
    scales = options["scales"]
    if scales == "row":
        given |= {name: given[name][..., None] for name in ("w1_scale", "w2_scale")}
    return fused_moe.fused_experts_impl(
        **given,
        activation=options["activation"].replace("_oai", "oai"),
        apply_router_weight_on_input=options["weight_on"] == "gate_up",
        use_fp8_w8a8=scales != "none",
        per_channel_quant=scales == "row",
        block_shape=[128, 128] if scales == "block" else None,
        global_num_experts=len(given["expert_map"]) if options["remote"] else -1,
    )
