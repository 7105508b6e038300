"""The page in headless Chromium."""

import gzip
import re
import shlex
from urllib.parse import unquote, urlparse

import pytest
import torch
from command import ROOT
from looking import is_uncovered
from playwright.sync_api import expect
from sample_results import SHOWN, large_record, record_of, sample_record

from bitparity.conformance import check
from bitparity.reports import Record, read_record, write_report
from bitparity.reports.views.files import reporting_into
from bitparity.reports.views.html import render_html
from zoo import FAULTS

TIES = "quantize/mxfp4.floor:ties:values"
ROWS = ".rows > tr:not(.opened):visible"


@pytest.fixture(scope="module")
def report(tmp_path_factory):
    folder, record = tmp_path_factory.mktemp("report"), sample_record()
    record.results[3].failure.saved_as = "failures/it's a tie.npz"
    write_report(record, folder)
    return (folder / "index.html").as_uri()


@pytest.fixture(scope="module")
def h100(tmp_path_factory):
    stored = gzip.decompress((ROOT / "examples/h100-standard.json.gz").read_bytes())
    record = Record.model_validate_json(stored)
    record.results = [r for r in record.results if r.contract.startswith(("quantize", "cast"))]
    return page_of(record, tmp_path_factory.mktemp("h100")), record


def page_of(record, folder):
    (folder / "index.html").write_text(render_html(record), encoding="utf-8")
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
    expect(opened.locator(".line .expected")).to_contain_text("-4.0")
    expect(opened.locator(".line .actual")).to_contain_text("-6.0")
    expect(opened.locator(".map .block")).to_have_count(2)
    expect(opened.locator(".bars tr")).to_contain_text("+1")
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


@pytest.mark.slow
def test_each_failure_fits_a_narrow_dark_window_and_stays_text(visit, report):
    page = visit(report, width=380, color_scheme="dark")
    expect(page.locator("body")).to_have_css("background-color", "rgb(15, 18, 22)")
    for link in page.locator("td.fail > a").all():
        link.click()
        box = page.locator(".opened .result").bounding_box()
        assert box["x"] >= 0
        assert box["x"] + box["width"] <= page.evaluate("document.body.scrollWidth") <= 380
    expect(page.locator(".opened .result")).to_contain_text(SHOWN)
    expect(page.locator("img")).to_have_count(0)


@pytest.mark.slow
def test_ten_thousand_results_make_a_small_page_that_works(visit, tmp_path):
    record = large_record()
    page = visit(page_of(record, tmp_path))
    assert (tmp_path / "index.html").stat().st_size < 10_000_000
    shown = page.locator(".rows > tr:not([hidden])")
    expect(shown).to_have_count(80)
    page.locator("[name=status]").select_option("failing")
    expect(page.locator("output")).to_have_text("200 results in 200 of 1,000 rows")
    for count in (160, 200):
        page.evaluate("scrollTo(0, document.body.scrollHeight)")
        expect(shown).to_have_count(count)
    page.locator("td.fail > a").last.click()
    expect(page.locator(".opened .map").first).to_be_visible()
    page.evaluate("id => location.hash = id", record.results[-1].id)
    expect(page.locator(".opened h3")).to_contain_text("kernel_999:check_9")
    expect(page.locator(".opened h3")).to_be_in_viewport()


@pytest.mark.parametrize("width", [400, 1280])
def test_the_first_screen_gives_the_verdict_the_cause_and_the_next_step(visit, report, width):
    header = visit(report, width).locator("header")
    for said in ("Does not conform", "ties round away", 'rounding="ties_away"', "bitparity replay"):
        expect(header.get_by_text(said)).to_be_in_viewport(ratio=1)
    header.get_by_role("link", name="ties").click()
    expect(header.page.locator(".opened .cause")).to_be_in_viewport()


@pytest.mark.parametrize("width", [400, 800, 1280])
def test_the_first_column_and_the_headings_stay_in_view(visit, h100, width):
    page = visit(h100[0], width)
    row = page.locator(ROWS).nth(60)
    row.locator("td").last.scroll_into_view_if_needed()
    page.evaluate("scrollBy(0, 200)")
    for part in (row.locator("th"), page.locator("thead th").first, page.locator("thead th").last):
        assert is_uncovered(part)
    assert page.evaluate("document.documentElement.scrollWidth") == width


@pytest.mark.parametrize("width", [400, 1280])
def test_back_and_reload_keep_the_filters_and_the_open_result(visit, h100, width):
    address, record = h100
    found = [result for result in record.results if "nvfp4" in result.id]
    page = visit(address, width)
    search, count = page.get_by_label("Search"), page.locator("output")
    everything = count.text_content()
    search.press_sequentially("nvfp4")
    expect(count).to_contain_text(f"{len(found)} results in {len({r.kernel_id for r in found})} of")
    searched = count.text_content()
    page.get_by_label("Check", exact=True).select_option("tiny")
    page.locator(ROWS).last.locator("td a:not(.unmatched)").click()
    last = [result for result in found if result.check == "tiny"][-1]
    assert unquote(page.url) == f"{address}?words=nvfp4&check=tiny#{last.id}"
    narrowed = count.text_content()

    def leave_and_come_back():
        page.goto("about:blank")
        page.go_back()

    for come_again in (page.reload, leave_and_come_back):
        come_again()
        expect(search).to_have_value("nvfp4")
        expect(count).to_have_text(narrowed)
        expect(page.locator(".opened h3")).to_contain_text(last.id)
        assert is_uncovered(page.locator(".opened h3"))
    for words, counted in (("nvfp4", narrowed), ("nvfp4", searched), ("", everything)):
        page.go_back()
        expect(search).to_have_value(words)
        expect(count).to_have_text(counted)
        expect(page.locator(".opened")).to_have_count(0)
    page.go_forward()
    expect(count).to_have_text(searched)


def test_a_reload_finds_a_result_that_is_far_down(visit, h100):
    page = visit(f"{h100[0]}#{h100[1].results[-1].id}")
    page.reload()
    expect(page.locator(".opened h3")).to_be_in_viewport()


@pytest.mark.parametrize("width", [400, 1280])
def test_a_link_to_a_failure_shows_its_row_and_its_title(visit, report, width):
    page = visit(f"{report}#{TIES}", width)
    for _ in ("opened", "reloaded"):
        assert is_uncovered(page.locator(".opened h3"))
        assert is_uncovered(page.locator("[aria-expanded=true]"))
        page.reload()


def test_an_address_that_names_nothing_says_so(visit, report):
    page = visit(f"{report}?status=odd#quantize/mxfp4.floor:ties:<img>")
    notice = page.get_by_role("alert")
    expect(notice).to_contain_text("no status “odd”")
    expect(notice).to_contain_text("No result here has the id “quantize/mxfp4.floor:ties:<img>”")
    expect(notice).to_be_in_viewport()
    notice.get_by_role("link").click()
    expect(page.locator(f"{ROWS} .kernel")).to_have_text(["ties"])
    expect(notice).to_be_hidden()
    page.evaluate("location.hash = '%E0%A4%A'")
    expect(notice).to_contain_text("No result here has the id")


def test_a_search_finds_why_a_check_was_skipped_or_refused(visit, report):
    page = visit(report)
    for words, check_name in (("needs a gpu", "streams"), ("must be contiguous", "strides")):
        page.get_by_label("Search").fill(words)
        expect(page.locator("output")).to_have_text("1 result in 1 of 7 rows")
        assert (
            page.locator(f"{ROWS} td a:not(.unmatched)").get_attribute("href").endswith(check_name)
        )


def test_printing_shows_the_failures_that_the_filters_keep(visit, report):
    page = visit(f"{report}#{TIES}", color_scheme="dark")
    page.emulate_media(media="print")
    page.evaluate("dispatchEvent(new Event('beforeprint'))")
    expect(page.locator("body")).to_have_css("background-color", "rgb(255, 255, 255)")
    printed = page.locator(".result.bad:visible")
    expect(printed).to_have_count(5)
    expect(page.locator(".result .map:visible").first).to_be_visible()
    assert printed.last.bounding_box()["y"] < page.locator(".sheet").bounding_box()["y"]
    page.emulate_media(media="screen")
    page.evaluate("dispatchEvent(new Event('afterprint'))")
    expect(page.locator(".opened .cause")).to_contain_text("ties round away")

    page.get_by_label("Search").fill("padding is not zero")
    page.emulate_media(media="print")
    page.evaluate("dispatchEvent(new Event('beforeprint'))")
    expect(printed.locator("h3")).to_contain_text(["padding"])
    expect(printed).to_have_count(1)


@pytest.mark.slow
def test_a_histogram_of_some_of_the_mismatches_says_so(visit, tmp_path):
    def negates(x):
        return (-x).to(torch.float8_e5m2)

    (result,) = check(negates, "cast/e5m2", only="sizes", dtypes="bfloat16").results
    drawn = sum(bar.count for bar in result.failure.figures.distances.bars)
    assert drawn < result.mismatches
    record = record_of([result, *sample_record("ties").results])
    page = visit(page_of(record, tmp_path))
    caption = page.locator(".opened figure:has(.bars) figcaption")
    expect(caption).to_contain_text(f"sample of {drawn:,} of the {result.mismatches:,} wrong codes")
    page.evaluate("id => location.hash = id", TIES)
    expect(caption).to_contain_text("Distance in codes of the wrong codes")


def test_no_label_of_a_number_line_breaks(visit, tmp_path):
    def shrinks(x):
        return (x.float() * 2.0**-60).bfloat16()

    (result,) = check(shrinks, "cast/bf16", only="values", dtypes="float32").results
    page = visit(page_of(record_of([result]), tmp_path), 400)
    expected = next(line for line in result.failure.lines if line.label == "expected")
    expect(page.locator(".line .expected")).to_contain_text(expected.value)
    for cell in page.locator(".line td:not(:last-child, :empty)").all():
        assert cell.evaluate("cell => cell.offsetHeight") < 30
    box = page.locator(".line").bounding_box()
    assert box["x"] + box["width"] <= 400


def silu(x):
    return torch.nn.functional.silu(x.float()).to(x.dtype)


def heads(batch=2, heads=4, dim=96):
    return (torch.randn(batch, heads, dim).bfloat16(),)


def skips_a_tail(x):
    y = silu(x)
    y[:, 1:, x.shape[-1] // 64 * 64 :] = 0
    return y


@pytest.mark.sampled(every=3)
@pytest.mark.parametrize(
    ("name", "axes", "extent"),
    [
        ("cache-padding-wraps", "page offset head channel", "page 5; offset 15"),
        ("attention-kv-heads-interleaved", "token head channel", "head 1, 3 to 4, 6"),
        ("moe-padded-with-0", "place", None),
        ("gemm-previous-experts-weights", "experts M N", None),
        ("a function", "batch heads dim", "heads 1 to 3; dim 64 to 95"),
    ],
)
def test_a_map_has_the_operations_own_axes(visit, tmp_path, name, axes, extent):
    if name == "a function":
        verdict = check(skips_a_tail, silu, example=heads, only="values")
    else:
        verdict = next(each for each in FAULTS if each.name == name).check(only="values")
    page = visit(page_of(record_of(verdict.results), tmp_path), 400)
    assert re.findall(r"(\w+) \(\d", page.locator(".axes").text_content()) == axes.split()
    expect(page.locator(".extent")).to_have_text([f"Only at {extent}."] if extent else [])
    assert page.locator(".opened .result").evaluate("e => e.scrollWidth <= e.clientWidth")


def test_a_released_record_still_opens(visit, tmp_path):
    page = visit(page_of(read_record(ROOT / "tests/data/records/schema-1"), tmp_path))
    expect(page.locator(".opened .cause")).to_contain_text("ties round away from zero")
    page.get_by_role("link", name="crash").click()
    expect(page.locator(".opened .cause")).to_contain_text("Segmentation fault")


def test_a_run_with_no_results_yet_does_not_claim_to_have_left_nothing_out(visit, tmp_path):
    with reporting_into(tmp_path):
        header = visit((tmp_path / "index.html").as_uri()).locator("header")
    expect(header).to_contain_text("Whatever the run did not reach")
    expect(header).to_contain_text("Next: run it again")
