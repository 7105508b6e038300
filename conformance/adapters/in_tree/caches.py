"""The in-tree cache writer and reader."""

from collections.abc import Callable, Iterator
from typing import Any

import torch

from bitparity import device
from bitparity.conformance.core.contract import Contract
from bitparity.conformance.ops.cache.base import CacheContract
from bitparity.reference.caches.schemes import CACHE_FORMATS, CACHE_RECIPES, DIVISIONS
from bitparity.reference.caches.table import CACHE_LAYOUTS

# Between them they take each path of the two kernels.
_USUAL: tuple[dict[str, Any], ...] = (
    {"layout": "split", "format": "bf16", "rope": "neox", "rotary_dim": 48},
    {"layout": "mla.656", "recipe": "mla_656.power_of_two", "rope": "gptj"},
    {"layout": "hnd", "recipe": "int8_row.vllm"},
    {"layout": "nvfp4.hnd.swizzled", "recipe": "nvfp4_cache.flashinfer"},
)
_RECIPE_LAYOUTS = {
    "mla_656": "mla.656",
    "mla_584": "mla.584",
    "indexer": "indexer",
    "nvfp4_cache": "nvfp4.nhd",
}


def claims(thorough: bool) -> Iterator[tuple[str, dict[str, Any]]]:
    yield from (("cache/write_read", options) for options in _USUAL)
    if not thorough:
        return
    variants: list[dict[str, Any]] = [
        *({"layout": name} for name in CACHE_LAYOUTS),
        *({"format": name} for name in CACHE_FORMATS),
        *({"scales": "head", "layout": name} for name in ("nhd", "split")),
        *({"scales": "token", "format": name} for name in ("e4m3fn", "e5m2", "int8")),
        {"scales": "token", "layout": "mla"},
        *(
            {"recipe": name, "layout": _RECIPE_LAYOUTS.get(name.partition(".")[0], "nhd")}
            for name in CACHE_RECIPES
        ),
        *({"division": name} for name in DIVISIONS),
        {"rope": "neox"},
        {"rope": "gptj", "rotary_dim": 20, "table_dtype": "input", "scales": "head"},
        {"rope": "neox", "layout": "indexer", "rotary_dim": 64},
        {"padding_slots": "slot_0", "out_dtype": "float32"},
    ]
    yield from (("cache/write_read", options) for options in variants)


def declarations(contract: Contract, thorough: bool) -> dict[str, Any]:
    """Each dtype is a build of its own, so a quick run tries them all on the plain writer alone."""
    takes_all = thorough or contract.name == "cache/write" or len(contract.signature.dtypes) == 1
    return {} if takes_all else {"dtypes": ["bfloat16"]}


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
