"""The page in headless Chromium."""

import shlex
from urllib.parse import urlparse

import pytest
from playwright.sync_api import expect
from sample_results import SHOWN, large_record, sample_record

from bitparity.reports import write_report
from bitparity.reports.views.html import render_html

TIES = "quantize/mxfp4.floor:ties:values"
ROWS = ".rows > tr:not(.opened):visible"


@pytest.fixture(scope="module")
def report(tmp_path_factory):
    folder, record = tmp_path_factory.mktemp("report"), sample_record()
    record.results[3].failure.saved_as = "failures/it's a tie.npz"
    write_report(record, folder)
    return (folder / "index.html").as_uri()


def test_the_first_screen_and_its_filters(visit, report):
    page = visit(report)
    for part in (page.locator("h1"), page.get_by_text("it needs a GPU"), page.locator(ROWS).first):
        expect(part).to_be_in_viewport()
    kernels = page.locator(f"{ROWS} .kernel")
    expect(kernels).to_have_text(["ties", "tail", "layout", "padding", SHOWN, "refuses", "right"])
    page.get_by_label("Search").fill("mxfp4 ROUND away")
    expect(kernels).to_have_text(["ties"])
    page.get_by_label("Search").fill("no such thing")
    expect(page.get_by_text("No row matches")).to_be_visible()
    page.get_by_label("Search").fill("")
    page.get_by_label("Status").select_option("failing")
    page.get_by_label("Check", exact=True).select_option("shapes")
    expect(kernels).to_have_text(["tail", "padding"])
    page.get_by_label("Operation").select_option("cast")
    expect(kernels).to_have_text(["tail"])
    # A link leads to its result even if a filter hides it.
    page.evaluate("id => location.hash = id", TIES)
    expect(page.locator(".opened .cause")).to_contain_text("ties round away from zero")


def test_opening_a_failure_and_following_its_link(visit, report):
    page = visit(report, permissions=["clipboard-read", "clipboard-write"])
    expect(page.locator(".result:visible")).to_have_count(0)
    page.locator("td.fail a").first.click()
    opened = page.locator(".opened")
    expect(opened.locator(".fields > span:has(mark)")).to_have_text(["0mantissa", "1mantissa"])
    expect(opened.locator(".line .actual")).to_contain_text("-6.0")
    expect(opened.locator(".map .block")).to_have_count(2)
    expect(opened.locator(".bars > div:has(i)")).to_contain_text("+1")
    opened.get_by_label("Copy: Replay").click()
    expect(opened.get_by_label("Copy: Replay")).to_have_text("Copied")
    copied = page.evaluate("navigator.clipboard.readText()")
    folder = urlparse(report).path.removesuffix("/index.html")
    assert shlex.split(copied) == ["bitparity", "replay", f"{folder}/failures/it's a tie.npz"]
    assert page.url == f"{report}#{TIES}"

    page.locator("td.pass a").first.click()
    expect(opened).to_contain_text("100% have exactly one allowed code")
    page.go_back()
    expect(opened.locator(".cause")).to_be_visible()
    expect(visit(page.url).locator(".opened .cause")).to_be_in_viewport()


def test_the_keyboard_alone_reaches_everything(visit, report):
    page = visit(report)
    page.keyboard.press("/")
    page.keyboard.type("right")
    for key in ("ArrowDown", "ArrowRight", "Enter"):
        page.keyboard.press(key)
    expect(page.locator(".opened h3")).to_have_text("pass quantize/mxfp4.floor:right:tiny")
    page.keyboard.press("Escape")
    expect(page.locator(".opened")).to_have_count(0)
    expect(page.locator("td.pass a").nth(1)).to_be_focused()


def test_each_failure_fits_a_narrow_dark_window_and_stays_text(visit, report):
    page = visit(report, width=380, color_scheme="dark")
    expect(page.locator("body")).to_have_css("background-color", "rgb(15, 18, 22)")
    for link in page.locator("td.fail > a").all():
        link.click()
        box = page.locator(".opened .result").bounding_box()
        assert box["x"] >= 0
        assert box["x"] + box["width"] <= page.evaluate("document.body.scrollWidth") <= 380
    expect(page.locator(".opened pre")).to_contain_text(SHOWN)
    expect(page.locator("img")).to_have_count(0)


def test_ten_thousand_results_make_a_small_page_that_works(visit, tmp_path):
    record = large_record()
    path = tmp_path / "index.html"
    path.write_text(render_html(record), encoding="utf-8")
    assert path.stat().st_size < 10_000_000
    page = visit(path.as_uri())
    shown = page.locator(".rows > tr:not([hidden])")
    expect(shown).to_have_count(150)
    page.locator("[name=status]").select_option("failing")
    expect(page.locator("output")).to_have_text("200 results in 200 of 1,000 rows")
    page.evaluate("scrollTo(0, document.body.scrollHeight)")
    expect(shown).to_have_count(200)
    page.locator("td.fail > a").last.click()
    expect(page.locator(".opened .map").first).to_be_visible()
    page.evaluate("id => location.hash = id", record.results[-1].id)
    expect(page.locator(".opened h3")).to_contain_text("kernel_999:check_9")
    expect(page.locator(".opened h3")).to_be_in_viewport()
