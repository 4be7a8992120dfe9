"""The pages on asking, images and explaining run, and the reference is complete."""

import json
import re
import shutil
from pathlib import Path

import pytest
import tiny
import typer
from pydicom.examples import get_path

import medvcd_sdk
from medvcd_sdk import errors, samples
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


def test_the_offline_service_keeps_a_record(run_page, capsys):
    run_page("offline.md")
    first, second = map(json.loads, capsys.readouterr().out.splitlines())
    assert first["images"][0]["window"] == [40, 400]
    assert first["answer"]["choices"] != second["answer"]["choices"]
    assert Path("preview.png").is_file()


def test_the_other_snippets(run_page):
    assert run_page("images.md")["image"].info == {"window": (40, 400), "frame": None}
    assert run_page("explain.md")["heat"].shape == (4, 4)
    assert len(run_page("api.md")["answers"]) == 2


def test_the_command_gives_an_audit_record(run_page, capsys):
    asked = ["scan.dcm", "Why?", "--model", "smolvlm", "--max-new-tokens", "1", "--window", "lung"]
    app(["ask", *asked, "--method", "medvcd(alpha=2)", "--json"], standalone_mode=False)
    record = json.loads(capsys.readouterr().out)
    assert record["image"] == {"window": [-600, 1500], "frame": None}
    assert "alpha=2" in record["settings"]


def test_the_reference_has_every_name_and_command():
    commands = typer.main.get_command(app).commands
    names = [*medvcd_sdk.__all__, *(name for name in vars(errors) if name[0] != "_")]
    names += [f"medvcd {name}" for name in commands]
    for command in ("ask", "explain"):
        names += [p.opts[0] for p in commands[command].params if p.opts[0].startswith("--")]
    reference = (DOCS / "api.md").read_text("utf-8")
    assert [name for name in names if not re.search(rf"`{name}\b", reference)] == []
