"""The rows here are invented, in the published files' layouts."""

import json
from collections import Counter

import pyarrow
import pyarrow.parquet
import pytest
from hypothesis import given
from hypothesis import strategies as st

from medvcd_sdk.errors import InputError, OptionError
from medvcd_sdk.evaluation.datasets.options import read_options
from medvcd_sdk.evaluation.datasets.prompts import write_prompt
from medvcd_sdk.evaluation.datasets.reading import REPORT_REQUEST, read_items


@pytest.fixture
def read(tmp_path):
    def read(*rows, **settings):
        (tmp_path / "set.json").write_text(json.dumps(rows))
        return read_items(tmp_path / "set.json", "images", **settings)

    return read


MEDHEVAL = {"qid": 7, "img_name": "p1/a.jpg", "img_id": 1, "question": "Q?"}
LLAVA = {"question_id": 7, "image": "p1/a.jpg"}
LAYOUTS = {
    "VisHal yes/no": (
        MEDHEVAL | {"answer": "Abnormal", "question_type": "binary", "hallucination_type": ""},
        ("yes_no", "Q?", "Abnormal"),
    ),
    "VisHal choice": (
        MEDHEVAL | {"answer": "B", "question_type": "multi-choice", "choices": "A: CT, B: MRI"},
        ("choice", "Q?", "B"),
    ),
    "MedHEval report": (
        MEDHEVAL | {"answer": "SECRET", "structured_answer": {"anatomy": ["SECRET"]}},
        ("report", "Q?", "SECRET"),
    ),
    "knowledge closed, context": (
        MEDHEVAL | {"answer": "Unclear", "ground_truth_type": "binary", "choices": ""},
        ("yes_no", "Q?", "Unclear"),
    ),
    "knowledge open": (
        MEDHEVAL | {"answer": "SECRET", "structured_answer": None},
        ("open", "Q?", "SECRET"),
    ),
    "RULE, MMed-RAG": (
        LLAVA | {"question": "Q? \n<image>", "answer": "- No", "report": "SECRET"},
        ("yes_no", "Q?", "- No"),
    ),
    "CARES closed": (
        LLAVA
        | {"text": "Q? Please choose from the following two options: [yes, no]\n<image>"}
        | {"answer": "Yes."},
        ("yes_no", "Q?", "Yes."),
    ),
    "CARES open": (LLAVA | {"text": "Q?", "answer": "SECRET"}, ("open", "Q?", "SECRET")),
    "MMed-RAG report": (
        {"id": 7, "image_path": ["p1/a.jpg"], "report": "SECRET", "note": "SECRET"},
        ("report", REPORT_REQUEST, "SECRET"),
    ),
    "Quilt-1M": (
        {"id": 7, "image_path": "p1/a.jpg", "caption": "SECRET", "text": "SECRET"},
        ("report", REPORT_REQUEST, "SECRET"),
    ),
    "VQA-RAD": (
        {"qid": "7", "image_name": "p1/a.jpg", "question": "Q?", "answer": 4},
        ("open", "Q?", "4"),
    ),
    "own, from Windows": (
        {"ID": 7.0, "Image": "p1\\a.jpg", "Question": "Q?", "Answer": False},
        ("yes_no", "Q?", "no"),
    ),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_published_layouts(read, layout):
    row, expected = LAYOUTS[layout]
    [item] = read(row)
    assert (item.kind, item.question, item.gold) == expected
    assert (item.id, item.image) == ("7", "p1/a.jpg")
    assert [source.as_posix() for source in item.sources] == ["images/p1/a.jpg"]
    assert "SECRET" not in write_prompt(item)


def test_hub_parquet_keeps_one_copy_of_each_image(tmp_path):
    rows = [
        {"image": {"bytes": pixels, "path": None}, "question": "q", "answer": "yes"}
        for pixels in (b"one", b"two", b"one")
    ]
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), tmp_path / "test.parquet")
    first, second, third = read_items(tmp_path / "test.parquet")
    assert first.sources == (b"one",) and first.sources[0] is third.sources[0]
    assert first.image == third.image != second.image
    assert [first.id, second.id, third.id] == ["0", "1", "2"]


def test_ids_are_unique_and_do_not_move_with_a_filter(read):
    ids = [0, 0, "0#2", 0, None]
    rows = [LLAVA | {"question_id": i, "text": "q", "answer": n} for n, i in enumerate(ids)]
    assert [item.id for item in read(*rows)] == ["0", "0#2", "0#2#2", "0#3", "4"]
    assert [item.id for item in read(*rows, where={"answer": "3|4"})] == ["0#3", "4"]


def test_only_the_published_rows_are_read_unless_asked(read):
    slake = MEDHEVAL | {"answer": "x", "answer_type": "OPEN"}
    rows = [slake | {"qid": each, "q_lang": each} for each in ("en", "zh")]
    assert len(read(*rows, all_rows=True)) == 2
    assert [item.id for item in read(*rows)] == ["en"]
    assert len(read(*rows, where={"q_lang": "*"})) == 2
    assert len(read(rows[1])) == 1
    with pytest.raises(InputError, match="q_lang=fr"):
        read(*rows, where={"q_lang": "fr"})


def test_a_misnamed_column_is_refused_and_can_be_named(read):
    row = {"image": "a.png", "question": "Q?", "Right Answer": "no", "report": "SECRET"}
    with pytest.raises(InputError, match=r"no answer column.*right_answer.*--column"):
        read(row)
    assert read(row, columns={"answer": "Right Answer"})[0].gold == "no"
    with pytest.raises(OptionError, match="leak"):
        read(row, columns={"question": "report", "answer": "Right Answer"})


@pytest.mark.parametrize(
    "cell",
    [
        "A. Hepatitis B, B. Pain, fever",
        "A: Hepatitis B; B: Pain, fever",
        "A) Hepatitis B B) Pain, fever",
        "A, Hepatitis B; B, Pain, fever",
        "A:Hepatitis B, B:Pain, fever",
        "Hepatitis B | Pain, fever",
        '["Hepatitis B", "Pain, fever"]',
        ["A. Hepatitis B", "B. Pain, fever"],
        {"B": "Pain, fever", "A": "Hepatitis B"},
        "A, B",
    ],
    ids=str,
)
def test_options(cell):
    question = "Which? (A) Hepatitis B (B) Pain, fever"
    assert read_options(cell, question) == ("Hepatitis B", "Pain, fever")


@given(
    st.lists(st.from_regex(r"[a-z]{2,6}(,? [a-z]{2,6})?", fullmatch=True), min_size=2, max_size=6),
    st.sampled_from(".:)"),
    st.sampled_from([", ", "; ", " ", "\n"]),
)
def test_labelled_options_round_trip(options, mark, separator):
    cell = separator.join(f"{'ABCDEF'[n]}{mark} {text}" for n, text in enumerate(options))
    assert read_options(cell) == tuple(options)


def test_a_prompt_lists_options_once_and_keeps_braces(read):
    row = {"image": "a.png", "answer": "A", "A": "CT", "B": "MRI"}
    apart, inside = read(row | {"question": "{options}?"}, row | {"question": "A) CT, B) MRI"})
    assert write_prompt(apart).startswith("{options}?\nA. CT\nB. MRI\nAnswer")
    assert write_prompt(inside).count("MRI") == 1


@pytest.mark.parametrize(
    ("cell", "options"),
    [
        ("Normal | Dissection (Stanford A) | Dissection (Stanford B)", None),
        ("Type A: ascending | Type B: descending", None),
        ("A. baumannii | B. cereus | E. coli", None),
        (
            "Child-Pugh A, Child-Pugh B, Child-Pugh C",
            ("Child-Pugh A", "Child-Pugh B", "Child-Pugh C"),
        ),
        ("A, B, AB, O", ("A", "B", "AB", "O")),
        (["Vitamin A.", "Vitamin B."], ("Vitamin A.", "Vitamin B.")),
    ],
)
def test_options_stay_as_written(cell, options):
    assert read_options(cell) == (options or tuple(cell.split(" | ")))


OWN = {"image": "a.png", "question": "Which?"}


@pytest.mark.parametrize("names", ["A,B", "Choice A,Choice B", "option_1,option_2"])
def test_options_in_columns(read, names):
    [item] = read(OWN | dict(zip(names.split(","), ["CT", "MRI"], strict=True)) | {"answer": "B"})
    assert (item.kind, item.options) == ("choice", ("CT", "MRI"))


def test_no_benchmarks_filter_touches_an_own_table(read):
    row = OWN | {"answer": "yes", "question_id": 1}
    rows = [
        row | {"q_lang": lang, "phrase_type": kind} for lang, kind in [("en", "test"), ("de", "")]
    ]
    assert len(read(*rows)) == 2
    assert read(*[row] * 30, row | {"answer": "left"})[-1].kind == "open"


@pytest.mark.parametrize(
    ("options", "given", "expected"),
    [
        (["CT", "PET", "MRI"], [2, 0], ["C", "A"]),
        (["CT", "PET", "MRI"], [2, "3.0"], ["B", "C"]),
        (["3", "1", "2"], [1, 2], ["1", "2"]),
        (["T1", "T2"], [1, 2], ["A", "B"]),
        (["2 cm", "1 cm"], [1], ["1 cm"]),
        (None, [1, 0], ["yes", "no"]),
        (None, [1, 0, 2], ["1", "0", "2"]),
    ],
)
def test_references_that_are_numbers(read, options, given, expected):
    items = read(*(OWN | {"options": options, "answer": each} for each in given))
    assert [item.gold for item in items] == expected


def test_a_count_of_one_is_no_yes(read):
    assert read(OWN | {"question": "How many nodules?", "answer": 1})[0].kind == "open"


@pytest.mark.parametrize(
    ("cells", "message"),
    [
        ({"options": ["CT", "PET", "MRI"], "answer": 2}, "from 0 or from 1"),
        ({"answer": {"secret": 1, "b": "x"}}, "row 1: a cell holds nested fields"),
        ({"answer": "C", "A": "CT", "B": "", "C": "secret"}, "option B is empty"),
        (
            {"img_id": 1, "sentf": {"pvqa": ["Q?"]}, "labelf": {"pvqa": [{"secret": 1, "b": "x"}]}},
            "like the format 'pathvqa'",
        ),
    ],
)
def test_what_cannot_be_read_right_is_refused(read, cells, message):
    with pytest.raises(InputError, match=message) as caught:
        read(OWN | cells)
    assert "secret" not in str(caught.value)


def test_the_real_files(shared_data):
    def kinds(items):
        return Counter(item.kind for item in items)

    vishal = read_items(shared_data / "medheval/MM-VisHal.json")
    assert kinds(vishal) == {"yes_no": 2641, "choice": 969}
    assert Counter(item.category for item in vishal) == {
        "anatomy": 833,
        "measurement": 872,
        "symptom": 1297,
        "technique": 608,
    }
    assert kinds(read_items(shared_data / "pope/coco_pope_adversarial.json")) == {"yes_no": 3000}
    assert kinds(read_items(shared_data / "coco/instances_dev.json")) == {"report": 128}
    rad = read_items(shared_data / "vqa-rad/VQA_RAD Dataset Public.json")
    assert kinds(rad) == {"yes_no": 251, "open": 200}
    assert sum(item.closed for item in rad) == 272 - 251
    assert kinds(read_items(shared_data / "iu-xray/iuxray_test.jsonl")) == {"yes_no": 2573}
    assert kinds(read_items(shared_data / "iu-xray/iuxray_test.json")) == {"report": 590}


@pytest.mark.parametrize("written", ['"[""{}"", ""{}""]"', "\"['{}', '{}']\"", "['{}' '{}']"])
def test_lists_in_a_csv_as_json_pandas_and_numpy_write_them(tmp_path, written):
    images, options = written.format("a.png", "b.png"), written.format("CT", "MRI")
    (tmp_path / "a.csv").write_text(f"image,question,answer,options\n{images},Which?,CT,{options}")
    [item] = read_items(tmp_path / "a.csv")
    assert item.options == ("CT", "MRI")
    assert item.sources == (tmp_path / "a.png", tmp_path / "b.png")
