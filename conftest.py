"""Set-up that bitparity's own tests and its shipped suite share."""

import os
from collections import Counter
from pathlib import Path

import hypothesis
import pytest

from bitparity.conformance.calling.startup import keep_freed_memory, lasting_objects

SUITE = Path(__file__).parent / "conformance/suite"
ONE_CLAIM_IN = 5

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


# Before -m chooses.
@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Marks as slow all but a sample of a long list of cases, and of each operation's claims."""
    cases, claims, places = Counter(), Counter(), {}
    for item in items:
        if sampled := item.get_closest_marker("sampled"):
            place, every = cases[item.function], sampled.kwargs["every"]
            cases[item.function] += 1
        elif item.path.parent == SUITE:
            operation = item.kernel.contract.name.partition("/")[0]
            if item.kernel.id not in places:
                places[item.kernel.id] = claims[operation]
                claims[operation] += 1
            place, every = places[item.kernel.id], ONE_CLAIM_IN
        else:
            continue
        if place % every:
            item.add_marker(pytest.mark.slow)


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu"):
        import torch

        if not torch.cuda.is_available():
            pytest.skip("needs a GPU")
