"""In the controller: gathering results into the record, and writing the report."""

from datetime import UTC, datetime
from pathlib import Path
from typing import Any

import pytest

from bitparity.conformance.plugin import is_check
from bitparity.conformance.plugin.message import Message
from bitparity.conformance.saved import file_name
from bitparity.reports.files import write_report
from bitparity.reports.record import Environment, Record
from bitparity.reports.text import printable, verdict_sentence

_FINISHED = (pytest.ExitCode.OK, pytest.ExitCode.TESTS_FAILED, pytest.ExitCode.NO_TESTS_COLLECTED)


class Recorder:
    def __init__(self, config: pytest.Config) -> None:
        option = config.option
        self.folder = Path(option.parity_out).absolute() if option.parity_out else None
        self.messages: list[Message] = []
        self.record: Record | None = None
        self.environment = Environment(
            started=datetime.now(UTC).isoformat(timespec="seconds"),
            target="",
            profile=option.parity_profile,
            seed=option.parity_seed,
        )
        self._lost_a_result = False

    def receive(self, report: pytest.TestReport) -> None:
        message = Message.model_validate_json(report.parity)
        if seen := message.environment:
            self.environment.machine |= seen.machine
            self.environment.versions |= seen.versions
            self.environment.caveats += [
                c for c in seen.caveats if c not in self.environment.caveats
            ]
        message.environment = None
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
        self.environment.target = (
            ", ".join(dict.fromkeys(result.target for result in results)) or "none"
        )
        complete = exitstatus in _FINISHED and not self._lost_a_result and not session.shouldfail
        self.record = Record(environment=self.environment, results=results, complete=complete)
        only_checks_ran = len(results) == session.testscollected
        if (
            exitstatus == pytest.ExitCode.OK
            and not self.record.passed
            and (self.folder or only_checks_ran)
        ):
            session.exitstatus = pytest.ExitCode.TESTS_FAILED
        if self.folder is None:
            return
        attachments = {}
        for message in messages:
            if message.saved_input and message.result.failure:
                message.result.failure.saved_as = file_name(message.result.id)
                attachments[message.result.failure.saved_as] = message.saved_input
        write_report(self.record, self.folder, attachments)

    def pytest_terminal_summary(self, terminalreporter: Any) -> None:
        if self.record is None:
            return
        terminalreporter.section("bitparity")
        fixed = [f"XPASS {r.id}: {r.reason}" for r in self.record.results if r.status == "xpass"]
        lines = [
            *self.environment.caveats,
            *fixed,
            verdict_sentence(self.record.results, self.record.complete),
        ]
        if self.folder:
            lines.append(f"Report: {self.folder / 'index.html'}")
        terminalreporter.write_line(printable("\n".join(lines)))
