"""The in-tree scale kernels, under the options that a quick run leaves to higher profiles."""

import pytest

from bitparity.conformance.engine import run_check
from bitparity.conformance.in_tree import in_tree_kernel
from bitparity.conformance.in_tree.scales import SCALE_OPTIONS
from bitparity.conformance.settings import Settings
from bitparity.device.targets import get_target


@pytest.mark.parametrize(("contract", "options"), SCALE_OPTIONS)
def test_fixed_values(contract, options):
    kernel = in_tree_kernel(contract, options, get_target(), None)
    checks = ("boundaries", "tiny", "nonfinite")
    assert [run_check(kernel, check, Settings()).result.status for check in checks] == ["pass"] * 3
