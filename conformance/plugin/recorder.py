"""In the controller: gathering results into the record, and writing the report."""

import os
from pathlib import Path
from typing import Any

import pydantic
import pytest

from bitparity.conformance.calling.interrupts import STOP_SIGNALS, handling
from bitparity.conformance.engine.commit import current_commit
from bitparity.conformance.engine.known import apply_known_failures
from bitparity.conformance.engine.origins import remember
from bitparity.conformance.engine.saved import attach
from bitparity.conformance.engine.uncompared import UNCOMPARED, fail_uncompared
from bitparity.conformance.plugin.options import Part, known_failures_of
from bitparity.conformance.plugin.workers import is_check
from bitparity.reference.base.errors import BitparityError
from bitparity.reports.model.merging import combined, targets_of
from bitparity.reports.model.record import Environment, Record, Result, Scope, Shards, now
from bitparity.reports.views.files import write_report
from bitparity.reports.views.terminal import render_for_pytest
from bitparity.reports.views.text import printable

_FINISHED = (pytest.ExitCode.OK, pytest.ExitCode.TESTS_FAILED, pytest.ExitCode.NO_TESTS_COLLECTED)


class Message(pydantic.BaseModel, ser_json_bytes="base64", val_json_bytes="base64"):
    """What a worker sends back for one item. It travels as JSON, so any gateway can carry it."""

    place: int
    result: Result
    environment: Environment | None = None
    scope: Scope | None = None
    saved_input: bytes | None = None
    # The kernel's, in the file system's own encoding.
    origin: bytes = b""
    may_go_uncompared: bool = False

    def apply_known_failures(self, config: pytest.Config) -> None:
        machine = self.environment.machine if self.environment else {}
        apply_known_failures(self.result, known_failures_of(config), machine)


class Recorder(Part):
    def __init__(self, config: pytest.Config) -> None:
        super().__init__(config)
        # Under pytest there is a report only if one is asked for.
        self.folder = Path(self.options.out).absolute() if config.option.parity_out else None
        self.messages: list[Message] = []
        self.record: Record | None = None
        # Why the report could not be written, if it could not.
        self.problem = ""
        self.environment = Environment(
            started=now(),
            target="",
            profile=self.options.profile,
            seed=self.options.seed,
            commit=current_commit() if self.folder else "",
        )
        self.scope: Scope | None = None
        self.shard = self.options.shard_numbers()
        self._lost_a_result = False

    def receive(self, report: pytest.TestReport) -> None:
        message = Message.model_validate_json(report.parity)
        if seen := message.environment:
            # A worker's clock may be off.
            seen.started = self.environment.started
            self.environment = combined(self.environment, [seen])
        self.scope = message.scope or self.scope
        message.environment = message.scope = None
        self.messages.append(message)

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        self._lost_a_result |= report.failed and is_check(report) and not hasattr(report, "parity")

    def pytest_collectreport(self, report: pytest.CollectReport) -> None:
        self._lost_a_result |= report.failed

    # Before xdist's own hook, which may wait for a worker that hangs.
    @pytest.hookimpl(tryfirst=True)
    def pytest_sessionfinish(self, session: pytest.Session, exitstatus: int) -> None:
        messages = sorted(self.messages, key=lambda message: message.place)
        results = [message.result for message in messages]
        # A shard may hold only some of a kernel's checks.
        has_uncompared = not self.shard and fail_uncompared(
            (message.result, message.may_go_uncompared) for message in messages
        )
        complete = exitstatus in _FINISHED and not (
            self._lost_a_result or session.shouldfail or _has_undealt_items(session.config)
        )
        self.record = Record(
            environment=self.environment, results=results, complete=complete, scope=self.scope
        )
        self.environment.target = targets_of(self.record)
        if self.shard:
            number, count = self.shard
            self.record.shards = Shards(
                count=count,
                held=[number],
                unfinished=[] if complete else [number],
                places=[message.place for message in messages],
            )
        only_checks_ran = len(results) == session.testscollected
        if (
            exitstatus == pytest.ExitCode.OK
            and not self.record.passed
            and (self.folder or only_checks_ran or has_uncompared)
        ):
            session.exitstatus = pytest.ExitCode.TESTS_FAILED
        if self.folder is None:
            return
        attachments = attach((message.result, message.saved_input) for message in messages)
        remember((os.fsdecode(message.origin) for message in messages), self.folder)
        try:
            with handling(STOP_SIGNALS, lambda number: None):
                write_report(self.record, self.folder, attachments)
        except BitparityError as error:
            self.problem, session.exitstatus = str(error), pytest.ExitCode.USAGE_ERROR

    def pytest_terminal_summary(self, terminalreporter: Any) -> None:
        if self.record is None:
            return
        terminalreporter.section("bitparity")
        unseen = [f"ERROR {r.id}: {r.reason}" for r in self.record.results if r.pin == UNCOMPARED]
        for line in filter(None, [*unseen, self.problem]):
            terminalreporter.write_line(printable(line))
        folder = None if self.problem else self.folder
        terminalreporter.write_line(render_for_pytest(self.record, folder))


def _has_undealt_items(config: pytest.Config) -> bool:
    """As when xdist has replaced as many dead workers as it is allowed to."""
    scheduler = getattr(config.pluginmanager.get_plugin("dsession"), "sched", None)
    return bool(scheduler and scheduler.has_pending)
