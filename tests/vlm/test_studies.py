"""Whole studies, through `ask`, the commands and a run. The slices are made from pydicom's CT."""

import json

import numpy as np
import pydicom
import pytest
from dual.conftest import write_transformers
from pydicom.examples import get_path

from medvcd_sdk import load, read_study
from medvcd_sdk.cli import app
from medvcd_sdk.errors import InputError, OptionError
from medvcd_sdk.evaluation import Experiment, run_experiment, score
from medvcd_sdk.evaluation.report.pictures import find_pictures

SHORT = {"max_new_tokens": 3}


def write_series(folder, count, number=1, blank=()):
    folder.mkdir(exist_ok=True)
    dataset = pydicom.dcmread(get_path("ct"))
    pixels, dataset.SeriesNumber = dataset.pixel_array, number
    dataset.SeriesInstanceUID = f"1.2.{number}"
    for place in range(count):
        dataset.SOPInstanceUID = f"1.2.{number}.{place}"
        dataset.ImagePositionPatient = [0, 0, -5 * place]
        dataset.PixelData = (np.roll(pixels, 3 * place, 0) * (place not in blank)).tobytes()
        dataset.save_as(folder / f"{number}-{place}.dcm")
    return folder


@pytest.fixture(scope="module")
def vlm(smolvlm_folder):
    return load(smolvlm_folder, "plain")


@pytest.fixture
def study(tmp_path):
    return write_series(tmp_path / "study", 16, blank=[1])


def test_a_study_is_its_slices_and_the_answer_names_them(vlm, study):
    answer = vlm.ask(study, "Why?", seed=0, **SHORT)
    assert [each.indices for each in answer.shown] == [(1, 3, 5, 7, 9, 11, 13, 15)]
    apart = vlm.ask(list(read_study(study)), "Why?", allow_blank=True, seed=0, **SHORT)
    assert (answer.probabilities, apart.shown) == (apart.probabilities, ())
    content = [{"type": "image", "path": study}, {"type": "text", "text": "Why?"}]
    stream = vlm.stream(messages=[{"role": "user", "content": content}], slices=2, seed=0, **SHORT)
    assert "".join(stream) == stream.answer.text
    assert stream.answer == vlm.ask(read_study(study, slices=2), "Why?", seed=0, **SHORT)


def test_a_study_of_blank_slices_is_refused(vlm, tmp_path):
    with pytest.raises(InputError, match="blank"):
        vlm.ask(write_series(tmp_path, 2, blank=[0, 1]), "Why?")


def test_the_slices_fit_the_model(vlm, study, monkeypatch):
    monkeypatch.setattr(vlm.model.config.text_config, "max_position_embeddings", 115)
    assert len(vlm.ask(study, "Why?", **SHORT).shown[0].indices) == 4
    assert [len(each.indices) for each in vlm.ask([study] * 2, "Why?", **SHORT).shown] == [2, 2]
    with pytest.raises(InputError, match=r"holds 7 of them.*slices"):
        vlm.ask(study, "Why?", slices=8)


def test_a_dual_encoder_sees_the_middle_slice_and_drops_nothing_unsaid(study, tmp_path):
    vlm = load(write_transformers(tmp_path / "clip"), "plain")
    assert vlm.ask(study, "Which?", choices=["ct", "mri"]).shown[0].indices == (8,)
    for settings, cause in ({"slices": 2}, "one slice"), ({"system": "Be brief."}, "no system"):
        with pytest.raises(InputError, match=cause):
            vlm.ask(study, "Which?", choices=["ct", "mri"], **settings)


def test_the_command_lists_series_before_it_loads_a_model(vlm, study, smolvlm_folder, capsys):
    write_series(study, 4, number=2)
    with pytest.raises(InputError, match="2 series"):
        app(["ask", str(study), "Why?", "--model", "absent"], standalone_mode=False)
    asked = ["ask", str(study), "Why?", "--model", str(smolvlm_folder), "--method", "plain"]
    asked += ["--series", "2", "--slices", "2", "--window", "lung", "--system", "Be brief."]
    app([*asked, "--max-new-tokens", "3"], standalone_mode=False)
    assert "Shown: 2 of 4 axial slices" in capsys.readouterr().out
    app([*asked, "--max-new-tokens", "3", "--json"], standalone_mode=False)
    record = json.loads(capsys.readouterr().out)
    slices = read_study(study, series=2, slices=2, window="lung")
    expected = vlm.ask(slices, "Why?", system="Be brief.", **SHORT)
    assert record["probabilities"] == expected.probabilities
    assert record["shown"][0]["indices"] == [1, 3]


def test_a_run_records_the_slices_and_knows_when_one_changes(vlm, study, smolvlm_folder, tmp_path):
    (data := tmp_path / "set.csv").write_text("image,question,answer\nstudy,Why?,A lung\n")
    dataset = {"data": data, "slices": 4}
    experiment = Experiment(models=smolvlm_folder, datasets=dataset, methods="plain", **SHORT)
    (record,) = run_experiment(experiment, tmp_path / "run").records
    answer = vlm.ask(study, "Why?", slices=4, **SHORT)
    assert (record.reply, record.confidence) == (answer.text, pytest.approx(answer.confidence))
    assert record.shown[0]["indices"] == [2, 6, 10, 14]
    pictures = find_pictures(score(tmp_path / "run"))
    assert (pictures.of(record), pictures.notes) == ([0], [])
    (study / "1-0.dcm").unlink()
    with pytest.raises(OptionError, match="images_sha256"):
        run_experiment(experiment, tmp_path / "run")
