"""FlashAttention-3 as vLLM builds it, and vLLM's own attention in Triton."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor

from bitparity.conformance.adapters.libraries.claiming import LateModule, claimer
from bitparity.conformance.ops.catalogue import get_contract
from bitparity.reference.caches.table import ROPE_DIM

flash = LateModule("vllm.vllm_flash_attn")
unified = LateModule("vllm.v1.attention.ops.triton_unified_attention")

_CONTRACT = "attention/paged"
_SEGMENTS = 16
_16_BITS = {"format": "input"}
_FP8 = {"q_format": "e4m3fn"}
_BFLOAT16 = {"dtypes": ["bfloat16"]}

# Each is the number of splits, of which 0 leaves it to the library, and the contract's options.
_FLASH_FORMS: tuple[tuple[int, dict[str, Any]], ...] = (
    (0, _16_BITS),
    (4, _16_BITS | {"lse": "ln", "empty_rows": True}),
    (1, _16_BITS | {"window": 100, "softcap": 30}),
    (0, _16_BITS | {"window": 128, "sinks": True}),
    (0, _16_BITS | {"causal": False}),
    (0, _16_BITS | {"layout": "mla"}),
    (0, _FP8 | {"scales": "head"}),
    (4, _FP8 | {"lse": "ln"}),
)
_TRITON_FORMS: tuple[dict[str, Any], ...] = (
    {},
    _16_BITS | {"window": 100, "softcap": 30, "sinks": True},
    {"format": "int8", "scales": "token"},
    _FP8,
)


def _common(given: dict[str, Tensor], options: dict[str, Any]) -> dict[str, Any]:
    """The keywords that both kernels take."""
    starts, lengths = given["query_starts"], given["kv_lengths"]
    window = options.get("window")
    kv_heads = given["k_cache"].shape[2] if "k_cache" in given else 1
    descales = {
        f"{x}_descale": given[f"{x}_scale"].expand(len(lengths), kv_heads)
        if f"{x}_scale" in given
        else None
        for x in "qkv"
    }
    return descales | {
        "cu_seqlens_q": starts,
        "max_seqlen_q": max(starts.diff().tolist(), default=0),
        "seqused_k": lengths,
        "max_seqlen_k": max(lengths.tolist(), default=0),
        "block_table": given["block_table"],
        "softmax_scale": float(given["softmax_scale"]),
        "causal": options.get("causal", True),
        "window_size": (window - 1, 0) if window else (-1, -1),
        "softcap": float(options.get("softcap", 0)),
    }


def _flash(splits: int, given: dict[str, Tensor], options: dict[str, Any]) -> Any:
    q = given["q"]
    if "kv_cache" in given:
        # For MLA, `q_v` meets the values, and `q` the part of the keys that RoPE has turned.
        tokens, latent = given["kv_cache"][:, :, None], q.shape[2] - ROPE_DIM
        tensors = {"q": q[..., latent:], "q_v": q[..., :latent]}
        tensors |= {"k": tokens[..., latent:], "v": tokens[..., :latent]}
    else:
        tensors = {"q": q, "k": given["k_cache"], "v": given["v_cache"]}
    out, lse = flash.flash_attn_varlen_func(
        **tensors,
        **_common(given, options),
        s_aux=given["sinks"].bfloat16() if "sinks" in given else None,
        num_splits=splits,
        return_softmax_lse=True,
        fa_version=3,
    )
    return (out, lse.T) if "lse" in options else out


def _triton(given: dict[str, Tensor], options: dict[str, Any]) -> Tensor:
    q, modes = given["q"], unified.KVQuantMode
    mode = modes.FP8_PER_TENSOR if "k_scale" in given else modes.NONE
    out = torch.empty_like(q, dtype=torch.bfloat16 if q.itemsize == 1 else q.dtype)
    # With room for its segments, it splits the keys when every sequence decodes.
    segments = (len(q), q.shape[1], _SEGMENTS)
    padded = 1 << (q.shape[2] - 1).bit_length()
    unified.unified_attention(
        q,
        given["k_cache"],
        given["v_cache"],
        out,
        **_common(given, options),
        seq_threshold_3D=8,
        num_par_softmax_segments=_SEGMENTS,
        softmax_segm_output=out.new_empty((*segments, padded), dtype=torch.float32),
        softmax_segm_max=out.new_empty(segments, dtype=torch.float32),
        softmax_segm_expsum=out.new_empty(segments, dtype=torch.float32),
        sinks=given.get("sinks"),
        kv_quant_mode=modes.INT8_PER_TOKEN_HEAD if "k_scales" in given else mode,
        k_scale_cache=given.get("k_scales"),
        v_scale_cache=given.get("v_scales"),
    )
    return out


def _by_name(launch: Callable[..., Any], options: dict[str, Any]) -> Callable[..., Any]:
    signature = get_contract(_CONTRACT, options).signature
    return lambda *arguments: launch(signature.by_name(arguments), options)


def kernels(device: str) -> Iterator[Callable[..., Any]]:
    # Both take the softmax scale as a Python number, which no graph can read from the GPU.
    claim = claimer("vllm", device, contiguous=True, alignment=16, skip=("streams",))
    for splits, options in _FLASH_FORMS if torch.cuda.get_device_capability(device)[0] == 9 else ():
        name = f"flash_attention_3{f'.splits_{splits}' if splits else ''}"
        dtypes = {} if options in (_16_BITS, _FP8) else _BFLOAT16
        yield claim(
            _CONTRACT, name, _by_name(partial(_flash, splits), options), **options, **dtypes
        )
    for options in _TRITON_FORMS:
        yield claim(
            _CONTRACT, "unified_attention", _by_name(_triton, options), **options, **_BFLOAT16
        )
