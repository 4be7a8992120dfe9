import json
import subprocess
import sys

import pytest
import tiny
import torch

from medvcd_sdk import load
from medvcd_sdk.cli import main
from medvcd_sdk.cli.asked import split_arguments
from medvcd_sdk.errors import InputError
from medvcd_sdk.ops.precision import is_native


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


def test_ask_takes_several_images_and_says_when_it_is_cut(medvcd, smolvlm_folder, image):
    tiny.picture(1).save(lateral := image.with_name("lateral.png"))
    common = ("--model", smolvlm_folder, "--max-new-tokens", 5, "--json")
    _, out, error = medvcd("ask", image, lateral, "Is", "it?", *common)
    expected = load(smolvlm_folder).ask([image, lateral], "Is it?", max_new_tokens=5)
    assert (json.loads(out)["token_ids"], "cut short" in error) == (expected.token_ids, True)
    tiny.picture().point(lambda _: 0).save(lateral)
    assert "Image 2 of 2: The image is blank" in medvcd("ask", image, lateral, "Why?", *common)[2]
    assert medvcd("ask", image, lateral, "Why?", "--allow-blank", *common)[0] == 0


def test_no_path_becomes_a_word_of_the_question(image):
    assert split_arguments(["a", "IM0002", "Is it?"]) == (["a", "IM0002"], "Is it?")
    assert split_arguments(["a", "b.JPG", "T1/T2?"]) == (["a", "b.JPG"], "T1/T2?")
    assert split_arguments(["a", "dir/IM2", "Is", "it", "T1/T2?"]) == (
        ["a", "dir/IM2"],
        "Is it T1/T2?",
    )
    for arguments in (["a"], ["a", str(image)], ["a", "Is it?", "b.png"]):
        with pytest.raises(InputError, match="images first"):
            split_arguments(arguments)


def test_ask_has_no_default_model_and_fails_in_one_line(medvcd, smolvlm_folder, image):
    code, _, error = medvcd("ask", image, "Why?")
    assert (code, "model" in error) == (2, True)
    code, out, error = medvcd("ask", image.with_name("Roe.png"), "Why?", "--model", smolvlm_folder)
    assert (code, out, error.count("\n"), "Roe" in error) == (1, "", 1, False)
    assert error.startswith("error: The image file does not exist.")


def test_list(medvcd):
    listing = json.loads(medvcd("list", "--json")[1])
    assert {"plain", "medvcd", "medvcd-paper"} <= listing["methods"].keys()
    assert listing["adapters"]["token-id"]["from"] == "medvcd-sdk"
    assert listing["datasets"] and listing["metrics"]
    assert listing["problems"] == []
    assert "keep_ratio=0.8" in medvcd("list")[1]


def test_bench_reports_ratios_and_refusals(medvcd, smolvlm_folder):
    common = ("bench", "--model", smolvlm_folder, "--new-tokens", 3, "--repeats", 1)
    results = json.loads(medvcd(*common, "--methods", "medvcd,opera", "--json")[1])["results"]
    *stocks, ours, refused = results
    precisions = ["float32"] + ["bfloat16"] * is_native(torch.bfloat16)
    assert [each["arm"] for each in stocks] == [f"generate, {each}" for each in precisions]
    stock = min(stocks, key=lambda each: each["seconds"])
    assert ours["time_ratio"] == pytest.approx(ours["seconds"] / stock["seconds"])
    assert ours["memory_ratio"] == ours["peak_bytes"] / stock["peak_bytes"]
    assert all(stocks[0]["peak_bytes"] > each["peak_bytes"] for each in stocks[1:])
    assert "beams" in refused["refused"]
    for work in ("question", "decoding"):
        assert "greedy" in medvcd(*common, "--work", work, "--no-memory")[1]


def test_bench_times_a_grid_on_new_images_through_each_interface(medvcd, smolvlm_folder, tmp_path):
    for seed in range(5):
        tiny.picture(seed).save(tmp_path / f"{seed}.png")
    common = ("bench", "--model", smolvlm_folder, "--work", "answers", "--images", tmp_path)
    common += ("--repeats", 1, "--no-memory", "--json", "--after", 1, "--new-tokens", 3)
    results = json.loads(medvcd(*common, "--new-tokens", 1, "--batch", 1, "--batch", 2)[1])[
        "results"
    ]
    assert len({each["work"] for each in results}) == 4
    ways = ("run", "verify", "serve")
    results = json.loads(medvcd(*common, *(f"--through={way}" for way in ways))[1])["results"]
    assert [each["arm"] for each in results if each["time_ratio"]][-3:] == [
        f"medvcd {way}" for way in ways
    ]
    assert "7 in all" in medvcd(*common, "--batch", 3)[2]


@pytest.mark.real_weights
def test_the_demo_answers_about_the_scan(medvcd, real_smolvlm):
    code, out, _ = medvcd("demo")
    assert (code, "not a medical model" in out) == (0, True)
    for title in ("Plain: ", "Med-VCD: "):
        assert any(word in out.split(title)[1].split("\n")[0] for word in ("liver", "kidney"))
    ranked = [line.split(maxsplit=1)[1] for line in out.splitlines() if line.startswith("  0.")]
    assert set(ranked[:2]) == {"skull fracture", "pacemaker"} and len(ranked) == 4
