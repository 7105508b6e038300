"""Each planted fault is caught and named on one small call, which its twin passes.

benchmarks/planted_faults.py shows that a quick check finds such a call.
"""

import re

import pytest

from bitparity.conformance import assert_matches
from zoo.attention_faults import FAULTS, TWINS

CALLS = {
    "table-wraps": {"requests": [(1, 4200)], "pattern": "uniform"},
    "stops-at-4096-keys": {"requests": [(1, 4300)], "pattern": "uniform"},
    "stale-value-page": {"requests": [(8, 64)], "pattern": "selecting"},
    "full-last-page-dropped": {"requests": [(2, 48), (1, 20), (1, 32)]},
    "unmasked-values": {"nan": True},
    "weights-saturate": {"requests": [(6, 400), (6, 300)], "pattern": "late-maximum uniform"},
    "sum-not-rescaled": {"requests": [(6, 400), (6, 300)], "pattern": "late-maximum uniform"},
    "maximum-starts-at-zero": {"pattern": "large-scores selecting"},
    "weights-in-fp8": {"requests": [(9, 9)], "pattern": "Gaussian"},
    "scores-2-percent-off": {"pattern": "dyadic"},
    "softcap-ignored": {"pattern": "large-scores"},
}


@pytest.mark.sampled(every=2)
@pytest.mark.parametrize("fault", FAULTS, ids=lambda fault: fault.name)
def test_a_fault_is_named_and_its_twin_passes(call, fault):
    options = {name: value for name, value in fault.keywords.items() if name != "dtypes"}
    arguments = tuple(
        call(**CALLS.get(fault.name.removeprefix("attention-"), {}), **options).values()
    )
    assert_matches(fault.contract, arguments, TWINS[fault.name](*arguments), **options)
    with pytest.raises(AssertionError) as failure:
        assert_matches(fault.contract, arguments, fault.build()(*arguments), **options)
    assert re.search("^Pin: ([^#\\s]+)", str(failure.value), re.MULTILINE)[1] in fault.causes
