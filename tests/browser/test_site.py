"""The manual builds strictly and opens offline, and the tutorial's last step runs."""

import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import medvcd_sdk
from medvcd_sdk import samples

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
    pages = "".join((site / f"{n}.html").read_text("utf-8") for n in ("reference", "contracts"))
    described = set(re.findall(r'<h\d id="medvcd_sdk[\w.]*\.(\w+)"', pages))
    assert set(medvcd_sdk.__all__) <= described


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
