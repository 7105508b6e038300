"""Running the `bitparity` command as a user does."""

import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[2]
COMMAND = [sys.executable, "-m", "bitparity.conformance.cli"]


def bitparity(*arguments, cwd, **keywords):
    command = [*COMMAND, *map(str, arguments)]
    return subprocess.run(command, cwd=cwd, capture_output=True, text=True, timeout=900, **keywords)


def statuses(results):
    return {result.check: result.status for result in results}
