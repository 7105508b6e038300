import pytest

from bitparity.conformance.adapters.in_tree import in_tree_kernel
from bitparity.device.runtime.targets import get_target


@pytest.fixture(scope="session")
def target():
    return get_target("auto")


@pytest.fixture
def in_tree(target):
    return lambda name, **options: in_tree_kernel(name, options, target, None).function
