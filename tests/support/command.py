"""Running the `bitparity` command as a user does."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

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
