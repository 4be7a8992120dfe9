import base64
import io
import os
import re
from dataclasses import replace
from html import unescape

import nibabel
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


def test_its_repr_is_short_and_a_notebook_gets_the_page_in_a_frame(explanation):
    assert re.fullmatch(r"<Explanation: \w+, plain and medvcd, 8 and 8 tokens>", repr(explanation))
    frame = re.search('<iframe [^<>]* srcdoc="([^"<>]*)"></iframe>', explanation._repr_html_())
    assert unescape(frame[1]).startswith(OPENING)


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


def test_the_command_takes_a_study_and_says_which_slices_were_seen(smolvlm_folder, tmp_path):
    volume = np.random.default_rng(0).integers(255, size=(16, 16, 6), dtype=np.uint8)
    volume[:, :, :2] = 0
    nibabel.Nifti1Image(volume, np.eye(4)).to_filename(study := tmp_path / "head.nii")
    options = "--out", tmp_path / "page.html", "--max-new-tokens", 2, "--slices", 3
    run(study, "What is it?", "--model", smolvlm_folder, "--method", "medvcd-grounded", *options)
    page = (tmp_path / "page.html").read_text("utf-8")
    assert "3 of 6 axial slices" in page and "It saw nothing of the rest" in page
    assert (page.count('class="seen"'), page.count("<canvas")) == (3, 6)
