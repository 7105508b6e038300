"""torch's own conversions, eager and under torch.compile, and its GEMMs."""

from collections.abc import Callable, Iterator
from typing import Any

import torch

from bitparity.conformance.adapters.libraries.torch_gemms import gemm_kernels
from bitparity.conformance.engine.declaring import implements
from bitparity.reference.formats.table import FORMATS

_EAGER = ("e4m3fn", "e5m2", "e4m3fnuz", "e5m2fnuz", "e8m0", "bf16", "fp16")
_COMPILED = ("e4m3fn", "e5m2")
_ALL_DTYPES = ["float32", "float16", "bfloat16", "float64"]


def kernels(device: str) -> Iterator[Callable[..., Any]]:
    for format in _EAGER:
        dtype = getattr(torch, str(FORMATS[format].dtype_name))
        yield implements(f"cast/{format}", name="torch", device=device, dtypes=_ALL_DTYPES)(
            _to(dtype)
        )
        yield implements(f"decode/{format}", name="torch", device=device)(_from(dtype))
        if format in _COMPILED:
            claim = implements(
                f"cast/{format}",
                name="torch.compile",
                device=device,
                dtypes=["float32", "bfloat16"],
            )
            yield claim(_compiled(_to(dtype)))
    yield from gemm_kernels(device)


def _to(dtype: torch.dtype) -> Callable[[torch.Tensor], torch.Tensor]:
    return lambda x: x.to(dtype)


def _from(dtype: torch.dtype) -> Callable[[torch.Tensor], torch.Tensor]:
    return lambda codes: codes.view(dtype).float()


def _compiled(eager: Callable[[torch.Tensor], torch.Tensor]) -> Callable[..., torch.Tensor]:
    compiled = None

    def cast(x: torch.Tensor) -> torch.Tensor:
        nonlocal compiled
        # With fullgraph, running out of recompilations is an error and not a silent eager call.
        compiled = compiled or torch.compile(eager, dynamic=True, fullgraph=True)
        with torch._dynamo.config.patch(recompile_limit=64):
            # One flat copy keeps the number of compilations small.
            return compiled(x.flatten().clone()).view(x.shape)

    return cast
