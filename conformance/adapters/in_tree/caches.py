"""The in-tree cache writer and reader."""

from collections.abc import Callable, Iterator
from typing import Any

import torch

from bitparity import device
from bitparity.conformance.core.contract import Contract
from bitparity.conformance.ops.cache.base import CacheContract

# Between them they take each path of the two kernels.
_USUAL: tuple[dict[str, Any], ...] = (
    {"layout": "split", "format": "bf16", "rope": "neox", "rotary_dim": 48},
    {"layout": "mla.656", "recipe": "mla_656.power_of_two", "rope": "gptj"},
    {"layout": "hnd", "recipe": "int8_row.vllm"},
    {"layout": "nvfp4.hnd.swizzled", "recipe": "nvfp4_cache.flashinfer"},
)
# With those, every layout and format. They differ from them only in tables, so are tried small.
_MORE: tuple[dict[str, Any], ...] = (
    {"layout": "nhd.kv_first", "format": "e5m2", "division": "reciprocal"},
    {"layout": "nhd.kv_in_page", "format": "fp16", "rope": "gptj", "table_dtype": "input"},
    {"layout": "hnd.kv_first", "format": "e4m3fnuz", "scales": "head", "padding_slots": "slot_0"},
    {"layout": "hnd.kv_in_page", "format": "fp32", "out_dtype": "float32"},
    {"layout": "mla", "format": "int8", "rope": "neox", "rotary_dim": 20},
    {"layout": "mla.apart", "format": "e5m2fnuz", "scales": "token"},
    {"layout": "mla.584"},
    {"layout": "indexer", "recipe": "indexer.vllm_ue8m0", "rope": "neox", "rotary_dim": 64},
    {"layout": "nvfp4.nhd"},
    {"layout": "nvfp4.hnd", "recipe": "nvfp4_cache.vllm"},
    {"recipe": "fp4_cache.sglang"},
)


def claims(thorough: bool) -> Iterator[tuple[str, dict[str, Any]]]:
    yield from (("cache/write_read", options) for options in _USUAL + _MORE * thorough)
    if thorough:
        yield "cache/write", {"layout": "split"}


def declarations(contract: Contract, thorough: bool) -> dict[str, Any]:
    """Each dtype is a build of its own, and `large` takes gigabytes, so few claims have them."""
    options = contract.options.changed()
    if not options and contract.name != "cache/write_read":
        return {}
    declared = {"dtypes": [contract.signature.dtypes[-1]]}
    is_small = not options or options in _MORE
    return declared | {"skip": ["sizes"] * is_small + ["large"]} if thorough else declared


def launcher(contract: Contract) -> Callable[..., Any] | None:
    if not isinstance(contract, CacheContract):
        return None
    options, scheme, keywords = (
        contract.options,
        contract.scheme,
        contract.options.scheme_keywords(),
    )

    def run(*arguments: torch.Tensor) -> tuple[torch.Tensor, ...]:
        given = contract.signature.by_name(arguments)
        caches = [given[buffer.name] for buffer in scheme.layout.buffers]
        slots, scales = given["slots"], [given[name] for name in scheme.given_scales]
        if contract.signature.updated:
            values = [given[field.name] for field in scheme.layout.values]
            turning: dict[str, Any] = {name: given.get(name) for name in ("positions", "cos_sin")}
            device.write_cache(
                values, caches, slots, scales, rope=options.rope, **turning, **keywords
            )
        if options.subject == "write":
            return ()
        out_dtype = getattr(torch, options.out_dtype)
        return device.read_cache(caches, slots, scales, out_dtype=out_dtype, **keywords)

    return run
