"""What the `--parity-` options and `-k` ask for, checked before anything runs."""

import re
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from dataclasses import fields
from typing import Any, Self, cast

import pydantic
import pytest

from bitparity.conformance.core.settings import RunOptions
from bitparity.conformance.engine.known import SHIPPED, KnownFailure, load_known_failures
from bitparity.conformance.inputs.tensors import stored_tensors
from bitparity.device.runtime.targets import get_target
from bitparity.reference.base.errors import BitparityError, InputError, unknown_name

_KNOWN = pytest.StashKey[list[KnownFailure]]()
_ENTRIES = pydantic.TypeAdapter(list[KnownFailure])
_OPERATORS = ("and", "or", "not")


class Part:
    """A part of the plugin. A session has one of each, which is registered when first needed."""

    def __init__(self, config: pytest.Config) -> None:
        self.config, self.options = config, options_of(config)

    @classmethod
    def of(cls, config: pytest.Config) -> Self:
        name = f"bitparity-{cls.__name__.lower()}"
        if not config.pluginmanager.has_plugin(name):
            config.pluginmanager.register(cls(config), name)
        return cast(Self, config.pluginmanager.get_plugin(name))


@contextmanager
def as_usage_error() -> Iterator[None]:
    try:
        yield
    except BitparityError as error:
        raise pytest.UsageError(str(error)) from None


@as_usage_error()
def options_of(config: pytest.Config) -> RunOptions:
    parsed = {each.name: config.getoption(f"parity_{each.name}") for each in fields(RunOptions)}
    return RunOptions.from_flags(parsed)


def known_failures_of(config: pytest.Config) -> list[KnownFailure]:
    if _KNOWN not in config.stash:
        if sent := getattr(config, "workerinput", {}).get("parity_known"):
            config.stash[_KNOWN] = _ENTRIES.validate_json(sent)
        else:
            paths = [str(SHIPPED), *options_of(config).known_failures]
            config.stash[_KNOWN] = [entry for path in paths for entry in load_known_failures(path)]
    return config.stash[_KNOWN]


def send_known_failures(config: pytest.Config, workerinput: dict[str, Any]) -> None:
    """A worker on another machine cannot read the controller's files."""
    workerinput["parity_known"] = _ENTRIES.dump_json(known_failures_of(config))


@as_usage_error()
def check_options(config: pytest.Config) -> None:
    options, gateways = options_of(config), getattr(config.option, "tx", ())
    known_failures_of(config)
    # The controller of remote workers needs neither a GPU nor the tensors.
    if all(re.search(r"(^|\*|//)popen(//|$)", each) and "via=" not in each for each in gateways):
        get_target(options.target)
        if options.tensors is not None:
            stored_tensors(options.tensors)


def require_every_word(pattern: str, names: Collection[str]) -> None:
    """A misspelt word of `-k` would drop checks without a trace, so each must be in some name."""
    text = "\n".join(names).lower()
    for word in re.findall(r"[^\s()]+", pattern):
        if word not in _OPERATORS and word.lower() not in text:
            known = {part: None for name in names for part in _parts(name)}
            raise InputError(
                f"-k has a word that matches no check: {unknown_name('name', word, known)}"
            )


def _parts(id: str) -> list[str]:
    contract, *rest = re.split("[:+]", id)
    return [contract, *contract.split("/"), *re.split("[/.]", contract), *rest]
