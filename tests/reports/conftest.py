"""Pages in headless Chromium. Every visit also requires no console error and no request."""

import re

import pytest
from command import program
from playwright.sync_api import expect, sync_playwright
from sample_results import OFFLINE

expect.set_options(timeout=30_000)


@pytest.fixture(scope="module")
def browser():
    path = program("chromium", "chromium-browser", "google-chrome")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path, args=OFFLINE)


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
