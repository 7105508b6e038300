"""One job: checked first, and timed only if it passes."""

import math
import statistics
import timeit
from collections.abc import Iterable, Sequence
from functools import partial
from itertools import cycle, islice

import pydantic
import torch

from bitparity.conformance.calling.caller import Tensors, outputs_of
from bitparity.conformance.calling.frameworks import any_tensor, array_from
from bitparity.conformance.calling.streams import captured
from bitparity.conformance.core.kernel import Kernel
from bitparity.conformance.core.plan import Case
from bitparity.conformance.core.settings import Settings
from bitparity.conformance.engine.run import blank_result, judge_recorded, run_check
from bitparity.conformance.tools.bench.calls import call_of, cloned, logical_inputs
from bitparity.conformance.tools.bench.job import Arguments, Call, Job, Workbench
from bitparity.conformance.tools.bench.twins import Libraries, Twin, added_by_adapter
from bitparity.reports.model.record import Result
from bitparity.reports.views.text import describe

_GPU_ROUNDS, _HOST_ROUNDS = 15, 3
_LONG_CALLS, _SHORT_CALLS, _SHORT_BYTES = 10, 100, 1 << 25
_CACHES_BETWEEN_READS = 4


class Timing(pydantic.BaseModel):
    """`error` is the norm of the result's distance from the exact one, over that one's norm."""

    name: str
    milliseconds: float
    error: float | None = None
    share_equal_to_kernel: float | None = None


class Measurement(pydantic.BaseModel):
    """`peers` has the fastest first. A kernel that is skipped, or fails, has no timing."""

    job: str
    kernel: Timing | None = None
    failure: str = ""
    skipped: str = ""
    checked_elements: int = 0
    bytes_moved: int = 0
    operations: int = 0
    peers: list[Timing] = []
    peers_left_out: dict[str, str] = {}


def copy_bytes_per_second(bench: Workbench) -> float:
    """Bytes read plus bytes written."""
    x = bench.gaussian()
    pairs = ((torch.empty_like(x), x.clone()) for _ in range(_copies((x,), x.device)))
    calls = [partial(to.copy_, source) for to, source in pairs]
    (taken,) = _milliseconds([calls], _calls_per_round((x,)), x.device)
    return 2e3 * x.nbytes / taken


def measure(
    name: str, job: Job, kernel: Kernel, libraries: Libraries | None
) -> tuple[Measurement, Tensors]:
    """Also gives the compared rows of each contender's result, if the job has an exact one.

    Without `libraries`, no peer is timed.
    """
    if kernel.unavailable:
        return Measurement(job=name, skipped=kernel.unavailable), {}
    torch.manual_seed(0)
    device, arguments = torch.device(kernel.device), job.arguments()
    result = _check(name, job, kernel, arguments)
    if result.status != "pass":
        return Measurement(job=name, failure=describe(result)), {}

    copies = [arguments, *(cloned(arguments) for _ in range(1, _copies(arguments, device)))]
    contenders = {kernel.name: [call_of(kernel, *each) for each in copies]}
    outputs = outputs_of(kernel, contenders[kernel.name][0](), arguments)
    found = Measurement(
        job=name,
        checked_elements=result.elements,
        bytes_moved=job.bytes_moved or _bytes_of((*arguments, *outputs.values())),
        operations=job.operations,
    )
    peers = dict(job.peers) if libraries else {}
    for twin in libraries.twins_of(kernel, arguments) if libraries else ():
        peers.setdefault(twin.name, twin)
    peers.pop(kernel.name, None)
    for peer, prepare in peers.items():
        try:
            calls = [prepare(*each) for each in copies]
            calls[0]()
            if isinstance(prepare, Twin) and (added := added_by_adapter(calls[0])):
                peer += f", with its adapter's {' and '.join(added)}"
            contenders[peer] = calls
        except Exception as error:
            found.peers_left_out[peer] = _summary(error)
    times = _milliseconds(list(contenders.values()), _calls_per_round(arguments), device)
    timings = [Timing(name=n, milliseconds=t) for n, t in zip(contenders, times, strict=True)]
    found.kernel, found.peers = timings[0], sorted(timings[1:], key=lambda t: t.milliseconds)
    if job.exact is None:
        return found, {}
    return found, _compare_results(job.exact(*arguments), contenders, timings)


def _check(name: str, job: Job, kernel: Kernel, arguments: Arguments) -> Result:
    case = Case(name, logical_inputs(kernel, job.checked(arguments)))
    # On the part alone first, since the engine can then explain a failure or an exception.
    result = run_check(kernel, "values", Settings(), procedure=lambda e: e.run(case)).result
    if result.failure:
        result.failure.saved_as = None
    if result.status != "pass" or job.checked_output is None:
        return result
    try:
        outputs = outputs_of(kernel, call_of(kernel, *arguments)(), arguments)
        parts = {name: array_from(job.checked_output(each)) for name, each in outputs.items()}
    except torch.OutOfMemoryError:
        raise
    except Exception as error:
        return blank_result(kernel, "values", "error", f"At full size it raises {_summary(error)}")
    return judge_recorded(kernel, case, parts)


def _summary(error: Exception) -> str:
    return f"{type(error).__name__}: {error}".strip().partition("\n")[0]


def _compare_results(
    exact: torch.Tensor, contenders: dict[str, list[Call]], timings: list[Timing]
) -> Tensors:
    results = {}
    ours = _only_output(contenders[timings[0].name][0]).clone()
    for timing in timings:
        result = _only_output(contenders[timing.name][0])
        results[timing.name] = compared = result[-len(exact) :].clone()
        timing.error = float((compared.double() - exact).norm() / exact.norm())
        timing.share_equal_to_kernel = int((result == ours).sum()) / ours.numel()
    return results


def _only_output(call: Call) -> torch.Tensor:
    returned = call()
    return any_tensor(next(iter(returned.values())) if isinstance(returned, dict) else returned)


def _bytes_of(arguments: Iterable[object]) -> int:
    return sum(a.nbytes for a in arguments if isinstance(a, torch.Tensor))


def _calls_per_round(arguments: Arguments) -> int:
    """More for a short kernel, so that starting a round is a small part of its time."""
    return _SHORT_CALLS if _bytes_of(arguments) < _SHORT_BYTES else _LONG_CALLS


def _copies(arguments: Arguments, device: torch.device) -> int:
    """How many copies of an input to take in turn, so that no call finds its own in L2."""
    if device.type != "cuda":
        return 1
    cache_bytes: int = torch.cuda.get_device_properties(device).L2_cache_size
    wanted = math.ceil(_CACHES_BETWEEN_READS * cache_bytes / max(_bytes_of(arguments), 1))
    return min(wanted, _calls_per_round(arguments))


def _milliseconds(
    contenders: Sequence[Sequence[Call]], count: int, device: torch.device
) -> list[float]:
    """The median time of a call of each contender, which has one call for each copy of its input.

    On a GPU that is the better of plain calls and a replayed graph: a graph leaves out Python's
    launch cost, but it slows a device copy down. The contenders take turns, so that all of them
    meet the same clocks.
    """
    if device.type != "cuda":
        rounds = (timeit.repeat(calls[0], repeat=_HOST_ROUNDS, number=1) for calls in contenders)
        return [1e3 * statistics.median(seconds) for seconds in rounds]
    ways = [_ways_to_run(partial(_one_round, calls, count), device) for calls in contenders]
    times: dict[Call, list[float]] = {way: [] for own in ways for way in own}
    for _ in range(_GPU_ROUNDS):
        for way, taken in times.items():
            taken.append(_between_events(way) / count)
    return [min(statistics.median(times[way]) for way in own) for own in ways]


def _one_round(calls: Sequence[Call], count: int) -> None:
    for call in islice(cycle(calls), count):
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
