"""`bitparity run` and `bitparity check`: pytest and xdist run the suite, behind a progress bar."""

import contextlib
import io
import os
import sys
from collections.abc import Sequence
from itertools import chain, islice
from typing import Any

import pytest
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TimeElapsedColumn
from xdist.scheduler import WorkStealingScheduling

from bitparity.conformance.adapters.selection import selected_kernels
from bitparity.conformance.calling.caller import require_setup
from bitparity.conformance.cli import forking, launching
from bitparity.conformance.cli.arguments import SuiteOptions
from bitparity.conformance.cli.supervisor import INTERRUPTED, Descendants
from bitparity.conformance.core.kernel import Kernel
from bitparity.conformance.engine.checks.table import checks_for
from bitparity.conformance.engine.environment import machine_of
from bitparity.conformance.plugin.options import require_every_word
from bitparity.conformance.plugin.recorder import Recorder
from bitparity.reference.base.counting import counted
from bitparity.reference.base.errors import InputError, SetupError
from bitparity.reports.views.terminal import render_terminal
from bitparity.reports.views.text import printable

_MOST_IN_ONE_SEAT = 3
_SLOW_OPERATIONS = ("attention/", "gemm/", "moe/", "stats/")
_NO_LAST_WORDS = "Not properly terminated"


class Scheduler(WorkStealingScheduling):  # type: ignore[misc]
    _has_dealt = False

    def check_schedule(self) -> None:
        if self.pending and not self._has_dealt:
            self.pending[:] = _slowest_first(self.collection, len(self.nodes))
            self._has_dealt = True
        # It may ask a worker that has just died for work. The news of that death brings it back.
        with contextlib.suppress(OSError):
            super().check_schedule()


def _slowest_first(ids: Sequence[str], workers: int) -> list[int]:
    """An order of the checks in which each worker's share starts with some of the slow kernels.

    Then no long check is left for the end. The others stay beside their neighbours, with which they
    share inputs and builds.
    """
    slow: dict[str, list[int]] = {}
    others: list[int] = []
    for place, id in enumerate(ids):
        kernel = id.rpartition("::")[2].rpartition(":")[0]
        is_slow = kernel.startswith(_SLOW_OPERATIONS)
        (slow.setdefault(kernel, []) if is_slow else others).append(place)
    order: list[int] = []
    rest = iter(others)
    for worker in range(workers):
        end = len(order) + (len(ids) - len(order)) // (workers - worker)
        order += chain.from_iterable(list(slow.values())[worker::workers])
        order += islice(rest, max(end - len(order), 0))
    return order


class _Monitor:
    """A pytest plugin that moves the progress bar, and notes whatever leaves a run incomplete.

    xdist would replace for ever, and in silence, a worker that dies outside any check. A worker is
    known by its seat, which is the spec that its replacements share. Whether one of those has
    started cannot be told: xdist hands it checks before it has collected, and near the end of a run
    does not announce that it has.
    """

    def __init__(self, progress: Progress) -> None:
        self.progress, self.task = progress, progress.add_task("starting", total=None)
        self.recorder: Recorder | None = None
        self.interrupted = False
        self._failed = 0
        self._errors: list[str] = []
        self._descendants = Descendants()
        self._started: set[int] = set()
        # The workers whose deaths no check accounts for.
        self._dead: list[Any] = []

    def problems(self) -> str:
        deaths = (
            f"the worker {_name(node)} died outside any check: while it imported the kernels, or "
            f"of what an earlier check left behind. If memory is short, lower -n."
            for node in self._dead
        )
        return "\n".join(dict.fromkeys([*deaths, *self._errors]))

    def pytest_plugin_registered(self, plugin: object) -> None:
        if isinstance(plugin, Recorder):
            self.recorder = plugin

    def pytest_xdist_make_scheduler(self, config: pytest.Config, log: object) -> Scheduler:
        return Scheduler(config, log)

    def pytest_xdist_node_collection_finished(self, node: Any, ids: Sequence[str]) -> None:
        self._started.add(_seat(node))
        self._show(total=len(ids))

    def _show(self, **changes: Any) -> None:
        description = f"{self._failed} failed" if self._failed else "checking"
        self.progress.update(self.task, description=description, **changes)

    def pytest_collectreport(self, report: pytest.CollectReport) -> None:
        if report.failed:
            raise SetupError(f"a worker cannot collect the checks: {report.longreprtext}")

    def pytest_testnodedown(self, node: Any, error: object) -> None:
        if not error:
            return
        if _seat(node) not in self._started:
            why = _last_line(error).replace(_NO_LAST_WORDS, "it exited, crashed or hung")
            raise SetupError(
                f"the worker {_name(node)} did not start ({why}); see that its Python can import "
                f"bitparity and the kernels."
            )
        if sum(_seat(each) == _seat(node) for each in self._dead) == _MOST_IN_ONE_SEAT:
            raise SetupError("the run stops here, since workers keep dying.")
        self._dead.append(node)

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if hasattr(report, "parity"):
            self._failed += report.failed
            self._show(advance=1)
            self._dead = [node for node in self._dead if node is not report.node]
        elif report.failed:
            check = report.nodeid.rpartition("::")[2]
            why = "its worker died." if str(report.when) == "???" else report.longreprtext
            self._errors.append(f"{check} has no result: {why}")

    def pytest_internalerror(self, excinfo: pytest.ExceptionInfo[BaseException]) -> None:
        error, why = excinfo.value, f"{excinfo.typename}: {_last_line(excinfo.value)}"
        unnamed = f"a worker failed, or cannot be reached ({why})."
        self._errors.append(str(error) if isinstance(error, SetupError) else unnamed)

    def pytest_keyboard_interrupt(self) -> None:
        self.interrupted = True

    # A wrapper comes before the recorder.
    @pytest.hookimpl(wrapper=True, specname="pytest_sessionfinish")
    def pytest_mark_incomplete(self, session: pytest.Session) -> Any:
        if self._dead:
            session.shouldfail = "a worker died outside any check"
        try:
            return (yield)
        except OSError:
            # The report is written. A proxy may be gone before xdist has hung up on its workers.
            if not session.config.getoption("px"):
                raise
            return []

    # After the recorder, and before xdist, which gives each busy worker seconds to finish.
    @pytest.hookimpl(tryfirst=True)
    def pytest_sessionfinish(self, exitstatus: int) -> None:
        if exitstatus in (pytest.ExitCode.INTERRUPTED, pytest.ExitCode.INTERNAL_ERROR):
            self._descendants.stop()


def _last_line(error: object) -> str:
    return str(error).strip().rpartition("\n")[2]


def _seat(node: Any) -> int:
    return id(node.gateway.spec)


def _name(node: Any) -> str:
    return str(node.gateway.spec.ssh or node.gateway.spec.socket or node.gateway.id)


def run_suite(options: SuiteOptions) -> int:
    arguments = launching.pytest_arguments(options)
    columns = "{task.description}", BarColumn(), MofNCompleteColumn(), TimeElapsedColumn()
    stdout, stderr = io.StringIO(), io.StringIO()
    # pytest redirects the process's own stderr, so the bar draws on a copy of it.
    with (
        _workers(options) as worker_arguments,
        os.fdopen(os.dup(2), "w") as terminal,
        Progress(
            *columns, console=Console(file=terminal), redirect_stdout=False, redirect_stderr=False
        ) as progress,
        contextlib.redirect_stdout(stdout),
        contextlib.redirect_stderr(stderr),
    ):
        monitor = _Monitor(progress)
        status = pytest.main([*arguments, *worker_arguments], plugins=[monitor])
        record = monitor.recorder.record if monitor.recorder else None
        progress.update(monitor.task, visible=bool(record and record.results))
    if monitor.recorder and monitor.recorder.problem:
        raise SetupError(monitor.recorder.problem)
    if record is None and monitor.interrupted:
        return INTERRUPTED
    problems = monitor.problems()
    if record is None or not (record.results or monitor.interrupted):
        nothing = "the workers found no check to run; see -k and --shard." if record else ""
        said = stderr.getvalue().strip().removeprefix("ERROR: ")
        raise InputError(problems or said or nothing or stdout.getvalue())
    if not record.complete and not monitor.interrupted:
        print(printable(problems or stdout.getvalue()), file=sys.stderr)
    print(render_terminal(record, options.out))
    if monitor.interrupted:
        return INTERRUPTED
    return 0 if record.passed and status == pytest.ExitCode.OK else 1


def _workers(options: SuiteOptions) -> contextlib.AbstractContextManager[list[str]]:
    """The arguments that start the workers, once all that can be is checked here."""
    if options.gateways or options.proxies:
        # This machine may have neither the GPU nor the kernels' libraries.
        return launching.remote_workers(options)
    forking.start_server()
    # The kernels' file may change the folder, from which the workers and the report are found.
    with contextlib.chdir("."):
        kernels = selected_kernels(options)
    _require_one_runnable(kernels)
    selected, shard = _count_matches(options.expression, kernels), options.shard_numbers()
    if shard and shard[1] > selected:
        raise InputError(
            f"shard is {options.shard!r}, but only {counted(selected, 'check is', 'checks are')} "
            "selected."
        )
    return launching.local_workers(options, kernels)


def _require_one_runnable(kernels: Sequence[Kernel]) -> None:
    """A kernel that cannot run here is skipped, but if none can, the set-up is wrong."""
    problems = []
    for kernel in kernels:
        try:
            require_setup(kernel)
            machine_of(kernel)
            return
        except SetupError as error:
            problems.append(error)
    raise problems[0]


def _count_matches(pattern: str, kernels: Sequence[Kernel]) -> int:
    ids = [f"{kernel.id}:{check}" for kernel in kernels for check in checks_for(kernel.contract)]
    if not pattern or pattern in ids:
        return 1 if pattern else len(ids)
    from _pytest.mark.expression import Expression

    try:
        expression = Expression.compile(pattern)
    except Exception as error:
        raise InputError(
            f"-k is {pattern!r}, which is no id and no pytest expression ({error})."
        ) from None
    require_every_word(pattern, ids)
    if count := sum(expression.evaluate(_found_in(each.lower())) for each in ids):
        return count
    raise InputError(f"-k selects nothing: no check fits all of {pattern!r}.")


def _found_in(text: str) -> Any:
    return lambda word, **keywords: word.lower() in text
