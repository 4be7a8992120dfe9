import json
import subprocess
import sys

import pytest
import tiny

from medvcd_sdk import load
from medvcd_sdk.cli import main


@pytest.fixture
def medvcd(monkeypatch, capsys):
    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["medvcd", *map(str, arguments)])
        with pytest.raises(SystemExit) as exit:
            main()
        return exit.value.code, *capsys.readouterr()

    return run


@pytest.fixture
def image(tmp_path):
    tiny.picture().save(tmp_path / "scan.png")
    return tmp_path / "scan.png"


def test_help_imports_no_torch():
    command = [sys.executable, "-X", "importtime", "-c", "from medvcd_sdk.cli import main; main()"]
    done = subprocess.run([*command, "--help"], capture_output=True, text=True, check=True)
    assert "demo" in done.stdout
    assert "typer" in done.stderr
    assert " torch" not in done.stderr


def test_ask_gives_the_librarys_answer(medvcd, smolvlm_folder, image):
    common = ("ask", image, "Why?", "--model", smolvlm_folder, "--max-new-tokens", 5)
    code, out, _ = medvcd(*common, "--method", "medvcd(alpha=2)", "--json")
    expected = load(smolvlm_folder, alpha=2).ask(image, "Why?", max_new_tokens=5)
    assert (code, json.loads(out)["token_ids"]) == (0, expected.token_ids)
    code, out, _ = medvcd(*common, "--choice", "yes", "--choice", "no")
    assert (code, out.count("%"), out.split()[0] in ("yes", "no")) == (0, 2, True)


def test_ask_has_no_default_model_and_fails_in_one_line(medvcd, smolvlm_folder, image):
    code, _, error = medvcd("ask", image, "Why?")
    assert (code, "model" in error) == (2, True)
    code, out, error = medvcd("ask", image.with_name("Roe.png"), "Why?", "--model", smolvlm_folder)
    assert (code, out, error) == (1, "", "error: The image file does not exist. Check its path.\n")


def test_list(medvcd):
    listing = json.loads(medvcd("list", "--json")[1])
    assert {"plain", "medvcd", "medvcd-paper"} <= listing["methods"].keys()
    assert listing["adapters"]["token-id"]["from"] == "medvcd-sdk"
    assert listing["problems"] == []
    assert "keep_ratio=0.8" in medvcd("list")[1]


def test_bench_reports_ratios_and_refusals(medvcd, smolvlm_folder):
    common = ("bench", "--model", smolvlm_folder, "--new-tokens", 3, "--repeats", 1)
    results = json.loads(medvcd(*common, "--methods", "medvcd,opera", "--json")[1])["results"]
    assert [r["arm"] for r in results] == ["generate", "medvcd", "opera"] * 2
    stock, ours, refused = results[:3]
    assert ours["time_ratio"] == pytest.approx(ours["seconds"] / stock["seconds"])
    assert ours["memory_ratio"] == ours["peak_bytes"] / stock["peak_bytes"] != 1
    assert "beams" in refused["refused"]
    assert "end to end" in medvcd(*common, "--work", "question", "--no-memory")[1]


@pytest.mark.real_weights
def test_the_demo_answers_about_the_scan(medvcd, real_smolvlm):
    code, out, _ = medvcd("demo")
    assert (code, "not a medical model" in out) == (0, True)
    for title in ("Plain: ", "Med-VCD: "):
        assert any(word in out.split(title)[1].split("\n")[0] for word in ("MRI", "CT", "scan"))
