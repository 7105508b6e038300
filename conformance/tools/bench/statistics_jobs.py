"""The statistics kernel, beside the same reductions under torch.compile."""

from collections.abc import Iterator
from functools import partial

import torch

from bitparity.conformance.tools.bench.job import Job, Peer, Workbench, compiled


def jobs(bench: Workbench) -> Iterator[Job]:
    job = partial(Job, contract="stats/tensor")
    yield job(
        arguments=lambda: (bench.gaussian(),), peers=[Peer("torch.compile", compiled(_in_torch))]
    )
    # Zeros take the kernel's longer path.
    yield job(label="half zeros", arguments=lambda: (bench.gaussian().relu_(),))
    job = partial(job, options={"format": "e4m3fn"})
    yield job(arguments=lambda: (bench.gaussian(), bench.scalar(73)))
    yield job(label="half zeros", arguments=lambda: (bench.gaussian().relu_(), bench.scalar(73)))


def _in_torch(x: torch.Tensor) -> object:
    x = x.float()
    amax, least = x.abs().max(), torch.where(x == 0, torch.inf, x.abs()).min()
    norms = x.abs().sum(), x.square().sum().sqrt()
    return x.min(), x.max(), x.mean(), x.std(), *norms, amax, (amax / least).log2()
