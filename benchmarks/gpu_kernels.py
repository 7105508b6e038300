"""The in-tree quantisers beside a device copy and their compiled torch peers, on one GPU.

    python benchmarks/gpu_kernels.py [--size 16384] [--no-peers]

Speed is bytes read plus bytes written over the median time, as a share of the copy's.
"""

import argparse
import statistics
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch

from bitparity import device
from bitparity.conformance import assert_matches

_ROUNDS, _CALLS_PER_ROUND = 15, 10
_CHECKED_ROWS = 256
_SWIZZLED = {"scale_layout": "scale_128x4"}


@dataclass(frozen=True)
class Job:
    contract: str
    options: dict[str, Any]
    arguments: tuple[torch.Tensor, ...]
    ours: Callable[..., tuple[torch.Tensor, ...]]
    peer: Callable[..., object] | None


def milliseconds(call: Callable[[], object]) -> float:
    """The better of plain calls and a replayed graph.

    A graph leaves out Python's launch cost, but it slows a device copy down.
    """

    def one_round() -> None:
        for _ in range(_CALLS_PER_ROUND):
            call()

    one_round()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        one_round()
    return min(_median_time(one_round), _median_time(graph.replay))


def _median_time(one_round: Callable[[], None]) -> float:
    times = []
    for _ in range(_ROUNDS):
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))  # type: ignore[no-untyped-call]
        start.record()
        one_round()
        end.record()
        end.synchronize()
        times.append(start.elapsed_time(end) / _CALLS_PER_ROUND)
    return float(statistics.median(times))


def torch_cast_with_amax(x: torch.Tensor, scale: torch.Tensor, amax: torch.Tensor) -> object:
    codes = (x.float() * scale).clamp(-448, 448).to(torch.float8_e4m3fn)
    return codes, torch.maximum(amax, x.abs().max().float()), 1 / scale


def torchao_peer(recipe: str) -> Callable[..., object] | None:
    from torchao.prototype.mx_formats.config import ScaleCalculationMode
    from torchao.prototype.mx_formats.mx_tensor import to_mx
    from torchao.prototype.mx_formats.nvfp4_tensor import nvfp4_quantize

    family, _, rule = recipe.partition(".")
    if recipe == "nvfp4.torchao":
        return lambda x, scale: nvfp4_quantize(x, 16, scale)
    if rule not in ("floor", "rceil"):
        return None
    dtype = torch.float4_e2m1fn_x2 if family == "mxfp4" else torch.float8_e4m3fn
    return lambda x: to_mx(x, dtype, 32, ScaleCalculationMode[rule.upper()])


def quantize_job(x: torch.Tensor, recipe: str, options: dict[str, Any], with_peer: bool) -> Job:
    def ours(x: torch.Tensor, *scale: torch.Tensor) -> tuple[torch.Tensor, ...]:
        return device.quantize(x, recipe, *scale, **options)

    arguments = (x, device.tensor_scale(x, recipe)) if recipe.startswith("nvfp4") else (x,)
    peer = torchao_peer(recipe) if with_peer and not options else None
    return Job(f"quantize/{recipe}", options, arguments, ours, peer)


def jobs(x: torch.Tensor, with_peers: bool) -> Iterator[Job]:
    scalars = torch.tensor(73.0, device=x.device), torch.tensor(0.0, device=x.device)
    yield Job(
        "fused/cast",
        {},
        (x, *scalars),
        device.scaled_cast,
        torch_cast_with_amax if with_peers else None,
    )
    for recipe in ("mxfp8_e4m3.floor", "mxfp4.floor", "nvfp4.torchao", "nvfp4.te", "nvfp4.trtllm"):
        for options in ({}, _SWIZZLED):
            yield quantize_job(x, recipe, options, with_peers)


def check_output(job: Job) -> None:
    arguments = (job.arguments[0][-_CHECKED_ROWS:], *job.arguments[1:])
    assert_matches(job.contract, inputs=arguments, outputs=job.ours(*arguments), **job.options)


def measure(job: Job, copy_speed: float) -> str:
    check_output(job)
    moved = sum(tensor.nbytes for tensor in (*job.arguments, *job.ours(*job.arguments)))
    ours = milliseconds(lambda: job.ours(*job.arguments))
    line = (
        f"{job.contract:27} {' '.join(job.options.values()):12} {ours:7.3f} ms "
        f"{moved / ours / copy_speed:7.1%}"
    )
    if job.peer is None:
        return line
    compiled = torch.compile(job.peer, fullgraph=True, dynamic=False)
    return f"{line} {milliseconds(lambda: compiled(*job.arguments)) / ours:6.2f}x its compiled peer"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--size", type=int, default=16384, help="rows and columns, a multiple of 256"
    )
    parser.add_argument(
        "--no-peers", action="store_true", help="leave out torch.compile and torchao"
    )
    options = parser.parse_args()
    if not torch.cuda.is_available():
        parser.error("this benchmark needs a GPU")
    torch.manual_seed(0)
    x = torch.randn(options.size, options.size, dtype=torch.bfloat16, device="cuda")
    copy = torch.empty_like(x)
    copy_speed = 2 * x.nbytes / milliseconds(lambda: copy.copy_(x))
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}, bfloat16 {list(x.shape)}")
    print(f"device copy: {copy_speed / 1e6:.0f} GB/s")
    for job in jobs(x, not options.no_peers):
        print(measure(job, copy_speed), flush=True)


if __name__ == "__main__":
    main()
