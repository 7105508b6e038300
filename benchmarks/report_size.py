"""What a report of 10,000 results with 200 failures costs to write, to open and to use.

python benchmarks/report_size.py
"""

import shutil
import sys
import tempfile
import time
from pathlib import Path

import recording
from playwright.sync_api import sync_playwright

from bitparity.reports import write_report

sys.path.append(str(Path(__file__).parents[1] / "tests/support"))
from sample_results import OFFLINE, large_record

ACTIONS = {
    "A first search": lambda page: page.locator("[name=words]").fill("kernel_5"),
    "Clearing the search": lambda page: page.locator("[name=words]").fill(""),
    "Opening a failure": lambda page: page.evaluate(
        "document.querySelector('td.fail > a').click()"
    ),
}


def main() -> None:
    record = large_record()
    with tempfile.TemporaryDirectory() as name, sync_playwright() as playwright:
        folder, started = Path(name), time.process_time()
        write_report(record, folder)
        seconds = {"Writing the record and its three views": time.process_time() - started}
        note = f"`index.html` is {(folder / 'index.html').stat().st_size / 1e6:.1f} MB."

        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"), args=OFFLINE)
        page = browser.new_page(viewport={"width": 1400, "height": 900})
        tools = page.context.new_cdp_session(page)
        tools.send("Performance.enable", {"timeDomain": "threadTicks"})

        def busy_seconds() -> float:
            page.evaluate("new Promise(done => requestAnimationFrame(() => setTimeout(done)))")
            metrics = tools.send("Performance.getMetrics")["metrics"]
            return next(each["value"] for each in metrics if each["name"] == "TaskDuration")

        opening = {"Opening the page": lambda page: page.goto((folder / "index.html").as_uri())}
        before = 0.0
        for label, act in (opening | ACTIONS).items():
            act(page)
            now = busy_seconds()
            seconds[label], before = now - before, now
    rows: recording.Rows = {job: {"CPU time": f"{taken:.2f} s"} for job, taken in seconds.items()}
    print(*(f"{job}: {cells}" for job, cells in rows.items()), note, sep="\n")
    recording.save("report-size", rows, note=note)


if __name__ == "__main__":
    main()
