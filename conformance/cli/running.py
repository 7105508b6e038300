"""`bitparity run` and `bitparity check`: pytest and xdist run the suite, behind a progress bar."""

import contextlib
import io
import os
import sys
from collections.abc import Iterator, Sequence
from typing import Any

import pytest
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn

from bitparity.conformance.adapters.selection import Selection
from bitparity.conformance.calling.caller import require_setup
from bitparity.conformance.calling.watchdog import time_limit
from bitparity.conformance.cli import launching
from bitparity.conformance.cli.arguments import RunOptions
from bitparity.conformance.cli.descendants import Descendants
from bitparity.conformance.cli.sanitizer import sanitized_workers
from bitparity.conformance.cli.supervisor import INTERRUPTED
from bitparity.conformance.cli.worker_deaths import WorkerDeaths, last_line
from bitparity.conformance.core.kernel import Kernel
from bitparity.conformance.engine.checks.table import checks_for
from bitparity.conformance.engine.environment import machine_of
from bitparity.conformance.plugin import RECORDER
from bitparity.conformance.plugin.patterns import require_every_word
from bitparity.conformance.plugin.recorder import Recorder
from bitparity.conformance.plugin.sharding import parse_shard
from bitparity.reference.base.errors import InputError, SetupError
from bitparity.reports.views.summary import render_terminal
from bitparity.reports.views.text import printable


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
        unnamed = f"a worker failed, or cannot be reached ({excinfo.typename}: {last_line(error)})."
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

    def pytest_unconfigure(self, config: pytest.Config) -> None:
        self.recorder = config.pluginmanager.get_plugin(RECORDER)


def run_suite(selection: Selection, options: RunOptions) -> int:
    arguments = launching.pytest_arguments(selection, options)
    columns = (
        TextColumn("{task.description}"),
        BarColumn(),
        MofNCompleteColumn(),
        TimeElapsedColumn(),
    )
    chatter, complaints = io.StringIO(), io.StringIO()
    # pytest redirects the process's own stderr, so the bar draws on a copy of it.
    with (
        _workers(selection, options) as worker_arguments,
        os.fdopen(os.dup(2), "w") as terminal,
        Progress(
            *columns, console=Console(file=terminal), redirect_stdout=False, redirect_stderr=False
        ) as progress,
        contextlib.redirect_stdout(chatter),
        contextlib.redirect_stderr(complaints),
    ):
        display, deaths = _Display(progress), WorkerDeaths()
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


@contextlib.contextmanager
def _workers(selection: Selection, options: RunOptions) -> Iterator[list[str]]:
    """The arguments that start the workers, once all that can be is checked here."""
    if options.gateways:
        # This machine may have neither the GPU nor the kernels' libraries.
        with _environment():
            spread = ["--parity-spread"] if launching.may_spread(selection) else []
            yield [*launching.gateway_arguments(options), *spread]
        return
    if options.proxies:
        raise InputError("--px only carries workers; add --tx 'N*popen//via=ID'.")
    # The kernels' file may change the folder, from which the workers and the report are found.
    with time_limit(options.timeout), contextlib.chdir("."):
        kernels = selection.kernels()
    _require_one_runnable(kernels)
    selected = _count_matches(options.pattern, kernels)
    if options.shard is not None and parse_shard(options.shard)[1] > selected:
        raise InputError(f"shard is {options.shard!r}, but only {selected} checks are selected.")
    gpus = launching.gpus_to_spread_over(selection, kernels)
    workers = options.workers or launching.default_workers(selection, gpus)
    threads = os.environ.get("OMP_NUM_THREADS", str(max(launching.usable_cores() // workers, 1)))
    with (
        sanitized_workers(options.sanitize, kernels, workers) as arguments,
        _environment(OMP_NUM_THREADS=threads),
    ):
        yield [*arguments, *(["--parity-spread"] if gpus > 1 else [])]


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


def _count_matches(pattern: str | None, kernels: Sequence[Kernel]) -> int:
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


@contextlib.contextmanager
def _environment(**more: str) -> Iterator[None]:
    before = dict(os.environ)
    os.environ.update(launching.ISOLATION | more)
    try:
        yield
    finally:
        os.environ.clear()
        os.environ.update(before)
