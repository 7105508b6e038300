"""`bitparity run` and `bitparity check`: pytest and xdist run the suite, behind a progress bar."""

import contextlib
import io
import os
import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pytest
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn

from bitparity.conformance import suite
from bitparity.conformance.calling.caller import require_setup
from bitparity.conformance.checks.table import checks_for
from bitparity.conformance.cli.sanitizer import sanitized_workers
from bitparity.conformance.environment import machine_of
from bitparity.conformance.inputs.tensors import locate
from bitparity.conformance.kernel import Kernel
from bitparity.conformance.plugin import RECORDER
from bitparity.conformance.selection import Selection
from bitparity.reference.errors import InputError, SetupError, unknown_name
from bitparity.reports.record import Record
from bitparity.reports.text import printable, summarize

_MOST_WORKERS_UNASKED = 8
_INTERRUPTED = 130


@dataclass(frozen=True)
class Job:
    pattern: str | None
    tensors: str | None
    workers: int | None
    out: Path
    seed: int
    skip: Sequence[str]
    known_failures: Sequence[Path]
    timeout: float | None
    sanitize: str | None


class _Display:
    """A pytest plugin that moves the progress bar and keeps what the summary needs."""

    def __init__(self, progress: Progress) -> None:
        self.progress = progress
        self.task = progress.add_task("starting", total=None)
        self.failed = 0
        self.problems: list[str] = []
        self.record: Record | None = None
        self.interrupted = False

    def pytest_xdist_node_collection_finished(self, ids: Sequence[str]) -> None:
        self.progress.update(self.task, total=len(ids), description=self._description())

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if hasattr(report, "parity"):
            self.failed += report.failed
            self.progress.update(self.task, advance=1, description=self._description())
        elif report.failed:
            self.problems.append(f"{report.nodeid}\n{report.longreprtext}")

    def _description(self) -> str:
        return f"{self.failed} failed" if self.failed else "checking"

    def pytest_keyboard_interrupt(self) -> None:
        self.interrupted = True

    def pytest_unconfigure(self, config: pytest.Config) -> None:
        self.record = getattr(config.pluginmanager.get_plugin(RECORDER), "record", None)


def run_suite(selection: Selection, job: Job) -> int:
    kernels = selection.kernels()
    _require_one_runnable(kernels)
    _require_a_match(job.pattern, kernels)
    cores = (
        len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    )
    workers = job.workers or min(cores, _MOST_WORKERS_UNASKED)
    arguments = _pytest_arguments(selection, job)
    columns = (
        TextColumn("{task.description}"),
        BarColumn(),
        MofNCompleteColumn(),
        TimeElapsedColumn(),
    )
    chatter, complaints = io.StringIO(), io.StringIO()
    # pytest redirects the process's own stderr, so the bar draws on a copy of it.
    with (
        os.fdopen(os.dup(2), "w") as terminal,
        Progress(
            *columns, console=Console(file=terminal), redirect_stdout=False, redirect_stderr=False
        ) as progress,
        sanitized_workers(job.sanitize, kernels, workers) as worker_arguments,
        _environment(
            OMP_NUM_THREADS=os.environ.get("OMP_NUM_THREADS", str(max(cores // workers, 1)))
        ),
        contextlib.redirect_stdout(chatter),
        contextlib.redirect_stderr(complaints),
    ):
        display = _Display(progress)
        status = pytest.main([*arguments, *worker_arguments], plugins=[display])
        progress.update(display.task, visible=display.record is not None)
    record = display.record
    if record is None:
        raise InputError(
            complaints.getvalue().strip().removeprefix("ERROR: ") or chatter.getvalue()
        )
    if not record.complete and not display.interrupted:
        print(printable("\n".join(display.problems) or chatter.getvalue()), file=sys.stderr)
    print(
        printable(
            "\n".join(
                [*record.environment.caveats, summarize(record.results, job.out, record.complete)]
            )
        )
    )
    print(printable(f"Report: {job.out / 'index.html'}"))
    if display.interrupted:
        return _INTERRUPTED
    return 0 if record.passed and status == pytest.ExitCode.OK else 1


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


def _require_a_match(pattern: str | None, kernels: Sequence[Kernel]) -> None:
    if not pattern:
        return
    from _pytest.mark.expression import Expression

    try:
        expression = Expression.compile(pattern)
    except Exception as error:
        raise InputError(
            f"-k is {pattern!r}, which is no id and no pytest expression ({error})."
        ) from None
    ids = [
        f"{kernel.id}:{check}".lower()
        for kernel in kernels
        for check in checks_for(kernel.contract)
    ]
    if not any(expression.evaluate(_found_in(each)) for each in ids):
        names = dict.fromkeys(kernel.contract.name for kernel in kernels)
        raise InputError(f"-k selects nothing: {unknown_name('contract', pattern, names)}")


def _found_in(text: str) -> Any:
    return lambda word, **keywords: word.lower() in text


def _pytest_arguments(selection: Selection, job: Job) -> list[str]:
    options: dict[str, Any] = {
        "target": selection.target,
        "profile": selection.profile,
        "kernels": selection.sources,
        "library": selection.libraries,
        "check": selection.specs,
        "contract": selection.contract,
        "set": selection.settings,
        "device": selection.device,
        "tensors": None if job.tensors is None else locate(job.tensors),
        "out": job.out,
        "seed": job.seed,
        "skip": job.skip,
        "known-failures": job.known_failures,
        "timeout": job.timeout,
    }
    folder = Path(suite.__file__).parent
    return [
        str(folder / "test_kernels.py"),
        # None of the surrounding project's configuration, conftest files or plugins applies.
        *(
            "-c",
            os.devnull,
            f"--rootdir={folder}",
            "--noconftest",
            "--import-mode=importlib",
            "--assert=plain",
        ),
        *("-p", "xdist.plugin", "-p", "bitparity.conformance.plugin", "-p", "no:cacheprovider"),
        *("-p", "no:faulthandler", "-p", "no:warnings", "-qq", "--tb=short"),
        "--dist=worksteal",
        "--max-worker-restart=1000000",
        *(["-k", job.pattern] if job.pattern else []),
        *(
            f"--parity-{name}={value}"
            for name, values in options.items()
            for value in (values if isinstance(values, list | tuple) else [values])
            if value is not None
        ),
    ]


@contextlib.contextmanager
def _environment(**more: str) -> Iterator[None]:
    changes = {
        "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1",
        "PYTEST_ADDOPTS": "",
        "PYTEST_PLUGINS": "",
        **more,
    }
    before = dict(os.environ)
    os.environ.update(changes)
    try:
        yield
    finally:
        os.environ.clear()
        os.environ.update(before)
