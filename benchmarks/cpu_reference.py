"""The reference against its peers on one CPU thread: python benchmarks/cpu_reference.py

Times are process CPU time, the best of several runs. It exits with 1 if a target is missed.
"""

import sys
import time
import tracemalloc
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import ml_dtypes
import numpy as np
import recording
import torch
from torchao.prototype.mx_formats.mx_tensor import to_mx
from torchao.prototype.mx_formats.nvfp4_tensor import nvfp4_quantize

from bitparity import reference as ref
from bitparity.reference.base.arrays import Array

SMALL, LARGE, COLUMNS = 1 << 22, 1 << 26, 2048
MOST_OF_LINEAR, MOST_EXTRA_MEMORY = 1.3, 1.0


@dataclass(frozen=True)
class Job:
    name: str
    ours: Callable[[Array], object]
    peer_name: str
    peer: Callable[[Array], object]
    least_speedup: float


def _cast(format: str, dtype: type) -> Job:
    return Job(
        f"Cast to `{format}`",
        partial(ref.encode, format=format),
        "ml_dtypes",
        lambda x: x.astype(dtype),
        2.5,
    )


def _quantizer(recipe: str, peer: Callable[[torch.Tensor], object]) -> Job:
    """torchao packs its codes two to a byte, while `quantize` leaves that to `pack`."""
    ours = partial(ref.quantize, recipe=recipe)
    return Job(f"`{recipe}`", ours, "torchao", lambda x: peer(torch.from_numpy(x)), 4.0)


JOBS = [
    _cast("e4m3fn", ml_dtypes.float8_e4m3fn),
    _cast("e5m2", ml_dtypes.float8_e5m2),
    _cast("e2m1", ml_dtypes.float4_e2m1fn),
    _quantizer("mxfp4.floor", lambda x: to_mx(x, torch.float4_e2m1fn_x2, 32)),
    _quantizer("nvfp4.torchao", lambda x: nvfp4_quantize(x, 16)),
]


def best_seconds(runs: int, *calls: Callable[[], object]) -> list[float]:
    """The calls take turns, so that a slow spell of the machine reaches them all."""
    best = [float("inf")] * len(calls)
    for _ in range(runs):
        for place, call in enumerate(calls):
            start = time.process_time()
            call()
            best[place] = min(best[place], time.process_time() - start)
    return best


def peak_bytes(call: Callable[[], object]) -> int:
    """The most that the call holds at once, its result included."""
    tracemalloc.start()
    call()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return peak


def main() -> int:
    torch.set_num_threads(1)
    large = np.random.default_rng(0).standard_normal((LARGE // COLUMNS, COLUMNS), np.float32)
    small = large[: SMALL // COLUMNS]
    rows: recording.Rows = {}
    missed = []
    for job in JOBS:
        ours, peer = best_seconds(7, partial(job.ours, small), partial(job.peer, small))
        (at_large,) = best_seconds(3, partial(job.ours, large))
        of_linear = at_large / (ours * LARGE / SMALL)
        memory = peak_bytes(partial(job.ours, large)) / large.nbytes
        rows[job.name] = {
            "Time at 2^22 elements": f"{1e3 * ours:.1f} ms",
            "Against its peer": f"{peer / ours:.1f}x {job.peer_name}",
            "Time at 2^26, against linear": f"{of_linear:.2f}x",
            "Extra memory, against the input": f"{memory:.2f}x",
        }
        print(job.name, rows[job.name])
        if (
            peer / ours < job.least_speedup
            or of_linear > MOST_OF_LINEAR
            or memory > MOST_EXTRA_MEMORY
        ):
            missed.append(job.name)
    recording.save("cpu-reference", rows)
    print(f"Missed a target: {', '.join(missed)}" if missed else "Every target is met.")
    return 1 if missed else 0


if __name__ == "__main__":
    sys.exit(main())
