"""No command replaces another's file, or leaves an earlier verdict behind."""

import errno
import os
import shutil

import pytest
import torch
from command import ROOT, assert_says_incomplete, write_green_report
from sample_results import sample_record

from bitparity.conformance.policy import TensorSaver
from bitparity.reference.base.errors import BitparityError
from bitparity.reports import read_record, write_report
from bitparity.reports.model.local_paths import portable_text
from bitparity.reports.views.writing import is_ours

DATA = ROOT / "tests/data"
# Near misses: what a project is likely to have under these names.
THEIRS = {
    "results.json": '{"schema": 1, "accuracy": 0.9}',
    "index.html": "<!doctype html>\n<title>bitparity: our notes</title>",
    "junit.xml": '<?xml version="1.0"?><testsuites><testsuite name="bitparity"/></testsuites>',
    "summary.md": "## bitparity on our H100\n",
}
RIGHT = "import torch\ndef cast(x): return x.to(torch.float8_e5m2)\n"
CHECK = "check", "right.py:cast", "--contract", "cast/e5m2", "-k", "tiny"


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.mark.parametrize(
    ("arguments", "names"),
    [
        (["run"], THEIRS),
        (CHECK, THEIRS),
        (["verify", "cases"], THEIRS),
        (["report", "green"], THEIRS),
        (["report", "green", "green", "--columns"], ["index.html", "junit.xml", "summary.md"]),
        (["inspect", "model"], ["inspection.json", "inspection.html", "statistics.csv"]),
        (["bench", "--target", "host"], ["bench.json", "results.safetensors"]),
    ],
)
def test_a_file_in_the_way_is_named_and_nothing_is_written(call, tmp_path, arguments, names):
    write_green_report(tmp_path / "green")
    for name in names:
        path = tmp_path / f"with-{name}" / name
        path.parent.mkdir()
        path.write_text(THEIRS.get(name, "theirs"))
        before = contents(path.parent)
        status, printed = call(*arguments, "--out", path.parent)
        assert (status, f"{path} is in the way" in printed) == (2, True)
        assert contents(path.parent) == before


def test_a_record_is_not_rendered_over_the_page_of_a_project(call, tmp_path):
    shutil.copy(DATA / "records/schema-1/results.json", tmp_path / "baseline.json")
    (tmp_path / "index.html").write_text(THEIRS["index.html"])
    before = contents(tmp_path)
    assert call("report", "baseline.json")[0] == 2
    assert contents(tmp_path) == before


def test_nor_do_the_probe_pytest_the_library_and_the_saver_replace_a_file(call, tmp_path):
    saver = TensorSaver(tmp_path)
    saver("layer", "weight", torch.ones(2, 2), 0)
    TensorSaver(tmp_path)("layer", "weight", torch.zeros(2, 2), 0)
    (tensor,) = tmp_path.glob("*.safetensors")
    (tmp_path / "failures").mkdir()
    for path in (tensor, tmp_path / "probe.npz", tmp_path / "failures/a.npz"):
        torch.save({"theirs": 1}, path)
    before = contents(tmp_path)
    assert "probe.npz is in the way" in call("probe", "--target", "host")[1]
    with pytest.raises(BitparityError, match="is in the way"):
        TensorSaver(tmp_path)("layer", "weight", torch.ones(2, 2), 0)
    with pytest.raises(BitparityError, match="is in the way"):
        write_report(sample_record("right"), tmp_path, {"failures/a.npz": b"ours"})
    assert contents(tmp_path) == before
    (tmp_path / "junit.xml").write_text(THEIRS["junit.xml"])
    assert (
        pytest.main([f"--parity-out={tmp_path}", "-c", os.devnull]) == pytest.ExitCode.USAGE_ERROR
    )
    assert (tmp_path / "junit.xml").read_text() == THEIRS["junit.xml"]


def test_a_link_an_empty_file_and_a_pipe_are_not_ours(tmp_path):
    (tmp_path / "link").symlink_to(DATA / "probe_h100.npz")
    (tmp_path / "empty").touch()
    os.mkfifo(tmp_path / "pipe")
    assert not any(map(is_ours, [*tmp_path.iterdir(), DATA / "layouts.npz"]))


def test_what_the_first_release_wrote_is_ours():
    folders = (DATA / "records/schema-1", DATA / "beginnings")
    paths = [DATA / "probe_h100.npz", *(path for folder in folders for path in contents(folder))]
    assert len(paths) > 14
    assert [path for path in paths if not is_ours(path)] == []


@pytest.mark.parametrize(
    "arguments",
    [
        ["check", "missing.py"],
        ["check"],
        ["run", "--profile", "quik"],
        ["run", "--profle", "quick"],
        ["run", "-n", "0"],
        ["verify", "missing"],
        ["verify"],
        ["report", "missing"],
        ["report", "other", "other", "--merge"],
    ],
)
def test_a_wrong_call_withdraws_the_verdict_and_loses_nothing(call, tmp_path, arguments):
    write_green_report(tmp_path / "other")
    out = write_green_report(tmp_path / "out")
    record = (out / "results.json").read_bytes()
    failures = contents(shutil.copytree(DATA / "records/schema-1/failures", out / "failures"))
    for _ in range(2):
        assert call(*arguments, "--out=out")[0] == 2
        assert_says_incomplete(out)
        assert (out / "results.superseded.json").read_bytes() == record
        assert contents(out / "failures") == failures
    write_green_report(out)
    assert not (out / "results.superseded.json").exists()


def test_help_and_a_mistyped_record_leave_the_report_alone(call, tmp_path):
    out = write_green_report(tmp_path / "bitparity-report")
    before = contents(out)
    assert call("check", "--help")[0] == 0
    assert call("report", "mistyped")[0] == 2
    assert call("report", out, "mistyped", "--out", out)[0] == 2
    assert contents(out) == before


def fill_the_disk(monkeypatch, at):
    """A file cannot be finished if it holds the bytes `at`."""

    def fsync(descriptor):
        with open(f"/dev/fd/{descriptor}", "rb") as file:
            if at in file.read():
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(os, "fsync", fsync)


@pytest.mark.slow
@pytest.mark.parametrize("at", [b'"complete":true', "✓ Conforms".encode()])
def test_a_disk_that_fills_up_during_a_run_leaves_it_incomplete(call, tmp_path, monkeypatch, at):
    (tmp_path / "right.py").write_text(RIGHT)
    out = write_green_report(tmp_path / "bitparity-report")
    fill_the_disk(monkeypatch, at)
    status, printed = call(*CHECK)
    assert (status, "cannot be written (No space left on device)" in printed) == (2, True)
    assert_says_incomplete(out)
    assert not list(out.glob(".*.partial"))


def test_a_disk_that_takes_nothing_leaves_no_report(call, tmp_path, monkeypatch):
    out = write_green_report(tmp_path / "bitparity-report")
    fill_the_disk(monkeypatch, b"")
    assert call("run")[0] == 2
    assert [path.name for path in out.glob("[!.]*")] == ["results.superseded.json"]
    assert read_record(out / "results.superseded.json").passed


@pytest.mark.parametrize(
    ("text", "stored"),
    [
        ("{here}/src/k.cuh:3:1: error", "src/k.cuh:3:1: error"),
        ("no file '/usr/lib/libk.so'", "no file '.../libk.so'"),
        ("PATH=/usr/bin:/usr/local/sbin", "PATH=.../bin:.../sbin"),
        ("https://example.org/usr/lib and cast/usr/lib and a /b/c", None),
    ],
)
def test_paths_are_shortened_and_other_text_is_kept(tmp_path, monkeypatch, text, stored):
    monkeypatch.chdir(tmp_path)
    assert portable_text(text.format(here=tmp_path)) == (stored or text)
