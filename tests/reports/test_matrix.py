"""The page of libraries. Above all, it must not charge a library with more than was shown."""

import shutil

import pytest
from command import ROOT
from markdown_it import MarkdownIt
from playwright.sync_api import expect
from sample_results import HOSTILE, SHOWN, sample_record

from bitparity.conformance.cli.publishing import publish
from bitparity.reference import InputError
from bitparity.reports import write_report
from bitparity.reports.model.libraries import library_of

LIBRARIES = ROOT / "examples/libraries"
NOTES = "version = 1\nstarted = 2026-01-01T00:00:00+00:00\n"
FINDING = '[[finding]]\nkernels = ["{}"]\nstanding = "{}"\nnote = "Seen twice."\n'


@pytest.fixture(scope="module")
def address(tmp_path_factory):
    path = tmp_path_factory.mktemp("matrix") / "libraries.html"
    assert publish([LIBRARIES], path) == f"Page: {path}", "each failure needs a finding"
    return path.as_uri()


def with_notes(folder, notes, *names, encoding="utf-8"):
    write_report(sample_record(*names or ("ties", "right")), folder)
    (folder / "results.notes.toml").write_bytes(notes.encode(encoding))
    return publish([folder], None)


def test_the_manuals_page_is_that_of_the_records():
    fix = "replace its tables with the output of: bitparity matrix examples/libraries --markdown"
    assert publish([LIBRARIES], None) in (ROOT / "docs/side-by-side.md").read_text(), fix


@pytest.mark.parametrize("width", [400, 1280])
def test_a_confirmed_defect_opens_on_its_bits(visit, address, width):
    page = visit(address, width=width)
    expect(page.locator("main thead th").last).to_have_text("vLLM 0.36.0")
    expect(page.locator(".rows > tr > td:last-child a")).to_have_count(99)
    page.locator(".findings.confirmed").get_by_role("link", name="vllm.swigluoai_and_mul").click()
    expect(page.locator(".opened")).to_contain_text("boundaries: fail.")
    page.get_by_label("Standing").select_option("confirmed")
    page.locator(".rows a.confirmed", has_text="scaled_fp8_quant").last.click()
    page.reload()
    expect(page.locator(".opened .pair").first).to_contain_text("expected")
    expect(page.locator(".opened h3")).to_be_in_viewport()
    assert page.evaluate("document.body.scrollWidth") <= width


def test_defects_stand_apart_from_what_is_unconfirmed_or_partial(visit, tmp_path):
    with_notes(tmp_path, NOTES + FINDING.format("ties", "confirmed"), "ties", "tail", "right")
    publish([tmp_path], tmp_path / "page.html")
    page = visit((tmp_path / "page.html").as_uri())
    for standing, kernel in (("confirmed", "ties"), ("unconfirmed", "tail"), ("partial", "right")):
        expect(page.locator(f".findings.{standing} a")).to_have_text(kernel)
        expect(page.locator(f".rows a[data-standing={standing}]")).to_contain_text(kernel)


def test_without_notes_nothing_is_a_defect_not_even_a_known_failure(call, tmp_path):
    shutil.copy(LIBRARIES / "sglang.json.gz", tmp_path)
    status, printed = call("matrix", "sglang.json.gz")
    assert (status, "7 failing kernels have no finding in sglang.notes" in printed) == (0, True)
    assert 'data-standing="confirmed"' not in (tmp_path / "libraries.html").read_text()


def test_a_kernel_that_lacks_a_verdict_is_partial_and_no_failure():
    record = sample_record("right")
    assert library_of(record, "", ["values"]).entries[0].standing == "pass"
    (entry,) = library_of(record, "", ["values", "large"]).entries
    assert (entry.standing, entry.untested) == ("partial", ["streams", "large"])
    record.results[0].status, record.results[0].pin = "error", "cannot-run"
    assert library_of(record, "", []).entries[0].standing == "partial"
    record.results = record.results[2:]
    assert library_of(record, "", []).entries[0].standing == "partial"


@pytest.mark.parametrize(
    ("notes", "message"),
    [
        (NOTES.replace("2026", "2025"), "then write started = 2026-01-01T00:00:00"),
        (NOTES + FINDING.format("right", "confirmed"), "finding 1: .* no failure of right"),
        (NOTES + FINDING.format("ties", "partial"), "no partial result of ties"),
        (NOTES + FINDING.format("ties", "pass"), "finding 1 standing: Input should be"),
        (NOTES + FINDING.format("ties", "confirmed") * 2, "finding 2: an earlier one"),
        (NOTES + FINDING.format("ties", "confirmed").replace("note", "nte"), "finding 1 nte"),
        (NOTES + 'packages = ["acme"]', "no version of acme"),
        (NOTES + "title = vLLM", "cannot be read as TOML"),
        (NOTES + "#" * 2**20, "limit of 1 MiB"),
    ],
    ids=range(9),
)
def test_notes_that_do_not_fit_their_record_are_refused(tmp_path, notes, message):
    with pytest.raises(InputError, match=message):
        with_notes(tmp_path, notes)


def test_notes_from_windows_or_another_time_zone_read_the_same(tmp_path):
    notes = NOTES + FINDING.format("ties", "confirmed")
    clean = with_notes(tmp_path, notes)
    assert "| … with a confirmed defect | 1 |" in clean
    assert with_notes(tmp_path, notes.replace("\n", "\r\n"), encoding="utf-8-sig") == clean
    assert with_notes(tmp_path, notes.replace("00:00:00+00:00", "05:30:00+05:30")) == clean


def test_users_text_stays_text(visit, tmp_path):
    words = "- <img src=x> *a* _b_ [c](d) `e` | # &amp;"
    markdown = with_notes(tmp_path, f"{NOTES}title = '{words}'\nnote = '{words}'", HOSTILE)
    page = visit("about:blank")
    page.set_content(MarkdownIt("commonmark").enable("table").render(markdown))
    expect(page.locator("h2 + p").last).to_have_text(words)
    expect(page.locator("img, em, a, li")).to_have_count(0)
    publish([tmp_path], tmp_path / "page.html")
    page = visit((tmp_path / "page.html").as_uri())
    expect(page.locator(".findings")).to_contain_text(SHOWN)
    expect(page.locator("img")).to_have_count(0)


@pytest.mark.parametrize("out", ["run/results.json", "mine.html"])
def test_the_page_replaces_neither_a_record_nor_anothers_file(call, tmp_path, out):
    write_report(sample_record("right"), tmp_path / "run")
    (tmp_path / "mine.html").write_text("mine")
    before = (tmp_path / out).read_bytes()
    assert call("matrix", "run", "--out", out)[0] == 2
    assert (tmp_path / out).read_bytes() == before
