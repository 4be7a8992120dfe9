"""Fixtures for tests that need Chromium or LaTeX. Every test here gets the `browser` marker."""

import os
import shutil
import subprocess
from pathlib import Path

import pytest


@pytest.hookimpl(tryfirst=True)  # Before -m chooses.
def pytest_collection_modifyitems(items):
    for item in items:
        if Path(__file__).parent in item.path.parents:
            item.add_marker(pytest.mark.browser)


@pytest.fixture(scope="session")
def program():
    """Finds a program on the PATH. Without it a test skips, or fails if CI is set."""

    def find(name):
        if path := shutil.which(name):
            return path
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"needs {name} on the PATH")

    return find


@pytest.fixture(scope="module")  # Playwright's event loop must end before other tests run.
def chromium(program):
    from playwright.sync_api import sync_playwright

    path = program("chromium")
    with sync_playwright() as driver:
        browser = driver.chromium.launch(executable_path=path, timeout=300_000)
        yield browser
        browser.close()


@pytest.fixture
def open_page(chromium):
    """Opens a file offline. The test fails if the page errs, opens a dialog or asks a network."""
    contexts, faults = [], []

    def open_file(path, width=1280):
        viewport = {"width": width, "height": 844}
        contexts.append(chromium.new_context(viewport=viewport, offline=True))
        page = contexts[-1].new_page()
        page.set_default_timeout(120_000)
        page.on("pageerror", faults.append)
        page.on("console", lambda it: it.type == "error" and faults.append(it.text))
        page.on("dialog", lambda it: (faults.append(it.message), it.dismiss()))
        local = ("file:", "data:", "blob:")
        page.on("request", lambda it: it.url.startswith(local) or faults.append(it.url))
        page.goto(Path(path).as_uri())
        return page

    yield open_file
    for context in contexts:
        context.close()
    assert not faults


@pytest.fixture
def cut_off():
    """The start of the text of each element that scrolls sideways or passes the window's edge."""
    return lambda page: page.evaluate(
        """() => [...document.querySelectorAll("body *")].filter((each) => {
            const box = each.getBoundingClientRect();
            const clips = !each.matches("select, input")
                && getComputedStyle(each).overflowX !== "visible";
            return box.width && (box.right > innerWidth + 1 || box.left < -1
                || (clips && each.scrollWidth > each.clientWidth + 1));
        }).map((each) => `${each.tagName} ${each.textContent.slice(0, 40)}`)"""
    )


@pytest.fixture
def pdf_text(program):
    """The words that lie on a PDF's pages, with single spaces between them."""

    def read(path):
        text = subprocess.check_output([program("pdftotext"), "-raw", path, "-"], encoding="utf-8")
        return " ".join(text.split())

    return read


@pytest.fixture
def printed(pdf_text, tmp_path):
    """Prints a page on A4 to `tmp_path / "printed.pdf"`, and gives its words."""

    def print_page(page):
        page.pdf(path=tmp_path / "printed.pdf", format="A4")
        return pdf_text(tmp_path / "printed.pdf")

    return print_page
