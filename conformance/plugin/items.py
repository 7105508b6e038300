"""One pytest item for each kernel and check."""

import inspect
import os
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import pytest

from bitparity.conformance.calling.caller import require_setup
from bitparity.conformance.core.kernel import Kernel
from bitparity.conformance.engine.checks.table import checks_for
from bitparity.conformance.engine.claims import claims_in
from bitparity.conformance.engine.environment import environment_of
from bitparity.conformance.engine.known import apply_known_failures
from bitparity.conformance.engine.run import Outcome, blank_result, run_check
from bitparity.conformance.engine.uncompared import may_go_uncompared
from bitparity.conformance.plugin.isolation import Spool
from bitparity.conformance.plugin.message import Message
from bitparity.conformance.plugin.options import known_failures_of, settings_of
from bitparity.conformance.plugin.sharding import parse_shard, share_of
from bitparity.conformance.plugin.workers import worker_name
from bitparity.reference.base.errors import BitparityError
from bitparity.reports.model.record import Environment, Scope, digest_of
from bitparity.reports.views.text import describe

_COLLECTED = pytest.StashKey[dict[str, Kernel]]()
_HAS_GIVEN_CLAIMS = pytest.StashKey[bool]()
_SCOPE = pytest.StashKey[Scope]()


class CheckItem(pytest.Item):
    def __init__(self, *, kernel: Kernel, check: str, place: int, **keywords: Any) -> None:
        super().__init__(**keywords)
        self.kernel, self.check, self.place = kernel, check, place
        self.parity_message: str | None = None

    def runtest(self) -> None:
        message = self._run()
        self.parity_message = message.model_dump_json()
        result = message.result
        if result.failed:
            pytest.fail(describe(result), pytrace=False)
        if result.status == "xfail":
            pytest.xfail(result.reason)
        if result.status in ("skip", "unsupported"):
            pytest.skip(f"{result.status}: {result.reason}")

    def _run(self) -> Message:
        kernel, settings = self.kernel, settings_of(self.config)
        try:
            require_setup(kernel)
            environment = environment_of(kernel, settings)
            if_it_dies = self._message(
                Outcome(blank_result(kernel, self.check, "crash")), environment
            )
            with Spool.of(self.config).watching(kernel, if_it_dies) as spool:
                outcome = run_check(kernel, self.check, settings, spool.around_call)
                if outcome.result.status == "crash":
                    spool.retire_worker(outcome.result.reason)
            environment = environment_of(kernel, settings)
        except BitparityError as error:
            environment, outcome = (
                None,
                Outcome(blank_result(kernel, self.check, "error", str(error))),
            )
            outcome.result.pin = "cannot-run"
        apply_known_failures(
            outcome.result,
            known_failures_of(self.config),
            environment.machine if environment else {},
        )
        return self._message(outcome, environment)

    def _message(self, outcome: Outcome, environment: Environment | None = None) -> Message:
        outcome.result.worker = worker_name(self.config)
        return Message(
            place=self.place,
            result=outcome.result,
            environment=environment,
            scope=self.config.stash.get(_SCOPE, None),
            saved_input=outcome.saved_input,
            origin=os.fsencode(self.kernel.origin),
            may_go_uncompared=may_go_uncompared(self.kernel, self.check),
        )

    def reportinfo(self) -> tuple[Any, int, str]:
        return self.path, 0, self.name


def items_for(
    collector: pytest.Collector, suite: Callable[[pytest.Config], list[Kernel]] | None
) -> list[CheckItem]:
    """For a suite's kernels, or else for all that the collector's module or class claims."""
    try:
        kernels = suite(collector.config) if suite else _claimed_in(collector)
    except BitparityError as error:
        raise collector.CollectError(str(error)) from None
    collected = collector.config.stash.setdefault(_COLLECTED, {})
    items = []
    for kernel in kernels:
        unique = _with_unique_id(kernel, collected)
        if unique is None:
            continue
        collected[unique.id] = unique
        for number, check in enumerate(checks_for(unique.contract)):
            place = 100 * len(collected) + number
            item = CheckItem.from_parent(
                collector, name=f"{unique.id}:{check}", kernel=unique, check=check, place=place
            )
            item.own_markers += getattr(kernel.function, "pytestmark", [])
            items.append(item)
    return items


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


def narrow_down(config: pytest.Config, items: list[pytest.Item]) -> None:
    """Keeps the check whose id -k gives, if it gives one, and then this shard's checks."""

    def keep(is_kept: Callable[[pytest.Item], bool]) -> None:
        config.hook.pytest_deselected(items=[item for item in items if not is_kept(item)])
        items[:] = filter(is_kept, items)

    def ids() -> list[str]:
        checks = (item for item in items if isinstance(item, CheckItem))
        return [item.name for item in sorted(checks, key=lambda item: item.place)]

    # As a substring, the id of a quantiser's check would also select the dequantiser's.
    if config.option.keyword in ids():
        keep(lambda item: item.name == config.option.keyword)
    selected = ids()
    collected = sum(len(checks_for(each.contract)) for each in config.stash[_COLLECTED].values())
    config.stash[_SCOPE] = Scope(
        selected=len(selected),
        deselected=collected - len(selected),
        pattern=config.option.keyword,
        digest=digest_of(selected),
        chosen_from={digest_of(sorted(config.stash[_COLLECTED])): collected},
    )
    if config.option.parity_shard:
        share = share_of(selected, *parse_shard(config.option.parity_shard))
        keep(lambda item: item.name in share or not isinstance(item, CheckItem))


def _with_unique_id(kernel: Kernel, collected: dict[str, Kernel]) -> Kernel | None:
    """None for a kernel that another module imported. A namesake gets a number."""
    candidate, number = kernel, 1
    while earlier := collected.get(candidate.id):
        if (earlier.function, earlier.device, earlier.declared) == (
            kernel.function,
            kernel.device,
            kernel.declared,
        ):
            return None
        number += 1
        candidate = replace(kernel, name=f"{kernel.name}-{number}")
    return candidate
