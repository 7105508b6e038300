"""Shards, and `bitparity report`."""

import os

import pytest
from sample_results import sample_record

from bitparity.conformance.core.checks import CHECKS
from bitparity.conformance.plugin.items import share_of
from bitparity.reference import InputError
from bitparity.reports import merge_records, read_record, write_report
from bitparity.reports.model.coverage import not_run
from bitparity.reports.model.merging import latest_results

KERNELS = """
import torch
from bitparity.conformance import implements

@implements("cast/e5m2", dtypes=["float32"])
def right(x):
    return x.to(torch.float8_e5m2)

@implements("cast/e5m2", dtypes=["float32"])
def twice_rounded(x):
    return x.to(torch.bfloat16).to(torch.float8_e5m2)

@implements("cast/e5m2fnuz", dtypes=["float32"])
def other(x):
    return x.to(torch.float8_e5m2fnuz)
"""


def run_checks(folder, out, *more):
    alone = f"--rootdir={folder}", "-c", os.devnull, "-p", "no:cacheprovider"
    pytest.main([str(folder), *alone, f"--parity-out={folder / out}", *more])


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    """The folders `whole`, `shards/1` and `shards/2`."""
    folder = tmp_path_factory.mktemp("runs")
    (folder / "test_sharded.py").write_text(KERNELS)
    for out, more in {
        "whole": [],
        **{f"shards/{n}": [f"--parity-shard={n}/2"] for n in (1, 2)},
    }.items():
        run_checks(folder, out, "-k", "boundaries or tiny or streams", *more)
    return folder


def timeless(record):
    times = {"environment": {"started"}, "results": {"__all__": {"seconds"}}}
    return record.model_dump(exclude=times)


def test_merged_shards_equal_one_whole_run(runs, call, tmp_path):
    assert [len(read_record(runs / f"shards/{n}").results) for n in (1, 2)] == [6, 3]
    assert read_record(runs / "shards/1").passed
    status, printed = call("report", runs / "shards/2", runs / "shards/1")
    merged = tmp_path / "bitparity-report"
    assert status == 1
    assert "30 checks were left out by -k" in printed
    assert timeless(read_record(merged)) == timeless(read_record(runs / "whole"))
    saved = [
        {p.name: p.read_bytes() for p in (f / "failures").iterdir()}
        for f in (merged, runs / "whole")
    ]
    assert saved[0] == saved[1] != {}
    call("report", runs / "shards", "--out", "from-their-folder")
    assert read_record(tmp_path / "from-their-folder") == read_record(merged)


def test_a_missing_shard_is_reported_in_every_view_and_can_be_added_later(runs, call, tmp_path):
    status, printed = call("report", runs / "shards/1", "--out", "part")
    views = [(tmp_path / "part" / n).read_text() for n in ("index.html", "junit.xml", "summary.md")]
    assert status == 1
    assert all("Shard 2 of 2 is missing" in view for view in [printed, *views])
    later = merge_records([read_record(tmp_path / "part"), read_record(runs / "shards/2")])
    assert timeless(later) == timeless(read_record(runs / "whole"))


def test_an_unfinished_shard_leaves_the_merge_incomplete(runs):
    first, second = (read_record(runs / f"shards/{n}") for n in (1, 2))
    second.complete, second.shards.unfinished = False, [2]
    merged = merge_records([first, second])
    assert (merged.complete, merged.shards.unfinished) == (False, [2])


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda r: setattr(r.environment, "seed", 1), r"seed differs \(0, 1\)"),
        (lambda r: setattr(r.environment, "commit", "other"), "commit differs"),
        (lambda r: setattr(r.environment, "sanitizer", "address"), "sanitizer differs"),
        (lambda r: setattr(r.scope, "digest", "other"), "selection of checks differs"),
        (lambda r: setattr(r.shards, "count", 3), "number of shards differs"),
        (lambda r: setattr(r.shards, "held", [1]), "shard 1 of 2 is given twice"),
        (lambda r: setattr(r, "shards", None), "some are not"),
    ],
)
def test_shards_of_different_runs_are_refused(runs, spoil, message):
    first, second = (read_record(runs / f"shards/{n}") for n in (1, 2))
    spoil(second)
    with pytest.raises(InputError, match=message):
        merge_records([first, second])


def test_shards_from_different_gpus_say_so(runs):
    shards = [read_record(runs / f"shards/{n}") for n in (1, 2)]
    for shard, gpu in zip(shards, ("H100", "A100"), strict=True):
        shard.environment.machine["gpu"] = gpu
    environment = merge_records(shards).environment
    assert environment.machine["gpu"] == "A100 | H100"
    assert "differ in their gpu" in environment.caveats[0]


def test_a_record_names_the_sanitiser_that_its_workers_ran_under(runs, call, monkeypatch):
    monkeypatch.setenv("BITPARITY_SANITIZER", "memcheck")
    run_checks(runs, "sanitised", "-k", "right and tiny")
    assert read_record(runs / "sanitised").environment.sanitizer == "memcheck"
    assert "under --sanitize memcheck" in call("report", runs / "sanitised")[1]
    assert "sanitizer: memcheck" in (runs / "sanitised/summary.md").read_text()


@pytest.mark.parametrize("count", [1, 2, 3, 5, 12])
def test_each_check_is_in_one_shard_and_no_shard_is_empty(count):
    ids = [f"a/b:{kernel}:{check}" for kernel in "xyz" for check in "pqrs"]
    shares = [share_of(ids, number, count) for number in range(1, count + 1)]
    assert all(shares)
    assert sorted(id for share in shares for id in share) == ids


def test_runs_of_other_checks_are_merged_and_runs_of_the_same_become_columns(call, tmp_path):
    for name in ("right", "tail", "ties"):
        write_report(sample_record(name), tmp_path / name)
    call("report", "right", "tail", "--out", "merged")
    assert len(read_record(tmp_path / "merged").results) == 4

    status, printed = call("report", "right", "ties", "--out", "columns")
    assert (status, "1 of 2 records conforms" in printed) == (1, True)
    assert (
        "| `quantize/mxfp4.floor` | 2 pass, 1 needs a GPU | ❌ `values`. Newly fails: `values`."
        in (tmp_path / "columns/summary.md").read_text()
    )
    assert read_record(tmp_path / "columns/2") == read_record(tmp_path / "ties")


@pytest.fixture(scope="module")
def parts(runs):
    """Records by their -k, and how many checks there are."""
    patterns = ("tiny and right", "streams", "not (tiny and right or streams)")
    for number, pattern in enumerate(patterns):
        skips = [f"--parity-skip={check}" for check in CHECKS if check != "tiny"]
        run_checks(runs, f"parts/{number}", "-k", pattern, *skips)
    records = [read_record(runs / f"parts/{number}") for number in range(len(patterns))]
    return records, sum(len(record.results) for record in records)


def test_a_merge_keeps_what_its_parts_left_out(parts, call, tmp_path, runs):
    (first, second, rest), total = parts
    status, printed = call("report", runs / "parts/0", runs / "parts/1", "--out", "merged")
    left_out = f"{total - 4} checks were left out by -k tiny and right or streams"
    views = [(tmp_path / "merged" / name).read_text() for name in ("index.html", "summary.md")]
    assert status == 0
    assert all(left_out in view for view in (printed, *views))
    for whole in ([first, second, rest], [read_record(tmp_path / "merged"), rest]):
        scope = merge_records(whole).scope
        assert (scope.selected, scope.deselected) == (total, 0)


def test_parts_with_other_kernels_or_no_scope_hide_nothing(parts):
    (first, second, _), total = parts
    verified = sample_record("tail", commit=first.environment.commit)
    assert merge_records([first, verified]).scope.deselected == total - 1
    other = second.model_copy(deep=True)
    for chosen_from in ({"other kernels": total}, {}):
        other.scope.chosen_from = chosen_from
        assert merge_records([first, other]).scope.deselected == 2 * total - 4
    other.results.pop()
    assert "1 selected check with no result" in not_run(merge_records([first, other]))


def test_a_shard_that_never_got_going_is_missing(runs, parts, call):
    assert call("check", "missing.py", "--shard", "2/2", "--out", "broken")[0] == 2
    status, printed = call("report", runs / "shards/1", "broken")
    assert (status, "Shard 2 of 2 is missing" in printed) == (1, True)
    assert call("report", runs / "parts/0", "broken", "--merge")[0] == 1


def test_plain_pytest_refuses_a_word_that_matches_nothing(runs, capsys):
    run_checks(runs, "misspelt", "-k", "tiny or boundries")
    assert "Did you mean 'boundaries'" in capsys.readouterr().err
    assert not read_record(runs / "misspelt").complete


def test_a_report_never_replaces_its_own_sources(call, tmp_path):
    for name in ("right", "tail", "ties"):
        write_report(sample_record(name), tmp_path / name)
    before = (tmp_path / "right/results.json").read_bytes()
    assert call("report", "right", "tail", "--out", "right")[0] == 2
    assert call("report", "right", "ties", "--out", "right")[0] == 2
    assert "more than one record" in call("report", "right", "right", "--merge")[1]
    (tmp_path / "ties/results.json").rename(tmp_path / "right/old.json")
    assert "is that of right/results.json" in call("report", "right/old.json")[1]
    (tmp_path / "right/index.html").unlink()
    assert call("report", "right")[0] == 0
    assert (tmp_path / "right/index.html").exists()
    assert (tmp_path / "right/results.json").read_bytes() == before


def test_a_rerun_of_another_commit_replaces_only_its_own_results(runs, call, tmp_path):
    rerun = read_record(runs / "whole")
    rerun.environment.started, rerun.environment.commit = "2099-01-01T00:00:00+00:00", "mended"
    rerun.results = [
        result.model_copy(update={"status": "pass", "failure": None})
        for result in rerun.results
        if result.failed
    ]
    write_report(rerun, tmp_path / "rerun")
    status, printed = call("report", "rerun", runs / "whole", "--update", "--out", "updated")
    updated, whole = read_record(tmp_path / "updated"), read_record(runs / "whole")
    assert (whole.passed, status, "latest result from several runs" in printed) == (False, 0, True)
    assert [r.id for r in updated.results] == [r.id for r in whole.results]
    assert updated.environment.started == rerun.environment.started
    assert not_run(updated) == ["30 checks were left out"]
    assert not list((tmp_path / "updated").glob("failures/*"))


def test_a_rerun_hides_no_failure_by_skipping_it_or_by_stopping(runs):
    whole, rerun = read_record(runs / "whole"), read_record(runs / "whole")
    for result in rerun.results:
        result.status, result.failure = "skip", None
    assert latest_results([whole, rerun]).results == whole.results
    whole.scope.deselected = rerun.scope.deselected = 0
    rerun.complete, rerun.results = False, []
    assert not latest_results([whole, rerun]).complete
    assert latest_results([rerun, whole]).complete
    del whole.results[0]
    assert not latest_results([rerun, whole]).complete


def test_what_is_no_rerun_is_refused(runs, call):
    with pytest.raises(InputError, match="profile differs"):
        latest_results([sample_record("right"), sample_record("right", profile="standard")])
    for arguments in (["shards"], ["whole"]):
        assert call("report", *(runs / each for each in arguments), "--update")[0] == 2
