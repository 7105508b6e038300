"""The folder of `--parity-out`, from the start of a run to its end."""

from contextlib import ExitStack, suppress
from pathlib import Path

import pytest

from bitparity.conformance.calling.interrupts import interruptible
from bitparity.reference.base.errors import BitparityError
from bitparity.reports.views.files import reporting_into, withdraw_report


def withdraw(folder: str) -> None:
    # If it cannot be done, `hold` says why.
    with suppress(BitparityError):
        withdraw_report(Path(folder))


def hold(config: pytest.Config) -> None:
    held = ExitStack()
    config.add_cleanup(held.close)
    try:
        held.enter_context(reporting_into(Path(config.option.parity_out)))
    except BitparityError as error:
        raise pytest.UsageError(str(error)) from None
    held.enter_context(interruptible())
