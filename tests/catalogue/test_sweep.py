from pathlib import Path

import pytest
import typer
from typer.testing import CliRunner

from medvcd_adapters.native import TokenIdAdapter
from medvcd_sdk.cli.sweep import sweep
from medvcd_sdk.errors import OptionError
from medvcd_sdk.testing import catalogue
from medvcd_sdk.testing.catalogue.recipes import RECIPES, Recipe
from medvcd_sdk.testing.sweep import SweepOutcome, check_type

PAGE = Path(__file__).parents[2] / "docs/supported-models.md"


def invoke(*arguments):
    app = typer.Typer()
    app.command()(sweep)
    return CliRunner().invoke(app, [*map(str, arguments)], catch_exceptions=False)


def test_the_command_prints_the_rows_that_the_docs_hold():
    result = invoke("idefics3", "blip", "fuyu", "kosmos-2")
    rows = [line for line in result.stdout.splitlines() if line.startswith("| `")]
    outcomes = [row.split(" | ")[1] for row in rows]
    assert outcomes == ["passes", "refused", "bare model fails", "bare model fails"]
    assert set(rows) <= set(PAGE.read_text("utf-8").splitlines())
    assert result.exit_code == 0


def test_a_wrong_adapter_fails_the_sweep(monkeypatch):
    monkeypatch.setattr(TokenIdAdapter, "visual_tokens", lambda _, inputs: inputs["input_ids"] > 0)
    result = invoke("llava")
    assert "| `llava` | fails |" in result.stdout
    assert result.exit_code == 1


def test_a_model_that_stays_large_is_never_built(monkeypatch):
    monkeypatch.setitem(RECIPES, "llava", Recipe({"text_config.vocab_size": 10**9}))
    result = check_type("llava")
    assert (result.outcome, "weights" in result.detail) == (SweepOutcome.NOT_BUILDABLE, True)


def test_updating_replaces_only_the_table(tmp_path, monkeypatch):
    monkeypatch.setattr(catalogue, "MODEL_TYPES", ("blip",))
    page = tmp_path / "models.md"
    page.write_text("Größe\n<!-- sweep -->\nstale\n<!-- /sweep -->\nAfter\n", "utf-8")
    table = invoke("--update", page).stdout
    assert page.read_text("utf-8") == f"Größe\n<!-- sweep -->\n{table}<!-- /sweep -->\nAfter\n"


def test_bad_arguments_are_refused_before_any_work(tmp_path):
    (page := tmp_path / "notes.md").write_text("No markers")
    with pytest.raises(OptionError, match="Did you mean 'qwen2_vl'"):
        invoke("qwen2vl")
    with pytest.raises(OptionError, match="needs one `<!-- sweep -->`"):
        invoke("--update", page)
    with pytest.raises(OptionError, match="takes no model types"):
        invoke("llava", "--update", page)
    assert page.read_text() == "No markers"
