"""The in-tree kernels under every check, or whichever kernels the `--parity-*` options select."""

from contextlib import nullcontext

import pytest

from bitparity.conformance.calling.startup import lasting_objects
from bitparity.conformance.calling.watchdog import time_limit

with lasting_objects():
    from bitparity.conformance.adapters.selection import selected_kernels
    from bitparity.conformance.core.kernel import Kernel
    from bitparity.conformance.plugin.options import options_of


def bitparity_kernels(config: pytest.Config) -> list[Kernel]:
    options = options_of(config)
    with time_limit(options.timeout) if hasattr(config, "workerinput") else nullcontext():
        return selected_kernels(options)
