"""The in-tree scale kernels, under the options that a quick run leaves to higher profiles."""

import pytest

from bitparity.conformance.adapters.in_tree import in_tree_kernel
from bitparity.conformance.adapters.in_tree.casts import claims
from bitparity.conformance.core.settings import Settings
from bitparity.conformance.engine.run import run_check
from bitparity.device.runtime.targets import get_target


@pytest.mark.parametrize(
    ("contract", "options"), [each for each in claims(True) if each[0].startswith("scale/")]
)
def test_fixed_values(contract, options):
    kernel = in_tree_kernel(contract, options, get_target(), None)
    checks = ("boundaries", "tiny", "nonfinite")
    assert [run_check(kernel, check, Settings()).result.status for check in checks] == ["pass"] * 3
