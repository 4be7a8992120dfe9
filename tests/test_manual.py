"""The README's snippets and the examples run, on a tiny model in place of SmolVLM."""

import re
import runpy
import shlex
import shutil
import sys
from pathlib import Path

import pytest
import tiny

from medvcd_sdk import samples
from medvcd_sdk.cli import app

ROOT = Path(__file__).parents[1]
README = (ROOT / "README.md").read_text("utf-8")


def blocks(language):
    return re.findall(rf"```{language}\n(.*?)```", README, re.DOTALL)


@pytest.fixture
def desk(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copy(samples.demo_image(), "scan.dcm")
    Path("scans").mkdir()
    tiny.picture().save("scans/a.png")
    Path("questions.csv").write_text("image,question,answer\na.png,Is it?,yes\n")
    return tmp_path


def test_the_python_snippets(desk, smolvlm_folder, capsys):
    names = {"model": tiny.llava(), "inputs": tiny.prompt()}
    for snippet in blocks("python"):
        exec(snippet.replace(samples.DEMO_MODEL, str(smolvlm_folder)), names)
    assert "VATS, SAC, contrast" in capsys.readouterr().out
    assert names["answer"].text in ("yes", "no")


def test_the_shell_snippet(desk, smolvlm_folder):
    for line in blocks("sh")[-1].splitlines():
        line = re.sub(f"MODEL|{samples.DEMO_MODEL}", str(smolvlm_folder), line)
        short = [] if " report " in line else ["--max-new-tokens", "4"]
        assert app([*shlex.split(line)[1:], *short], standalone_mode=False) is None
    assert (desk / "page.html").is_file()
    assert list((desk / "runs/first/report").glob("*.html"))


def test_ci_runs_the_readmes_test_command():
    assert blocks("sh")[1].strip() in (ROOT / ".ci/run").read_text()


@pytest.mark.parametrize("script", sorted((ROOT / "examples").glob("*.py")), ids=lambda p: p.name)
def test_the_examples(script, smolvlm_folder, monkeypatch, capsys):
    monkeypatch.setattr(samples, "DEMO_MODEL", str(smolvlm_folder))
    monkeypatch.setattr(sys, "argv", [str(script), "--rehearse"])
    runpy.run_path(str(script))
    assert len(capsys.readouterr().out.splitlines()) >= 3


def test_links_lead_to_files():
    for page in [ROOT / "README.md", *(ROOT / "docs").glob("*.md")]:
        for target in re.findall(r"\]\((?!http)([^)#]+)", page.read_text("utf-8")):
            assert (page.parent / target).exists(), f"{page.name}: {target}"
