"""The plugin's options as settings, checked before anything runs."""

from pathlib import Path

import pytest

from bitparity.conformance.inputs.tensors import stored_tensors
from bitparity.conformance.kernel import check_names
from bitparity.conformance.known import SHIPPED, KnownFailure, load_known_failures
from bitparity.conformance.settings import Settings
from bitparity.device.targets import get_target
from bitparity.reference.errors import BitparityError, InputError
from bitparity.reports.files import prepare_folder

_KNOWN = pytest.StashKey[list[KnownFailure]]()
_LONGEST_TIMEOUT = 7 * 24 * 3600


def settings_of(config: pytest.Config) -> Settings:
    option = config.option
    skip = check_names("skip", option.parity_skip)
    return Settings.of(option.parity_profile, option.parity_seed, option.parity_tensors, skip)


def known_failures_of(config: pytest.Config) -> list[KnownFailure]:
    if _KNOWN not in config.stash:
        paths = [SHIPPED, *config.option.parity_known_failures]
        config.stash[_KNOWN] = [entry for path in paths for entry in load_known_failures(path)]
    return config.stash[_KNOWN]


def check_options(config: pytest.Config) -> None:
    option = config.option
    try:
        settings_of(config)
        known_failures_of(config)
        get_target(option.parity_target)
        if not 0 < option.parity_timeout <= _LONGEST_TIMEOUT:
            raise InputError(
                f"timeout is {option.parity_timeout}; give seconds above 0, up to a week."
            )
        if option.parity_tensors is not None:
            stored_tensors(option.parity_tensors)
        if option.parity_out:
            prepare_folder(Path(option.parity_out))
    except BitparityError as error:
        raise pytest.UsageError(str(error)) from None
