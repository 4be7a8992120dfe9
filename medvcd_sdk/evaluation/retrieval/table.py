"""A table of reference images and their reports."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path

from medvcd_sdk.errors import InputError, OptionError
from medvcd_sdk.evaluation.datasets.reading import COLUMNS, read_items
from medvcd_sdk.evaluation.datasets.tables import Table, column_name
from medvcd_sdk.evaluation.patients import ID_COLUMNS, Ids, ids_in_row

_ROLES = {"image": COLUMNS["image"], "report": COLUMNS["report"], **ID_COLUMNS}


@dataclass(frozen=True, repr=False)
class ReferenceCase:
    """One report, with its images and the ids of its patient and study."""

    sources: tuple[Path | bytes, ...]
    report: str
    ids: Ids
    where: str
    """Its place in the table, which messages may show."""


def read_cases(
    data: str | Path,
    images: str | Path | None = None,
    columns: Mapping[str, str] | None = None,
    where: Mapping[str, str] | None = None,
) -> list[ReferenceCase]:
    """The table's cases. Rows with the same report and ids, such as two views, are one case."""
    data, columns = Path(data), dict(columns or {})
    if unknown := columns.keys() - _ROLES.keys():
        raise OptionError(f"{min(unknown)!r} is not a column role. Use one of {', '.join(_ROLES)}.")
    given = set(map(column_name, columns.values()))
    present = Table(data, given.union(*COLUMNS.values())).columns
    if present and (absent := given - present):
        raise InputError(f"{data.name} has no column {min(absent)!r}.")
    report = next((name for name in COLUMNS["report"] if name in present), "report")
    items = read_items(
        data,
        images,
        columns={"report": report} | {r: n for r, n in columns.items() if r in COLUMNS},
        where=where,
        all_rows=True,  # A benchmark's own choice of rows is its test set.
    )
    cases: dict[tuple[str, Ids], ReferenceCase] = {}
    sources: dict[tuple[str, Ids], dict[Path | bytes, None]] = {}
    for item in items:
        if not item.gold or not item.sources:
            raise InputError(
                f"{item.where}: the image or the report is blank. Fill it, or drop it."
            )
        # On one line, so that no report can pass for the prompt's next entry.
        key = " ".join(item.gold.split()), ids_in_row(item, columns)
        cases.setdefault(key, ReferenceCase((), *key, item.where))
        sources.setdefault(key, {}).update(dict.fromkeys(item.sources))
    return [replace(case, sources=tuple(sources[key])) for key, case in cases.items()]
