"""The mutants of `benchmarks/unseen_faults.py`: their witnesses, their trials and their scores."""

import lzma
import os
import signal

import ml_dtypes
import numpy as np
import pytest
import recording
import unseen_faults
from mutation import tally, trials
from mutation.mutant import Mutant
from mutation.scoring import Target
from mutation.subjects.table import SUBJECTS
from mutation.witnesses import difference

from bitparity.conformance.ops.catalogue import contract_names
from bitparity.reports.model.record import Cause

BY_NAME = {subject.name: subject for subject in SUBJECTS}


def edit(name, after):
    subject = BY_NAME[name]
    return subject, next(m for m in unseen_faults.mutants_of(subject) if m.after == after)


def test_every_family_has_a_subject():
    families = {name.partition("/")[0] for name in contract_names()} - {"acme"}
    assert families <= {subject.family for subject in SUBJECTS}


def test_no_other_seed_draws_an_edit_of_seed_0():
    names = ["fp8_groups", "swiglu.cu"]
    edits = [[(s.name, m.after) for s, m in unseen_faults.drawn(seed, names)] for seed in (0, 1, 2)]
    assert edits[0]
    assert set(edits[0]).isdisjoint(edits[1])
    assert edits[1] != edits[2]
    assert sorted(edits[1]) == sorted(edits[2])


def test_the_record_is_the_tally_of_the_stored_log():
    rows = tally.rows_in(lzma.decompress(tally.STORED_LOG.read_bytes()).decode())
    assert recording.load()["unseen-faults"].rows == tally.table(rows)


def test_a_rare_tip_to_the_next_value_is_a_witness_only_under_an_exact_contract():
    right = np.ones(1 << 14, ml_dtypes.bfloat16)
    rarely, often, far = right.copy(), right.copy(), right.copy()
    rarely[:4], often[::8], far[0] = 1 + 2**-7, 1 + 2**-7, 1 + 2**-5
    found = [difference(right, each, "float32") for each in (right, rarely, often, far)]
    assert found == ["none", "slight", "clear", "clear"]
    assert difference(right, rarely, "none") == "clear"
    assert difference(right, far, "16 bits") == "slight"


@pytest.mark.parametrize(
    ("id", "text", "alternatives", "expected"),
    [
        ("limit=240", "it scales amax to 240", [], "at the step"),
        ("div:constant=240", "`div` has 240, in `scales = amax / 448`", [], "at the step"),
        ("gain", "the scales are 1.87 times the right value", [], "at the step"),
        ("gain", "the codes are 0.54 times the right value", [], "described"),
        ("later-rows", "only the first row is right", [], "described"),
        ("rounding=up", "values round up", [], "elsewhere"),
        ("amax:gain=2", "it is doubled, in `amax = x.amax()`", [], "elsewhere"),
        ("amax:gain=2", "in `amax = x.amax()`", ["in `scales = amax / 448`"], "among its rivals"),
    ],
)
def test_a_cause_is_scored_by_the_step_that_it_names(id, text, alternatives, expected):
    cause = Cause(id=id, kind="fault", text=text, alternatives=alternatives)
    assert Target(*edit("fp8_groups", "scale = amax / 240.0")).score(cause) == expected


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_trial_tells_a_kernel_that_dies_from_a_failure_of_bitparity(monkeypatch):
    def die(*arguments):
        os.kill(os.getpid(), signal.SIGKILL)

    subject, mutant = edit("fp8_groups", "scale = amax / 240.0")
    bench = trials.Bench(subject)
    kernels = {"no witness": subject.kernel, "kernel raised": int, "kernel crashed or hung": die}
    for expected, kernel in kernels.items():
        assert bench.trial(Mutant("", "", 0, lambda k=kernel: k))["score"] == expected
    assert bench.trial(mutant)["score"] == "at the step"
    monkeypatch.setattr(trials, "first_failure", die)
    assert bench.trial(mutant)["score"] == "bitparity failed"
