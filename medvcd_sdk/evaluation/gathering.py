"""Run folders and answer files, joined into one list of records to score."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import combinations
from pathlib import Path
from typing import Any

from medvcd_sdk.errors import InputError
from medvcd_sdk.evaluation.answer_files import read_answers
from medvcd_sdk.evaluation.datasets.reading import read_items
from medvcd_sdk.evaluation.items import Item, Record, grouped, item_fields
from medvcd_sdk.evaluation.runs.folder import Run, changes, read_run

_ASKING = ("prompts", "max_new_tokens", "constrain")
_SHOWING = ("max_images", "window", "frame")


def gather(paths: Sequence[Path], data: str | Path | None) -> tuple[list[Record], list[str]]:
    """The records, and notes for whoever reads their scores."""
    runs = {path: read_run(path) for path in paths if path.is_dir()}
    records, notes = _merged(runs)
    items = _named_as_in(records, read_items(data)) if data else None
    for path in paths:
        if path not in runs:
            namesakes = sum(other.stem == path.stem for other in paths) > 1
            records += read_answers(path, items, str(path) if namesakes else None)
    for same in grouped(records, lambda record: record.key).values():
        if len(same) > 1:
            raise InputError(
                f"{same[0].model} with {same[0].method} answers an item twice. Give each arm once."
            )
    return records, notes


def _merged(runs: Mapping[Path, Run]) -> tuple[list[Record], list[str]]:
    """Each run brings its own plain decoding. Under the same settings, the first run's serves."""
    notes = [
        f"{path} is unfinished: {run.missing} answers are still to come. Resume it."
        for path, run in runs.items()
        if run.missing
    ]
    for (first, one), (second, other) in combinations(runs.items(), 2):
        if found := list(changes(_terms(one, other), _terms(other, one))):
            difference = f"From {first} to {second}, {'; '.join(found[:3])}."
            if {record.key for record in one.records} & {record.key for record in other.records}:
                raise InputError(
                    f"{difference} So their answers cannot share a name. Report on each alone."
                )
            notes.append(f"{difference} A comparison between them includes that change.")
    records = []
    seen: dict[object, Record] = {}
    for record in (record for run in runs.values() for record in run.records):
        kept = seen.setdefault(record.key, record)
        if kept is record or item_fields(kept) != item_fields(record):
            records.append(record)
    return records, notes


def _terms(run: Run, other: Run) -> dict[str, Any]:
    """The settings that decide `run`'s answers, for whatever `other` has under the same name."""
    ours, theirs = (each.manifest.get("settings", {}) for each in (run, other))

    def shared(table: str) -> dict[str, Any]:
        return {
            key: entry for key, entry in ours.get(table, {}).items() if key in theirs.get(table, {})
        }

    return {name: ours.get(name) for name in _ASKING} | {
        "models": shared("models"),
        "methods": shared("methods"),
        "datasets": {
            name: {key: entry.get(key) for key in _SHOWING}
            for name, entry in shared("datasets").items()
        },
        "retrieval": ours.get("retrieval") if theirs.get("retrieval") else None,
    }


def _named_as_in(records: Sequence[Record], items: list[Item]) -> list[Item]:
    """Under the name that a run gave these items, so that both come into one table."""
    known = {(item.id, item.image, item.question, item.gold) for item in items}
    for name, asked in grouped(records, lambda record: record.dataset).items():
        if all((each.id, each.image, each.question, each.gold) in known for each in asked):
            return [replace(item, dataset=name) for item in items]
    return items
