import pytest

from bitparity.conformance import Verdict
from zoo import FAULTS
from zoo.correct import CORRECT
from zoo.specimen import causes_in

# No change to the reference reproduces this, and its mismatches share no place or kind of value.
CAUGHT_BUT_UNEXPLAINED = {"cu-e2m1-unclamped"}
# Their diagnosis takes seconds, so they are left to benchmarks/planted_faults.py.
SLOW = {
    "moe-capacity-of-128",
    "moe-slot-1-of-previous-token",
    "moe-map-taken-as-in-order",
    "moe-weight-on-the-input",
    "moe-pairs-in-16-bits",
    "moe-up-before-gate",
    "moe-h-not-requantised",
    "moe-first-experts-scales",
    "moe-weights-in-bfloat16",
    *(
        "cache-16-bit-pages",
        "cache-only-minus-one",
        "cache-first-head-scale",
        "cache-e5m2-unclamped",
    ),
    *("cache-first-32-heads", "cache-v-scales-linear", "cache-divides-in-bfloat16"),
    *("rope-table-in-bfloat16", "rope-position-from-1"),
    # tests/attention names each of these on one call.
    *(each.name for each in FAULTS if each.contract == "attention/paged"),
}


@pytest.mark.sampled(every=15)
@pytest.mark.parametrize(
    "fault",
    [
        pytest.param(each, id=each.name, marks=[pytest.mark.gpu] if each.needs_gpu else [])
        for each in FAULTS
        if each.name not in SLOW
    ],
)
def test_a_planted_fault_is_caught_and_named(fault):
    # Up to the first check that names a cause. benchmarks/planted_faults.py hears them all.
    verdict = Verdict([])
    for result in fault.results():
        verdict.results.append(result)
        if causes_in(verdict):
            break
    wanted = {"named", "caught"} if fault.name in CAUGHT_BUT_UNEXPLAINED else {"named"}
    assert fault.score(verdict) in wanted, str(verdict)


def test_erf_is_the_only_fault_of_its_kernel_up_to_the_largest_float():
    (fault,) = (each for each in FAULTS if each.name == "erf-for-tanh")
    assert causes_in(fault.check(only="boundaries")) == {"erf-gelu"}


@pytest.mark.slow
@pytest.mark.parametrize("specimen", CORRECT, ids=lambda specimen: specimen.name)
def test_a_correct_kernel_raises_no_alarm_under_20_seeds(specimen):
    # Without tensors, `values` is the only check that the seed reaches.
    for seed in range(20):
        verdict = specimen.check(seed=seed, only=None if seed == 0 else "values")
        assert verdict.passed, str(verdict)


@pytest.mark.slow
def test_erf_is_named_however_its_slope_is_summed():
    (fault,) = (each for each in FAULTS if each.name == "erf-slope")
    assert causes_in(fault.check(only="sizes")) == {"erf-gelu"}
