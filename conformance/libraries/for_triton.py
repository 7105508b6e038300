"""Triton's FP8 conversions on a GPU."""

from collections.abc import Callable, Iterator
from typing import Any

import torch
import triton
import triton.language as tl

from bitparity.conformance.kernel import implements

_BLOCK = 1024
_FORMATS = {"e4m3fn": torch.float8_e4m3fn, "e5m2": torch.float8_e5m2}


@triton.jit  # type: ignore[untyped-decorator]
def _convert(source: Any, target: Any, count: Any, BLOCK: tl.constexpr) -> None:
    index = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    values = tl.load(source + index, mask=index < count)
    tl.store(target + index, values.to(target.dtype.element_ty), mask=index < count)


def kernels(device: str) -> Iterator[Callable[..., Any]]:
    if not device.startswith("cuda"):
        return
    keywords: dict[str, Any] = {"name": "triton", "device": device, "contiguous": True}
    for format, dtype in _FORMATS.items():
        yield implements(f"cast/{format}", overflow="saturate", **keywords)(_converter(None, dtype))
        yield implements(f"decode/{format}", **keywords)(_converter(dtype, torch.float32))


def _converter(source: torch.dtype | None, target: torch.dtype) -> Callable[..., torch.Tensor]:
    def convert(x: torch.Tensor) -> torch.Tensor:
        result = torch.empty(x.shape, dtype=target, device=x.device)
        _convert[(triton.cdiv(x.numel(), _BLOCK),)](
            x.view(source or x.dtype), result, x.numel(), _BLOCK
        )
        return result

    return convert
