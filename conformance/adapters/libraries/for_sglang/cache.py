"""The quantiser of SGLang's FP4 cache, which is compiled torch."""

from collections.abc import Callable, Iterator
from importlib.util import find_spec
from typing import Any

import torch
from torch import Tensor

from bitparity.conformance.adapters.libraries.claiming import (
    LateModule,
    claimer,
    installed_version,
    refusing_empty,
)

kvfp4 = LateModule("sglang.srt.layers.quantization.kvfp4_tensor")

_BLOCK = 16


def kernels(device: str) -> Iterator[Callable[..., Any]]:
    if not find_spec("sglang") or installed_version("sglang") < (1, 0):
        return
    # Selecting the real tokens waits for the GPU, which no graph can hold.
    usual = {"contiguous": True, "dtypes": ["bfloat16"], "skip": ["streams"]}
    claim = refusing_empty(claimer("sglang", device, **usual))
    yield claim("cache/write", "batched_quantize", _write, recipe="fp4_cache.sglang")


def _write(k: Tensor, v: Tensor, *rest: Tensor) -> None:
    """Only the quantiser is SGLang's. Its memory pool stores the results by indexing, as here."""
    *buffers, slots = rest
    real = slots >= 0
    # One shape for every call: after eight builds torch would run it eagerly, with other roundings.
    blocks = torch.cat([each.view(-1, 1, _BLOCK) for each in (k, v)])
    torch._dynamo.mark_dynamic(blocks, 0)
    codes, scales = kvfp4.FP4MXBlock16KVQuantizeUtil.batched_quantize(blocks)
    for buffer, stored in zip(buffers, (*codes.chunk(2), *scales.chunk(2)), strict=True):
        buffer.view(torch.uint8).flatten(0, 1)[slots[real]] = stored.view(*k.shape[:2], -1)[real]
