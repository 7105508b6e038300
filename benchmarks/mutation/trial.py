"""Running tests in a fork, which has done its slow imports already."""

import os
import re
import resource
import signal
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any
from unittest import mock

import pytest

_CPU_SECONDS_FOR_A_TEST, _SECONDS_FOR_A_TRIAL, _MOST_BYTES = 40, 900, 8 << 30
_PLACE, OUTPUT = Path("place.txt"), Path("output.txt")
_OPTIONS = ("-x", "-q", "-n0", "--tb=short", "-p", "no:cacheprovider", "--parity-target=host")


def first_failure(
    steps: Sequence[str], only: str = "", reimport: bool = False
) -> tuple[str, str] | None:
    """The step and the test that failed, crashed or ran out of time. `only` names one test."""
    if (child := os.fork()) == 0:
        try:
            for name in list(sys.modules) if reimport else ():
                if name.partition(".")[0] == "bitparity":
                    del sys.modules[name]
            os._exit(_run(steps, only))
        finally:
            os._exit(1)
    if os.waitpid(child, 0)[1] == 0:
        return None
    step, _, test = _PLACE.read_text().partition("\n")
    return step, test


class _Watch:
    def __init__(self, step: str, only: str) -> None:
        self.step, self.only = step, only
        self.note("")

    def note(self, test: str) -> None:
        _PLACE.write_text(f"{self.step}\n{test}")
        signal.setitimer(signal.ITIMER_PROF, _CPU_SECONDS_FOR_A_TEST)

    def pytest_runtest_logstart(self, nodeid: str) -> None:
        self.note(nodeid)

    def pytest_collection_modifyitems(self, items: list[pytest.Item]) -> None:
        items[:] = [item for item in items if self.only in ("", item.nodeid)]


def _run(steps: Sequence[str], only: str) -> int:
    output = os.open(OUTPUT, os.O_WRONLY | os.O_CREAT | os.O_TRUNC)
    for stream in (1, 2):
        os.dup2(output, stream)
    resource.setrlimit(resource.RLIMIT_DATA, (_MOST_BYTES, _MOST_BYTES))
    signal.alarm(_SECONDS_FOR_A_TRIAL)
    for step in steps:
        watch, path = _Watch(step, only), Path("tests", step)
        status = pytest.main([*_OPTIONS, str(path)], [watch]) if path.exists() else _claims(watch)
        if status:
            return status
    return 0


def _claims(watch: _Watch) -> int:
    # Imported here, so as to be the modules of this trial.
    from bitparity.conformance.adapters import selection
    from bitparity.conformance.engine import run as engine

    def chosen(options: Any, every: Any = selection.selected_kernels) -> list[Any]:
        return [kernel for kernel in every(options) if re.search(watch.step, kernel.id)]

    # Shrinking and explaining a mismatch would cost more than finding it.
    with (
        mock.patch.object(selection, "selected_kernels", chosen),
        mock.patch.object(engine, "_mismatch", side_effect=AssertionError("a mismatch")),
    ):
        return pytest.main([*_OPTIONS, "conformance/suite"], [watch])
