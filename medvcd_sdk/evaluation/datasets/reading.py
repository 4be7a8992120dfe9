"""Rows to items. One table of column names covers the published files and users' own."""

import re
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from fnmatch import fnmatchcase
from hashlib import sha256
from pathlib import Path
from string import ascii_lowercase
from typing import Any, cast, get_args

from medvcd_sdk.errors import InputError, OptionError
from medvcd_sdk.evaluation.datasets.options import read_options
from medvcd_sdk.evaluation.datasets.tables import Row, cell_list, cell_text, column_name, read_table
from medvcd_sdk.evaluation.items import Item, Kind

# For each role, the first of these columns that the file has.
COLUMNS = {
    "id": ("id", "qid", "question_id"),
    "image": ("image", "images", "img_name", "image_name", "image_path", "file_name", "filename"),
    "question": ("question", "sent", "prompt"),
    "answer": ("answer", "gold", "reference", "ground_truth", "fig_caption", "label"),
    "report": ("report", "caption"),
    "options": ("options", "choices"),
    "kind": ("kind",),
    "category": ("category", "hallucination_type"),
}
# The rows that results are published on, in files that hold others too: VQA-RAD, SLAKE.
PUBLISHED_ROWS = {"phrase_type": "test*", "q_lang": "en"}
REPORT_REQUEST = "Write the report for this medical image. Give only the report."

MEDHEVAL_CATEGORIES = {
    "type_1": "anatomy",
    "type_2": "measurement",
    "type_3": "symptom",
    "type_4": "technique",
}
_TRUTH = {"true": "yes", "false": "no"}
_YES_OR_NO = re.compile(r"\W*(yes|no)\b", re.IGNORECASE)
# What the LLaVA-style files add to a question, and our own prompt adds again.
_IMAGE_SLOT = re.compile(r"^<image>|<image>$")
_YES_NO_REQUEST = "Please choose from the following two options: [yes, no]"


def read_items(
    data: str | Path,
    images: str | Path | None = None,
    *,
    name: str | None = None,
    columns: Mapping[str, str] | None = None,
    where: Mapping[str, str] | None = None,
    max_images: int | None = None,
) -> list[Item]:
    """The items of a file, in its order. No image is opened.

    `columns` maps a role in `COLUMNS` to the file's own name for it. `where` keeps the rows
    whose cells match its patterns; "kind" may be named there like a column.
    """
    data = Path(data).expanduser()
    given = {role: column_name(column) for role, column in (columns or {}).items()}
    expected = [*given.values(), *(each for names in COLUMNS.values() for each in names)]
    rows = list(_share_image_bytes(read_table(data, expected)))
    if not rows:
        raise InputError(f"{data.name} has no rows.")
    present = {column for row in rows for column in row}
    roles = _find_roles(present, given, data.name)
    folder = Path(images).expanduser() if images is not None else data.parent
    items = [_item(row, roles, folder, name or data.stem) for row in rows]
    if "question_id" in present and "kind" not in roles:
        items = _close_yes_no_set(items)
    items = [
        replace(item, id=unique, sources=item.sources[:max_images])
        for item, unique in zip(items, unique_ids(item.id for item in items), strict=True)
    ]
    return _matching(rows, items, where or {}, data.name)


def _share_image_bytes(rows: Iterator[Row]) -> Iterator[Row]:
    """Hub parquet files repeat an image's bytes for each of its questions. Keep one copy."""
    seen: dict[bytes, bytes] = {}
    for row in rows:
        for column, cell in row.items():
            if isinstance(cell, dict) and "bytes" in cell:
                cell = row[column] = cell["bytes"] or cell.get("path")
            if isinstance(cell, bytes):
                row[column] = seen.setdefault(cell, cell)
        yield row


def _find_roles(present: set[str], given: dict[str, str], file: str) -> dict[str, str]:
    listing = f"Its columns are {', '.join(sorted(filter(None, present)))}."
    for role, column in given.items():
        if role not in COLUMNS:
            raise OptionError(f"{role!r} is not a column role. Use one of {', '.join(COLUMNS)}.")
        if column not in present:
            raise InputError(f"{file} has no column {column!r}. {listing}")
    known = dict(COLUMNS)
    if "question_id" in present:  # CARES and PathVQA. Elsewhere "text" could be a report.
        known["question"] += ("text",)
        known["image"] += ("img_id",)
    found = {
        role: column for role, names in known.items() for column in names[::-1] if column in present
    }
    roles = found | given
    # With a question or an answer in the file, a report is only background, and is never read.
    is_report = "report" in given or ("report" in roles and not {"question", "answer"} & {*roles})
    for role in ("image",) if is_report else ("image", "question", "answer"):
        if role not in roles:
            raise InputError(
                f"{file} has no {role} column. {listing} Add one, or name it: --column {role}=NAME."
            )
    if roles.get("question") in {roles.get("answer", ""), roles.get("report", "")}:
        raise OptionError("The question column is also the reference, which would leak.")
    roles.pop("answer" if is_report else "report", None)
    return roles


def _item(row: Row, roles: dict[str, str], folder: Path, dataset: str) -> Item:
    cell = {role: row.get(roles[role]) if role in roles else None for role in COLUMNS}
    is_report = "report" in roles
    question = _question(cell["question"]) if "question" in roles else REPORT_REQUEST
    gold = cell_text(cell["report"]) if is_report else _answer(cell["answer"])
    options = read_options(cell["options"] or _lettered_cells(row), question)
    if len(options) > len(ascii_lowercase):
        raise InputError(f"{row.where}: {len(options)} options, and the letters end at 26.")
    kind = _stated_kind(cell["kind"], options, row) or (
        "report" if is_report else _evident_kind(row, gold, options)
    )
    image, sources = _images(cell["image"], folder, ".jpg" if roles["image"] == "img_id" else "")
    category = cell_text(cell["category"])
    return Item(
        id=cell_text(cell["id"]),
        dataset=dataset,
        image=image,
        question=question,
        gold=_TRUTH.get(gold.lower(), gold) if kind == "yes_no" else gold,
        kind=kind,
        options=options if kind == "choice" else (),
        category=MEDHEVAL_CATEGORIES.get(category, category) or None,
        sources=sources,
        where=row.where,
    )


def _question(cell: Any) -> str:
    return _IMAGE_SLOT.sub("", cell_text(cell)).strip().removesuffix(_YES_NO_REQUEST).strip()


def _answer(cell: Any) -> str:
    if isinstance(cell, dict):  # PathVQA scores each answer.
        cell = max(cell, key=cell.__getitem__, default="")
    return ", ".join(map(cell_text, cell)) if isinstance(cell, list) else cell_text(cell)


def _lettered_cells(row: Row) -> list[str]:
    """Options in columns of their own: A, B, C... or option_a, option_b..."""
    cells = []
    for letter in ascii_lowercase:
        if not (text := cell_text(row.get(letter, row.get(f"option_{letter}")))):
            break
        cells.append(text)
    return cells


def _stated_kind(cell: Any, options: tuple[str, ...], row: Row) -> Kind | None:
    kind = column_name(cell_text(cell).replace("/", " "))
    if kind and kind not in get_args(Kind):
        raise InputError(f"{row.where}: kind must be one of {', '.join(get_args(Kind))}.")
    if kind == "choice" and len(options) < 2:
        raise InputError(f"{row.where}: a choice needs two or more options, such as 'CT | MRI'.")
    return cast(Kind, kind) or None


def _evident_kind(row: Row, gold: str, options: tuple[str, ...]) -> Kind:
    if isinstance(row.get("structured_answer"), dict):  # MedHEval's report generation.
        return "report"
    if len(options) > 1:
        return "choice"
    binary = "binary" in (row.get("question_type"), row.get("ground_truth_type"))
    return "yes_no" if binary or gold.lower().strip("-. ") in ("yes", "no", *_TRUTH) else "open"


def _close_yes_no_set(items: list[Item]) -> list[Item]:
    """CARES, RULE and MMed-RAG ask every question as yes/no, though a few references are prose."""
    if sum(bool(_YES_OR_NO.match(item.gold)) for item in items) < 0.95 * len(items):
        return items
    return [replace(item, kind="yes_no") if item.kind == "open" else item for item in items]


def _images(cell: Any, folder: Path, suffix: str) -> tuple[str, tuple[Path | bytes, ...]]:
    if isinstance(cell, bytes):
        return sha256(cell).hexdigest()[:16], (cell,)
    cell = cell_list(cell)
    cells = cell.split("|") if isinstance(cell, str) else cell if isinstance(cell, list) else [cell]
    names = [str(name).strip().replace("\\", "/") for name in cells if cell_text(name)]
    names = [name if Path(name).suffix else name + suffix for name in names]
    return next(iter(names), ""), tuple(folder / name for name in names)


def unique_ids(ids: Iterable[str]) -> Iterator[str]:
    """A row without an id gets its position, from 0. CARES repeats ids: the second is "0#2"."""
    uses: Counter[str] = Counter()
    for position, stated in enumerate(ids):
        name = unique = stated or str(position)
        while uses[unique]:
            uses[name] += 1
            unique = f"{name}#{uses[name]}"
        uses[unique] = 1
        yield unique


def _matching(
    rows: list[Row], items: list[Item], where: Mapping[str, str], file: str
) -> list[Item]:
    def matches(row: Row, item: Item, column: str, pattern: str) -> bool:
        value = item.kind if column == "kind" else cell_text(row.get(column))
        return any(fnmatchcase(value.lower(), each) for each in pattern.lower().split("|"))

    pairs = list(zip(rows, items, strict=True))
    wanted = {column_name(column): pattern for column, pattern in where.items()}
    for column, pattern in (PUBLISHED_ROWS | wanted).items():
        kept = [pair for pair in pairs if matches(*pair, column, pattern)]
        if column in wanted and not kept:
            raise InputError(f"No row of {file} has {column}={pattern}. Check --where.")
        pairs = kept or pairs
    return [item for _, item in pairs]
