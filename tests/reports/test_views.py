import json
import re
from html.parser import HTMLParser
from xml.etree import ElementTree

import pytest

from bitparity.conformance import check
from bitparity.reference import InputError
from bitparity.reports import Record, read_record, write_report
from bitparity.reports.record import Environment
from zoo import parts

HOSTILE = '</script><img src=x onerror="1">|```\x1b[2J\x00'


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.text = [], ""
        self.feed(path.read_text())

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, data):
        self.text += data


@pytest.fixture(scope="module")
def record():
    def raises(x):
        raise ValueError(HOSTILE)

    results = [
        *check(parts.e4m3, "cast/e4m3fn", only=["tiny", "streams"]).results,
        *check(
            lambda x: parts.e2m1(x.float(), "up"), "cast/e2m1", only="boundaries", name=HOSTILE
        ).results,
        *check(raises, "cast/e5m2", only="values").results,
    ]
    return Record(
        environment=Environment(started="now", target="cpu", profile="quick", seed=0),
        results=results,
    )


@pytest.fixture(scope="module")
def folder(record, tmp_path_factory):
    path = tmp_path_factory.mktemp("report")
    write_report(record, path)
    return path


def test_the_record_reads_back_whole(record, folder):
    assert read_record(folder) == record
    stored = json.loads((folder / "results.json").read_text())
    required = {
        "id",
        "contract",
        "options",
        "kernel",
        "target",
        "check",
        "status",
        "cases",
        "elements",
        "mismatches",
    }
    assert stored["schema"] == 1
    assert all(required <= set(result) for result in stored["results"])


def test_the_page_shows_the_matrix_and_marks_the_differing_bit(record, folder):
    page = Page(folder / "index.html")
    assert {result.id for result in record.results} <= {
        attributes.get("id") for _, attributes in page.tags
    }
    assert "Does not conform: 1 error, 1 fail, 1 skip, 1 pass" in page.text
    assert "streams (1): it needs a GPU" in page.text
    assert "ties round away from zero" in page.text
    assert [tag for tag, _ in page.tags].count("mark") == 2


def test_the_page_fetches_nothing(folder):
    links = [a.get("href") or a.get("src") for _, a in Page(folder / "index.html").tags]
    assert all(link.startswith(("#", "data:")) for link in links if link)


def test_users_text_stays_text_in_every_view(folder):
    shown = HOSTILE.replace("\x1b", "\\x1b").replace("\x00", "\\x00")
    page = Page(folder / "index.html")
    assert not {"img", "script"} & {tag for tag, _ in page.tags}
    assert shown in page.text
    suite = ElementTree.parse(folder / "junit.xml").find("testsuite")
    assert [suite.get(name) for name in ("tests", "failures", "errors", "skipped")] == [
        "4",
        "1",
        "1",
        "1",
    ]
    assert shown in suite.find("testcase/error").text
    fenced = re.fullmatch(r"(?s)[^`]*\n````text\n(.*)\n````\n", (folder / "summary.md").read_text())
    assert shown in fenced[1]


def test_a_run_that_compared_nothing_is_green_nowhere(record, tmp_path):
    skipped = record.model_copy(update={"results": record.results[1:2]})
    write_report(skipped, tmp_path)
    assert not skipped.passed
    assert ElementTree.parse(tmp_path / "junit.xml").find("testsuite").get("errors") == "1"
    assert "Nothing was compared" in (tmp_path / "summary.md").read_text()


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("{", "cannot be read"),
        ('{"schema": 2}', "upgrade bitparity"),
        ('{"schema": 1}', "damaged at environment"),
    ],
)
def test_a_damaged_or_newer_record_is_named(tmp_path, text, message):
    (tmp_path / "results.json").write_text(text)
    with pytest.raises(InputError, match=message):
        read_record(tmp_path)
