"""Set-up that bitparity's own tests and its shipped suite share."""

import os

import hypothesis
import pytest

from bitparity.conformance.calling.startup import keep_freed_memory, lasting_objects

# Workers are the parallelism; a thread pool in each would only make them fight.
os.environ.setdefault("OMP_NUM_THREADS", "1")
keep_freed_memory()

hypothesis.settings.register_profile(
    "bitparity", derandomize=True, database=None, deadline=None, max_examples=40
)
hypothesis.settings.load_profile("bitparity")


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    with lasting_objects():
        return (yield)


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu"):
        import torch

        if not torch.cuda.is_available():
            pytest.skip("needs a GPU")
