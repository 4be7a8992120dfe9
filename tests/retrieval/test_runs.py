"""Retrieval as an option of a run, with a tiny random model and encoder."""

import pytest
import tiny
import torch
from transformers import ViTConfig, ViTImageProcessor, ViTModel

from medvcd_sdk import VLM
from medvcd_sdk.errors import InputError, OptionError
from medvcd_sdk.evaluation import Experiment, read_run, run_experiment
from medvcd_sdk.evaluation.runs import retrieving

CONFIG = """
models = [{model!r}]
datasets = ["questions.csv"]
methods = ["plain(retrieve=2)", "medvcd(retrieve=2)"]
conditions = ["noise"]
max_new_tokens = 1

[retrieval]
data = "cases.csv"
encoder = "encoder"
"""


@pytest.fixture
def folder(tmp_path, smolvlm_folder):
    ViTModel(ViTConfig(**tiny.VISION)).save_pretrained(tmp_path / "encoder")
    ViTImageProcessor(size=32).save_pretrained(tmp_path / "encoder")
    for index in range(5):
        tiny.picture(index).save(tmp_path / f"{index}.png")
    rows = [f"{index}.png,of {patient}.,{patient}" for index, patient in enumerate("aabc")]
    (tmp_path / "cases.csv").write_text("\n".join(["image,report,patient", *rows]))
    (tmp_path / "questions.csv").write_text(
        "image,question,answer,patient\n0.png,First?,yes,\n4.png,Second?,no,b"
    )
    (tmp_path / "run.toml").write_text(CONFIG.format(model=str(smolvlm_folder)))
    return tmp_path


def run(folder, **callbacks):
    return run_experiment(Experiment.from_file(folder / "run.toml"), folder / "out", **callbacks)


def test_retrieval_is_an_arm_of_its_own_and_never_sees_its_patient(folder, monkeypatch):
    prompts, ask_batch = set(), VLM.ask_batch

    def spy(self, questions, **settings):
        prompts.update(question.text for question in questions)
        return ask_batch(self, questions, **settings)

    monkeypatch.setattr(VLM, "ask_batch", spy)
    progress = []
    result = run(folder, on_retrieval=lambda *counts: progress.append(counts))
    assert progress == [(0, 6), (4, 6), (5, 6), (6, 6)]
    manifest = result.manifest
    assert {(each.method, each.family, each.error) for each in result.records} == {
        ("plain", "plain", None),
        ("plain(retrieve=2)", "plain+retrieval", None),
        ("medvcd(retrieve=2)", "medvcd+retrieval", None),
    }
    for question, others in (("First?", "bc"), ("Second?", "ac")):
        [prompt] = [each for each in prompts if question in each and "Report 2" in each]
        assert "".join(patient for patient in "abc" if f"of {patient}." in prompt) == others
    assert manifest["settings"]["retrieval"]["cases"] == 3
    assert manifest["settings"]["methods"]["medvcd(retrieve=2)"]["retrieve"] == 2

    table = folder / "cases.csv"
    table.write_text(table.read_text().replace("of c.", "another report"))
    with pytest.raises(OptionError, match=r"retrieval\.sha256"):
        run(folder)


def test_an_item_of_no_known_patient_stops_the_run_before_any_answer(folder):
    (folder / "questions.csv").write_text("image,question,answer\n0.png,A?,yes\n4.png,B?,no")
    with pytest.raises(InputError, match="line 3: The references each have a patient"):
        run(folder)
    assert not read_run(folder / "out").records


def test_a_worker_takes_its_gpu_before_the_encoder_loads(folder, monkeypatch):
    taken = []
    (folder / "run.toml").write_text("batch_size = 1" + (folder / "run.toml").read_text())

    def load_encoder(*_):
        raise InterruptedError(f"on {taken}")

    for name, value in {"RANK": "1", "WORLD_SIZE": "2", "LOCAL_RANK": "1"}.items():
        monkeypatch.setenv(name, value)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    monkeypatch.setattr(torch.cuda, "set_device", taken.append)
    monkeypatch.setattr(retrieving, "load_encoder", load_encoder)
    with pytest.raises(InterruptedError, match=r"on \[1\]"):
        run(folder)


@pytest.mark.parametrize("drop", ["(retrieve=2)", CONFIG[CONFIG.index("[retrieval]") :]])
def test_retrieval_is_never_silently_off(folder, drop):
    (folder / "run.toml").write_text((folder / "run.toml").read_text().replace(drop, ""))
    with pytest.raises(OptionError, match="each need the other"):
        run(folder)
