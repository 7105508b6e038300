import json
import os
from html.parser import HTMLParser
from xml.etree import ElementTree

import pytest
from markdown_it import MarkdownIt
from sample_results import HOSTILE, SHOWN, record_of, results_of, sample_record

from bitparity.conformance import check
from bitparity.reference.base.errors import BitparityError, SetupError
from bitparity.reports import diff_records, read_record, write_report
from bitparity.reports.views.columns import columns_of, render_columns_html, render_columns_markdown
from bitparity.reports.views.markdown import render_markdown
from bitparity.reports.views.terminal import render_terminal
from bitparity.reports.views.writing import LOCK

MARKDOWN_TAGS = "h2 h3 p strong code pre ul li table thead tbody tr th td details summary"


class Page(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.attributes, self.text = [], [], ""
        self.feed(html)

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        self.attributes.append(dict(attributes))

    def handle_data(self, data):
        self.text += data


def as_github_shows(markdown):
    return Page(MarkdownIt("commonmark").enable("table").render(markdown))


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    path = tmp_path_factory.mktemp("report")
    write_report(sample_record(), path)
    return path


@pytest.fixture
def hostile():
    """Every text that a user can reach holds markup."""
    record = sample_record(
        "right", "ties", HOSTILE, target=HOSTILE, machine={HOSTILE: HOSTILE}, caveats=[HOSTILE]
    )
    for result in record.results:
        result.id += HOSTILE
        result.kernel = result.contract = result.reason = result.worker = HOSTILE
        result.notes, result.options = [f"\n\n# {HOSTILE}"], {HOSTILE: HOSTILE}
    record.results[3].failure.case = record.results[3].failure.cause.text = HOSTILE
    return record


def test_the_record_reads_back_whole(folder):
    assert read_record(folder).model_dump(mode="json") == sample_record().model_dump(mode="json")
    stored = json.loads((folder / "results.json").read_text())
    required = "id contract options kernel target check status cases elements mismatches"
    assert stored["schema"] == 1
    assert all(set(required.split()) <= set(result) for result in stored["results"])


def test_the_page_is_whole_without_its_script(folder):
    page = Page((folder / "index.html").read_text())
    assert {r.id for r in sample_record().results} <= {each.get("id") for each in page.attributes}
    assert "Does not conform: 1 error, 4 fail, 1 unsupported, 2 pass, 1 needs a GPU" in page.text
    assert "streams (1 check): it needs a GPU" in page.text
    assert "ties round away from zero" in page.text
    links = [each.get("href") or each.get("src") for each in page.attributes]
    assert all(link.startswith(("#", "data:")) for link in links if link)


def test_junit_counts_each_status(folder):
    suite = ElementTree.parse(folder / "junit.xml").find("testsuite")
    counts = [suite.get(name) for name in ("tests", "failures", "errors", "skipped")]
    assert counts == ["9", "4", "1", "2"]
    assert suite.find("testcase/failure").get("message") == "fail: Ties round away from zero."


def test_every_view_gives_the_share_with_one_allowed_code(tmp_path):
    record = record_of(results_of("right")[:1])
    record.results[0].outputs[0].open = record.results[0].elements // 2
    write_report(record, tmp_path)
    views = [(tmp_path / name).read_text() for name in ("index.html", "junit.xml", "summary.md")]
    assert all("50.000%" in view for view in [*views, render_terminal(record, tmp_path)])


def test_users_text_stays_text_in_every_view(hostile, tmp_path):
    write_report(hostile, tmp_path)
    columns = columns_of([hostile, sample_record("right")], [HOSTILE, "plain"])
    difference = diff_records(sample_record("right"), hostile)

    for html in ((tmp_path / "index.html").read_text(), render_columns_html(columns)):
        page = Page(html)
        assert [tag for tag in page.tags if tag in ("img", "script")] == ["script"]
        assert not any("onerror" in each for each in page.attributes)
        assert SHOWN in page.text
    for markdown in (
        render_markdown(hostile),
        render_columns_markdown(columns),
        difference.markdown(),
    ):
        page = as_github_shows(markdown)
        assert set(page.tags) <= set(MARKDOWN_TAGS.split())
        assert SHOWN in page.text
    # A cell that a pipe had split would have lost its end.
    assert as_github_shows(render_markdown(hostile)).text.count(f"\n{SHOWN}.\n") >= 1
    assert SHOWN in ElementTree.parse(tmp_path / "junit.xml").find(".//error").text
    for printed in (render_terminal(hostile, tmp_path), str(difference)):
        assert SHOWN in printed
        assert not {"\x1b", "\x00"} & set(printed)


def test_text_that_is_no_unicode_still_reaches_the_report(tmp_path):
    def raises(x):
        raise ValueError("in " + os.fsdecode(b"caf\xe9"))

    verdict = check(raises, "cast/e5m2", only="values", name=os.fsdecode(b"\xff"))
    write_report(record_of(verdict.results), tmp_path)
    assert "in caf\\udce9" in read_record(tmp_path).results[0].reason


def test_a_summary_fits_in_a_pull_request_comment():
    record = record_of(results_of(HOSTILE) * 300 + results_of("right")[2:] * 300)
    for number, result in enumerate(record.results):
        result.id, result.reason = f"{'|' * 999}{number}:x", f"{number}{'`x|' * 5000}"
    assert len(render_markdown(record)) < 65_536


def test_a_run_that_compared_nothing_is_green_nowhere(tmp_path):
    skipped = record_of(results_of("right")[2:])
    write_report(skipped, tmp_path)
    assert not skipped.passed
    assert ElementTree.parse(tmp_path / "junit.xml").find("testsuite").get("errors") == "1"
    for view in ("summary.md", "index.html"):
        assert "Nothing was compared" in (tmp_path / view).read_text()


def test_a_write_that_fails_leaves_the_old_report_whole(tmp_path, monkeypatch):
    write_report(sample_record("right"), tmp_path)
    before = {path.name: path.read_bytes() for path in tmp_path.iterdir()}

    def disk_full(descriptor):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(os, "fsync", disk_full)
    with pytest.raises(SetupError, match="No space left"):
        write_report(sample_record("ties"), tmp_path)
    assert {path.name: path.read_bytes() for path in tmp_path.iterdir()} == before


@pytest.mark.parametrize(("name", "make"), [("index.html", "mkdir"), ("failures", "touch")])
def test_an_obstacle_in_the_folder_is_found_before_anything_is_written(tmp_path, name, make):
    getattr(tmp_path / name, make)()
    with pytest.raises(BitparityError, match=f"{name}.* (is in the way|cannot be written)"):
        write_report(sample_record("right"), tmp_path, {"failures/a.npz": b""})
    assert {path.name for path in tmp_path.iterdir()} - {LOCK} == {name}
