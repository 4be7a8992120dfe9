import json

import pytest
import typer
from typer.testing import CliRunner

from medvcd_sdk.cli.report import report
from medvcd_sdk.cli.score import score
from medvcd_sdk.evaluation.items import FORMAT


@pytest.fixture
def medvcd():
    app = typer.Typer()
    app.command()(score)
    app.command()(report)
    return lambda *words: CliRunner().invoke(app, list(map(str, words)), catch_exceptions=False)


@pytest.fixture
def run_folder(tmp_path):
    def write(records, still_to_come=0, name="run", **settings):
        folder = tmp_path / name
        folder.mkdir()
        manifest = {"format": FORMAT, "expected_answers": len(records) + still_to_come}
        (folder / "manifest.json").write_text(json.dumps(manifest | {"settings": settings}))
        (folder / "answers.jsonl").write_text("".join(each.to_line() for each in records))
        return folder

    return write


@pytest.fixture
def answer_file(tmp_path):
    def write(rows, name="answers.jsonl"):
        (tmp_path / name).write_text("".join(json.dumps(row) + "\n" for row in rows))
        return tmp_path / name

    return write
