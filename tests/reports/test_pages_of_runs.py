"""The pages of real runs of the command, in which kernels fail, crash and hang."""

import os
import shlex
import shutil

import pytest
from command import ROOT, bitparity
from playwright.sync_api import expect

pytestmark = pytest.mark.slow
FIRST = "reports/it's first"
CLIPBOARD = ["clipboard-read", "clipboard-write"]


def line_of(runs, source):
    lines = (runs / "kérnels.py").read_text().splitlines()
    return next(number for number, line in enumerate(lines, 1) if source in line)


def copied_replay(page):
    button = page.locator("header").get_by_label("Copy: Replay")
    button.click()
    expect(button).to_have_text("Copied")
    return shlex.split(page.evaluate("navigator.clipboard.readText()"))


@pytest.mark.parametrize(
    ("status", "said", "source", "function"),
    [
        ("crash", "The process died: Segmentation fault", "string_at", "dies"),
        ("timeout", "ran past the timeout of 8 s", "sleep", "hangs"),
        ("error", "RuntimeError", "layer_norm", "raises"),
    ],
)
def test_a_kernel_that_stops_is_traced_to_its_own_line(visit, runs, status, said, source, function):
    page = visit((runs / FIRST / "index.html").as_uri())
    page.get_by_label("Status").select_option(status)
    page.get_by_role("link", name=status, exact=True).click()
    expect(page.locator(".opened")).to_contain_text(said)
    place = f"kérnels.py:{line_of(runs, source)} in {function}"
    expect(page.locator(".opened")).to_contain_text(place)


def test_a_known_failure_gives_its_reason_and_is_no_failure(visit, runs):
    page = visit((runs / FIRST / "index.html").as_uri() + "?words=upstream")
    expect(page.locator("output")).to_contain_text("1 result in 1 of 6 rows")
    expect(page.locator(".why:visible")).to_contain_text("It rounds as <b>upstream</b> does.")
    page.get_by_role("link", name="xfail").click()
    expect(page.locator(".opened .map").first).to_be_visible()
    page.get_by_label("Status").select_option("failing")
    expect(page.get_by_text("No row matches")).to_be_visible()


def test_a_run_that_was_cut_short_says_so_on_its_first_screen(visit, runs):
    header = visit((runs / "reports/second/index.html").as_uri(), 400).locator("header")
    for said in ("and incomplete", "stopped before its end", "4 selected checks with no result"):
        expect(header.get_by_text(said)).to_be_in_viewport()


def test_a_copied_replay_command_works_where_the_check_ran(visit, runs, tmp_path):
    here = copied_replay(visit((runs / FIRST / "index.html").as_uri(), permissions=CLIPBOARD))
    assert here[2].startswith(f"{FIRST}/failures/")
    moved = shutil.copytree(runs / FIRST, tmp_path / "a 'moved' réport #1")
    there = copied_replay(visit((moved / "index.html").as_uri(), permissions=CLIPBOARD))
    assert there[2] == here[2].replace(FIRST, str(moved))
    environment = os.environ | {"PYTHONPATH": str(ROOT / "benchmarks")}
    for command in (here, there):
        replayed = bitparity(*command[1:], cwd=runs, env=environment)
        assert (replayed.returncode, "FAILED ties" in replayed.stdout) == (1, True), replayed.stderr
    assert str(runs) not in (runs / FIRST / "index.html").read_text()


def test_changed_bits_open_and_outlast_a_reload(visit, runs, call, tmp_path):
    call("report", runs / FIRST, runs / "reports/second", "--columns", "--out", "both")
    page = visit((tmp_path / "both/index.html").as_uri(), 400)
    page.get_by_label("Rows", exact=True).select_option("differs")
    page.get_by_label("Search").fill("divides")
    page.locator(".difference:visible").click()
    page.reload()
    expect(page.locator(".opened h3")).to_be_in_viewport()
    expect(page.locator(".opened")).to_contain_text("bits", ignore_case=True)
    expect(page.locator("output")).to_contain_text("1 of")
    page.go_back()
    expect(page.locator(".opened")).to_have_count(0)
    expect(page.get_by_label("Rows", exact=True)).to_have_value("differs")
