"""Triton's FP8 conversions and its dot: compiled on a GPU, and in its interpreter on the CPU."""

from collections.abc import Callable, Iterator
from typing import Any

import torch
import triton
import triton.language as tl
from triton.runtime.interpreter import InterpretedFunction

from bitparity.conformance.adapters.libraries.triton_gemms import gemm_kernels
from bitparity.conformance.engine.declaring import implements

_FORMATS = {"e4m3fn": torch.float8_e4m3fn, "e5m2": torch.float8_e5m2}
# The interpreter pays for each program, not for each element.
_COMPILED_BLOCK, _INTERPRETED_BLOCK = 1 << 10, 1 << 14


def _convert(source, target, count, BLOCK: tl.constexpr):  # type: ignore[no-untyped-def]
    index = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    values = tl.load(source + index, mask=index < count)
    tl.store(target + index, values.to(target.dtype.element_ty), mask=index < count)


def kernels(device: str) -> Iterator[Callable[..., Any]]:
    on_gpu = device.startswith("cuda")
    program = triton.jit(_convert) if on_gpu else InterpretedFunction(_convert)
    block = _COMPILED_BLOCK if on_gpu else _INTERPRETED_BLOCK

    def converter(source: torch.dtype | None, target: torch.dtype) -> Callable[..., torch.Tensor]:
        def convert(x: torch.Tensor) -> torch.Tensor:
            result = torch.empty(x.shape, dtype=target, device=x.device)
            grid = (triton.cdiv(x.numel(), block),)
            program[grid](x.view(source or x.dtype), result, x.numel(), block)
            return result

        return convert

    name = "triton" if on_gpu else "triton.interpreter"
    keywords: dict[str, Any] = {"name": name, "device": device, "contiguous": True}
    dtypes = ["float32", "float16", "bfloat16"] if on_gpu else ["float32"]
    for format, dtype in _FORMATS.items():
        cast = implements(f"cast/{format}", overflow="saturate", dtypes=dtypes, **keywords)
        yield cast(converter(None, dtype))
        yield implements(f"decode/{format}", **keywords)(converter(dtype, torch.float32))
    yield from gemm_kernels(device)
