import pytest
import torch
from sample_results import record_of, results_of, sample_record

from bitparity.conformance import check
from bitparity.reports import diff_records, write_report


def one_result(status, **changes):
    if status is None:
        return record_of([])
    source = results_of("ties" if status in ("fail", "xfail") else "right")[0]
    return record_of(
        [source.model_copy(update={"id": "a/b:k:values", "status": status, **changes})]
    )


@pytest.mark.parametrize(
    ("old", "new", "kind", "regressed"),
    [
        ("pass", "pass", None, False),
        ("pass", "fail", "Newly fails", True),
        ("xfail", "fail", "Newly fails", True),
        ("skip", "crash", "Newly fails", True),
        (None, "fail", "Newly fails", True),
        ("fail", "fail", "Still fails", False),
        ("fail", "crash", "Fails for another cause", False),
        ("fail", "pass", "Fixed", False),
        ("xfail", "xpass", "Fixed", False),
        ("fail", "xfail", "Now a known failure", False),
        ("xfail", "xfail", None, False),
        ("pass", "skip", "No longer tested", True),
        ("pass", "unsupported", "No longer tested", True),
        ("fail", "unsupported", "No longer tested", True),
        ("fail", None, "No longer tested", True),
        ("unsupported", "unsupported", None, False),
        ("unsupported", "pass", "Newly tested", False),
        ("skip", None, None, False),
        ("skip", "pass", "Newly tested", False),
    ],
)
def test_each_change_of_status(old, new, kind, regressed):
    found = diff_records(one_result(old), one_result(new))
    assert ([change.kind for change in found.changes], found.regressed) == (
        [kind] if kind else [],
        regressed,
    )


@pytest.mark.parametrize(
    ("declares", "detail"),
    [
        ({"outputs": ["codes"], "dtypes": ["bfloat16"]}, "it no longer returns scales"),
        ({"dtypes": ["float16"]}, "it no longer takes bfloat16"),
    ],
)
def test_a_narrower_declaration_is_lost_coverage(declares, detail):
    narrower = one_result("pass", declarations=declares)
    (result,) = narrower.results
    result.outputs = [o for o in result.outputs if o.name in declares.get("outputs", [o.name])]
    (change,) = diff_records(one_result("pass"), narrower).changes
    assert (change.kind, change.detail) == ("No longer tested", detail)


def test_accepted_bits_that_change_are_listed_but_only_for_equal_inputs():
    def run(nan, **keywords):
        def cast(x):
            return torch.where(x.isnan(), nan, x.to(torch.float8_e5m2).view(torch.uint8))

        only = ["nonfinite", "values"]
        return record_of(check(cast, "cast/e5m2", only=only, dtypes="float32", **keywords).results)

    first = run(0x7F)
    changed = diff_records(first, run(0x7E))
    assert changed.by_kind() == {"Other bits, still accepted": ["cast/e5m2:cast:nonfinite  codes"]}
    assert not changed.regressed
    reseeded = diff_records(first, run(0x7F, seed=1))
    assert reseeded.changes == []
    assert "1 passing check were not compared" in str(reseeded)


def test_the_command_exits_1_on_a_regression(call, tmp_path):
    write_report(sample_record("right", "refuses", commit="aaa"), tmp_path / "old")
    write_report(sample_record("right", commit="bbb"), tmp_path / "new")
    status, printed = call("diff", "old", "new/results.json")
    assert status == 1
    assert "commit: aaa -> bbb" in printed
    assert "No longer tested (1):\n  cast/e4m3fn:refuses:strides" in printed
    assert call("diff", "old", "new", "--allow-untested")[0] == 0
    assert call("diff", "new", "old", "--markdown")[0] == 0
    assert call("diff", "old", "absent")[0] == 2


def test_what_is_allowed_is_not_listed_as_regressed():
    old, new = sample_record("right", "refuses"), sample_record("right", "tail")
    new.results[0].status = "fail"
    new.results.pop()
    assert diff_records(old, new).verdict() == "Regressed: newly fails 1; no longer tested 1."
    allowed = diff_records(old, new, allow_untested=True)
    verdict = "Regressed: newly fails 1. Other changes: no longer tested 1."
    assert str(allowed).endswith(verdict)
    assert f"**{verdict}**" in allowed.markdown()
    only_lost = diff_records(old, sample_record("right"), allow_untested=True)
    assert only_lost.verdict() == "No regression. Other changes: no longer tested 1."


@pytest.mark.parametrize("status", ["fail", "xfail"])
def test_two_failures_of_one_description_are_told_apart_by_their_pins(status):
    first = one_result(status, pin="bits-1")
    (change,) = diff_records(first, one_result(status, pin="bits-2")).changes
    assert (change.kind, change.detail.endswith("bits-1")) == ("Fails for another cause", True)
    reseeded = one_result(status, pin="bits-2", inputs_digest="other")
    assert not any(change.is_difference for change in diff_records(first, reseeded).changes)


def test_a_kernel_in_anothers_place_is_compared_with_it_and_still_counts_as_a_loss():
    renamed = one_result("pass", id="a/b:other:values", kernel="other")
    renamed.results[0].outputs[0].digest = "other"
    found = diff_records(one_result("pass"), renamed)
    assert found.by_kind() == {
        "Replaced by another kernel": ["a/b:k  other is compared in its place"],
        "Other bits, still accepted": ["a/b:other:values  scales"],
    }
    assert found.regressed
    assert not diff_records(one_result("pass"), renamed, allow_untested=True).regressed


def test_a_new_kernel_beside_an_old_one_replaces_nothing():
    both = record_of(
        [*one_result("fail", id="a/b:new:values").results, *one_result("pass").results]
    )
    assert [change.kind for change in diff_records(one_result("pass"), both).changes] == [
        "Newly fails"
    ]


def test_a_namesake_that_passes_hides_no_failure():
    both = record_of([*one_result("fail").results, *one_result("pass").results])
    assert diff_records(one_result("pass"), both).regressed
