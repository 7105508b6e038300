"""A pytest plugin for the deaths of workers that no check accounts for."""

from collections import defaultdict
from contextlib import suppress
from typing import Any

import pytest
from xdist.scheduler import WorkStealingScheduling

from bitparity.reference.base.errors import SetupError

_MOST_IN_ONE_SEAT = 3
_NO_LAST_WORDS = "Not properly terminated"


class Scheduler(WorkStealingScheduling):  # type: ignore[misc]
    def check_schedule(self) -> None:
        # It may ask a worker that has just died for work. The news of that death brings it back.
        with suppress(OSError):
            super().check_schedule()


class WorkerDeaths:
    """xdist would replace such workers for ever, and say nothing of those that held no check.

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
            why = last_line(error).replace(_NO_LAST_WORDS, "it exited, crashed or hung")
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


def last_line(error: object) -> str:
    return str(error).strip().rpartition("\n")[2]


def _seat(node: Any) -> int:
    return id(node.gateway.spec)


def _name(node: Any) -> str:
    return str(node.gateway.spec.ssh or node.gateway.spec.socket or node.gateway.id)
