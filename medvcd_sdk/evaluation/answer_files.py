"""Another system's answers, read as the records that a run writes."""

from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from medvcd_sdk.errors import InputError
from medvcd_sdk.evaluation.datasets.format import Entry
from medvcd_sdk.evaluation.datasets.questions import (
    KINDS,
    Questions,
    are_telling,
    flat_text,
    unique_ids,
    without_point,
)
from medvcd_sdk.evaluation.datasets.reading import DatasetFile, image_fields
from medvcd_sdk.evaluation.datasets.tables import Row, cell_text, column_name
from medvcd_sdk.evaluation.items import Record
from medvcd_sdk.evaluation.joining import AnswerRow, Join
from medvcd_sdk.evaluation.metrics.closed import CATEGORIES

# For each role, the first of these columns that the file has. "answer" can be either side.
COLUMNS = {
    "reply": (
        *("prediction", "reply", "pred", "model_answer", "model_prediction", "model_pred"),
        *("response", "output", "text"),
    ),
    "reference": (
        *("reference", "gold", "gt", "gt_ans", "gt_answer", "ground_truth", "label", "target"),
        "answer",
    ),
    "id": ("id", "qid", "question_id"),
    "question": ("question", "prompt"),
    "image": ("image", "img_name", "image_name", "image_path", "image_id"),
    "kind": ("kind", "qtype", "answer_type", "question_type"),
    "options": ("options", "choices"),
    "category": ("category", "hallucination_type"),
    "model": ("model",),
    "method": ("method",),
    "seed": ("seed",),
    "yes_probability": ("yes_probability", "p_yes"),
    "confidence": ("confidence",),
}
_KINDS = {kind: kind for kind in KINDS} | {"binary": "yes_no", "choice": ""}
_NO_NUMBER = ("", "nan", "na", "n/a", "#n/a", "<na>", "null", "none")


def read_answers(
    path: str | Path,
    data: DatasetFile | None = None,
    name: str | None = None,
    columns: Mapping[str, str] | None = None,
    by: Sequence[str] = (),
) -> tuple[list[Record], list[str]]:
    """A file's answers, and notes on how they were joined to `data`, which gives references.

    `columns` maps a role in `COLUMNS` to the file's own name for it. The cells of the columns
    in `by` are kept as tags.
    """
    file = Questions(path, COLUMNS, columns or {})
    path = file.table.path
    if not file.entries:
        raise InputError(f"{path.name} has no answers.")
    if {"format", "id", "method", "family"} <= file.columns and path.suffix == ".jsonl":
        return [_own_record(entry.row) for entry in file.entries], []
    theirs = data.items[0].columns if data else {}
    file.check_given({role for role, column in file.given.items() if column in theirs})
    _find_sides(file, data)
    fields = [_fields(file, entry, name or path.stem, by) for entry in file.entries]
    if data is None:
        file.settle_numbers(fields)
    arms: dict[tuple[object, ...], list[AnswerRow]] = {}
    for entry, each in zip(file.entries, fields, strict=True):
        key = each["model"], each["method"], each["seed"]
        arms.setdefault(key, []).append(AnswerRow(entry.row, each))
    for arm in arms.values():
        _refuse_repeats(arm)
    if data is None:
        return [record for arm in arms.values() for record in _numbered(arm)], []
    join = Join(data, path.name, file.columns - {*file.usual.values(), *file.given.values()})
    return [record for arm in arms.values() for record in join.records(arm)], list(join.notes)


def _own_record(row: Row) -> Record:
    try:
        return Record.from_json(row)
    except TypeError:
        raise InputError(f"{row.where} is not a run's answer line. Delete it.") from None


def _find_sides(file: Questions, data: DatasetFile | None) -> None:
    """Settles which columns are the reply and the reference, as "answer" and "text" can be both."""
    usual, name = file.usual, file.table.path.name
    if usual.get("reply") == "text" and "question" in file.stated and "question" not in usual:
        del usual["reply"]  # POPE's and CARES's name for the question.
    if "answer" in file.columns and "reply" not in file.given:
        beside_reference = (usual | file.given)["reference"] != "answer"
        if beside_reference and usual.get("reply") == "text" and not file.has("question"):
            raise InputError(
                f"{name}: 'text' or 'answer' could be the reply. Say which: --column reply=NAME."
            )
        if beside_reference or data or "answer" in file.stated:
            usual.setdefault("reply", "answer")
    if data and "caption" in file.columns:
        usual.setdefault("reply", "caption")
    reference = (usual | file.given).get("reference")
    alone = reference == "answer" and not file.has("reply")
    lacks = alone or reference in (None, (usual | file.given).get("reply"))
    if lacks and not data and "answer" not in file.stated:
        raise InputError(
            f"{name} needs replies and references. Name their columns 'prediction' and "
            "'reference', or give the dataset: --data FILE."
        )
    if not file.has("reply"):
        raise InputError(
            f"{name} has no replies. Name their column 'prediction', or pass --column reply=NAME."
        )


def _fields(file: Questions, entry: Entry, name: str, by: Sequence[str]) -> dict[str, Any]:
    row, cells = entry.row, file.cells(entry)
    if "answer" not in cells or "reference" in file.given:
        cells["answer"] = cells.get("reference")
    stated = _KINDS.get(column_name(cell_text(cells.get("kind")).replace("/", " ")), "")
    # A row that lists options is a choice, whatever its file calls it.
    fields = file.item_fields(entry, cells, "closed" if stated == "closed" else "")
    if stated and stated != "closed" and fields["kind"] != "choice":
        fields["kind"] = stated
    seed = without_point(cell_text(cells.get("seed"))) or "0"
    if not (seed.isdecimal() and len(seed) < 20):
        raise InputError(f"{row.where}: the seed must be a whole number.")
    yes = _probability(cells, "yes_probability", row)
    category = str(fields["category"]).lower()
    method, image = cell_text(cells.get("method")), cells.get("image")
    fields["tags"] = {column: row.text(column) for column in by if column in row} | fields["tags"]
    return fields | {
        "method": method or "as given",
        "family": method.lower(),
        "model": cell_text(cells.get("model")) or name,
        "seed": int(seed),
        "image": image_fields(image)["image"],
        "category": category if category in CATEGORIES else fields["category"],
        "reply": flat_text(cells.get("reply"), row.where, " "),
        "choices": None if yes is None else {"yes": yes, "no": 1 - yes},
        "confidence": _probability(cells, "confidence", row),
    }


def _probability(cells: Mapping[str, Any], role: str, row: Row) -> float | None:
    if role not in cells or (text := cell_text(cells[role]).lower()) in _NO_NUMBER:
        return None
    try:
        value = float(text.removesuffix("%").replace(",", ".")) / (100 if "%" in text else 1)
    except ValueError:
        value = -1
    if not 0 <= value <= 1:
        raise InputError(f"{row.where}: {role} must be a number from 0 to 1.")
    return value


def _refuse_repeats(arm: list[AnswerRow]) -> None:
    if not are_telling([answer.fields["id"] for answer in arm]):
        return
    asked: set[tuple[str, str, str]] = set()
    for row, fields in arm:
        case = fields["id"], fields["image"], fields["question"]
        if fields["id"] and case in asked:
            raise InputError(
                f"{row.where} answers an earlier row's item again. Keep one of them or, if another "
                "column tells them apart, name it: --column id=NAME or --column method=NAME."
            )
        asked.add(case)


def _numbered(arm: list[AnswerRow]) -> Iterator[Record]:
    """With ids as the dataset reader gives them."""
    ids = unique_ids(without_point(answer.fields["id"]) for answer in arm)
    for (_, fields), unique in zip(arm, ids, strict=True):
        fields["id"] = unique
        yield Record(**fields)
