"""Real runs side by side, in Chromium. The page must say what `bitparity diff` says."""

import contextlib
import re
from pathlib import Path

import pytest
import torch
from playwright.sync_api import expect
from sample_results import record_of, sample_record

from bitparity.conformance import check
from bitparity.conformance.cli.reporting import report
from bitparity.reports import diff_records, read_record, write_report
from bitparity.reports.views.columns import columns_of
from bitparity.reports.views.files import names_of

ROWS = ".rows > tr:not(.opened):visible"
KNOWN = """
version = 1
[[known]]
contract = "*"
kernel = "excused"
check = "boundaries"
pin = "{pin}"
reason = "To be fixed in May."
"""


def right(x, dtype):
    return x.to(dtype)


def rounds_twice(x, dtype):
    return x.bfloat16().to(dtype)


def rounds_through_half(x, dtype):
    return x.half().to(dtype)


def other_nan(x, dtype):
    return torch.where(x.isnan(), 0x7E, x.to(dtype).view(torch.uint8))


# By kernel: its format, and its function before and after.
STORY = {
    "recast": ("e5m2fnuz", rounds_twice, rounds_through_half),
    "nan": ("e5m2", right, other_nan),
    "excused": ("e4m3fnuz", rounds_twice, rounds_twice),
}


def run(name, format, function, only=("boundaries", "nonfinite"), **keywords):
    dtype = getattr(torch, f"float8_{format}")
    return check(
        lambda x: function(x, dtype),
        f"cast/{format}",
        name=name,
        dtypes="float32",
        only=only,
        **keywords,
    ).results


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """It holds the reports `main` and `my branch`, and their comparison in `compared`."""
    folder = tmp_path_factory.mktemp("runs")
    old = [r for name, (format, was, _) in STORY.items() for r in run(name, format, was)]
    (folder / "known.toml").write_text(KNOWN.format(pin=old[-2].pin))
    known = {"known_failures": folder / "known.toml"}
    new = [r for name, (format, _, now) in STORY.items() for r in run(name, format, now, **known)]
    # `ties` fails alike in both, and `refuses` is gone.
    write_report(record_of(old + sample_record("ties", "refuses").results), folder / "main")
    write_report(record_of(new + sample_record("ties").results), folder / "my branch")
    with contextlib.chdir(folder):
        assert report([Path("main"), Path("my branch")], Path("compared"), None, (), False) == 1
    return folder


@pytest.fixture
def address(folder):
    return (folder / "compared/index.html").as_uri()


def test_the_page_marks_what_the_command_lists(visit, folder, address):
    found = diff_records(read_record(folder / "main"), read_record(folder / "my branch"))
    assert [(change.kind, change.id) for change in found.changes] == [
        ("Fails for another cause", "cast/e5m2fnuz:recast:boundaries"),
        ("Other bits, still accepted", "cast/e5m2:nan:nonfinite"),
        ("Now a known failure", "cast/e4m3fnuz:excused:boundaries"),
        ("Still fails", "quantize/mxfp4.floor:ties:values"),
        ("No longer tested", "cast/e4m3fn:refuses:strides"),
    ]
    page = visit(address)
    expect(page.locator("main thead th")).to_have_text(["contract", "main", "my branch"])
    expect(page.locator(".changes td").last).to_have_text(f"Against main: {found.verdict()}")
    page.get_by_label("Rows", exact=True).select_option("differs")
    expect(page.locator(f"{ROWS} > th")).to_have_text(
        ["cast/e5m2fnuz", "cast/e4m3fnuz", "cast/e5m2", "cast/e4m3fn"]
    )
    assert set(page.locator(f"{ROWS} .difference").all_inner_texts()) == {
        f"≠ {change.kind}: {change.result.check}"
        for change in found.changes
        if change.kind != "Still fails"
    }


@pytest.mark.parametrize("width", [400, 1280])
def test_each_difference_opens_with_both_sides(visit, address, width):
    page = visit(address, width=width)
    sides = {
        "Fails for another cause": ["main: fail .*bfloat16", "my branch: fail .*[^b]float16"],
        "Other bits": ["main: pass", "my branch: pass"],
        "Now a known failure": ["main: fail", "my branch: xfail"],
        "No longer tested": ["main: unsupported .*contiguous", "my branch: not run"],
    }
    for kind, patterns in sides.items():
        page.locator(".difference", has_text=kind).click()
        shown = [" ".join(t.split()) for t in page.locator(".opened .pair > div").all_inner_texts()]
        assert all(map(re.match, patterns, shown)), shown
        assert len(shown) == 2
        box = page.locator(".opened .result").bounding_box()
        assert 0 <= box["x"] < box["x"] + box["width"] <= width
    assert page.evaluate("document.body.scrollWidth") <= width


def test_a_filter_and_an_open_difference_survive_a_reload_and_back(visit, address):
    page = visit(address)
    page.get_by_label("Rows", exact=True).select_option("differs")
    page.locator(".difference", has_text="Other bits").click()
    page.reload()
    expect(page.locator(".opened h4")).to_have_text("nonfinite codes")
    expect(page.locator(".opened h4")).to_be_in_viewport()
    expect(page.locator(ROWS)).to_have_count(4)
    page.go_back()
    page.go_back()
    expect(page.locator(ROWS)).to_have_count(5)


def test_a_side_leads_to_its_records_page_and_that_leads_back(browser, address):
    with browser.new_page() as page:
        page.goto(address)
        page.locator(".difference", has_text="another cause").click()
        page.locator(".opened").get_by_role("link", name="main", exact=True).click()
        expect(page).to_have_url(re.compile("/compared/1/index.html#cast/e5m2fnuz:recast:bound"))
        expect(page.locator(".opened .cause")).to_contain_text("bfloat16")
        page.get_by_role("link", name="comparison").click()
        expect(page).to_have_url(address)


@pytest.mark.parametrize(
    ("paths", "names"),
    [
        (["runs/h100/results.json", "b200/results.json"], ["h100", "b200"]),
        (["a/x/report/results.json", "b/x/report/results.json"], ["a/x/report", "b/x/report"]),
        (["vllm-0.36.json.gz", "runs/old.json"], ["vllm-0.36", "old"]),
        (["results.json", "a/../results.json"], ["here", "here (2)"]),
    ],
)
def test_columns_are_named_after_their_folders(paths, names, tmp_path, monkeypatch):
    (tmp_path / "here").mkdir()
    monkeypatch.chdir(tmp_path / "here")
    assert names_of(list(map(Path, paths))) == names


def test_each_version_is_compared_with_the_first_of_its_own_library():
    records = [sample_record(name) for name in ("right", "ties", "right", "ties")]
    columns = columns_of(records, ["a 1", "b 1", "a 2", "b 2"])
    assert [column.baseline.label for column in columns[1:]] == ["a 1", "a 1", "b 1"]
