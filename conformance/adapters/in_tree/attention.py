"""The attention kernel's claims."""

from collections.abc import Callable
from typing import Any

import torch

from bitparity.conformance.core.contract import Contract
from bitparity.conformance.ops.attention.contract import PagedAttention
from bitparity.device.ops.attention import paged_attention
from bitparity.reference.base.arrays import FLOAT_DTYPES

_CONTRACT = "attention/paged"
_QUICK = (
    {"q_format": "e4m3fn", "layout": "hnd", "scales": "head", "page_lists": "indptr"}
    | {"window": 40, "sinks": True, "lse": "ln", "empty_rows": True},
)
_THOROUGH = (
    {"format": "input", "layout": "nhd.kv_first", "softcap": 30, "lse": "log2"},
    {"format": "input", "layout": "split", "causal": False},
    {"format": "int8", "layout": "hnd.kv_in_page", "scales": "token"},
    {"format": "e5m2", "layout": "split", "window": 1024},
    {"format": "e4m3fnuz", "q_format": "e4m3fnuz", "out_dtype": "float16"},
    {"layout": "mla", "lse": "ln"},
    {"layout": "mla.apart", "format": "input", "page_lists": "indptr"},
    {"layout": "mla.656", "sinks": True, "lse": "ln", "sink_in_lse": False}
    | {"empty_rows": True, "empty_lse": "inf"},
)
_AT_EVERY_SIZE = (*_QUICK, {"layout": "mla", "lse": "ln"})
_PASSED_ON = ("causal", "window", "softcap", "lse", "sink_in_lse", "empty_rows", "layout", "scales")
# Each query's keys are split whenever the sum is returned, as it is where engines merge splits.
_SPLITS = 3


def claims(thorough: bool) -> list[tuple[str, dict[str, Any]]]:
    return [(_CONTRACT, dict(options)) for options in (*_QUICK, *(_THOROUGH if thorough else ()))]


def declarations(contract: Contract, thorough: bool) -> dict[str, Any]:
    """One kernel serves them all, so most variants leave its conduct and sizes to the others."""
    changed = contract.options.changed()
    if not changed:
        return {}
    skipped = ["large"] if changed in _AT_EVERY_SIZE else ["large", "sizes"]
    dtypes = contract.signature.dtypes
    return {
        "dtypes": dtypes[len(changed) % len(dtypes)],
        "skip": skipped if thorough else [*skipped, "strides", "memory", "repeat"],
    }


def launcher(contract: Contract) -> Callable[..., Any] | None:
    if not isinstance(contract, PagedAttention) or contract.options.v_scale_applied != "sum":
        return None
    options, signature = contract.options, contract.signature
    if options.weight_format != "q":
        return None
    keywords = {name: getattr(options, name) for name in _PASSED_ON}
    keywords |= {
        "out_dtype": getattr(torch, options.out_dtype),
        "empty_lse": float(options.empty_lse),
    }
    buffers = len(options.cache_layout(FLOAT_DTYPES["bfloat16"]).buffers)
    tables = slice(1 + buffers, 4 + buffers + (options.page_lists == "indptr"))

    def launch(*arguments: torch.Tensor) -> Any:
        given, cache = signature.by_name(arguments), arguments[1]
        return paged_attention(
            given["q"],
            arguments[1 : tables.start],
            arguments[tables],
            [given[name] for name in options.scale_names],
            given["softmax_scale"],
            q_scale=given.get("q_scale"),
            sinks=given.get("sinks"),
            format="e4m3fn" if options.is_packed else str(cache.dtype).removeprefix("torch."),
            splits=_SPLITS if options.lse else 1,
            **keywords,
        )

    return launch
