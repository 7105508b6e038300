"""The pytest plugin.

It is loaded into every project of its users, so this module imports next to nothing, and the
rest is imported only once a kernel turns up.
"""

import inspect
import os
from contextlib import ExitStack, suppress
from dataclasses import fields
from functools import partial
from pathlib import Path
from typing import Any

import pytest

from bitparity.conformance.calling.interrupts import interruptible
from bitparity.conformance.calling.startup import lasting_objects
from bitparity.conformance.core.marker import CLAIMS_ATTRIBUTE, KERNELS_ATTRIBUTE, SUITE_ATTRIBUTE
from bitparity.conformance.core.settings import RunOptions, flag_of
from bitparity.conformance.plugin import workers

# By the type of an option's default.
_PARSING: dict[type, dict[str, Any]] = {
    bool: {"action": "store_true"},
    tuple: {"action": "append"},
    int: {"type": int},
    float: {"type": float},
}


def pytest_addoption(parser: pytest.Parser) -> None:
    group = parser.getgroup("bitparity")
    for each in fields(RunOptions):
        keywords = each.metadata["keywords"] | _PARSING.get(type(each.default), {})
        group.addoption(flag_of(each, "--parity-"), dest=f"parity_{each.name}", **keywords)


class _UntilNeeded:
    """Starts the recorder when the first result arrives, or when a worker dies."""

    def __init__(self, config: pytest.Config) -> None:
        self.config = config
        self.seats = workers.Seats()

    @pytest.hookimpl(optionalhook=True)
    def pytest_configure_node(self, node: Any) -> None:
        self.seats.assign(node)
        self.config.add_cleanup(partial(workers.discard, workers.spool_name(node.workerinput)))
        if self.config.option.parity_known_failures:
            from bitparity.conformance.plugin.options import send_known_failures

            send_known_failures(self.config, node.workerinput)

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if hasattr(report, "parity"):
            from bitparity.conformance.plugin.recorder import Recorder

            Recorder.of(self.config).receive(report)

    @pytest.hookimpl(optionalhook=True)
    def pytest_handlecrashitem(self, report: pytest.TestReport) -> None:
        if workers.is_check(report):
            from bitparity.conformance.plugin.isolation import rewrite_crash_report

            rewrite_crash_report(report, self.config)


@pytest.hookimpl(tryfirst=True)
def pytest_load_initial_conftests(early_config: pytest.Config) -> None:
    """A conftest.py, or a wrong option, can end the run before it is configured."""
    given = early_config.known_args_namespace
    if given.parity_out and not given.help and "PYTEST_XDIST_WORKER" not in os.environ:
        from bitparity.reference.base.errors import BitparityError
        from bitparity.reports.views.files import withdraw_report

        # If it cannot be done, `_hold_report_folder` says why.
        with suppress(BitparityError):
            withdraw_report(Path(given.parity_out))


def pytest_configure(config: pytest.Config) -> None:
    if hasattr(config, "workerinput"):
        workers.take_seat(config)
        return
    config.pluginmanager.register(_UntilNeeded(config))
    if config.option.parity_out and not config.option.help:
        _hold_report_folder(config)
    if any(str(argument).startswith("--parity-") for argument in config.invocation_params.args):
        with lasting_objects():
            from bitparity.conformance.plugin.options import check_options

        check_options(config)
    if config.option.parity_out:
        from bitparity.conformance.plugin.recorder import Recorder

        Recorder.of(config)


def _hold_report_folder(config: pytest.Config) -> None:
    from bitparity.reference.base.errors import BitparityError
    from bitparity.reports.views.files import reporting_into

    held = ExitStack()
    config.add_cleanup(held.close)
    try:
        held.enter_context(reporting_into(Path(config.option.parity_out)))
    except BitparityError as error:
        raise pytest.UsageError(str(error)) from None
    held.enter_context(interruptible())


@pytest.hookimpl(tryfirst=True)
def pytest_pycollect_makeitem(collector: pytest.Collector, name: str, obj: Any) -> Any:
    # A static look-up, since a mock or a lazy proxy answers to any attribute, or objects to it.
    kernels = inspect.getattr_static(obj, KERNELS_ATTRIBUTE, None)
    if name not in (SUITE_ATTRIBUTE, CLAIMS_ATTRIBUTE) and not isinstance(kernels, tuple):
        return None
    from bitparity.conformance.plugin.items import Checks

    return Checks.of(collector.config).items(collector, obj if name == SUITE_ATTRIBUTE else None)
