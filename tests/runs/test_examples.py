"""Each of the paper's experiments, with a tiny model and one invented question per dataset."""

import json
import os
import subprocess
from pathlib import Path
from unittest import mock

import pyarrow
import pyarrow.parquet
import pytest
import tiny
from original_layouts import DECODER, write_llava_med
from transformers import ViTConfig, ViTImageProcessor, ViTModel

from medvcd_sdk.evaluation import Experiment, run_experiment
from medvcd_sdk.evaluation.runs.config import read_config

FOLDER = Path(__file__).parents[2] / "examples" / "experiments"
STUDY = FOLDER.parent / "study"
EXPERIMENTS = sorted(path.stem for path in FOLDER.glob("*.toml"))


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
    elif dataset.data.suffix == ".csv":
        dataset.data.write_text(f"{','.join(row)}\n{','.join(row.values())}\n")
    else:
        dataset.data.write_text(json.dumps(row))


def invent_references(table, encoder):
    table.data.parent.mkdir(parents=True)
    rows = [{"image_path": [f"{n}.png"], "report": n, "image_root": "iu_xray"} for n in (1, 2, 3)]
    table.data.write_text(json.dumps(rows))
    for number in (1, 2, 3):
        tiny.picture(number).save(table.images / f"{number}.png")
    ViTModel(ViTConfig(**tiny.VISION)).save_pretrained(encoder)
    ViTImageProcessor(size=32).save_pretrained(encoder)
    return encoder


@pytest.mark.parametrize("name", EXPERIMENTS)
def test_example(name, llava_med, tmp_path, monkeypatch):
    monkeypatch.setenv("DATA", str(tmp_path))
    stated = Experiment.from_file(FOLDER / f"{name}.toml")
    for dataset in stated.datasets:
        invent(dataset)
    # Figure 7 reads layers as deep as the 24th.
    model = write_model(tmp_path / "deep", 25) if name == "figure7" else llava_med
    settings = read_config(FOLDER / f"{name}.toml") | {"models": model, "max_new_tokens": 2}
    if stated.retrieval:
        settings["retrieval"]["encoder"] = invent_references(stated.retrieval, tmp_path / "vit")
    run = run_experiment(Experiment(**settings), tmp_path / "run")
    assert not run.missing and not any(record.error for record in run.records)
    assert {record.dataset for record in run.records} == {each.name for each in stated.datasets}
    searches = {record.search for record in run.records}
    assert searches == {record.search for record in run.records if record.family == "plain"}


@pytest.mark.parametrize("config", sorted(STUDY.glob("*.toml")), ids=lambda path: path.stem)
def test_the_study(config, smolvlm_folder, tmp_path, monkeypatch):
    monkeypatch.setenv("DATA", str(tmp_path))
    dataset, *_ = Experiment.from_file(config).datasets
    invent(dataset)
    invented = {"data": dataset.data, "images": dataset.images}
    settings = read_config(config) | {"models": smolvlm_folder, "datasets": invented}
    settings["max_new_tokens"] = 2
    run = run_experiment(Experiment(**settings), tmp_path / "run")
    assert not run.missing and not any(record.error for record in run.records)
    assert {"plain", "medvcd"} <= {record.family for record in run.records}


def test_the_slurm_script_gives_each_task_its_rank(tmp_path):
    stand_ins = {
        "srun": "while [[ $1 == --* ]]; do shift; done\n"
        'for n in 0 1; do SLURM_PROCID=$n SLURM_NTASKS=2 SLURM_LOCALID=0 "$@"; done',
        "medvcd": 'IFS="|"; echo "$RANK/$WORLD_SIZE/$LOCAL_RANK $*"',
    }
    for name, script in stand_ins.items():
        (tmp_path / name).write_text(f"#!/bin/bash\n{script}\n")
        (tmp_path / name).chmod(0o755)
    printed = subprocess.check_output(
        ["bash", FOLDER.parent / "slurm.sh", "my grid.toml", "out", "--limit=5"],
        env={"PATH": f"{tmp_path}:{os.environ['PATH']}"},
        text=True,
    )
    ran = "run|my grid.toml|--out|out|--limit=5"
    assert printed.splitlines() == [f"0/2/0 {ran}", f"1/2/0 {ran}", "// report|out"]
