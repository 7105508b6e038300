"""The clock: rounds of calls, replayed from a graph and timed between device events."""

import math
import statistics
import timeit
import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import cycle, islice, pairwise

import torch

from bitparity.conformance.calling.streams import captured
from bitparity.conformance.tools.bench.job import Call

_GPU_ROUNDS, _HOST_ROUNDS = 9, 3
_BYTES_IN_A_ROUND, _FEWEST_CALLS, _MOST_CALLS = 1 << 30, 4, 64
_CACHES_BETWEEN_READS = 4


@dataclass(frozen=True)
class Clock:
    """For calls whose inputs take up `input_bytes`."""

    device: torch.device
    input_bytes: int

    @property
    def calls_in_a_round(self) -> int:
        """More for a short kernel, so that starting a round is a small part of its time."""
        if self.device.type != "cuda":
            return 1
        return min(max(_BYTES_IN_A_ROUND // max(self.input_bytes, 1), _FEWEST_CALLS), _MOST_CALLS)

    @property
    def copies(self) -> int:
        """How many copies of the inputs to take in turn, so that no call finds its own in L2."""
        if self.device.type != "cuda":
            return 1
        cache_bytes: int = torch.cuda.get_device_properties(self.device).L2_cache_size
        wanted = math.ceil(_CACHES_BETWEEN_READS * cache_bytes / max(self.input_bytes, 1))
        return min(wanted, self.calls_in_a_round)

    def plain_round(self, calls: Sequence[Call]) -> Call:
        """`calls` has one for each copy of the inputs."""
        in_turn = list(islice(cycle(calls), self.calls_in_a_round))

        def one_round() -> None:
            for call in in_turn:
                call()

        return one_round

    def round_of(self, calls: Sequence[Call]) -> Call:
        """The same without Python's launch cost, if a graph can hold the calls."""
        plain = self.plain_round(calls)
        if self.device.type != "cuda":
            return plain
        torch.cuda.synchronize(self.device)
        try:
            with warnings.catch_warnings():
                warnings.filterwarnings("error", ".*Graph is empty")
                graph, _ = captured(plain, self.device)
        except (RuntimeError, UserWarning):
            # They wait for the GPU, or launch on a stream of their own.
            return plain
        return graph.replay

    def milliseconds(self, rounds: Sequence[Call]) -> list[float]:
        """The median time of one call of each. They take turns, so all meet the same clocks."""
        if self.device.type != "cuda":
            seconds = (timeit.repeat(each, repeat=_HOST_ROUNDS, number=1) for each in rounds)
            return [1e3 * statistics.median(each) for each in seconds]
        # The first turn warms up. Nothing waits until the end, so the GPU is never left idle.
        events = []
        for one_round in [*rounds] * (1 + _GPU_ROUNDS):
            one_round()
            events.append(torch.cuda.current_stream(self.device).record_event(_timed_event()))
        events[-1].synchronize()
        taken = [start.elapsed_time(end) for start, end in pairwise(events[len(rounds) - 1 :])]
        medians = (statistics.median(taken[own :: len(rounds)]) for own in range(len(rounds)))
        return [median / self.calls_in_a_round for median in medians]


def _timed_event() -> torch.cuda.Event:
    return torch.cuda.Event(enable_timing=True)  # type: ignore[no-untyped-call]
