"""The README, the tutorials and the examples run, on a tiny model in place of SmolVLM."""

import csv
import json
import math
import re
import runpy
import shlex
import shutil
import sys
from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from types import SimpleNamespace

import pytest
import tiny
import torch

from medvcd_sdk import Method, samples, wrap
from medvcd_sdk.cli import app
from medvcd_sdk.plugin import hookspecs
from medvcd_sdk.plugin.method import HOOKS, Mix
from medvcd_sdk.plugin.registry import registry
from medvcd_sdk.testing.probes import run
from medvcd_sdk.vlm.model import ABSTENTION

ROOT = Path(__file__).parents[1]
README = (ROOT / "README.md").read_text("utf-8")


def page(name):
    return (ROOT / "docs" / f"{name}.md").read_text("utf-8")


def blocks(language, text=README):
    return re.findall(rf"```{language}\n(.*?)```", text, re.DOTALL)


def commands(shell):
    """The arguments of each `medvcd` command."""
    lines = map(shlex.split, shell.replace("\\\n", "").splitlines())
    return [words[1:] for words in lines if words[0] == "medvcd"]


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
    assert list((desk / "runs/first/report").glob("*.html"))


def test_ci_runs_the_readmes_test_command():
    assert blocks("sh")[1].strip() in (ROOT / ".ci/run").read_text()


def test_the_tutorial(tmp_path, monkeypatch, smolvlm_folder):
    """Its last step, the server, is in tests/browser/test_site.py."""
    monkeypatch.chdir(tmp_path)
    steps = page("tutorial").replace(samples.DEMO_MODEL, str(smolvlm_folder))
    steps, names = steps[steps.index("## 2.") : steps.index("## 6.")], {}
    for snippet in blocks("python", steps):
        exec(snippet, names)
    assert set(names["answer"].choices) == {"yes", "no"}
    assert names["answer"].abstained == (names["answer"].confidence < 0.8)
    assert names["image"].info["window"] == (400, 1800)
    found = {claim.thing: claim.stance for claim in names["claims"]}
    assert found == {"liver": "asserted", "bicycle": "asserted", "fracture": "denied"}
    assert all(0 < claim.support < 1 for claim in names["claims"])
    assert "What does this show?" in Path("page.html").read_text("utf-8")

    Path("questions.csv").write_text(*blocks("csv", steps))
    for command in commands(*blocks("sh", steps)):
        assert app(command, standalone_mode=False) is None
    with Path("runs/first/report/items.csv").open(encoding="utf-8-sig") as file:
        rows = list(csv.DictReader(file))
    assert Counter(row["method"] for row in rows) == {"plain": 6, "medvcd": 6, "vcd": 6}
    assert "failed" not in {row["result"] for row in rows}
    assert Path("runs/first/report/report.html").is_file()


@pytest.fixture(scope="module")
def plugin():
    """What the plugin tutorial defines. Running it runs its conformance checks."""
    names = {"__name__": __name__}
    for snippet in blocks("python", page("plugins").partition("### The conformance check")[0]):
        exec(snippet, names)
    return SimpleNamespace(**names)


def test_the_plugin_tutorials_methods_run_by_name(plugin, desk, smolvlm_folder, monkeypatch):
    found = []
    plugin.medvcd_register_methods(found.append)
    for method in found:
        monkeypatch.setitem(registry().methods, method.name, method)
    (shell,) = blocks("sh", page("plugins"))
    shutil.copy("scans/a.png", ".")
    command = commands(shell.replace("MODEL", str(smolvlm_folder)))[-1]
    app([*command, "--max-new-tokens", "2"], standalone_mode=False)
    (answers,) = Path("runs/mine").glob("answers-*.jsonl")
    records = list(map(json.loads, answers.read_text("utf-8").splitlines()))
    assert Counter(r["family"] for r in records) == {
        "plain": 1,
        "mirror": 1,
        "smooth": 1,
        "image-bias": 2,
    }
    assert not any(record.get("error") for record in records)


def test_the_plugin_tutorials_bias_multiplies_the_odds_on_the_image(plugin):
    @dataclass(frozen=True)
    class ByWeights(Method):
        name = "by-weights"

        def attend(self, attention):
            weights = attention.weights * torch.where(attention.visual.unsqueeze(2), math.e**2, 1)
            return Mix(weights / weights.sum(-1, keepdim=True))

    model, inputs = tiny.llava(), tiny.prompt()
    biased, weighed = (
        run(wrap(model, method), inputs).logits
        for method in (plugin.ImageBias(strength=2), ByWeights())
    )
    torch.testing.assert_close(biased, weighed, atol=1e-4, rtol=0)


def test_the_plugin_tutorials_branch_is_the_mirrored_image(plugin):
    model, inputs = tiny.llava(), tiny.prompt()
    mirrored = inputs | {"pixel_values": inputs["pixel_values"].flip(-1)}
    own, other = (run(wrap(model, "plain"), each).logits[:, 0] for each in (inputs, mirrored))
    found = run(wrap(model, plugin.Mirror()), inputs).logits[:, 0]
    torch.testing.assert_close(found, 2 * own - other, atol=1e-4, rtol=0)


def test_the_plugin_tutorials_penalty_stops_repeats(plugin):
    model, inputs, start = tiny.llava(), tiny.prompt(), -30
    counts = [
        len(set(run(wrap(model, each), inputs, max_new_tokens=30).sequences[0, start:].tolist()))
        for each in (plugin.Smooth(momentum=1, penalty=0), plugin.Smooth(momentum=1, penalty=1e4))
    ]
    assert counts == [1, 30]


def test_the_plugin_tutorials_adapter_finds_the_tagged_span(plugin):
    model = SimpleNamespace(config=SimpleNamespace(image_tags=(7, 8)))
    assert plugin.TaggedSpanAdapter.matches(model)
    ids = torch.tensor([[1, 7, 3, 3, 8, 2]])
    visual = plugin.TaggedSpanAdapter(model).visual_tokens({"input_ids": ids})
    assert visual.equal(ids == 3)


def test_the_plugin_guide_names_every_hook():
    hooks = {*HOOKS, *(name for name in vars(hookspecs) if name.startswith("medvcd_"))}
    assert {hook for hook in hooks if not re.search(rf"\b{hook}\b", page("plugins"))} == set()


@pytest.fixture
def example(smolvlm_folder, monkeypatch, capsys):
    """Runs an example, and gives its variables and the lines that it printed."""

    def run_example(name):
        monkeypatch.setattr(samples, "DEMO_MODEL", str(smolvlm_folder))
        monkeypatch.setattr(sys, "argv", [name, "--rehearse"])
        names = runpy.run_path(str(ROOT / "examples" / name))
        return SimpleNamespace(**names), capsys.readouterr().out

    return run_example


def test_the_abstaining_example_answers_only_when_sure(example):
    names, printed = example("ask_with_abstention.py")
    for question, line in zip(names.texts, printed.splitlines(), strict=True):
        text, percent = re.fullmatch(rf"{re.escape(question)} (.+) \((\d+)%\)", line).groups()
        assert text in (("yes", "no") if int(percent) >= 80 else (ABSTENTION,))


def test_the_wrapping_example_steers_its_answer(example):
    names, printed = example("wrap_your_model.py")
    assert "16 visual tokens\nmedvcd: VATS, SAC, contrast\n" in printed
    answer = names.tokens[0, names.inputs["input_ids"].shape[1] :]
    assert len(answer) > 0
    assert printed.endswith(names.processor.decode(answer, skip_special_tokens=True) + "\n")


def test_the_gpu_benchmark_rehearses(example):
    names, printed = example("gpu_benchmark.py")
    timed = {result.arm: result for result in names.results}
    assert {"medvcd", "plain"} < timed.keys() and any(arm.startswith("generate") for arm in timed)
    for arm, result in timed.items():
        assert result.refused is None and result.tokens_per_second > 0
        assert re.search(rf"^ *{arm} +{result.seconds:.2f} ", printed, re.MULTILINE)


def test_the_missed_drafts_example_times_both_ways(example):
    names, printed = example("missed_drafts.py")
    assert [each.arm for each in names.results] == ["generate, drafting off", "every draft misses"]
    assert all(each.seconds > 0 for each in names.results) and "8 × 4 tokens" in printed


def test_every_example_has_its_test():
    own = Path(__file__).read_text("utf-8")
    assert all(f'example("{path.name}")' in own for path in (ROOT / "examples").glob("*.py"))


def test_the_files_that_the_architecture_names_exist():
    package = ROOT / "medvcd_sdk"
    files = [path.as_posix() for path in (*package.rglob("*.py"), *(ROOT / "tests").glob("*.py"))]
    text = page("architecture") + (ROOT / "docs/architecture.svg").read_text("utf-8")
    named = set(re.findall(r"[\w/]+\.py\b", text))
    assert {name for name in named if not any(f.endswith(f"/{name}") for f in files)} == set()


def test_links_lead_to_files():
    for path in [ROOT / "README.md", *(ROOT / "docs").glob("*.md")]:
        for target in re.findall(r"\]\((?!http)([^)#]+)", path.read_text("utf-8")):
            assert (path.parent / target).exists(), f"{path.name}: {target}"
