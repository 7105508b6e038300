"""Pages in headless Chromium. Every visit also requires no console error and no request."""

import os
import re
import subprocess
import sys

import pytest
from command import ROOT, bitparity, program
from sample_results import OFFLINE


@pytest.fixture(scope="module")
def browser():
    # Here, so that the folder's other tests run without it.
    from playwright.sync_api import expect, sync_playwright

    expect.set_options(timeout=30_000)
    path = program("chromium", "chromium-browser", "google-chrome")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path, args=OFFLINE)


KERNELS = """
import ctypes
import os
import time

import torch

from bitparity.conformance import implements
from zoo import parts

CAST = {"dtypes": ["bfloat16"]}


def third(x):
    return x / 3


@implements(third, example=(torch.linspace(1, 2, 64),))
def divides(x):
    return x * (1 / 3) if os.environ.get("BY_RECIPROCAL") else x / 3


@implements("quantize/mxfp4.floor", **CAST)
def ties(x):
    return parts.Mx(encode=lambda v: parts.e2m1(v, "up"))(x)


@implements("quantize/mxfp4.floor", **CAST)
def known(x):
    return ties(x)


@implements("cast/e4m3fn", **CAST)
def raises(x):
    return torch.nn.functional.layer_norm(x, (7, 7, 7))


@implements("cast/e4m3fn", **CAST)
def dies(x):
    return ctypes.string_at(0)


@implements("cast/e4m3fn", **CAST)
def hangs(x):
    time.sleep(600)
"""
KNOWN = """
version = 1
[[known]]
contract = "quantize/*"
kernel = "known"
check = "values"
pin = "rounding=ties_away"
reason = "It rounds as <b>upstream</b> does."
"""


@pytest.fixture(scope="session")
def runs(tmp_path_factory):
    """The folder of two real runs. "it's first" meets every fate, and "second" is cut short."""
    folder = tmp_path_factory.mktemp("runs")
    (folder / "kérnels.py").write_text(KERNELS)
    (folder / "known.toml").write_text(KNOWN)
    environment = os.environ | {"PYTHONPATH": str(ROOT / "benchmarks")}
    done = bitparity(
        *("check", "kérnels.py", "-k", "values", "-n", 1, "--timeout", 8),
        *("--known-failures", "known.toml", "--out", "reports/it's first"),
        cwd=folder,
        env=environment,
    )
    assert done.returncode == 1, done.stdout + done.stderr
    command = [sys.executable, "-m", "pytest", "kérnels.py", "-x", "-k", "values"]
    done = subprocess.run(
        [*command, "--parity-out", "reports/second"],
        cwd=folder,
        env=environment | {"BY_RECIPROCAL": "1"},
        capture_output=True,
        text=True,
        timeout=900,
    )
    assert done.returncode == 1, done.stdout + done.stderr
    return folder


def file_of(address):
    return re.split("[?#]", address)[0]


@pytest.fixture
def visit(browser):
    errors, requests, contexts, visited = [], [], [], set()

    def open_page(address, width=1400, **options):
        contexts.append(browser.new_context(viewport={"width": width, "height": 800}, **options))
        page = contexts[-1].new_page()
        page.on("console", lambda message: errors.append(message.text))
        page.on("pageerror", lambda error: errors.append(error))
        page.on("request", lambda request: requests.append(file_of(request.url)))
        visited.add(file_of(address))
        page.goto(address)
        return page

    yield open_page
    for context in contexts:
        context.close()
    assert errors == []
    assert set(requests) <= visited
