"""The pytest plugin.

It is loaded into every project of its users, so this module imports next to nothing, and the
rest is imported only once a kernel turns up.
"""

import inspect
import os
import re
from collections.abc import Generator
from functools import partial
from typing import Any

import pytest

from bitparity.conformance.calling.startup import lasting_objects
from bitparity.conformance.calling.watchdog import DEFAULT_TIMEOUT
from bitparity.conformance.core.marker import CLAIMS_ATTRIBUTE, KERNELS_ATTRIBUTE, SUITE_ATTRIBUTE
from bitparity.conformance.plugin import remains
from bitparity.conformance.plugin.workers import Seats, take_seat

RECORDER = "bitparity-recorder"

_OPTIONS: dict[str, dict[str, Any]] = {
    "target": {
        "default": "auto",
        "help": "where the in-tree kernels run: auto, cuda, cuda:N or host",
    },
    "profile": {"default": "quick", "help": "quick, standard or exhaustive"},
    "seed": {"default": 0, "type": int, "help": "the seed of the random inputs"},
    "tensors": {"help": "a safetensors file, a folder of them, or a Hugging Face model"},
    "out": {"help": "write the record and its views into this folder"},
    "skip": {"action": "append", "default": [], "help": "a check to skip"},
    "known-failures": {"action": "append", "default": [], "help": "a TOML file of known failures"},
    "timeout": {
        "default": DEFAULT_TIMEOUT,
        "type": float,
        "help": "seconds for one call in a worker",
    },
    "kernels": {"help": "a folder of .cu files to use in place of the shipped ones"},
    "library": {
        "action": "append",
        "default": [],
        "help": "have the shipped suite check this library",
    },
    "check": {
        "action": "append",
        "default": [],
        "help": "have the shipped suite check this kernel",
    },
    "contract": {"help": "the contract for --parity-check"},
    "set": {"action": "append", "default": [], "help": "KEY=VALUE for --parity-check"},
    "device": {"help": "the device for --parity-check"},
    "shard": {"metavar": "I/N", "help": "run only part I of N of the checks"},
    "spread": {"action": "store_true", "help": "show each worker one of its machine's GPUs"},
}


def pytest_addoption(parser: pytest.Parser) -> None:
    group = parser.getgroup("bitparity")
    for name, keywords in _OPTIONS.items():
        group.addoption(f"--parity-{name}", **keywords)


class _UntilNeeded:
    """Starts the recorder when the first result arrives, or when a worker dies."""

    def __init__(self, config: pytest.Config) -> None:
        self.config = config
        self.seats = Seats()

    @pytest.hookimpl(optionalhook=True)
    def pytest_configure_node(self, node: Any) -> None:
        self.seats.assign(node)
        self.config.add_cleanup(partial(remains.discard, remains.folder_name(node.workerinput)))
        if self.config.option.parity_known_failures:
            from bitparity.conformance.plugin.options import send_known_failures

            send_known_failures(self.config, node.workerinput)

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if hasattr(report, "parity"):
            recorder_of(self.config).receive(report)

    @pytest.hookimpl(optionalhook=True)
    def pytest_handlecrashitem(self, report: pytest.TestReport) -> None:
        if is_check(report):
            from bitparity.conformance.plugin.isolation import rewrite_crash_report

            rewrite_crash_report(report, self.config)


def is_check(report: pytest.TestReport) -> bool:
    """Whether the report's node is named by a canonical id."""
    return re.search(r"::\w+/[^:]+:[^:]+:\w+$", report.nodeid) is not None


def recorder_of(config: pytest.Config) -> Any:
    from bitparity.conformance.plugin.recorder import Recorder

    if not config.pluginmanager.has_plugin(RECORDER):
        config.pluginmanager.register(Recorder(config), RECORDER)
    return config.pluginmanager.get_plugin(RECORDER)


@pytest.hookimpl(tryfirst=True)
def pytest_load_initial_conftests(early_config: pytest.Config) -> None:
    """A conftest.py, or a wrong option, can end the run before it is configured."""
    given = early_config.known_args_namespace
    if given.parity_out and not given.help and "PYTEST_XDIST_WORKER" not in os.environ:
        from bitparity.conformance.plugin.report_folder import withdraw

        withdraw(given.parity_out)


def pytest_configure(config: pytest.Config) -> None:
    if hasattr(config, "workerinput"):
        take_seat(config)
        return
    config.pluginmanager.register(_UntilNeeded(config))
    if config.option.parity_out and not config.option.help:
        from bitparity.conformance.plugin.report_folder import hold

        hold(config)
    if any(
        argument.startswith("--parity-") for argument in map(str, config.invocation_params.args)
    ):
        with lasting_objects():
            from bitparity.conformance.plugin.options import check_options

        check_options(config)
    if config.option.parity_out:
        recorder_of(config)


@pytest.hookimpl(tryfirst=True)
def pytest_pycollect_makeitem(collector: pytest.Collector, name: str, obj: Any) -> Any:
    # A static look-up, since a mock or a lazy proxy answers to any attribute, or objects to it.
    kernels = inspect.getattr_static(obj, KERNELS_ATTRIBUTE, None)
    if name not in (SUITE_ATTRIBUTE, CLAIMS_ATTRIBUTE) and not isinstance(kernels, tuple):
        return None
    from bitparity.conformance.plugin.items import items_for

    return items_for(collector, obj if name == SUITE_ATTRIBUTE else None)


@pytest.hookimpl(tryfirst=True, specname="pytest_collection_modifyitems")
def pytest_check_the_pattern(config: pytest.Config, items: list[pytest.Item]) -> None:
    """A project's other tests keep pytest's own rule for -k, unless a report is being made."""
    are_checks = [hasattr(item, "parity_message") for item in items]
    if config.option.keyword and any(are_checks) and (config.option.parity_out or all(are_checks)):
        from bitparity.conformance.plugin.options import check_pattern

        check_pattern(config, items)


# After -k, -m and any other plugin have chosen.
@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(config: pytest.Config, items: list[pytest.Item]) -> None:
    if any(hasattr(item, "parity_message") for item in items):
        from bitparity.conformance.plugin.items import narrow_down

        narrow_down(config, items)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(
    item: pytest.Item, call: pytest.CallInfo[None]
) -> Generator[None, Any, Any]:
    report = yield
    if call.when == "call" and (message := getattr(item, "parity_message", None)):
        report.parity = message
    return report
