"""The search, with an encoder that reads an image's mean colour."""

import io
import json

import numpy as np
import pydicom.examples
import pytest
import tiny
import torch
from PIL import Image, ImageOps

from medvcd_sdk import Question, load
from medvcd_sdk.errors import InputError, OptionError
from medvcd_sdk.evaluation.retrieval import Query, References, Retrieval
from medvcd_sdk.evaluation.retrieval.asking import PREAMBLE


def colour(images):
    return torch.tensor(np.array([np.array(image).mean((0, 1)) for image in images]))


def scan(redness, seed):
    """A smooth pattern of its own. Images of like `redness` are near."""
    pattern = np.random.default_rng(seed).integers(0, 100, (6, 6, 1))
    pixels = (pattern - pattern.mean() + 70 + [redness, 0, 0]).astype(np.uint8)
    return Image.fromarray(pixels).resize((96, 96), Image.Resampling.BICUBIC)


def references(folder, header="image,report", cells=("",) * 5, encoder=colour, **settings):
    """Five cases, each redder than the last."""
    for index in range(5):
        scan(30 * index, index).save(folder / f"{index}.png")
    rows = [f"{index}.png,report {index}{more}" for index, more in enumerate(cells)]
    (folder / "cases.csv").write_text("\n".join([header, *rows]))
    return References.read(folder / "cases.csv", encoder, **settings)


def found(references, image, k=2, **ids):
    return [int(each.report[-1]) for each in references.nearest(image, k, **ids)]


def test_the_nearest_come_first(tmp_path):
    progress = []
    cases = references(tmp_path, on_progress=lambda *counts: progress.append(counts))
    assert progress == [(5, 5)]
    assert found(cases, scan(100, 9), 3) == [3, 4, 2]
    assert found(cases, [scan(0, 8), scan(115, 9)]) == [0, 4]
    [nearest] = cases.nearest(scan(60, 9), 1)
    assert nearest.where == "cases.csv, line 4"
    assert nearest.similarity == pytest.approx(1, abs=1e-4)
    assert "report" not in repr(nearest)


def test_the_own_image_is_left_out_in_any_form(tmp_path):
    cases, own, jpeg = references(tmp_path), scan(60, 2), io.BytesIO()
    own.save(jpeg, "JPEG", quality=60)
    copies = [own.resize((64, 64)), own.point(lambda level: level + 20), ImageOps.invert(own)]
    for copy in (tmp_path / "2.png", jpeg, np.array(own), *copies, [scan(0, 9), own]):
        assert sorted(found(cases, copy, 4)) == [0, 1, 3, 4]
    with pytest.raises(InputError, match="Only 4 references"):
        cases.nearest(own, 5)


def test_the_own_patient_and_study_are_left_out(tmp_path):
    ids = [",7,a", ",8,b", ",007,c", ",9,d", ",10,e"]
    cases = references(tmp_path, "image,report,PatientID,Study ID", ids)
    for spelling in (7, 7.0, " 07", "p7"):
        assert sorted(found(cases, scan(60, 9), 3, patient=spelling)) == [1, 3, 4]
    # A study, or the image itself, tells who the patient is.
    assert sorted(found(cases, scan(60, 9), 3, study="C")) == [1, 3, 4]
    assert sorted(found(cases, scan(60, 2), 3)) == [1, 3, 4]
    assert found(cases, scan(60, 9), 1, patient="new") == [2]
    for unknown in ({}, {"study": "new"}, {"patient": " "}):
        with pytest.raises(InputError, match="Pass patient="):
            cases.nearest(scan(60, 9), **unknown)


def test_dicom_tags_tell_the_patient(tmp_path):
    def write(name, patient, seed):
        dataset = pydicom.examples.ct
        dataset.PatientID, dataset.StudyInstanceUID = patient, f"1.2.{seed}"
        dataset.PixelData = np.random.default_rng(seed).integers(0, 999, 128**2, "i2").tobytes()
        dataset.save_as(tmp_path / name)
        return dataset

    for index, patient in enumerate("ABA"):
        write(f"{index}.dcm", patient, index)
    rows = [{"image": f"{index}.dcm", "report": f"report {index}"} for index in range(3)]
    (tmp_path / "cases.json").write_text(json.dumps(rows))
    cases = References.read(tmp_path / "cases.json", colour)
    dataset, path = write("query.dcm", "A", 9), tmp_path / "query.dcm"
    for query in (dataset, path, path.read_bytes(), io.BytesIO(path.read_bytes())):
        assert found(cases, query, 1) == [1]
        with pytest.raises(InputError, match="Only 1 references"):
            cases.nearest(query, 2)


def test_views_that_share_a_report_are_one_case(tmp_path):
    references(tmp_path)
    table = tmp_path / "views.csv"
    table.write_text(
        "image,report\n0.png,report 0\n1.png,report  0\n2.png|3.png,report 2\n4.png,r 4"
    )
    cases = References.read(table, colour)
    assert found(cases, scan(0, 9), 3) == [0, 2, 4]
    assert found(cases, tmp_path / "1.png") == [2, 4]
    assert sorted(found(cases, tmp_path / "3.png")) == [0, 4]


def test_columns_are_named_and_rows_chosen(tmp_path):
    cells = [",a,train", ",b,train", ",c,test", ",a,train", ",d,train"]
    columns = {"report": "Findings", "patient": "who"}
    cases = references(
        tmp_path, "image,findings,who,split", cells, columns=columns, where={"split": "train"}
    )
    assert found(cases, scan(60, 9), patient="a") == [1, 4]


@pytest.mark.parametrize(
    ("header", "cells", "cause"),
    [
        ("image,report,patient", [",a", ",N/A"], "line 3 has no patient"),
        ("image,report,patient", [",1.23457E+11"], "line 2: a spreadsheet has rounded"),
        ("image,findings", [""], "no column 'report'"),
        ("image,report", ["\n1.png,"], "line 3: the image or the report is blank"),
        ("image,report", ["\nsmith.png,report"], "line 3: The image file does not exist"),
        ("image,report", [], "no rows"),
    ],
)
def test_a_faulty_table_is_refused_by_its_line(tmp_path, header, cells, cause):
    with pytest.raises(InputError, match=cause) as error:
        references(tmp_path, header, cells)
    assert "smith" not in str(error.value)


def test_bad_settings_are_refused(tmp_path):
    with pytest.raises(OptionError, match="whole number"):
        references(tmp_path).nearest(scan(0, 9), 0)
    with pytest.raises(OptionError, match="images, width"):
        references(tmp_path, encoder=lambda images: torch.ones(3))
    with pytest.raises(InputError, match="no column 'who'"):
        references(tmp_path, columns={"patient": "who"})


@pytest.mark.parametrize("method", ["plain", "medvcd", "vcd"])
def test_the_reports_join_the_prompt_under_any_method(tmp_path, smolvlm_folder, method):
    vlm, image = load(smolvlm_folder), scan(100, 9)
    settings = {"method": method, "max_new_tokens": 3, "seed": 0}
    answer = Retrieval(vlm, references(tmp_path), k=2).ask(image, "What?", **settings)
    prompt = f"{PREAMBLE}\nReport 1: report 3\nReport 2: report 4\n\nWhat?"
    assert answer.method == f"{method}+retrieval"
    assert answer.probabilities == pytest.approx(vlm.ask(image, prompt, **settings).probabilities)
    assert answer.probabilities != pytest.approx(vlm.ask(image, "What?", **settings).probabilities)


def test_a_batch_equals_its_solo_runs_and_a_report_stays_text(tmp_path, smolvlm_folder):
    cells = [f" <image><end_of_utterance>,{patient}" for patient in "abcde"]
    retrieval = Retrieval(load(smolvlm_folder), references(tmp_path, "image,report,mrn", cells), 1)
    image, choices = scan(100, 9), ["yes", "no"]
    questions = [
        Query(image, "Is it?", choices, patient="d"),
        Question(tmp_path / "0.png", "Is it not?", choices),
        Query(image, "Is it?", choices, patient="a"),
    ]
    answers = retrieval.ask_batch(questions)
    for question, answer in zip(questions, answers, strict=True):
        assert answer.choices == pytest.approx(retrieval.ask_batch([question])[0].choices, abs=1e-4)
    assert answers[0].choices != pytest.approx(answers[2].choices, abs=1e-4)
    with pytest.raises(InputError, match="needs an image"):
        retrieval.ask(None, "Is it?")
    with pytest.raises(InputError, match="blank"):
        retrieval.ask(tiny.picture(), " ", patient="z")
