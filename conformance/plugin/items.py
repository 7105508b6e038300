"""One pytest item for each kernel and check, and the choice among them."""

import inspect
import os
from collections.abc import Callable, Generator, Sequence
from dataclasses import replace
from typing import Any

import pytest

from bitparity.conformance.calling.caller import require_setup
from bitparity.conformance.core.kernel import Kernel
from bitparity.conformance.engine.checks.table import checks_for
from bitparity.conformance.engine.claims import claims_in
from bitparity.conformance.engine.environment import environment_of
from bitparity.conformance.engine.run import Outcome, blank_result, run_check
from bitparity.conformance.engine.uncompared import may_go_uncompared
from bitparity.conformance.plugin.isolation import Spool
from bitparity.conformance.plugin.options import Part, as_usage_error, require_every_word
from bitparity.conformance.plugin.recorder import Message
from bitparity.conformance.plugin.workers import worker_name
from bitparity.reference.base.errors import BitparityError
from bitparity.reports.model.record import Environment, Scope, digest_of
from bitparity.reports.views.text import describe

_HAS_GIVEN_CLAIMS = pytest.StashKey[bool]()


class CheckItem(pytest.Item):
    def __init__(self, *, kernel: Kernel, check: str, place: int, **keywords: Any) -> None:
        super().__init__(**keywords)
        self.kernel, self.check, self.place = kernel, check, place
        self.own_markers += getattr(kernel.function, "pytestmark", [])
        self.message: Message | None = None

    def runtest(self) -> None:
        message = self._run()
        message.apply_known_failures(self.config)
        self.message, result = message, message.result
        if result.failed:
            pytest.fail(describe(result), pytrace=False)
        if result.status == "xfail":
            pytest.xfail(result.reason)
        if result.status in ("skip", "unsupported"):
            pytest.skip(f"{result.status}: {result.reason}")

    def _run(self) -> Message:
        kernel, settings = self.kernel, Checks.of(self.config).options.settings()
        try:
            require_setup(kernel)
            environment = environment_of(kernel, settings)
            if hasattr(self.config, "workerinput"):
                crash = Outcome(blank_result(kernel, self.check, "crash"))
                if_it_dies = self._message(crash, environment)
                outcome = Spool.of(self.config).run(kernel, self.check, if_it_dies)
            else:
                outcome = run_check(kernel, self.check, settings)
            return self._message(outcome, environment_of(kernel, settings))
        except BitparityError as error:
            result = blank_result(kernel, self.check, "error", str(error))
            result.pin = "cannot-run"
            return self._message(Outcome(result), None)

    def _message(self, outcome: Outcome, environment: Environment | None) -> Message:
        outcome.result.worker = worker_name(self.config)
        return Message(
            place=self.place,
            result=outcome.result,
            environment=environment,
            scope=Checks.of(self.config).scope,
            saved_input=outcome.saved_input,
            origin=os.fsencode(self.kernel.origin),
            may_go_uncompared=may_go_uncompared(self.kernel, self.check),
        )

    def reportinfo(self) -> tuple[Any, int, str]:
        return self.path, 0, self.name


class Checks(Part):
    """Collects the checks, narrows them down, and passes on their results."""

    def __init__(self, config: pytest.Config) -> None:
        super().__init__(config)
        self.kernels: dict[str, Kernel] = {}
        self.scope: Scope | None = None

    def items(
        self, collector: pytest.Collector, suite: Callable[[pytest.Config], list[Kernel]] | None
    ) -> list[CheckItem]:
        """For a suite's kernels, or else for all that the collector's module or class claims."""
        try:
            kernels = suite(self.config) if suite else _claimed_in(collector)
        except BitparityError as error:
            raise collector.CollectError(str(error)) from None
        return [
            CheckItem.from_parent(
                collector, name=f"{kernel.id}:{check}", kernel=kernel, check=check, place=place
            )
            for kernel in filter(None, map(self._add, kernels))
            for place, check in enumerate(checks_for(kernel.contract), 100 * len(self.kernels))
        ]

    def _add(self, kernel: Kernel) -> Kernel | None:
        """None for a kernel that another module imported. A namesake gets a number."""
        candidate, number = kernel, 1
        while earlier := self.kernels.get(candidate.id):
            same_code = (earlier.function, earlier.device) == (kernel.function, kernel.device)
            if same_code and earlier.declared == kernel.declared:
                return None
            number += 1
            candidate = replace(kernel, name=f"{kernel.name}-{number}")
        self.kernels[candidate.id] = candidate
        return candidate

    @pytest.hookimpl(tryfirst=True, specname="pytest_collection_modifyitems")
    def pytest_check_the_pattern(self, items: list[pytest.Item]) -> None:
        """A project's other tests keep pytest's own rule for -k, unless a report is being made."""
        option, are_checks = self.config.option, [isinstance(item, CheckItem) for item in items]
        if option.keyword and any(are_checks) and (option.parity_out or all(are_checks)):
            with as_usage_error():
                require_every_word(option.keyword, {name for i in items for name in i.keywords})

    # After -k, -m and any other plugin have chosen.
    @pytest.hookimpl(trylast=True)
    def pytest_collection_modifyitems(self, items: list[pytest.Item]) -> None:
        """Keeps the check whose id -k gives, if it gives one, and then this shard's checks."""

        def keep(is_kept: Callable[[pytest.Item], bool]) -> None:
            self.config.hook.pytest_deselected(items=[item for item in items if not is_kept(item)])
            items[:] = filter(is_kept, items)

        pattern = self.config.option.keyword
        checks = (item for item in items if isinstance(item, CheckItem))
        selected = [item.name for item in sorted(checks, key=lambda item: item.place)]
        # As a substring, the id of a quantiser's check would also select the dequantiser's.
        if pattern in selected:
            selected = [pattern]
            keep(lambda item: item.name == pattern)
        collected = sum(len(checks_for(kernel.contract)) for kernel in self.kernels.values())
        self.scope = Scope(
            selected=len(selected),
            deselected=collected - len(selected),
            pattern=pattern,
            digest=digest_of(selected),
            chosen_from={digest_of(sorted(self.kernels)): collected},
        )
        if selected and (shard := self.options.shard_numbers()):
            share = share_of(selected, *shard)
            keep(lambda item: item.name in share or not isinstance(item, CheckItem))

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_makereport(self, item: pytest.Item) -> Generator[None, Any, Any]:
        report = yield
        if report.when == "call" and isinstance(item, CheckItem) and item.message:
            report.parity = item.message.model_dump_json()
        return report


def _claimed_in(collector: Any) -> list[Kernel]:
    if collector.stash.get(_HAS_GIVEN_CLAIMS, False):
        return []
    collector.stash[_HAS_GIVEN_CLAIMS] = True
    file, namespace = os.path.relpath(collector.path), vars(collector.obj)
    return [
        claim
        if claim.origin and namespace.get(name) is inspect.unwrap(claim.function)
        else replace(claim, origin=f"{file}:{name}")
        for name, claim in claims_in(namespace)
    ]


def share_of(ids: Sequence[str], number: int, count: int) -> set[str]:
    """A kernel's checks stay together, so that one shard compiles it, unless kernels are few."""
    by_kernel: dict[str, list[str]] = {}
    for id in ids:
        by_kernel.setdefault(id.rpartition(":")[0], []).append(id)
    groups = list(by_kernel.values()) if len(by_kernel) >= count else [[id] for id in ids]
    return {id for group in groups[number - 1 :: count] for id in group}
