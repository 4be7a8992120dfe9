"""Outages, bad items, batches across images, added methods and who may read a run."""

import json
import os
import stat
from dataclasses import replace

import pytest
import tiny
import torch
from peft import LoraConfig, get_peft_model
from pydicom import examples
from transformers.models.idefics3.modeling_idefics3 import Idefics3VisionTransformer

from medvcd_sdk import VLM, load
from medvcd_sdk.errors import InputError, OptionError, StorageError
from medvcd_sdk.evaluation import Experiment, read_run, run_experiment
from medvcd_sdk.evaluation.runs.folder import UnfinishedError

CAPTION = [("Describe it.", "a scan", "")]


def answers(run):
    return [replace(record, seconds=None) for record in run.records]


@pytest.fixture
def calls(monkeypatch):
    """The method and number of questions of each call that a run records."""
    seen, ask_batch = [], VLM.ask_batch

    def spy(self, questions, **settings):
        if "seed" in settings:
            seen.append((settings["method"].name, len(questions)))
        return ask_batch(self, questions, **settings)

    monkeypatch.setattr(VLM, "ask_batch", spy)
    return seen


@pytest.mark.parametrize("mishap", ["away", "replaced", "half written"])
def test_an_image_that_changes_during_a_run_is_left_for_the_resume(run, tmp_path, mishap):
    whole, image = run("whole", methods="plain"), tmp_path / "patient1.png"
    original = image.read_bytes()

    def strike(made, total):
        image.unlink(missing_ok=True)
        if mishap == "replaced":
            tiny.picture(9).save(image)
        if mishap == "half written":
            image.write_bytes(original[:99])

    with pytest.raises(UnfinishedError, match=r"4 answers are left.*\nset.csv, line 6") as caught:
        run(methods="plain", on_progress=strike)
    assert "patient1" not in str(caught.value)
    left = read_run(tmp_path / "run")
    assert left.missing == 4 and not any(record.error for record in left.records)
    image.write_bytes(original)
    assert answers(run(methods="plain")) == answers(whole)


def test_weights_that_change_before_they_load_are_refused(run, tmp_path):
    tiny.write_smolvlm(model := tmp_path / "own")
    with pytest.raises(StorageError, match="has changed"):
        run(models=model, on_progress=lambda *_: (model / "notes.txt").write_text("new"))


def test_a_storage_failure_that_format_1_recorded_is_asked_again(run, tmp_path):
    whole = run(methods="plain")
    [file] = (tmp_path / "run").glob("answers*")
    error = "InputError: The image file does not exist. Check its path."
    file.write_text("".join(replace(r, reply="", error=error).to_line() for r in whole.records))
    assert read_run(file.parent).missing == 12
    assert answers(run(methods="plain")) == answers(whole)


@pytest.mark.parametrize(
    "exhaust", [lambda: bytearray(2**60), lambda: torch.empty(2**60, dtype=torch.uint8)]
)
def test_an_item_that_runs_out_of_memory_spares_the_rest(run, monkeypatch, exhaust):
    ask_batch = VLM.ask_batch

    def short(self, questions, **settings):
        if any("effusion" in question.text for question in questions):
            exhaust()
        return ask_batch(self, questions, **settings)

    with monkeypatch.context() as patch:
        patch.setattr(VLM, "ask_batch", short)
        with pytest.raises(UnfinishedError, match=r"3 answers are left.*\n.*line 2: Memory"):
            run(methods="plain")
    assert [record.error for record in run(methods="plain").records] == [None] * 12


def test_an_mr_image_under_a_ct_window_fails_alone_by_its_row(run, data, tmp_path):
    examples.ct.save_as(tmp_path / "ct.dcm")
    examples.mr.save_as(tmp_path / "mr.dcm")
    data.write_text("image,question,answer\nmr.dcm,Fine?,yes\nct.dcm,Fine?,yes")
    mr, ct = run(datasets={"data": data, "window": "soft-tissue"}, methods="plain").records
    assert "set.csv, line 2: Named windows" in mr.error and ct.error is None


def test_images_with_one_question_share_batches_and_are_encoded_once(
    run, write_dataset, tmp_path, calls, monkeypatch
):
    write_dataset(tmp_path, 5, CAPTION)
    encoded, forward = [], Idefics3VisionTransformer.forward

    def count(self, pixel_values, **others):
        encoded.append(len(pixel_values))
        return forward(self, pixel_values, **others)

    monkeypatch.setattr(Idefics3VisionTransformer, "forward", count)
    together = run(batch_size=3)
    assert calls == [("plain", 3), ("medvcd", 3), ("plain", 2), ("medvcd", 2)]
    trial, *batches = encoded
    assert len(batches) == 2 and sum(batches) == 5 * trial
    alone = run("alone", batch_size=1)
    assert [r.reply for r in together.records] == [r.reply for r in alone.records]


def test_a_batch_of_images_resumes_to_the_same_samples(run, write_dataset, tmp_path):
    write_dataset(tmp_path, 5, CAPTION)
    settings = {"methods": "plain", "generate": {"do_sample": True}}
    whole = run(**settings)
    [file] = (tmp_path / "run").glob("answers*")
    file.write_bytes(b"".join(file.read_bytes().splitlines(keepends=True)[:2]))
    assert answers(run(**settings)) == answers(whole)


def test_a_method_is_added_without_asking_anything_twice(run, tmp_path, calls):
    whole, first = run("whole", methods="plain,medvcd,vcd"), run(methods="medvcd")
    with pytest.raises(OptionError, match="stop_layer"):
        run(methods="medvcd(stop_layer=99)")
    assert read_run(tmp_path / "run") == first
    calls.clear()
    grown = run(methods="vcd")
    assert {method for method, _ in calls} == {"vcd"}
    assert answers(grown) == answers(whole) and grown.manifest == whole.manifest


def test_a_run_goes_on_in_the_precision_that_it_began_in(run, tmp_path):
    manifest = run(methods="plain").manifest | {"loaded": {"tiny": {"dtype": "torch.float64"}}}
    (tmp_path / "run/manifest.json").write_text(json.dumps(manifest))
    assert len(run(methods="medvcd").records) == 24


@pytest.mark.parametrize(("umask", "group"), [(0o022, 0o040), (0o002, 0o060)])
def test_a_run_is_closed_to_others_and_open_to_the_group(run, tmp_path, umask, group):
    before, folder = os.umask(umask), tmp_path / "run"
    try:
        run(methods="plain")
    finally:
        os.umask(before)
    modes = {path: stat.S_IMODE(path.stat().st_mode) for path in (folder, *folder.rglob("*"))}
    assert len(modes) >= 4
    assert all(mode & 0o007 == 0 and mode & group == group for mode in modes.values())
    [file] = folder.glob("answers*")
    file.chmod(0o644)
    run(methods="plain")
    assert stat.S_IMODE(file.stat().st_mode) == 0o640


@pytest.mark.parametrize(
    "rest",
    [
        '"many"',
        '1, "settings": []',
        '1, "settings": ' + '{"a": ' * 400 + "1" + "}" * 400,
        "[" * 100_000,
    ],
    ids=["count", "settings", "nested", "bottomless"],
)
def test_a_damaged_manifest_is_named(tmp_path, rest):
    (tmp_path / "manifest.json").write_text('{"format": 1, "expected_answers": ' + rest + "}")
    with pytest.raises(InputError, match=r"manifest\.json is damaged"):
        read_run(tmp_path)


def test_a_config_names_an_adapter_and_the_run_is_bound_to_it(checkpoint, data, tmp_path):
    def train():
        config = LoraConfig(target_modules=["q_proj"], init_lora_weights=False)
        get_peft_model(load(checkpoint).model, config).save_pretrained(tmp_path / "lora")

    train()
    (tmp_path / "e.toml").write_text(
        f"models = [{{source = '{checkpoint}', lora = 'lora'}}, {{source = '{checkpoint}', "
        "name = 'untuned'}]\ndatasets = [{data = 'set.csv', limit = 1}]\nmethods = ['plain']\n"
        "constrain = true"
    )
    experiment = Experiment.from_file(tmp_path / "e.toml")
    tuned, untuned = run_experiment(experiment, tmp_path / "run").records
    assert tuned.choices != untuned.choices
    train()
    with pytest.raises(OptionError, match=r"tiny\.lora was"):
        run_experiment(experiment, tmp_path / "run")
