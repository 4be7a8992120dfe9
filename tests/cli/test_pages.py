"""The pages on asking, images and explaining run."""

import json
import re
import shutil
from pathlib import Path

import pytest
import tiny
from pydicom.examples import get_path

from medvcd_sdk import samples
from medvcd_sdk.cli import app

DOCS = Path(__file__).parents[2] / "docs"


@pytest.fixture
def run_page(tmp_path, monkeypatch, smolvlm_folder):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(samples, "DEMO_MODEL", "smolvlm")
    Path("smolvlm").symlink_to(smolvlm_folder)
    for name in ("prior.dcm", "now.dcm", "scan.dcm"):
        shutil.copy(get_path("ct"), name)

    def run(page):
        names = {"model": tiny.llava()}
        for snippet in re.findall(r"```python\n(.*?)```", (DOCS / page).read_text("utf-8"), re.S):
            exec(snippet, names)
        return names

    return run


def test_the_snippets(run_page):
    assert run_page("images.md")["image"].info == {"window": (40, 400), "frame": None}
    assert run_page("explain.md")["heat"].shape == (4, 4)
    assert len(run_page("asking.md")["answers"]) == 2


def test_the_command_gives_an_audit_record(run_page, capsys):
    asked = ["scan.dcm", "Why?", "--model", "smolvlm", "--max-new-tokens", "1", "--window", "lung"]
    app(["ask", *asked, "--method", "medvcd(alpha=2)", "--json"], standalone_mode=False)
    record = json.loads(capsys.readouterr().out)
    assert record["image"] == {"window": [-600, 1500], "frame": None}
    assert "alpha=2" in record["settings"]
