"""bitsandbytes' 4-bit quantisers on the CPU, whatever the target."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from bitsandbytes import functional

from bitparity.conformance.engine.declaring import implements

_BLOCK = 64


def kernels(device: str) -> Iterator[Callable[..., Any]]:
    keywords: dict[str, Any] = {"name": "bitsandbytes", "code_layout": "nibbles_high_first"}
    for kind in ("nf4", "fp4"):
        claim = implements(f"quantize/{kind}.bnb_cpu", dtypes=["float32", "bfloat16"], **keywords)
        yield claim(partial(_quantize, kind))
        yield implements(f"dequantize/{kind}.bnb_cpu", **keywords)(partial(_dequantize, kind))


def _quantize(kind: str, x: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    packed, state = functional.quantize_4bit(x, blocksize=_BLOCK, quant_type=kind)
    rows, columns = x.shape
    return packed.view(rows, columns // 2), state.absmax.view(rows, columns // _BLOCK)


def _dequantize(kind: str, codes: torch.Tensor, scales: torch.Tensor) -> Any:
    shape = torch.Size((len(codes), 2 * codes.shape[1]))
    state = functional.QuantState(
        scales.reshape(-1), shape, blocksize=_BLOCK, quant_type=kind, dtype=torch.float32
    )
    return functional.dequantize_4bit(codes.reshape(-1, 1), state).view(shape)
