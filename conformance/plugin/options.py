"""The plugin's options as settings, checked before anything runs."""

import re
from typing import Any

import pydantic
import pytest

from bitparity.conformance.core.checks import check_names
from bitparity.conformance.core.settings import Settings, checked_timeout
from bitparity.conformance.engine.known import SHIPPED, KnownFailure, load_known_failures
from bitparity.conformance.inputs.tensors import stored_tensors
from bitparity.conformance.plugin.patterns import require_every_word
from bitparity.conformance.plugin.sharding import parse_shard
from bitparity.device.runtime.targets import get_target
from bitparity.reference.base.errors import BitparityError

_KNOWN = pytest.StashKey[list[KnownFailure]]()
_ENTRIES = pydantic.TypeAdapter(list[KnownFailure])


def settings_of(config: pytest.Config) -> Settings:
    option = config.option
    skip = check_names("skip", option.parity_skip)
    return Settings.of(option.parity_profile, option.parity_seed, option.parity_tensors, skip)


def known_failures_of(config: pytest.Config) -> list[KnownFailure]:
    if _KNOWN not in config.stash:
        if sent := getattr(config, "workerinput", {}).get("parity_known"):
            config.stash[_KNOWN] = _ENTRIES.validate_json(sent)
        else:
            paths = [SHIPPED, *config.option.parity_known_failures]
            config.stash[_KNOWN] = [entry for path in paths for entry in load_known_failures(path)]
    return config.stash[_KNOWN]


def send_known_failures(config: pytest.Config, workerinput: dict[str, Any]) -> None:
    """A worker on another machine cannot read the controller's files."""
    workerinput["parity_known"] = _ENTRIES.dump_json(known_failures_of(config))


def _has_only_local_workers(config: pytest.Config) -> bool:
    specs = getattr(config.option, "tx", ())
    return all(re.search(r"(^|\*|//)popen(//|$)", spec) and "via=" not in spec for spec in specs)


def check_options(config: pytest.Config) -> None:
    option = config.option
    try:
        settings_of(config)
        known_failures_of(config)
        if option.parity_shard is not None:
            parse_shard(option.parity_shard)
        checked_timeout(option.parity_timeout)
        # The controller of remote workers needs neither a GPU nor the tensors.
        if _has_only_local_workers(config):
            get_target(option.parity_target)
            if option.parity_tensors is not None:
                stored_tensors(option.parity_tensors)
    except BitparityError as error:
        raise pytest.UsageError(str(error)) from None


def check_pattern(config: pytest.Config, items: list[pytest.Item]) -> None:
    try:
        require_every_word(config.option.keyword, {name for i in items for name in i.keywords})
    except BitparityError as error:
        raise pytest.UsageError(str(error)) from None
