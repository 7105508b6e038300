"""The in-tree kernels under every check, or whichever kernels the `--parity-*` options select."""

from contextlib import nullcontext

import pytest

from bitparity.conformance.calling.startup import lasting_objects
from bitparity.conformance.calling.watchdog import time_limit

with lasting_objects():
    from bitparity.conformance.adapters.selection import Selection
    from bitparity.conformance.core.kernel import Kernel


def bitparity_kernels(config: pytest.Config) -> list[Kernel]:
    option = config.option
    selection = Selection(
        target=option.parity_target,
        profile=option.parity_profile,
        sources=option.parity_kernels,
        libraries=option.parity_library,
        specs=option.parity_check,
        contract=option.parity_contract,
        keywords=option.parity_set,
        device=option.parity_device,
    )
    with time_limit(option.parity_timeout) if hasattr(config, "workerinput") else nullcontext():
        return selection.kernels()
