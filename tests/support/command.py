"""Running the `bitparity` command as a user does."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from bitparity.reports import Record, Result, read_record, write_report
from bitparity.reports.model.record import Environment, now

ROOT = Path(__file__).parents[2]
COMMAND = [sys.executable, "-m", "bitparity.conformance.cli"]


def bitparity(*arguments, cwd, **keywords):
    command = [*COMMAND, *map(str, arguments)]
    return subprocess.run(command, cwd=cwd, capture_output=True, text=True, timeout=900, **keywords)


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
