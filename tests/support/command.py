"""Running the `bitparity` command as a user does."""

import multiprocessing
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

from bitparity.conformance.cli import commands, forking, supervisor
from bitparity.reports import Record, Result, read_record, write_report
from bitparity.reports.model.record import Environment, now

ROOT = Path(__file__).parents[2]
COMMAND = [sys.executable, "-m", "bitparity.conformance.cli"]


def bitparity(*arguments, cwd, **keywords):
    command = [*COMMAND, *map(str, arguments)]
    return subprocess.run(
        command, cwd=cwd, capture_output=True, encoding="utf-8", timeout=900, **keywords
    )


def forked(*arguments, cwd):
    """As `bitparity`, but with torch imported already, and no supervisor to outlive a crash."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload([f"{forking.__package__}.running", *forking.WORKER_MODULES])
    ours, theirs = context.Pipe()
    with ours, theirs, tempfile.TemporaryDirectory() as folder:
        outputs = Path(folder, "stdout"), Path(folder, "stderr")
        given = theirs, list(map(str, arguments)), cwd, dict(os.environ), outputs
        process = context.Process(target=_serve, args=given)
        process.start()
        process.join(900)
        printed = (path.read_text("utf-8") for path in outputs)
        return subprocess.CompletedProcess(arguments, process.exitcode, *printed)


def _serve(connection, arguments, cwd, environment, outputs):
    os.chdir(cwd)
    os.environ.clear()
    os.environ.update(environment)
    for number, path in enumerate(outputs, 1):
        os.dup2(os.open(path, os.O_CREAT | os.O_WRONLY), number)
    sys.argv[:] = "bitparity", str(os.dup(connection.fileno())), *arguments
    supervisor.serve(commands.run_command)


def program(*names):
    """The first of them on PATH. Without one the test is skipped, except in CI."""
    if found := next(filter(None, map(shutil.which, names)), None):
        return found
    give_up = pytest.fail if os.environ.get("REQUIRE_TEST_PROGRAMS") else pytest.skip
    return give_up(f"needs {names[0]}")


def statuses(results):
    return {result.check: result.status for result in results}


def write_green_report(folder):
    names = {"contract": "cast/e5m2", "kernel": "earlier", "check": "values", "target": "cpu"}
    result = Result(id="cast/e5m2:earlier:values", options={}, status="pass", elements=1, **names)
    environment = Environment(started=now(), target="cpu", profile="quick", seed=0)
    write_report(Record(environment=environment, results=[result]), folder)
    assert read_record(folder).passed
    return folder


def assert_says_incomplete(folder):
    assert not read_record(folder).complete
    for view in ("index.html", "junit.xml", "summary.md"):
        assert "Incomplete" in (folder / view).read_text(), view
