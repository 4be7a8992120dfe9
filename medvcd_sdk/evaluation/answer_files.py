"""Another system's answers, read as the records that a run writes."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, cast, get_args

from medvcd_sdk.errors import InputError
from medvcd_sdk.evaluation.datasets.options import read_options
from medvcd_sdk.evaluation.datasets.reading import MEDHEVAL_CATEGORIES, unique_ids
from medvcd_sdk.evaluation.datasets.tables import Row, cell_text, read_table
from medvcd_sdk.evaluation.items import Item, Kind, Record, item_fields
from medvcd_sdk.evaluation.metrics.replies import words

# For each role, the first of these columns that the file has. "answer" can be either side.
COLUMNS = {
    "reply": ("prediction", "reply", "pred", "model_answer", "response", "output", "text"),
    "gold": ("reference", "gold", "gt", "gt_ans", "gt_answer", "ground_truth", "label", "target"),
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
_KINDS = {kind: kind for kind in get_args(Kind)} | {"closed": "yes_no", "binary": "yes_no"}


def read_answers(
    path: str | Path, items: Sequence[Item] | None = None, name: str | None = None
) -> list[Record]:
    """With `items`, references come from there, and an item without an answer counts as wrong."""
    path = Path(path)
    rows = list(read_table(path, ["answer", *(n for names in COLUMNS.values() for n in names)]))
    if not rows:
        raise InputError(f"{path.name} has no answers.")
    if {"format", "id", "method", "family"} <= rows[0].keys() and path.suffix == ".jsonl":
        return [_own_record(row) for row in rows]
    roles = _find_roles({column for row in rows for column in row}, path.name, items is None)
    arms: dict[tuple[object, ...], list[tuple[Row, Record]]] = {}
    for row in rows:
        record = _record(row, roles, name or path.stem)
        arms.setdefault(record.key[:-1], []).append((row, record))
    numbered = (list(_numbered(arm)) for arm in arms.values())
    if items is None:
        return [record for arm in numbered for _, record in arm]
    return [record for arm in numbered for record in _joined(arm, items)]


def _own_record(row: Row) -> Record:
    try:
        return Record.from_json(row)
    except TypeError:
        raise InputError(f"{row.where} is not a run's answer line. Delete it.") from None


def _find_roles(present: set[str], file: str, needs_gold: bool) -> dict[str, str]:
    roles = {
        role: name for role, names in COLUMNS.items() for name in names[::-1] if name in present
    }
    if "answer" in present and ("gold" in roles or not needs_gold):
        # Beside a reference, "answer" is the reply, and "text" is CARES's name for the question.
        if roles.get("reply") == "text" and "gold" in roles and "question" not in roles:
            raise InputError(f"{file}: 'text' or 'answer' could be the reply. Name it 'reply'.")
        roles.setdefault("reply", "answer")
    elif "answer" in present and "reply" in roles:
        roles["gold"] = "answer"
    if needs_gold and "gold" not in roles:
        raise InputError(
            f"{file} needs replies and references. Name their columns 'prediction' and "
            "'reference', or give the dataset: --data FILE."
        )
    if "reply" not in roles:
        raise InputError(f"{file} has no replies. Name their column 'prediction'.")
    return roles


def _record(row: Row, roles: Mapping[str, str], name: str) -> Record:
    cell = {role: row.get(roles[role]) if role in roles else None for role in COLUMNS}
    text = {role: _text(value) for role, value in cell.items()}
    options = read_options(cell["options"], text["question"])
    yes = _probability(row, roles.get("yes_probability"))
    if text["seed"] and not text["seed"].isdecimal():
        raise InputError(f"{row.where}: the seed must be a whole number.")
    return Record(
        id=text["id"],
        method=text["method"] or "as given",
        family=text["method"].lower(),
        model=text["model"] or name,
        seed=int(text["seed"] or 0),
        image=text["image"],
        kind=_kind(text["kind"], text["gold"], options),
        question=text["question"],
        gold=text["gold"],
        options=options,
        category=MEDHEVAL_CATEGORIES.get(text["category"], text["category"].lower()) or None,
        reply=text["reply"],
        choices=None if yes is None else {"yes": yes, "no": 1 - yes},
        confidence=_probability(row, roles.get("confidence")),
    )


def _text(cell: Any) -> str:
    return " ".join(map(_text, cell)) if isinstance(cell, list) else cell_text(cell)


def _probability(row: Row, column: str | None) -> float | None:
    if not column or not (text := _text(row.get(column))):
        return None
    try:
        value = float(text.removesuffix("%").replace(",", ".")) / (100 if "%" in text else 1)
    except ValueError:
        value = -1
    if not 0 <= value <= 1:
        raise InputError(f"{row.where}: {column} must be a number from 0 to 1.")
    return value


def _kind(stated: str, gold: str, options: tuple[str, ...]) -> Kind:
    if len(options) > 1:
        return "choice"
    evident = "yes_no" if words(gold) in (["yes"], ["no"], ["true"], ["false"]) else "open"
    return cast(Kind, _KINDS.get("_".join(words(stated)), evident))


def _numbered(arm: list[tuple[Row, Record]]) -> Iterator[tuple[Row, Record]]:
    """With ids as the dataset reader gives them."""
    asked: set[tuple[str, str, str]] = set()
    for (row, record), unique in zip(arm, unique_ids(each.id for _, each in arm), strict=True):
        case = (record.id, record.image, record.question)
        if record.id and case in asked:
            raise InputError(f"{row.where} answers an earlier row's item again. Keep one of them.")
        asked.add(case)
        yield row, replace(record, id=unique)


def _joined(arm: list[tuple[Row, Record]], items: Sequence[Item]) -> Iterator[Record]:
    by_id = {item.id: item for item in items}
    for row, record in arm:
        item = by_id.get(record.id)
        if item is None or not _same_question(record, item):
            raise InputError(
                f"{row.where}: the dataset has {'another question' if item else 'no item'} under "
                "this id. Give the very file that these answers were made from."
            )
    answers = {record.id: record for _, record in arm}
    blank = replace(arm[0][1], reply="", choices=None, confidence=None, error="No answer.")
    return (replace(answers.get(item.id, blank), **item_fields(item)) for item in items)


def _same_question(record: Record, item: Item) -> bool:
    """A prompt may add to its question. A report has none of its own."""
    if not record.question or item.kind == "report":
        return True
    return " ".join(words(item.question)) in " ".join(words(record.question))
