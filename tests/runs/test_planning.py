import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pydicom
import pytest
from hypothesis import given
from hypothesis import strategies as st

from medvcd_sdk import MedVCD
from medvcd_sdk.errors import CheckpointError, InputError, OptionError
from medvcd_sdk.evaluation import Experiment, score
from medvcd_sdk.evaluation.items import Record, item_fields
from medvcd_sdk.evaluation.report.pictures import find_pictures
from medvcd_sdk.evaluation.runs.arms import make_arms
from medvcd_sdk.evaluation.runs.calls import parse_calls, write_call
from medvcd_sdk.evaluation.runs.config import Dataset
from medvcd_sdk.evaluation.runs.plan import RunPlan
from medvcd_sdk.evaluation.runs.selection import check_same_part, select


def arms(methods, **settings):
    experiment = Experiment(models="m", datasets="d", methods=methods, **settings)
    return {arm.label: arm.search for arm in make_arms(experiment)}


def test_every_setting_has_its_own_label_and_every_search_its_control():
    assert arms(["medvcd(alpha=[0.1, 1], num_beams=[1, 3])", MedVCD(), MedVCD(beta=0)]) == {
        "medvcd": "greedy",
        "medvcd(num_beams=3)": "beams=3",
        "medvcd(alpha=1)": "greedy",
        "medvcd(alpha=1, num_beams=3)": "beams=3",
        "medvcd(beta=0)": "greedy",
        "plain": "greedy",
        "plain(num_beams=3)": "beams=3",
    }
    assert arms("medvcd-paper", controls=False) == {"medvcd-paper": "beams=2"}
    sampled = arms("medvcd-paper", generate={"num_beams": 1, "do_sample": True, "top_p": 0.9})
    assert sampled == dict.fromkeys(["medvcd-paper", "plain"], "sample, top_p=0.9")


@given(
    st.dictionaries(
        st.sampled_from(["alpha", "b", "c_d"]),
        st.none() | st.booleans() | st.integers() | st.floats(-9, 9) | st.text("ab, )('"),
    )
)
def test_a_label_reads_back_as_its_settings(options):
    assert parse_calls(f"{write_call('a-b', options)}, c") == [("a-b", options), ("c", {})]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"seed": 1}, "seed: no such setting"),
        ({"datasets": {"data": "d", "limit": 0}}, "datasets.0.limit"),
        ({"models": ["a/m", "b/m"]}, "'m' is there twice"),
        ({"prompts": {"open": "{question} {report}"}}, "not report"),
        ({"methods": "medvdc"}, "Did you mean 'medvcd'"),
        ({"methods": "medvcd(alpha=exit())"}, "Cannot read"),
        ({"methods": "medvcd(alpha=1"}, "bracket"),
        ({"methods": f"medvcd(alpha={[1] * 40}, beta={[1] * 40})"}, "1000 settings"),
        ({"methods": {"ours": "medvcd(alpha=[1, 2])"}}, "both labelled"),
        ({"methods": {"plain": "medvcd"}}, "both labelled"),
        ({"generate": {"temperature": 0.2}}, "do_sample"),
        ({"generate": {"beams": 2}}, "num_beams"),
        ({"conditions": "attack(epsilon=0.03)"}, "pass 8"),
        ({"conditions": "blur"}, "attack, clean, noise"),
        ({"datasets": {"data": "d", "window": "lugn"}}, "not a window"),
    ],
)
def test_bad_settings_are_refused_without_a_model(settings, message):
    with pytest.raises(OptionError, match=message):
        RunPlan.of(Experiment(**{"models": "m", "datasets": "d"} | settings), [])


def test_a_later_models_parts_are_checked_before_the_first_answer(run, checkpoint, tmp_path):
    def models(base):
        return [checkpoint, {"source": checkpoint, "name": "delta", "parts": {"base": base}}]

    with pytest.raises(OptionError, match="Set the variable LLAMA_UNSET"):
        run(models=models("$LLAMA_UNSET"))
    with pytest.raises(CheckpointError, match="base=/no/llama is neither"):
        run(models=models("/no/llama"))
    assert not list(tmp_path.glob("run/answers*"))


def test_a_fault_in_the_data_is_found_without_torch(tmp_path):
    code = """
import sys
from medvcd_sdk.cli import app
from medvcd_sdk.errors import InputError
for command in ("run", "tune"):
    try:
        app([command, "--model=m", "--data=absent.csv", "--out=a.json"], standalone_mode=False)
    except InputError as error:
        print("absent.csv" in str(error), "torch" in sys.modules)
"""
    printed = subprocess.check_output([sys.executable, "-c", code], cwd=tmp_path, text=True)
    assert printed == "True False\n" * 2


def test_paths_in_a_config_start_at_its_folder(tmp_path, monkeypatch):
    monkeypatch.setenv("SCANS", "/scans")
    (tmp_path / "local").mkdir()
    (tmp_path / "e.toml").write_text(
        'models = ["local", "org/胸片"]\nmethods = ["tuned.json"]\n'
        '[[datasets]]\ndata = "set.csv"\nimages = "$SCANS/x"',
        encoding="utf-8-sig",
    )
    experiment = Experiment.from_file(tmp_path / "e.toml")
    assert [model.source for model in experiment.models] == [str(tmp_path / "local"), "org/胸片"]
    assert experiment.methods == [str(tmp_path / "tuned.json")]
    assert experiment.datasets[0].data == tmp_path / "set.csv"
    assert experiment.datasets[0].images.as_posix() == "/scans/x"


def test_a_config_tells_a_hub_dataset_from_a_path(tmp_path):
    (tmp_path / "data/mme").mkdir(parents=True)
    (tmp_path / "e.toml").write_text(
        'models = ["m"]\ndatasets = ["lab/vqa:test", "data/mme", "absent/set.csv"]'
    )
    found = [dataset.data for dataset in Experiment.from_file(tmp_path / "e.toml").datasets]
    assert found == [Path("lab/vqa:test"), tmp_path / "data/mme", tmp_path / "absent/set.csv"]


def test_parts_share_no_image_even_under_another_name(tmp_path, write_dataset):
    data = write_dataset(tmp_path, 40)
    for number in range(10):
        shutil.copy(tmp_path / f"patient{number}.png", tmp_path / f"patient{number + 10}.png")
    dev, test = (select(Dataset(data=data, part=part)) for part in ("dev", "test"))
    assert not dev.images & test.images
    assert len(dev.items) + len(test.items) == 160 and 20 < len(dev.items) < 80
    assert select(Dataset(data=data, part="dev", split_seed=1)).images != dev.images


def scan(path, number, **tags):
    dataset = pydicom.Dataset()
    dataset.SOPClassUID = pydicom.uid.SecondaryCaptureImageStorage
    pixels = np.random.default_rng(number).integers(0, 255, (8, 8), np.uint8)
    dataset.set_pixel_data(pixels, "MONOCHROME2", 8)
    dataset.SOPInstanceUID = f"1.2.{number}"
    dataset.update(tags)
    path.parent.mkdir(exist_ok=True)
    dataset.save_as(path, enforce_file_format=True)


def clinic(folder, tag=lambda n: {}, cells=lambda n: {}, file="{}.dcm"):
    """Sixty images. Image n is of patient n % 20."""
    for n in range(60):
        scan(folder / file.format(n), n, **tag(n))
    rows = [
        {"image": file.format(n).split("/")[0], "question": "Is it?", "answer": "no"} | cells(n)
        for n in range(60)
    ]
    (folder / "clinic.json").write_text(json.dumps(rows))
    return folder / "clinic.json"


def patient_id(n):
    return {"PatientID": f"MRN{n % 20}"}


def patients_in(data, part, **settings):
    return {int(item.id) % 20 for item in select(Dataset(data=data, part=part, **settings)).items}


@pytest.mark.parametrize(
    ("layout", "columns"),
    [
        ({"tag": patient_id}, {}),
        ({"tag": patient_id, "file": "{}/slice"}, {}),
        ({"tag": lambda n: {"PatientID": "", "StudyInstanceUID": f"1.3.{n % 20}"}}, {}),
        ({"cells": lambda n: {"Patient ID": f"00{n % 20}" if n < 30 else n % 20}}, {}),
        ({"cells": lambda n: {"subject_id": n % 20, "study_id": n // 20}}, {}),
        ({"tag": patient_id, "cells": lambda n: {"mrn": n % 20 if n < 30 else ""}}, {}),
        ({"cells": lambda n: {"image": f"{n}.dcm|{n % 20}.dcm"}}, {}),
        (
            {"tag": lambda n: {"PatientID": "ANON"}, "cells": lambda n: {"Who": n % 20}},
            {"patient": "Who"},
        ),
    ],
    ids=["tag", "folders", "study", "column", "visits", "gaps", "a shared prior", "named"],
)
def test_parts_share_no_patient(tmp_path, layout, columns):
    data = clinic(tmp_path, **layout)
    dev, test = (patients_in(data, part, columns=columns) for part in ("dev", "test"))
    assert dev and test and not dev & test and len(dev | test) == 20


def test_a_patient_stays_on_one_side_whichever_rows_are_chosen(tmp_path):
    data = clinic(tmp_path, patient_id, lambda n: {"visit": n // 20})
    first, second = (patients_in(data, "dev", where={"visit": each}) for each in "01")
    assert first == second


def test_one_id_for_everyone_is_refused_without_being_shown(tmp_path):
    data = clinic(tmp_path, lambda n: {"PatientID": "SECRET"})
    with pytest.raises(InputError, match="--column patient=NAME") as error:
        patients_in(data, "test")
    assert "secret" not in str(error.value).lower()
    assert patients_in(data, "test", columns={"patient": "image"})


def test_a_damaged_file_does_not_stop_a_split(tmp_path):
    data = clinic(tmp_path, patient_id)
    (tmp_path / "0.dcm").write_bytes(bytes(128) + b"DICM" + b"\xff" * 40)
    os.utime(tmp_path / "0.dcm", (0, 0))
    assert sum(len(select(Dataset(data=data, part=it)).items) for it in ("dev", "test")) == 60


def test_images_of_unknown_patients_fall_where_they_always_have(tmp_path):
    dataset = Dataset(data=clinic(tmp_path), part="dev")
    assert select(dataset).items == select(dataset, by_patient=False).items


def test_a_run_that_was_split_by_image_reports_whole_and_is_not_resumed(tmp_path):
    dataset = Dataset(data=clinic(tmp_path, patient_id), part="test")
    begun = select(dataset, by_patient=False)
    digests = {"data_sha256": begun.items_digest(), "images_sha256": begun.images_digest()}
    settings = {"datasets": {"clinic": {"part": "test", "items": len(begun.items)} | digests}}
    sources = {"datasets": {"clinic": {"data": str(dataset.data), "images": None}}}
    manifest = {"format": 1, "expected_answers": 99, "settings": settings, "sources": sources}
    (folder := tmp_path / "run").mkdir()
    (folder / "manifest.json").write_text(json.dumps(manifest))
    records = [Record(method="plain", reply="no", **item_fields(item)) for item in begun.items]
    (folder / "answers.jsonl").write_text("".join(each.to_line() for each in records))
    pictures = find_pictures(score(folder))
    assert not pictures.notes and all(map(pictures.of, records))
    with pytest.raises(OptionError, match="split clinic by image"):
        check_same_part(select(dataset), folder, settings)


def test_a_subset_is_seeded_nested_and_of_whole_images(tmp_path, write_dataset):
    data = write_dataset(tmp_path, 20)

    def subset(size, seed=0):
        return set(select(Dataset(data=data, subset=size, split_seed=seed)).items)

    assert subset(8) == subset(8) != subset(8, seed=1)
    assert subset(8) < subset(13) and len(subset(13)) == 13
    assert len({item.image for item in subset(8)}) == 2
