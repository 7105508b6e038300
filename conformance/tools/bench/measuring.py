"""One job: checked first, and timed only if it passes."""

from collections.abc import Iterable
from functools import partial

import pydantic
import torch

from bitparity.conformance.calling.caller import Tensors, outputs_of
from bitparity.conformance.calling.frameworks import any_tensor, array_from
from bitparity.conformance.core.kernel import Kernel
from bitparity.conformance.core.plan import Case
from bitparity.conformance.core.settings import Settings
from bitparity.conformance.engine.run import blank_result, judge_recorded, run_check
from bitparity.conformance.tools.bench.calls import call_of, cloned, logical_inputs
from bitparity.conformance.tools.bench.job import Arguments, Call, Job, Workbench
from bitparity.conformance.tools.bench.timing import Clock
from bitparity.conformance.tools.bench.twins import Libraries
from bitparity.reports.model.record import Result
from bitparity.reports.views.text import describe

# One slow reading of the copy would flatter every kernel of the run.
_COPY_TIMINGS = 5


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
    clock = Clock(x.device, x.nbytes)
    pairs = ((torch.empty_like(x), x.clone()) for _ in range(clock.copies))
    calls = [partial(to.copy_, source) for to, source in pairs]
    # A graph slows a large copy down, as Python does a small one.
    rounds = [clock.plain_round(calls), clock.round_of(calls)]
    taken = min(min(clock.milliseconds(rounds)) for _ in range(_COPY_TIMINGS))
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
    arguments = job.arguments()
    result = _check(name, job, kernel, arguments)
    if result.status != "pass":
        return Measurement(job=name, failure=describe(result)), {}

    clock = Clock(torch.device(kernel.device), _bytes_of(arguments))
    copies = [arguments, *(cloned(arguments) for _ in range(1, clock.copies))]
    contenders = {kernel.name: [call_of(kernel, *each) for each in copies]}
    outputs = outputs_of(kernel, contenders[kernel.name][0](), arguments)
    found = Measurement(
        job=name,
        checked_elements=result.elements,
        bytes_moved=job.bytes_moved or _bytes_of((*arguments, *outputs.values())),
        operations=job.operations,
    )
    rounds = [clock.round_of(contenders[kernel.name])]
    peers = dict(job.peers) if libraries and not libraries.chosen else {}
    for twin in libraries.twins_of(kernel, arguments) if libraries else ():
        peers.setdefault(twin.name, twin)
    peers.pop(kernel.name, None)
    for peer, prepare in peers.items():
        try:
            calls = [prepare(*each) for each in copies]
            calls[0]()
            rounds.append(clock.round_of(calls))
            contenders[peer] = calls
        except Exception as error:
            found.peers_left_out[peer] = _summary(error)
    times = clock.milliseconds(rounds)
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
