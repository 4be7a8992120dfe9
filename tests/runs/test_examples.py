"""Each of the paper's experiments, with a tiny model and one invented question per dataset."""

import json
from pathlib import Path
from unittest import mock

import pyarrow
import pyarrow.parquet
import pytest
import tiny
from original_layouts import DECODER, write_llava_med

from medvcd_sdk.evaluation import Experiment, run_experiment
from medvcd_sdk.evaluation.runs.config import read_config

FOLDER = Path(__file__).parents[2] / "examples" / "experiments"
EXPERIMENTS = [f"table{n:02}" for n in (*range(1, 7), *range(9, 16))]
EXPERIMENTS += ["figure5", "figure6", "figure7"]


def write_model(folder, layers):
    with mock.patch.dict(DECODER, num_hidden_layers=layers):
        write_llava_med(folder)
    return folder


@pytest.fixture(scope="module")
def llava_med(tmp_path_factory):
    return write_model(tmp_path_factory.mktemp("llava-med"), 3)


def invent(dataset):
    images = dataset.images or dataset.data.parent
    for folder in (images, dataset.data.parent):
        folder.mkdir(parents=True, exist_ok=True)
    tiny.picture().save(images / "a.png")
    row = {"image": "a.png", "question": "Is it?", "answer": "yes"}
    if {"report", "open-ended"} & set(dataset.data.parts):
        row = {"image": "a.png", "report": "Clear."}
    if dataset.data.suffix == ".parquet":
        pyarrow.parquet.write_table(pyarrow.Table.from_pylist([row]), dataset.data)
    else:
        dataset.data.write_text(json.dumps(row))


@pytest.mark.parametrize("name", EXPERIMENTS)
def test_example(name, llava_med, tmp_path, monkeypatch):
    monkeypatch.setenv("DATA", str(tmp_path))
    stated = Experiment.from_file(FOLDER / f"{name}.toml")
    for dataset in stated.datasets:
        invent(dataset)
    # Figure 7 reads layers as deep as the 24th.
    model = write_model(tmp_path / "deep", 25) if name == "figure7" else llava_med
    settings = read_config(FOLDER / f"{name}.toml") | {"models": model, "max_new_tokens": 2}
    run = run_experiment(Experiment(**settings), tmp_path / "run")
    assert not run.missing and not any(record.error for record in run.records)
    assert {record.dataset for record in run.records} == {each.name for each in stated.datasets}
    searches = {record.search for record in run.records}
    assert searches == {record.search for record in run.records if record.family == "plain"}
