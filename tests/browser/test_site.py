"""The manual builds strictly and opens offline, and the tutorial's last step runs."""

import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import typer

import medvcd_sdk
from medvcd_sdk import evaluation, samples
from medvcd_sdk.cli import app

ROOT = Path(__file__).parents[2]


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    pytest.importorskip("mkdocs", reason="needs the `docs` extra")
    folder = tmp_path_factory.mktemp("site")
    subprocess.run([sys.executable, "-m", "mkdocs", "build", "-qd", folder], cwd=ROOT, check=True)
    return folder


def test_every_page_opens_without_a_network(site, open_page):
    page = open_page(site / "index.html")
    for source in (ROOT / "docs").glob("*.md"):
        page.goto((site / f"{source.stem}.html").as_uri())
        assert page.locator("article h1").count() == 1, source.name
        assert page.evaluate("[...document.images].every((each) => each.naturalWidth)"), source.name


def test_the_reference_has_every_public_name(site):
    page = (site / "reference.html").read_text("utf-8")
    described = set(re.findall(r'<h\d id="medvcd_sdk[\w.]*\.(\w+)"', page))
    assert {*medvcd_sdk.__all__, *evaluation.__all__, "StorageError", "VISTA"} <= described | {
        "errors"
    }


def test_the_reference_has_every_command_and_option(site):
    page = (site / "commands.html").read_text("utf-8")
    for name, command in typer.main.get_command(app).commands.items():
        section = page.partition(f'<h2 id="medvcd-{name}"')[2].partition("<h2")[0]
        flags = [each.opts[0] for each in command.params if each.opts[0].startswith("--")]
        assert section and [flag for flag in flags if flag not in section] == []


def test_the_tutorials_server(smolvlm_folder, tmp_path, monkeypatch):
    step = (ROOT / "docs/tutorial.md").read_text("utf-8").partition("## 6.")[2]
    shell, client = re.findall(r"```\w+\n(.*?)```", step, re.DOTALL)
    command = shlex.split(shell.replace(samples.DEMO_MODEL, str(smolvlm_folder)))[1:]
    command = [sys.executable, "-m", "medvcd_sdk", *command, "--port", "0"]
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    shutil.copy(samples.demo_image(), "mr.dcm")
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
        try:
            address, names = server.stdout.readline().split()[-1], {}
            assert address.startswith("http://127.0.0.1:") and "http://127.0.0.1:8000/v1" in client
            exec(client.replace("http://127.0.0.1:8000/v1", address), names)
        finally:
            server.terminate()
    assert names["reply"].medvcd["method"] == "medvcd"
    assert 0 < names["reply"].usage.completion_tokens <= 24
