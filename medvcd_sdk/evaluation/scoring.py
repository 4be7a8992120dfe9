"""Scores for run folders and answer files. No model is loaded unless a metric is asked for."""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import replace
from difflib import SequenceMatcher
from pathlib import Path

import numpy as np

from medvcd_sdk.errors import InputError, PluginError
from medvcd_sdk.evaluation.datasets.tables import column_name
from medvcd_sdk.evaluation.gathering import gather
from medvcd_sdk.evaluation.items import Record
from medvcd_sdk.evaluation.metrics import closed
from medvcd_sdk.evaluation.metrics.metric import OpenMetric
from medvcd_sdk.evaluation.metrics.pairs import MissingMetricError, Part, Track, untracked
from medvcd_sdk.evaluation.metrics.replies import content_words, final_answer
from medvcd_sdk.evaluation.metrics.selection import Metrics
from medvcd_sdk.evaluation.plugins import plugins
from medvcd_sdk.evaluation.scores import MAX_GROUPS, Scores, by_value, declared, within

MAX_TEXT_LENGTH = 30_000  # ROUGE-L and METEOR take time in the product of the two lengths.


class _DisplayedScores(Scores):
    """Scores that Jupyter draws as tables."""

    def _repr_html_(self) -> str:
        from medvcd_sdk.evaluation.report.summary import summary_html

        return summary_html(self)


def score(
    *paths: str | Path,
    data: str | Path | None = None,
    metrics: Metrics | None = None,
    by: str | Sequence[str] = (),
    columns: Mapping[str, str] | None = None,
    track: Track = untracked,
) -> Scores:
    """Scores run folders and answer files.

    `data` is the dataset that the answer files answer. `by` names columns to break the scores
    down by. `columns` maps a role, such as "id" or "reply", to the files' own name for it.
    """
    by = [column_name(column) for column in ([by] if isinstance(by, str) else by)]
    places = tuple(Path(path).expanduser() for path in paths)
    records, notes, items = gather(places, data, columns or {}, by)
    for column in by:
        if len(by_value(records, column)) > MAX_GROUPS:
            raise InputError(f"{column!r} has over {MAX_GROUPS} values. Name a coarser column.")
    scores = score_records(records, metrics, track, notes)
    return replace(scores, by=by, paths=places, items=items)


def score_records(
    records: Sequence[Record],
    metrics: Metrics | None = None,
    track: Track = untracked,
    notes: Sequence[str] = (),
) -> Scores:
    """Marks each closed answer and measures each open one. A blank reference leaves it out."""
    chosen = (metrics or Metrics()).chosen(track)
    records, counted = _scorable(records)
    marks: dict[Hashable, closed.Mark] = {
        record.key: closed.mark(record) for record in within(records, "closed")
    }
    texts = [_as_measured(record) for record in within(records, "open")]
    parts: dict[str, dict[Hashable, Part]] = {}
    missing = {}
    for metric in chosen:
        try:
            if isinstance(metric, OpenMetric) and (own := list(filter(metric.is_for, texts))):
                parts |= _measured(metric, own)
            elif metric.is_requested() and not any(map(metric.is_for, records)):
                benchmark = f" of {metric.benchmark}" if metric.benchmark else ""
                kind = "closed questions" if metric.section == "closed" else "open answers"
                raise MissingMetricError(f"It scores {kind}{benchmark}. There are none for it.")
        except MissingMetricError as error:
            missing[metric.name] = str(error)
    yes_no = [mark for mark in marks.values() if mark.is_yes_no]
    if yes_no and all(mark.yes_probability is None for mark in yes_no):
        missing["auroc"] = "It needs scores: add a yes_probability column. auroc_hard needs none."
    counted += [note for metric in chosen for note in metric.notes]
    return _DisplayedScores(records, marks, parts, chosen, missing, [*notes, *counted])


def _as_measured(record: Record) -> Record:
    reply = "" if record.error else final_answer(record.reply)
    format = plugins().datasets.get(record.benchmark)
    gold = _closest(reply, format.references(record.gold)) if format else record.gold
    is_same = (reply, gold) == (record.reply, record.gold)
    return record if is_same else replace(record, reply=reply, gold=gold)


def _closest(reply: str, references: Sequence[str]) -> str:
    if len(references) == 1:
        return references[0]
    said = content_words(reply)
    return max(references, key=lambda it: SequenceMatcher(None, said, content_words(it)).ratio())


def _measured(metric: OpenMetric, records: list[Record]) -> dict[str, dict[Hashable, Part]]:
    keys = [record.key for record in records]
    found = declared(metric, metric.measure(records))
    if any(np.shape(parts) != (len(keys), 2) for parts in found.values()):
        raise PluginError(
            f"The metric {metric.name!r} must give a (numerator, denominator) for each answer."
        )
    return {name: dict(zip(keys, parts, strict=True)) for name, parts in found.items()}


def _scorable(records: Sequence[Record]) -> tuple[list[Record], list[str]]:
    if not records:
        raise InputError("There are no answers to score yet. Resume the run.")
    for record in records:
        if max(len(record.reply), len(record.gold)) > MAX_TEXT_LENGTH:
            raise InputError(
                f"{record.model} with {record.method} has a reply or reference of over "
                f"{MAX_TEXT_LENGTH:,} characters. Shorten it; in a CSV file, look for an "
                "unmatched quote."
            )
    scorable = [record for record in records if record.gold.strip()]
    if not scorable:
        raise InputError("There is no answer with a reference to score.")
    counts = {
        "Answers left out because their reference is blank": len(records) - len(scorable),
        "Items with no reply, counted as wrong": sum(bool(each.error) for each in scorable),
        "Answers that name no image, so that intervals treat each as its own": sum(
            not each.image for each in scorable
        ),
    }
    return scorable, [f"{what}: {count}." for what, count in counts.items() if count]
