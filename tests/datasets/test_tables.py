import csv
import io
import json

import openpyxl
import pyarrow
import pyarrow.parquet
import pytest
from hypothesis import given
from hypothesis import strategies as st

from medvcd_sdk.errors import InputError
from medvcd_sdk.evaluation.datasets import tables
from medvcd_sdk.evaluation.datasets.tables import read_table

ROWS = [
    {"image": "a.png", "question": 'Größe, in µm; or "large"?'},
    {"image": "b.png", "question": "Two\nlines"},
]


def as_csv(rows=ROWS, delimiter=",", header=("image", "question")):
    text = io.StringIO()
    csv.writer(text, delimiter=delimiter).writerows([header, *(row.values() for row in rows)])
    return text.getvalue()


def read(path, content):
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return list(read_table(path, ["image", "question"]))


SAVED = {
    "plain.csv": as_csv(),
    "excel.csv": as_csv().encode("utf-8-sig"),
    "european.csv": as_csv(delimiter=";").encode("cp1252"),
    "unicode.txt": as_csv(delimiter="\t").encode("utf-16"),
    "title.csv": "sep=;\nEach image, in March\n;\n" + as_csv(delimiter=";") + ";\n;\n",
    "pasted.csv": f"```csv\n{as_csv()}```\n",
    "headings.CSV": as_csv(header=(" Image", "QUESTION ", "")),
    "list.json": json.dumps(ROWS, indent=2),
    "lines.json": "\r\n\r\n".join(map(json.dumps, ROWS)),
    "powershell.jsonl": "\n".join(map(json.dumps, ROWS)).encode("utf-16"),
}


@pytest.mark.parametrize("name", SAVED)
def test_every_way_of_saving_gives_the_same_rows(tmp_path, name):
    assert read(tmp_path / name, SAVED[name]) == ROWS


def test_parquet(tmp_path):
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(ROWS), tmp_path / "t.parquet")
    assert list(read_table(tmp_path / "t.parquet", [])) == ROWS


def test_a_workbook_gives_the_sheet_with_the_table(tmp_path):
    book = openpyxl.Workbook()
    book.active.append(["Notes on each", "image"])
    sheet = book.create_sheet()
    for cells in [["March"], [], [None, "Image", "Question"], *([None, *r.values()] for r in ROWS)]:
        sheet.append(cells)
    book.save(tmp_path / "t.xlsx")
    rows = list(read_table(tmp_path / "t.xlsx", ["image", "question"]))
    assert rows == ROWS and rows[0].where == "t.xlsx, row 4"
    book.copy_worksheet(sheet)
    book.save(tmp_path / "t.xlsx")
    with pytest.raises(InputError, match="on 2 sheets"):
        read_table(tmp_path / "t.xlsx", ["image", "question"])


@given(st.text(st.characters(categories=["L", "N", "P", "S"]), min_size=1))
def test_any_text_survives(tmp_path_factory, text):
    rows = [{"image": "a.png", "question": text}]
    assert read(tmp_path_factory.getbasetemp() / "any.csv", as_csv(rows)) == rows


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", "image,question\na.png,secret, or not\n", "line 2: 3 cells under 2"),
        ("a.csv", 'image,question\na.png,"secret\nb.png,more\n', "unmatched quote"),
        ("a.csv", "a.png,secret\n", "no header row"),
        ("a.csv", "image,question,Question\na.png,secret,other\n", "two columns are named"),
        ("a.jsonl", '{"question": 1}\n{"question": "secret', "line 2"),
        ("a.json", '["secret"]', "row 1: expected an object"),
        ("a.json", '{"secret.png": {"question": "Is it?"}}', "rows under keys"),
        ("a.json", "[" * 100_000, "nested too deeply"),
        ("a.parquet", "secret", "as parquet"),
        ("a.xlsx", "secret", "not an Excel workbook"),
        ("a.xml", "<secret/>", "is XML"),
        ("a.csv", "image,question\na.png,secret".encode("utf-16")[:-1], "cut short"),
    ],
    ids=lambda value: value[:20],
)
def test_a_broken_file_is_refused_by_cause_without_quoting_it(tmp_path, name, content, message):
    with pytest.raises(InputError, match=message) as caught:
        read(tmp_path / name, content)
    assert "secret" not in str(caught.value)


@pytest.mark.parametrize(
    "text",
    ["Größe?", "¿Hay neumotórax?", "Épanchement à gauche ?", "5 µm or 2 × 3 cm²?", "It’s 30°"],
)
def test_western_text_as_excel_saves_it_is_read(tmp_path, text):
    (row,) = read(tmp_path / "a.csv", f"image;question\r\na.png;{text}\r\n".encode("cp1252"))
    assert row["question"] == text


def test_a_huge_file_is_refused_unread(tmp_path, monkeypatch):
    monkeypatch.setattr(tables, "MAX_TEXT_BYTES", 10)
    with pytest.raises(InputError, match="Split it"):
        read(tmp_path / "a.csv", as_csv())
