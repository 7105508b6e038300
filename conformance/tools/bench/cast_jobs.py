"""Casts and decoders, beside torch's own where it has the format."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial

import torch

from bitparity import device
from bitparity.conformance.tools.bench.job import Arguments, Job, Peer, Workbench

_IN_TORCH = {
    "e4m3fn": torch.float8_e4m3fn,
    "e5m2": torch.float8_e5m2,
    "e4m3fnuz": torch.float8_e4m3fnuz,
    "bf16": torch.bfloat16,
}


def jobs(bench: Workbench) -> Iterator[Job]:
    for format in ("e4m3fn", "e5m2", "e4m3fnuz", "e2m1", "e2m3", "int8"):
        yield _cast(bench, format, "bfloat16")
    for format in ("e4m3fn", "bf16"):
        yield _cast(bench, format, "float32")
    for rounding in ("toward_zero", "ties_away"):
        yield replace(_cast(bench, "e5m2", "bfloat16"), options={"rounding": rounding}, peers=())
    for format in ("e4m3fn", "e2m1"):
        for dtype in ("bfloat16", "float32"):
            peer = Peer("torch", partial(_widened, format, getattr(torch, dtype)))
            yield Job(
                contract=f"decode/{format}",
                options={"out_dtype": dtype},
                arguments=partial(_codes, bench, format),
                peers=[peer] * (format in _IN_TORCH),
            )


def _cast(bench: Workbench, format: str, dtype: str) -> Job:
    peer = Peer("torch", lambda x: partial(x.to, _IN_TORCH[format]))
    return Job(
        contract=f"cast/{format}",
        label=f"from {dtype}",
        arguments=lambda: (bench.gaussian(dtype=getattr(torch, dtype)),),
        peers=[peer] * (format in _IN_TORCH),
    )


def _codes(bench: Workbench, format: str) -> Arguments:
    return (device.cast(bench.gaussian(), format),)


def _widened(format: str, dtype: torch.dtype, codes: torch.Tensor) -> Callable[[], object]:
    return partial(codes.view(_IN_TORCH[format]).to, dtype)
