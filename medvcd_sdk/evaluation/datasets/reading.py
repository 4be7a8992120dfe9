"""A published dataset or a user's own table, read as items."""

from collections.abc import Container, Mapping
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from hashlib import sha256
from pathlib import Path
from typing import Any

from medvcd_sdk.errors import InputError, OptionError
from medvcd_sdk.evaluation.datasets.format import DatasetFormat
from medvcd_sdk.evaluation.datasets.hub import folder_of
from medvcd_sdk.evaluation.datasets.questions import KINDS, Questions, are_telling, unique_ids
from medvcd_sdk.evaluation.datasets.tables import Table, cell_list, cell_text, column_name
from medvcd_sdk.evaluation.items import Item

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
    "patient": ("patient", "patient_id", "subject_id", "mrn"),
}
REPORT_REQUEST = "Write the report for this medical image. Give only the report."


@dataclass(frozen=True, repr=False)
class DatasetFile:
    """Every item of a file, and what joining answers to them needs to know."""

    name: str  # The file's.
    items: list[Item]
    format: DatasetFormat
    has_ids: bool  # Otherwise the ids say only where a row stands.

    def select(self, where: Mapping[str, str] | None = None, all_rows: bool = False) -> list[Item]:
        """The items that match `where`, among those that the benchmark reports results on."""
        items = self.items
        wanted = {column_name(column): pattern for column, pattern in (where or {}).items()}
        for column, pattern in ({} if all_rows else self.format.default_rows).items():
            if column not in wanted:
                items = _matching(items, column, pattern) or items
        for column, pattern in wanted.items():
            if not (items := _matching(items, column, pattern)):
                raise InputError(f"No row of {self.name} has {column}={pattern}. Check --where.")
        return items


def read_items(
    data: str | Path,
    images: str | Path | None = None,
    *,
    name: str | None = None,
    columns: Mapping[str, str] | None = None,
    where: Mapping[str, str] | None = None,
    max_images: int | None = None,
    all_rows: bool = False,
) -> list[Item]:
    """The items of a file, a folder or a Hub dataset, in order. No image is opened.

    `columns` maps a role in `COLUMNS` to the file's own name for it. `where` keeps the rows
    whose cells match its patterns; "kind" may be named there like a column. `all_rows` also
    keeps the rows that a benchmark leaves out of its results, such as VQA-RAD's training rows.
    """
    items = read_dataset(data, images, name=name, columns=columns).select(where, all_rows)
    if max_images is None:
        return items
    return [replace(item, sources=item.sources[:max_images]) for item in items]


def read_dataset(
    data: str | Path,
    images: str | Path | None = None,
    *,
    name: str | None = None,
    columns: Mapping[str, str] | None = None,
    optional: Container[str] = (),
) -> DatasetFile:
    """All of a dataset. A column that is named for an `optional` role may be absent."""
    file = Questions(data, COLUMNS, columns or {})
    path = file.table.path
    if not file.entries:
        raise InputError(f"{path.name} has no rows.")
    file.check_given(optional)
    is_report = _check_roles(file)
    folder = Path(images).expanduser() if images is not None else folder_of(path)
    fields: list[dict[str, Any]] = []
    for entry in file.entries:
        cells = file.cells(entry)
        kind = column_name(cell_text(cells.get("kind")).replace("/", " "))
        if kind and kind not in KINDS:
            raise InputError(f"{entry.row.where}: kind must be one of {', '.join(KINDS)}.")
        if is_report:
            cells = {"question": REPORT_REQUEST} | cells | {"answer": cells["report"]}
        fields.append(
            file.item_fields(entry, cells, kind or ("report" if is_report else ""))
            | image_fields(cells.get("image"), folder)
            | {"dataset": name or path.stem, "where": entry.row.where, "columns": entry.row}
        )
    file.settle_numbers(fields)
    ids = [each["id"] for each in fields]
    for each, unique in zip(fields, unique_ids(ids), strict=True):
        each["id"] = unique
    items = [Item(**each) for each in fields]
    return DatasetFile(path.name, items, file.format, are_telling(ids))


def read_reports(path: str | Path) -> list[str]:
    """The texts in a table's `report` column, without the blank ones."""
    table = Table(path, COLUMNS["report"])
    rows = table.rows
    column = next((name for name in COLUMNS["report"] if name in table.columns), "")
    if not column or not (reports := [text for row in rows if (text := row.text(column))]):
        raise InputError(f"{table.path.name} has no reports. Put them in a column named report.")
    return reports


def value_of(item: Item, column: str) -> str:
    """An item's kind, one of its tags, or a cell of its row."""
    if column == "kind":
        return item.kind
    return item.tags.get(column) or cell_text(item.columns.get(column))


def _check_roles(file: Questions) -> bool:
    """Refuses a file that lacks a role. Returns whether it holds reports, not questions."""
    if not file.has("question") and {"question_id", "text"} <= file.columns:
        file.usual["question"] = "text"  # LLaVA's layout. Elsewhere "text" could be a report.
    # With a question or an answer in the file, a report is only background, and is never read.
    asks = file.has("question") or file.has("answer")
    is_report = "report" in file.given or (file.has("report") and not asks)
    for role in ("image",) if is_report else ("image", "question", "answer"):
        if not file.has(role):
            raise InputError(
                f"{file.table.path.name} has no {role} column. {file.listing} Add one, or name "
                f"it: --column {role}=NAME."
            )
    roles = file.usual | file.given
    if roles.get("question") in {roles.get("answer", ""), roles.get("report", "")}:
        raise OptionError("The question column is also the reference, which would leak.")
    return is_report


def image_fields(cell: Any, folder: Path | None = None) -> dict[str, Any]:
    """An item's `image` and, given their folder, its `sources`, from a cell of names or bytes."""
    cell = cell_list(cell)
    cells = cell.split("|") if isinstance(cell, str) else cell if isinstance(cell, list) else [cell]
    names = [
        each if isinstance(each, bytes) else str(each).strip().replace("\\", "/")
        for each in cells
        if isinstance(each, bytes) or cell_text(each)
    ]
    first = next(iter(names), "")
    key = sha256(first).hexdigest()[:16] if isinstance(first, bytes) else first
    sources = (n if isinstance(n, bytes) else folder / n for n in names) if folder else ()
    return {"image": key, "sources": tuple(sources)}


def matches(value: str, pattern: str) -> bool:
    """Whether a cell fits a pattern of `--where`, such as "ct|mr*"."""
    return any(fnmatchcase(value.lower(), each) for each in pattern.lower().split("|"))


def _matching(items: list[Item], column: str, pattern: str) -> list[Item]:
    return [item for item in items if matches(value_of(item, column), pattern)]
