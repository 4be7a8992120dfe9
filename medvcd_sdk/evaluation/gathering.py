"""Run folders and answer files, joined into one list of records to score."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from itertools import combinations, permutations
from operator import attrgetter
from pathlib import Path
from typing import Any

from medvcd_sdk.errors import InputError
from medvcd_sdk.evaluation.answer_files import COLUMNS as ANSWER_COLUMNS
from medvcd_sdk.evaluation.answer_files import read_answers
from medvcd_sdk.evaluation.datasets.reading import COLUMNS, DatasetFile, read_dataset, value_of
from medvcd_sdk.evaluation.items import Item, Record, grouped
from medvcd_sdk.evaluation.runs.editions import AnswerTraits, EditionChange, Pixels, changes_between
from medvcd_sdk.evaluation.runs.folder import MANIFEST, Run, changes, read_run
from medvcd_sdk.evaluation.runs.upgrading import upgraded

RECORD_COLUMNS = ("kind", "category")  # Every record has these, to break scores down by.
_ASKING = ("prompts", "max_new_tokens", "constrain")
_SHOWING = ("max_images", "window", "frame")
_PIXELS = dict.fromkeys((".png", ".jpg", ".jpeg", ".bmp", ".webp"), Pixels.EIGHT_BIT)
_PIXELS |= dict.fromkeys((".tif", ".tiff", ".gif", ".jp2", ".pgm", ".ppm"), Pixels.OTHER_RASTER)
_asked = attrgetter("dataset", "id", "image", "kind", "question", "gold", "options", "category")
_known_as = attrgetter("id", "image", "question", "gold")


def gather(
    paths: Sequence[Path], data: str | Path | None, columns: Mapping[str, str], by: Sequence[str]
) -> tuple[list[Record], list[str], list[Item]]:
    """The records, notes for whoever reads their scores, and the items of `data`.

    A role in `columns` applies to each file that has that column. Each column in `by` becomes a
    tag of the records.
    """
    runs = {path: read_run(path) for path in paths if _is_run(path)}
    records, notes = _merged(runs)
    dataset = None
    if data:
        theirs = {role: column for role, column in columns.items() if role in COLUMNS}
        dataset = _named_as_in(records, read_dataset(data, columns=theirs, optional=ANSWER_COLUMNS))
        columns = {r: c for r, c in columns.items() if r in ANSWER_COLUMNS or r not in COLUMNS}
    for path in paths:
        if path not in runs:
            name = str(path) if sum(other.stem == path.stem for other in paths) > 1 else None
            answers, said = read_answers(path, dataset, name, columns, by)
            records += answers
            notes += said
    for same in grouped(records, lambda record: record.key).values():
        if len(same) > 1:
            raise InputError(
                f"{same[0].model} with {same[0].method} answers an item twice. Give each arm once."
            )
    records = _alike(records) if runs else records
    if by:
        studies = grouped(records, lambda record: record.dataset).values()
        records = [each for study in studies for each in _tagged(study, by, dataset, runs.values())]
    return records, notes, dataset.items if dataset else []


def _is_run(path: Path) -> bool:
    """Any folder but one of text files, which is how MME keeps answers."""
    return path.is_dir() and ((path / MANIFEST).exists() or not any(path.glob("*.txt")))


def _alike(records: list[Record]) -> list[Record]:
    """Some records of format 1 name no benchmark. Another answer to the same item then does."""
    known = {_asked(record): record for record in records if record.benchmark}
    return [
        replace(record, benchmark=other.benchmark, closed=other.closed, tags=other.tags)
        if not record.benchmark and (other := known.get(_asked(record)))
        else record
        for record in records
    ]


def _tagged(
    records: list[Record], by: Sequence[str], given: DatasetFile | None, runs: Iterable[Run]
) -> list[Record]:
    """One dataset's records with the cells of `by`, which may be private, so no run keeps."""
    name = records[0].dataset
    lacking = [
        column
        for column in by
        if column not in RECORD_COLUMNS and not all(column in each.tags for each in records)
    ]
    if not lacking:
        return records
    dataset = given if given and given.items[0].dataset == name else _dataset_of(name, runs)
    items = {_known_as(item): item for item in dataset.items} if dataset else {}
    if dataset and not all(_known_as(record) in items for record in records):
        raise InputError(
            f"--by needs the columns of {dataset.name}, which has changed since the run. Give "
            "the file as it was: --data FILE."
        )
    present = {column for item in items.values() for column in (*item.columns, *item.tags)}
    for column in lacking:
        if column not in present and not any(column in each.tags for each in records):
            listing = f" The dataset's are {', '.join(sorted(present))}." if present else ""
            raise InputError(f"There is no column {column!r} to break scores down by.{listing}")
    found = [column for column in lacking if column in present]
    return [
        replace(each, tags={**each.tags, **{c: value_of(items[_known_as(each)], c) for c in found}})
        for each in records
    ]


def _dataset_of(name: str, runs: Iterable[Run]) -> DatasetFile | None:
    for run in runs:
        if source := run.manifest["sources"].get("datasets", {}).get(name):
            columns = run.manifest["settings"]["datasets"][name].get("columns")
            try:
                return read_dataset(source["data"], columns=columns)
            except InputError as error:
                raise InputError(
                    f"--by needs the run's dataset. {error} If it has moved: --data FILE."
                ) from None
    return None


def _merged(runs: Mapping[Path, Run]) -> tuple[list[Record], list[str]]:
    """Each run brings its own plain decoding. Under the same settings, the first run's serves."""
    notes = [
        f"{path} is unfinished: {run.missing} answers are still to come. Resume it."
        for path, run in runs.items()
        if run.missing
    ]
    apart = _editions_apart(list(runs.values()))
    notes += [
        f"These answers come from several releases, and an earlier one {change.before}. A "
        "comparison across them includes that change."
        for change in _changes_in(*runs.values())
    ]
    own = {path: run.records for path, run in runs.items()}
    for path, run in runs.items():
        if run.edition in apart:
            mark = f"(edition {run.edition})"
            own[path] = [replace(each, model=f"{each.model} {mark}") for each in run.records]
            notes.append(f"An earlier release began {path}, so its rows stand apart, as {mark}.")
    for (first, one), (second, other) in combinations(runs.items(), 2):
        if found := _differences(one, other):
            difference = f"From {first} to {second}, {'; '.join(found[:3])}."
            if {record.key for record in own[first]} & {record.key for record in own[second]}:
                raise InputError(
                    f"{difference} So their answers cannot share a name. Report on each alone."
                )
            notes.append(f"{difference} A comparison between them includes that change.")
    records = []
    seen: dict[object, Record] = {}
    for record in (record for each in own.values() for record in each):
        kept = seen.setdefault(record.key, record)
        if kept is record or _asked(kept) != _asked(record):
            records.append(record)
    return records, notes


def _editions_apart(runs: Sequence[Run]) -> set[int]:
    """Those that have answers under the same name as a later edition's, which cannot stand in."""
    return {
        one.edition
        for one, other in permutations(runs, 2)
        if one.edition < other.edition and one.editions.keys() & other.editions.keys()
        if _differences(one, other) or not all(each.slight for each in _changes_in(one, other))
    }


def _changes_in(*runs: Run) -> list[EditionChange]:
    """Scoring opens no image, so one whose name does not tell its format may be a DICOM file."""
    loaded = [each for run in runs for each in run.manifest["loaded"].items()]
    thinkers = {name for name, facts in loaded if facts.get("thinks")}
    return changes_between(
        AnswerTraits(
            run.editions[record.key],
            record.family,
            record.is_closed,
            _PIXELS.get(Path(record.image).suffix.lower(), Pixels.MEDICAL),
            record.model in thinkers,
        )
        for run in runs
        for record in run.records
    )


def _differences(one: Run, other: Run) -> list[str]:
    return list(changes(_terms(one, other), _terms(other, one)))


def _terms(run: Run, other: Run) -> dict[str, Any]:
    """The settings that decide `run`'s answers, for whatever `other` has under the same name."""
    ours, theirs = (upgraded(each.manifest)["settings"] for each in (run, other))
    loaded = run.manifest["loaded"]

    def shared(table: str) -> dict[str, Any]:
        return {
            key: entry for key, entry in ours.get(table, {}).items() if key in theirs.get(table, {})
        }

    return {name: ours.get(name) for name in _ASKING} | {
        "models": shared("models"),
        # A model with no stated dtype may have run in another one on each machine.
        "dtype": {
            name: loaded[name].get("dtype") for name in other.manifest["loaded"] & loaded.keys()
        },
        "methods": shared("methods"),
        "datasets": {
            name: {key: entry.get(key) for key in _SHOWING}
            for name, entry in shared("datasets").items()
        },
        "retrieval": ours.get("retrieval") if theirs.get("retrieval") else None,
    }


def _named_as_in(records: Sequence[Record], data: DatasetFile) -> DatasetFile:
    """Under the name that a run gave these items, so that both come into one table."""
    known = set(map(_known_as, data.items)) if records else set()
    for name, asked in grouped(records, lambda record: record.dataset).items():
        if all(_known_as(each) in known for each in asked):
            return replace(data, items=[replace(item, dataset=name) for item in data.items])
    return data
