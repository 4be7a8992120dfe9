"""Other people's dataset formats and metrics, starting from the manual's two examples."""

import json
import re
import subprocess
import sys
from pathlib import Path

import pytest

from medvcd_sdk.errors import PluginError, PluginWarning
from medvcd_sdk.evaluation import Metrics, read_items, score
from medvcd_sdk.evaluation.plugins import FILES_VARIABLE, figures, plugins

DOCS = Path(__file__).parents[2] / "docs"
FORMAT, METRIC = re.findall(
    r"```python\n(# \w+\.py\n.*?)```", (DOCS / "plugins.md").read_text("utf-8"), re.DOTALL
)


@pytest.fixture
def install(tmp_path, monkeypatch):
    def install(source):
        Path("mine.py").write_text(source)
        monkeypatch.setenv(FILES_VARIABLE, "mine.py")
        plugins.cache_clear()
        return plugins()

    monkeypatch.chdir(tmp_path)
    Path("open.csv").write_text("reply,reference\nPossibly a cyst,cyst\nA mass,mass\n")
    yield install
    plugins.cache_clear()


def test_the_manuals_format(install):
    install(FORMAT)
    Path("labels.csv").write_text("Path,Edema,Fracture\na.png,1,0\n")
    assert [item.question for item in read_items("labels.csv")] == [
        "Is there edema?",
        "Is there fracture?",
    ]
    Path("answers.csv").write_text("reply\nyes\nyes\n")
    by = score("answers.csv", data="labels.csv").to_json()["by"]["finding"]
    assert {name: it["closed"]["accuracy"] for name, it in by.items()} == {
        "edema": 1,
        "fracture": 0,
    }


def test_the_manuals_metric_is_found_by_entry_point_without_torch(install):
    Path("hedging.py").write_text(METRIC)
    Path("acme-1.dist-info").mkdir()
    Path("acme-1.dist-info/METADATA").write_text("Name: acme\nVersion: 1\n")
    Path("acme-1.dist-info/entry_points.txt").write_text("[medvcd.evaluation]\nacme = hedging\n")
    code = "import sys; from medvcd_sdk.cli import app; app(standalone_mode=False);"
    code += "sys.exit('torch' in sys.modules)"
    words = [sys.executable, "-c", code, "score", "open.csv", "--metrics", "hedging", "--json"]
    found = subprocess.run(words, capture_output=True, check=True)
    assert json.loads(found.stdout)["open"]["hedged"] == 0.5


def test_a_plugins_figure_says_how_to_show_it(install):
    install(METRIC)
    figure = figures()["hedged"]
    assert (figure.better, figure.section, figure.table) == ("lower", "open", "hedging")


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        (METRIC.replace('"hedged"', '"bleu"'), "already has a figure 'bleu'"),
        (METRIC.replace("def measure", "def measures"), "does not define measure"),
        (METRIC.replace("register_metrics", "register_methods"), "entry-point group"),
    ],
    ids=["clash", "abstract", "group"],
)
def test_a_broken_plugin_is_named_and_ours_stay(install, source, cause):
    with pytest.warns(PluginWarning, match=f"'mine.py' is broken.*{cause}"):
        found = install(source)
    assert "overlap" in found.metrics and "hedging" not in found.metrics


def test_a_metric_that_gives_the_wrong_shape_is_named(install):
    install(METRIC.replace("in records]", "in records[1:]]"))
    with pytest.raises(PluginError, match=r"'hedging' must give .* for each answer"):
        score("open.csv", metrics=Metrics(extras=["hedging"]))
