import base64
import io
import os
import re
import shutil
from dataclasses import replace

import numpy as np
import pydicom
import pytest
import tiny
import typer
from PIL import Image
from typer.testing import CliRunner

from medvcd_sdk.cli.explain import explain
from medvcd_sdk.errors import InputError
from medvcd_sdk.explain.destination import OPENING, write_page
from medvcd_sdk.samples import demo_image

MARKUP = '</script><img src=x onerror="document.title=1"> {{ 7 * 7 }} &amp;'


def run(*arguments):
    app = typer.Typer()
    app.command()(explain)
    return CliRunner().invoke(app, [*map(str, arguments)], catch_exceptions=False)


def test_the_command_writes_a_page_without_tags_or_names(smolvlm_folder, tmp_path):
    scan, out = tmp_path / "doe-jane.dcm", tmp_path / "page.html"
    dataset = pydicom.dcmread(demo_image())
    dataset.PatientName, dataset.PatientID = "Doe^Jane", "MRN-4711"
    dataset.save_as(scan)
    done = run(scan, "Why?", "--model", smolvlm_folder, "--out", out, "--max-new-tokens", 3)
    page = out.read_text("utf-8")
    assert (done.exit_code, done.stdout.strip()) == (0, str(out))
    assert not re.search(r"doe.jane|MRN-4711|https?:", page, re.IGNORECASE)
    assert str(tmp_path.parent) not in page
    assert "default-src 'none'" in page and "not a medical device" in page and "not proof" in page
    (png,) = re.findall(r"image/png;base64,([^\"]+)", page)
    assert Image.open(io.BytesIO(base64.b64decode(png))).info == {}


@pytest.mark.parametrize("out", ["scan.png", "soft.html", "hard.html", ".", "absent/page.html"])
def test_a_bad_destination_is_refused_before_the_model_loads(tmp_path, out):
    scan = tmp_path / "scan.png"
    tiny.picture().save(scan)
    (tmp_path / "soft.html").symlink_to(scan)
    (tmp_path / "hard.html").hardlink_to(scan)
    before = scan.read_bytes()
    with pytest.raises(InputError, match="page") as error:
        run(scan, "Why?", "--model", tmp_path, "--out", tmp_path / out)
    assert scan.read_bytes() == before
    assert "scan" not in str(error.value)


def test_save_replaces_its_own_page_alone(explanation, tmp_path):
    path = explanation.save(tmp_path / "page.html")
    replace(explanation, question="And now?").save(path)
    assert "And now?" in path.read_text("utf-8")
    path.write_text("<!doctype html><p>Notes")
    with pytest.raises(InputError, match="overwrite"):
        explanation.save(path)
    assert "Why?" not in repr(explanation)


def test_a_page_is_private_and_survives_a_failed_write(tmp_path, monkeypatch):
    path = write_page(tmp_path / "page.html", OPENING)
    assert not path.stat().st_mode & 0o007
    monkeypatch.setattr(os, "fsync", lambda _: os.close(-1))
    with pytest.raises(InputError, match="cannot be written"):
        write_page(path, OPENING + "new")
    assert (path.read_text(), list(tmp_path.iterdir())) == (OPENING, [path])


def test_a_pages_name_may_start_with_a_tilde(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert write_page("~page.html", "").samefile(tmp_path / "~page.html")


def test_in_a_browser(explanation, tmp_path):
    playwright = pytest.importorskip("playwright.sync_api")
    if not (chromium := shutil.which("chromium")):
        pytest.skip("needs chromium on the PATH")
    steered = explanation.steered
    # The third token looks at the top right cell, and the fourth at the bottom left.
    attention, cells = np.zeros_like(steered.attention), np.flatnonzero(steered.visual)
    attention[2, cells[3]] = attention[3, cells[12]] = 0.5
    answer = replace(steered.answer, tokens=[*"ab", MARKUP, *"defgh"])
    steered = replace(steered, answer=answer, attention=attention)
    path = replace(explanation, question=MARKUP, steered=steered).save(tmp_path / "page.html")

    def tinted():
        url = page.locator("#heat canvas").evaluate("canvas => canvas.toDataURL()")
        drawn = Image.open(io.BytesIO(base64.b64decode(url.partition(",")[2]))).convert("RGB")
        differs = np.asarray(drawn) != np.asarray(explanation.views[0].image)
        return np.argwhere(differs.reshape(4, 8, 4, -1).any((1, 3))).tolist()

    events = []
    with playwright.sync_playwright() as driver:
        page = driver.chromium.launch(executable_path=chromium, timeout=0).new_page()
        page.set_default_timeout(600_000)
        for event in ("request", "console", "pageerror"):
            page.on(event, lambda what: events.append(getattr(what, "url", what)))
        page.goto(path.as_uri())
        tokens = page.locator(".answer").last.locator("span")
        page.locator(".answer").last.locator("[aria-selected]").wait_for()
        tokens.nth(2).click()
        assert page.inner_text("h1") == tokens.nth(2).inner_text() == MARKUP
        assert "Attention on the image: 50%" in page.inner_text("#chosen")
        assert tinted() == [[0, 3]]
        page.keyboard.press("ArrowRight")
        assert tinted() == [[3, 0]]
        page.keyboard.press("Shift+Tab")
        assert page.inner_text("#chosen").startswith("Plain")
        assert "VATS is off" in page.inner_text("#kept")
    assert events == [path.as_uri()]
