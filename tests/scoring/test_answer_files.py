import json
import subprocess
import sys

import pytest

from medvcd_sdk.errors import InputError, OptionError
from medvcd_sdk.evaluation.items import Record
from medvcd_sdk.evaluation.scoring import MAX_TEXT_LENGTH, score

DATA = [
    {"id": 7, "image": "a.png", "question": "Is there a mass?", "answer": "Yes"},
    {"id": 8, "image": "a.png", "question": "Is it axial?", "answer": "No"},
]


def test_the_published_answers_get_their_published_score(medvcd, shared_data):
    path = shared_data / "answers" / "qwen2-vl-2b.vqa-rad.predictions.jsonl"
    found = json.loads(medvcd("score", path, "--json").stdout)
    closed = found["closed"]
    assert (closed["n"], closed["accuracy"], closed["unparsed"]) == (251, 142 / 251, 0)
    assert closed["ci95"]["accuracy"] == pytest.approx([0.506, 0.625], abs=0.01)
    assert found["open"]["rouge_l"] == pytest.approx(0.2008, abs=0.001)
    assert "auroc" in found["missing"] and "auroc" not in closed


def test_default_scoring_imports_no_torch(answer_file):
    path = answer_file([{"reply": "yes", "gold": "yes"}, {"reply": "left", "gold": "left lung"}])
    code = "import sys, medvcd_sdk.evaluation.scoring as s; s.score(sys.argv[1]).to_json();"
    code += "sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code, path]).returncode == 0


def test_a_run_has_a_block_for_each_arm(medvcd, run_folder):
    records = [
        Record(id=str(n), method=method, kind="yes_no", gold="yes", reply=reply, error=error)
        for method, reply, error in [("plain", "yes", None), ("vcd", "", "Bad image.")]
        for n in range(3)
    ]
    folder = run_folder(records, still_to_come=2)
    result = medvcd("score", folder, "--json")
    arms = json.loads(result.stdout)["arms"]
    blocks = {a["method"]: [a["closed"][key] for key in ("n", "accuracy", "failed")] for a in arms}
    assert blocks == {"plain": [3, 1, 0], "vcd": [3, 0, 3]}
    assert "unfinished: 2 answers" in result.stderr
    assert score(folder / "answers.jsonl").to_json()["arms"] == arms
    assert "100.0 [43.9, 100.0]" in medvcd("score", folder).stdout


@pytest.mark.parametrize(
    ("reply", "gold"),
    [("prediction", "answer"), ("answer", "gt_answer"), ("text", "gt"), ("Model Answer", "Label")],
)
def test_column_names(answer_file, reply, gold):
    rows = [{reply: "Yes.", gold: "yes"}, {reply: None, gold: False}]
    closed = score(answer_file(rows)).to_json()["closed"]
    assert (closed["n"], closed["correct"], closed["unparsed"]) == (2, 1, 1)


def test_a_spreadsheets_csv(tmp_path):
    text = (
        "Résultats\r\n\r\nID;Prediction;Reference;P yes\r\n1;Yes;yes;0,9\r\n2;Yes;no;60%\r\n;;;\r\n"
    )
    (tmp_path / "it.csv").write_text(text, encoding="utf-16", newline="")
    closed = score(tmp_path / "it.csv").to_json()["closed"]
    assert (closed["n"], closed["accuracy"], closed["auroc"]) == (2, 0.5, 1)


def test_the_dataset_gives_references_and_keeps_unanswered_items(answer_file):
    answers = answer_file([{"question_id": 8, "prompt": "Is it axial? Be brief.", "text": "No"}])
    closed = score(answers, data=answer_file(DATA, "data.jsonl")).to_json()["closed"]
    assert (closed["n"], closed["correct"], closed["failed"]) == (2, 1, 1)


def test_one_id_for_every_question_joins_in_order(answer_file):
    data = answer_file([row | {"id": 0} for row in DATA], "data.jsonl")
    answers = answer_file([row | {"id": 0} for row in DATA])
    assert score(answers, data=data).to_json()["closed"]["correct"] == 2


@pytest.mark.parametrize("row", [{"id": 9}, {"id": 7, "question": "Is it secret?"}])
def test_answers_to_another_dataset_are_refused(answer_file, row):
    with pytest.raises(InputError, match="row 1: the dataset has") as error:
        score(answer_file([row | {"reply": "no"}]), data=answer_file(DATA, "data.jsonl"))
    assert "secret" not in str(error.value)


def test_a_blank_reference_is_left_out_and_said_so(answer_file):
    scores = score(answer_file([{"reply": "no", "gold": "no"}, {"reply": "no", "gold": ""}]))
    assert len(scores.records) == 1 and "reference is blank: 1" in scores.notes[0]


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ([], "no answers"),
        ([{"answer": "yes"}], "--data"),
        ([{"gold": "yes"}], "no replies"),
        ([{"gold": "yes", "text": "a", "answer": "b"}], "could be the reply"),
        ([{"id": n, "gold": "yes", "reply": "no"} for n in (1, 1, 2)], "row 2 answers"),
        ([{"gold": "yes", "reply": "no", "p_yes": 90}], "from 0 to 1"),
        ([{"gold": "yes", "reply": "n" * (MAX_TEXT_LENGTH + 1)}], "characters"),
    ],
)
def test_bad_files(answer_file, rows, message):
    with pytest.raises(InputError, match=message):
        score(answer_file(rows))


@pytest.mark.parametrize(
    "words",
    [["--metrics", "blue"], ["--judge-url", "http://localhost"], ["--judge=a", "--judge-url=b"]],
)
def test_bad_options(medvcd, words):
    with pytest.raises(OptionError):
        medvcd("score", "unread.csv", *words)
