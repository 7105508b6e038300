"""Timing calls against each other."""

import math
import statistics
import time
from collections.abc import Callable, Sequence
from functools import partial
from itertools import cycle, islice

import torch

from bitparity.conformance.calling.streams import captured

Call = Callable[[], object]

_GPU_ROUNDS, _HOST_ROUNDS = 15, 3
_GPU_CALLS_PER_ROUND = 10
_CACHES_BETWEEN_READS = 4


def copies_to_miss_the_cache(input_bytes: int, device: torch.device) -> int:
    """How many copies of an input to take in turn, so that no call finds its own in L2."""
    if device.type != "cuda":
        return 1
    cache_bytes: int = torch.cuda.get_device_properties(device).L2_cache_size
    wanted = math.ceil(_CACHES_BETWEEN_READS * cache_bytes / max(input_bytes, 1))
    return min(wanted, _GPU_CALLS_PER_ROUND)


def milliseconds(contenders: Sequence[Sequence[Call]], device: torch.device) -> list[float]:
    """The median time of a call of each contender, which has one call for each copy of its input.

    On a GPU that is the better of plain calls and a replayed graph: a graph leaves out Python's
    launch cost, but it slows a device copy down. The contenders take turns, so that all of them
    meet the same clocks.
    """
    if device.type != "cuda":
        return [
            statistics.median(_on_the_host(calls[0]) for _ in range(_HOST_ROUNDS))
            for calls in contenders
        ]
    ways = [_ways_to_run(partial(_one_round, calls), device) for calls in contenders]
    times: dict[Call, list[float]] = {way: [] for own in ways for way in own}
    for _ in range(_GPU_ROUNDS):
        for way, taken in times.items():
            taken.append(_between_events(way) / _GPU_CALLS_PER_ROUND)
    return [min(statistics.median(times[way]) for way in own) for own in ways]


def _one_round(calls: Sequence[Call]) -> None:
    for call in islice(cycle(calls), _GPU_CALLS_PER_ROUND):
        call()


def _ways_to_run(one_round: Call, device: torch.device) -> list[Call]:
    one_round()
    torch.cuda.synchronize(device)
    try:
        graph, _ = captured(one_round, device)
    except RuntimeError:
        # It waits for the GPU, which a graph cannot do.
        return [one_round]
    return [one_round, graph.replay]


def _between_events(call: Call) -> float:
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))  # type: ignore[no-untyped-call]
    start.record()
    call()
    end.record()
    end.synchronize()
    return float(start.elapsed_time(end))


def _on_the_host(call: Call) -> float:
    started = time.perf_counter()
    call()
    return 1e3 * (time.perf_counter() - started)
