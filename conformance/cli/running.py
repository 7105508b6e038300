"""`bitparity run` and `bitparity check`: pytest and xdist run the suite, behind a progress bar."""

import contextlib
import io
import os
import sys
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import pytest
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TimeElapsedColumn
from xdist.scheduler import WorkStealingScheduling

from bitparity.conformance.calling.caller import require_setup
from bitparity.conformance.cli import launching
from bitparity.conformance.cli.arguments import SuiteOptions
from bitparity.conformance.cli.supervisor import INTERRUPTED, Descendants
from bitparity.conformance.core.kernel import Kernel
from bitparity.conformance.engine.checks.table import checks_for
from bitparity.conformance.engine.environment import machine_of
from bitparity.conformance.plugin.options import require_every_word, selection_of
from bitparity.conformance.plugin.recorder import Recorder
from bitparity.reference.base.errors import InputError, SetupError
from bitparity.reports.views.summary import render_terminal
from bitparity.reports.views.text import printable

_MOST_IN_ONE_SEAT = 3
_NO_LAST_WORDS = "Not properly terminated"


class Scheduler(WorkStealingScheduling):  # type: ignore[misc]
    def check_schedule(self) -> None:
        # It may ask a worker that has just died for work. The news of that death brings it back.
        with contextlib.suppress(OSError):
            super().check_schedule()


class _WorkerDeaths:
    """A pytest plugin for workers that die outside any check, which xdist replaces in silence.

    A worker is known by its seat, which is the spec that its replacements share. Whether one of
    those has started cannot be told: xdist hands it checks before it has collected, and near the
    end of a run does not announce that it has.
    """

    def __init__(self) -> None:
        self._started: set[int] = set()
        self._unexplained: dict[int, list[Any]] = defaultdict(list)

    @property
    def problems(self) -> list[str]:
        return [
            f"the worker {_name(node)} died outside any check: while it imported the kernels, or "
            f"of what an earlier check left behind. If memory is short, lower -n."
            for nodes in self._unexplained.values()
            for node in nodes
        ]

    def pytest_xdist_make_scheduler(self, config: pytest.Config, log: object) -> Scheduler:
        return Scheduler(config, log)

    def pytest_xdist_node_collection_finished(self, node: Any) -> None:
        self._started.add(_seat(node))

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
        if len(self._unexplained[_seat(node)]) == _MOST_IN_ONE_SEAT:
            raise SetupError("the run stops here, since workers keep dying.")
        self._unexplained[_seat(node)].append(node)

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        nodes = self._unexplained[_seat(report.node)]
        if hasattr(report, "parity") and report.node in nodes:
            nodes.remove(report.node)

    @pytest.hookimpl(wrapper=True)
    def pytest_sessionfinish(self, session: pytest.Session) -> Any:
        if self.problems:
            session.shouldfail = "a worker died outside any check"
        return (yield)


def _last_line(error: object) -> str:
    return str(error).strip().rpartition("\n")[2]


def _seat(node: Any) -> int:
    return id(node.gateway.spec)


def _name(node: Any) -> str:
    return str(node.gateway.spec.ssh or node.gateway.spec.socket or node.gateway.id)


class _Display:
    """A pytest plugin that moves the progress bar and keeps what the summary needs."""

    def __init__(self, progress: Progress) -> None:
        self.progress = progress
        self.task = progress.add_task("starting", total=None)
        self.failed = 0
        self.problems: list[str] = []
        self.recorder: Recorder | None = None
        self.descendants = Descendants()
        self.interrupted = False

    def pytest_xdist_node_collection_finished(self, ids: Sequence[str]) -> None:
        self.progress.update(self.task, total=len(ids), description=self._description())

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if hasattr(report, "parity"):
            self.failed += report.failed
            self.progress.update(self.task, advance=1, description=self._description())
        elif report.failed:
            check = report.nodeid.rpartition("::")[2]
            why = "its worker died." if str(report.when) == "???" else report.longreprtext
            self.problems.append(f"{check} has no result: {why}")

    def pytest_internalerror(self, excinfo: pytest.ExceptionInfo[BaseException]) -> None:
        error = excinfo.value
        unnamed = (
            f"a worker failed, or cannot be reached ({excinfo.typename}: {_last_line(error)})."
        )
        self.problems.append(str(error) if isinstance(error, SetupError) else unnamed)

    def _description(self) -> str:
        return f"{self.failed} failed" if self.failed else "checking"

    def pytest_keyboard_interrupt(self) -> None:
        self.interrupted = True

    # After the recorder, and before xdist, which gives each busy worker seconds to finish.
    @pytest.hookimpl(tryfirst=True)
    def pytest_sessionfinish(self, exitstatus: int) -> None:
        if exitstatus in (pytest.ExitCode.INTERRUPTED, pytest.ExitCode.INTERNAL_ERROR):
            self.descendants.stop()

    def pytest_plugin_registered(self, plugin: object) -> None:
        if isinstance(plugin, Recorder):
            self.recorder = plugin


def run_suite(options: SuiteOptions) -> int:
    arguments = launching.pytest_arguments(options)
    columns = "{task.description}", BarColumn(), MofNCompleteColumn(), TimeElapsedColumn()
    chatter, complaints = io.StringIO(), io.StringIO()
    # pytest redirects the process's own stderr, so the bar draws on a copy of it.
    with (
        _workers(options) as worker_arguments,
        os.fdopen(os.dup(2), "w") as terminal,
        Progress(
            *columns, console=Console(file=terminal), redirect_stdout=False, redirect_stderr=False
        ) as progress,
        contextlib.redirect_stdout(chatter),
        contextlib.redirect_stderr(complaints),
    ):
        display, deaths = _Display(progress), _WorkerDeaths()
        status = pytest.main([*arguments, *worker_arguments], plugins=[display, deaths])
        record = display.recorder.record if display.recorder else None
        progress.update(display.task, visible=bool(record and record.results))
    if display.recorder and display.recorder.problem:
        raise SetupError(display.recorder.problem)
    if record is None and display.interrupted:
        return INTERRUPTED
    problems = "\n".join(dict.fromkeys([*deaths.problems, *display.problems]))
    if record is None or not (record.results or display.interrupted):
        nothing = "the workers found no check to run; see -k and --shard." if record else ""
        said = complaints.getvalue().strip().removeprefix("ERROR: ")
        raise InputError(problems or said or nothing or chatter.getvalue())
    if not record.complete and not display.interrupted:
        print(printable(problems or chatter.getvalue()), file=sys.stderr)
    print(render_terminal(record, options.out))
    if display.interrupted:
        return INTERRUPTED
    return 0 if record.passed and status == pytest.ExitCode.OK else 1


def _workers(options: SuiteOptions) -> contextlib.AbstractContextManager[list[str]]:
    """The arguments that start the workers, once all that can be is checked here."""
    selection = selection_of(options)
    if options.gateways or options.proxies:
        # This machine may have neither the GPU nor the kernels' libraries.
        return launching.remote_workers(options, selection)
    # The kernels' file may change the folder, from which the workers and the report are found.
    with contextlib.chdir("."):
        kernels = selection.kernels()
    _require_one_runnable(kernels)
    selected, shard = _count_matches(options.expression, kernels), options.shard_numbers()
    if shard and shard[1] > selected:
        raise InputError(f"shard is {options.shard!r}, but only {selected} checks are selected.")
    return launching.local_workers(options, selection, kernels)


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
