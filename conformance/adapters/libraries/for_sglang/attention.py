"""SGLang's attention for decoding, in Triton. It is part of the `sglang` package."""

from collections.abc import Callable, Iterator
from importlib.util import find_spec
from typing import Any

import torch
from torch import Tensor

from bitparity.conformance.adapters.libraries.claiming import LateModule, claimer
from bitparity.conformance.ops.catalogue import get_contract
from bitparity.reference.caches.table import ROPE_DIM

decoding = LateModule("sglang.kernels.ops.attention.decode_attention")

_CONTRACT = "attention/paged"
_SPLITS = 8
_DECODING = {"max_shape": {"queries": 1}}
_GROUPED = _DECODING | {"multiple_of": {"group": 2}}
_UNGROUPED = {"max_shape": {"queries": 1, "group": 1}}
# Each is the contract's options, and the sizes that they hold for.
_FORMS: tuple[tuple[dict[str, Any], dict[str, Any]], ...] = (
    ({"format": "input", "lse": "ln"}, _GROUPED),
    ({"format": "input", "softcap": 30, "sinks": True}, _GROUPED),
    # Heads without groups go to a kernel that rounds each product of q and k to 16 bits.
    ({"format": "input", "lse": "ln", "score_dtype": "input"}, _UNGROUPED),
    ({"format": "input", "layout": "mla"}, _DECODING),
    # Over an FP8 cache it rounds q to the cache's format.
    ({"q_format": "e4m3fn"}, _DECODING),
)


def _decode(given: dict[str, Tensor], options: dict[str, Any]) -> Any:
    q, lengths = given["q"].bfloat16(), given["kv_lengths"]
    if is_mla := "kv_cache" in given:
        k = given["kv_cache"][:, :, None]
        v = k[..., :-ROPE_DIM]
    else:
        k, v = given["k_cache"], given["v_cache"]
    # It lists each key's slot.
    offsets = torch.arange(k.shape[1], device=q.device)
    slots = (given["block_table"][..., None] * k.shape[1] + offsets).flatten(1)
    is_used = torch.arange(slots.shape[1], device=q.device) < lengths[:, None]
    q_scale, k_scale, v_scale = (float(given.get(f"{x}_scale", 1)) for x in "qkv")
    out = q.new_empty((*q.shape[:2], v.shape[-1]))
    lse = q.new_empty(q.shape[:2], dtype=torch.float32) if "lse" in options else None
    decoding.decode_attention_fwd(
        *(q, k.flatten(0, 1), v.flatten(0, 1), out),
        kv_indptr=torch.nn.functional.pad(lengths.cumsum(0), (1, 0)).int(),
        kv_indices=slots[is_used],
        attn_logits=q.new_empty((*q.shape[:2], _SPLITS, v.shape[-1]), dtype=torch.float32),
        attn_lse=q.new_empty((*q.shape[:2], _SPLITS), dtype=torch.float32),
        num_kv_splits=torch.full_like(lengths, _SPLITS),
        max_kv_splits=_SPLITS,
        sm_scale=float(given["softmax_scale"]) * q_scale,
        k_scale=k_scale,
        v_scale=v_scale,
        logit_cap=float(options.get("softcap", 0)),
        sinks=given.get("sinks"),
        has_mla=is_mla,
        lse_out=lse,
    )
    return out if lse is None else (out, lse)


def _by_name(options: dict[str, Any]) -> Callable[..., Any]:
    signature = get_contract(_CONTRACT, options).signature
    return lambda *arguments: _decode(signature.by_name(arguments), options)


def kernels(device: str) -> Iterator[Callable[..., Any]]:
    # It takes its scales as Python numbers, which no graph can read from the GPU.
    claim = claimer("sglang", device, contiguous=True, dtypes=["bfloat16"], skip=("streams",))
    for options, sizes in _FORMS if find_spec("sglang") else ():
        yield claim(_CONTRACT, "decode_attention", _by_name(options), **sizes, **options)
