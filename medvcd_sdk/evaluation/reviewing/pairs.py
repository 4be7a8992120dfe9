"""The images and reports to check, from a table or from a run's answers."""

import json
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from medvcd_sdk.errors import InputError, OptionError
from medvcd_sdk.evaluation.answer_files import COLUMNS as ANSWER_COLUMNS
from medvcd_sdk.evaluation.datasets.hub import folder_of
from medvcd_sdk.evaluation.datasets.questions import Questions, unique_ids
from medvcd_sdk.evaluation.datasets.reading import COLUMNS, DatasetFile, image_fields, matches
from medvcd_sdk.evaluation.datasets.tables import cell_text, column_name
from medvcd_sdk.evaluation.items import Item
from medvcd_sdk.evaluation.report.pictures import find_views, key_of
from medvcd_sdk.evaluation.runs.folder import ANSWERS, MANIFEST, read_run
from medvcd_sdk.evaluation.scores import ARM_FIELDS
from medvcd_sdk.images import parse_window

_ROLES = {
    "id": COLUMNS["id"],
    "image": COLUMNS["image"],
    "report": (*COLUMNS["report"], *ANSWER_COLUMNS["reply"]),
    "patient": COLUMNS["patient"],
}


class ImageOptions(NamedTuple):
    """How a row's files are turned into pixels: as in `read_image` and `read_study`."""

    window: str | None = None
    frame: int | None = None
    overlays: bool | None = None
    series: int | str | None = None
    slices: int | None = None


@dataclass(frozen=True, repr=False, slots=True)
class ImageReport:
    """One report, with its images."""

    id: str
    where: str
    """Its place in its table or run, which messages may show."""
    image: str
    """The name of its first image."""
    sources: Sequence[Path | bytes]
    text: str
    showing: ImageOptions
    patient: str = ""


@dataclass(frozen=True, repr=False)
class Pairs:
    """All that one table or run gives to check."""

    name: str
    pairs: list[ImageReport]
    remarks: list[str] = field(default_factory=list)


def read_pairs(
    data: Path,
    images: Path | None,
    columns: Mapping[str, str],
    where: Mapping[str, str],
    showing: ImageOptions,
) -> Pairs:
    """No image is opened. A run's images are shown as its model saw them."""
    if showing.window:
        parse_window(showing.window)
    if not ((data / MANIFEST).is_file() and any(data.glob(ANSWERS))):
        found = _of_table(data, images, columns, where, showing)
    elif columns or showing != ImageOptions():
        raise OptionError(
            "A run knows its columns, and how its images were shown. Leave out --column, --window, "
            "--frame, --overlays, --series and --slices."
        )
    else:
        found = _of_run(data, images, where)
    sources = (source for each in found.pairs for source in each.sources)
    if not any(isinstance(each, bytes) or os.path.exists(each) for each in sources):  # noqa: PTH110
        cause = f"None of the images of {found.name} was found. Name their folder with --images."
        raise InputError(" ".join([*found.remarks, cause]))
    return found


def _of_table(
    path: Path,
    images: Path | None,
    columns: Mapping[str, str],
    where: Mapping[str, str],
    showing: ImageOptions,
) -> Pairs:
    file = Questions(path, _ROLES, columns)
    name, folder = file.table.path.name, images or folder_of(file.table.path)
    if not file.entries:
        raise InputError(f"{name} has no rows.")
    file.check_given()
    role, items = _role_of_the_text(file), []
    cells = list(map(file.cells, file.entries))
    ids = unique_ids(cell_text(each.get("id")) for each in cells)
    for entry, own, unique in zip(file.entries, cells, ids, strict=True):
        fields = image_fields(own.get("image"), folder)
        fields.update(where=entry.row.where, columns=entry.row, tags=entry.tags)
        items.append(
            Item(unique, name, question="", gold=_text(own.get(role)), kind="report", **fields)
        )
    patient = (file.usual | file.given).get("patient", "")
    pairs = [
        ImageReport(
            it.id,
            it.where,
            it.image,
            it.sources,
            it.gold,
            showing,
            cell_text(it.columns.get(patient)),
        )
        for it in DatasetFile(name, items, file.format, True).select(where)
    ]
    return Pairs(name, pairs)


def _role_of_the_text(file: Questions) -> str:
    """A published layout calls its reports replies, or answers."""
    name, rivals = file.table.path.name, [each for each in _ROLES["report"] if each in file.columns]
    role = next((each for each in ("report", "reply", "answer") if file.has(each)), None)
    for needed, there in (("image", file.has("image")), ("report", role)):
        if not there:
            raise InputError(
                f"{name} has no {needed} column. {file.listing} Add one, or name it: "
                f"--column {needed}=NAME."
            )
    if len(rivals) > 1 and "report" not in file.given:
        raise InputError(
            f"{name}: {rivals[0]!r} or {rivals[1]!r} could be the text to check. Say which: "
            "--column report=NAME."
        )
    return str(role)


def _text(cell: Any) -> str:
    """A structured report is read as the JSON that it was written in."""
    is_structured = isinstance(cell, dict | list)
    return json.dumps(cell, ensure_ascii=False, indent=1) if is_structured else cell_text(cell)


def _of_run(folder: Path, images: Path | None, where: Mapping[str, str]) -> Pairs:
    run, name = read_run(folder), folder.resolve().name
    records = [each for each in run.records if not each.is_closed]
    if not records:
        raise InputError(f"{name} has no reports or other free answers to check.")
    for column, pattern in where.items():
        if (field_name := column_name(column)) not in (*ARM_FIELDS, "id", "kind"):
            raise OptionError(f"A run's --where takes {', '.join(ARM_FIELDS)}, id or kind.")
        records = [each for each in records if matches(str(getattr(each, field_name)), pattern)]
        if not records:
            raise InputError(f"No answer of {name} has {column}={pattern}. Check --where.")
    for field_name in ARM_FIELDS:
        values = sorted({str(getattr(each, field_name)) for each in records})
        if len(values) > 1 and field_name != "dataset":
            raise InputError(
                f"{name} has answers under more than one {field_name}: {'; '.join(values)}. "
                f"Choose one, as in --where '{field_name}={values[0]}'."
            )
    views, remarks = find_views(records, [folder], images)
    pairs = []
    for number, each in enumerate(records, 1):
        own = views.get(key_of(each), [])
        study = next((view.study for view in own if view.study), ())
        showing = ImageOptions(*own[0][1:4], *study) if own else ImageOptions()
        place = f"{each.dataset or name}, answer {number}"
        pairs.append(
            ImageReport(each.id, place, each.image, [v.source for v in own], each.reply, showing)
        )
    remarks += [f"The run still lacks {run.missing:,} answers."] * bool(run.missing)
    return Pairs(f"{name}, {records[0].method}", pairs, remarks)
