"""Cache writes of a long prefill to shuffled pages, and of a decoding step."""

from collections.abc import Iterator
from functools import partial
from typing import Any, cast

import numpy as np
import torch

from bitparity.conformance.calling.frameworks import as_integers, tensor_from
from bitparity.conformance.ops.cache.base import CacheContract
from bitparity.conformance.ops.catalogue import get_contract
from bitparity.conformance.tools.bench.job import Arguments, Job, Workbench
from bitparity.reference.base.arrays import FLOAT_DTYPES
from bitparity.reference.caches.record import Geometry

_PAGE_SIZE, _CHECKED_TOKENS, _DECODED_TOKENS = 16, 64, 128
_WRITES: tuple[dict[str, Any], ...] = (
    {},
    {"format": "bf16"},
    {"layout": "hnd", "scales": "head"},
    {"layout": "split"},
    {"rope": "neox", "table_dtype": "input"},
    {"layout": "mla"},
    {"layout": "mla.656"},
    {"layout": "indexer"},
    {"layout": "nvfp4.hnd"},
    {"scales": "token"},
)


def cache_writes(bench: Workbench) -> Iterator[Job]:
    for options in _WRITES:
        contract = cast(CacheContract, get_contract("cache/write", options))
        layout = contract.layout
        head_dim = 512 if layout.name.startswith("mla") else 128
        page = Geometry(1, _PAGE_SIZE, 8 if layout.has_heads else 1, head_dim)
        width = sum(page.heads * field.count(head_dim) for field in layout.values)
        stored = sum(f.items(head_dim) * f.item_bytes * page.heads for f in layout.fields)
        prefill = max(bench.size**2 // width // _PAGE_SIZE, 1) * _PAGE_SIZE
        for label, tokens in {"": prefill, "decode": _DECODED_TOKENS}.items():
            if not label or not options:
                yield Job(
                    contract=contract.name,
                    options=options,
                    label=label,
                    arguments=partial(_arguments, contract, bench, page, tokens, bool(label)),
                    shape_multiple=contract.signature.shape_for(_PAGE_SIZE, page),
                    checked=partial(_last_pages, contract),
                    bytes_moved=tokens * (2 * width + stored + 8),
                )


def _arguments(
    contract: CacheContract, bench: Workbench, page: Geometry, tokens: int, decodes: bool
) -> Arguments:
    """The cache has a page for each decoded token, and is filled by a prefill."""
    signature, device = contract.signature, bench.target.device
    geometry = page._replace(pages=tokens if decodes else tokens // _PAGE_SIZE)
    small = contract.ordinary(signature.shape_for(_PAGE_SIZE, page), FLOAT_DTYPES["bfloat16"])
    given = {
        name: tensor_from(np.asarray(each)).to(device)
        for name, each in signature.by_name(signature.arguments(small)).items()
    }
    for name, shape in contract.layout.shapes(geometry).items():
        given[name] = as_integers(given[name]).new_zeros(shape).view(given[name].dtype)
    for field in contract.layout.values:
        given[field.name] = bench.gaussian(tokens, *given[field.name].shape[1:])
    offsets = torch.arange(1 if decodes else _PAGE_SIZE, device=device)
    pages = torch.randperm(geometry.pages, device=device)
    given["slots"] = (pages[:, None] * _PAGE_SIZE + offsets).flatten()
    if "positions" in given:
        given["positions"] = torch.arange(tokens, device=device) % len(given["cos_sin"])
    return tuple(given.values())


def _last_pages(contract: CacheContract, arguments: Arguments) -> Arguments:
    """The last tokens, into a cache that just holds them."""
    part = {}
    for name, each in contract.signature.by_name(arguments).items():
        count = _CHECKED_TOKENS // (_PAGE_SIZE if name in contract.signature.updated else 1)
        part[name] = each if contract.signature.repeat_axis(name) is None else each[-count:]
    part["slots"] = part["slots"].argsort()
    return tuple(part.values())
