"""Cache writes of a batch of prefills to shuffled pages, and of a decoding step."""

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

_PAGE_SIZE, _DECODED_TOKENS, _LONGEST_REQUEST = 16, 128, 4096
# Of the first tensor: enough that the in-tree kernel is built as it is for the whole prefill.
_CHECKED_ELEMENTS = 1 << 20
# These are also timed on a decoding step.
_DECODED: tuple[dict[str, Any], ...] = (
    {},
    {"rope": "neox", "table_dtype": "input"},
    {"layout": "split"},
    {"layout": "mla.656"},
)
_WRITES = (
    *_DECODED,
    {"format": "bf16"},
    {"layout": "hnd", "scales": "head"},
    {"scales": "token"},
    {"layout": "split", "format": "bf16"},
    {"layout": "mla"},
    {"layout": "indexer"},
    {"layout": "nvfp4.hnd"},
)


def cache_writes(bench: Workbench) -> Iterator[Job]:
    for options in _WRITES:
        contract = cast(CacheContract, get_contract("cache/write", options))
        layout = contract.layout
        head_dim = 512 if layout.name.startswith("mla") else 128
        page = Geometry(1, _PAGE_SIZE, 8 if layout.has_heads else 1, head_dim)
        width = sum(page.heads * field.count(head_dim) for field in layout.values)
        stored = sum(f.items(head_dim) * f.item_bytes * page.heads for f in layout.fields)
        prefill = max(bench.size**2 // width, 1)
        for label, tokens in {"": prefill, "decode": _DECODED_TOKENS}.items():
            if not label or options in _DECODED:
                yield Job(
                    contract=contract.name,
                    options=options,
                    label=label,
                    arguments=partial(_arguments, contract, bench, page, tokens, bool(label)),
                    shape_multiple=contract.signature.shape_for(_PAGE_SIZE, page),
                    checked=partial(_last_tokens, contract),
                    bytes_moved=tokens * (2 * width + stored + 8),
                )


def _positions(tokens: int, decodes: bool) -> torch.Tensor:
    """Of requests of any length: the last token of each, or all of them."""
    lengths = torch.randint(_LONGEST_REQUEST, (tokens,)) + 1
    if decodes:
        return lengths - 1
    needed = lengths[: int((lengths.cumsum(0) < tokens).sum()) + 1]
    return torch.cat([torch.arange(length) for length in needed.tolist()])[:tokens]


def _arguments(
    contract: CacheContract, bench: Workbench, page: Geometry, tokens: int, decodes: bool
) -> Arguments:
    """Each request has pages of its own, so few pages begin at a round number of tokens."""
    signature, device = contract.signature, bench.target.device
    positions = _positions(tokens, decodes).to(device)
    offsets = positions % _PAGE_SIZE
    pages = ((offsets == 0) | decodes).cumsum(0) - 1
    geometry = page._replace(pages=int(pages[-1]) + 1)
    small = contract.ordinary(signature.shape_for(_PAGE_SIZE, page), FLOAT_DTYPES["bfloat16"])
    given = {
        name: tensor_from(np.asarray(each)).to(device)
        for name, each in signature.by_name(signature.arguments(small)).items()
    }
    for name, shape in contract.layout.shapes(geometry).items():
        given[name] = as_integers(given[name]).new_zeros(shape).view(given[name].dtype)
    for field in contract.layout.values:
        given[field.name] = bench.gaussian(tokens, *given[field.name].shape[1:])
    given["slots"] = torch.randperm(geometry.pages, device=device)[pages] * _PAGE_SIZE + offsets
    if "positions" in given:
        table = given["cos_sin"]
        given["cos_sin"] = table[torch.arange(_LONGEST_REQUEST, device=device) % len(table)]
        given["positions"] = positions
    return tuple(given.values())


def _last_tokens(contract: CacheContract, arguments: Arguments) -> Arguments:
    """They keep their places in their pages, in a cache that has only those pages."""
    given = contract.signature.by_name(arguments)
    tokens = _CHECKED_ELEMENTS // given[contract.layout.values[0].name][0].numel()
    slots = given["slots"][-tokens:]
    used, pages = (slots // _PAGE_SIZE).unique(return_inverse=True)
    part = {}
    for name, each in given.items():
        count = len(used) if name in contract.signature.updated else tokens
        part[name] = each if contract.signature.repeat_axis(name) is None else each[-count:]
    part["slots"] = pages * _PAGE_SIZE + slots % _PAGE_SIZE
    return tuple(part.values())
