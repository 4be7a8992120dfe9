"""Scores for run folders and answer files. No model is loaded unless a metric is asked for."""

from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import numpy as np

from medvcd_sdk.errors import InputError
from medvcd_sdk.evaluation.gathering import gather
from medvcd_sdk.evaluation.items import Record, grouped
from medvcd_sdk.evaluation.metrics import closed, medheval
from medvcd_sdk.evaluation.metrics.pairs import Pair, Part, Track, untracked
from medvcd_sdk.evaluation.metrics.replies import final_answer
from medvcd_sdk.evaluation.metrics.selection import Metrics
from medvcd_sdk.evaluation.metrics.statistics import Estimate, Statistic, bootstrap, ratio

MAX_TEXT_LENGTH = 30_000  # ROUGE-L and METEOR take time in the product of the two lengths.
ARM_FIELDS = ("model", "dataset", "method", "seed", "condition", "search")

Section = Literal["closed", "open"]
SECTIONS: tuple[Section, ...] = ("closed", "open")


@dataclass(frozen=True)
class Scores:
    """Every answer, marked and measured once. Any subset of them can then be summed up."""

    records: list[Record]
    marks: dict[Hashable, closed.Mark]  # By the record's key.
    medheval: dict[Hashable, bool]
    parts: dict[str, dict[Pair, Part]]
    missing: dict[str, str]  # Why a metric has no value, and the fix.
    notes: list[str]

    @property
    def remarks(self) -> list[str]:
        return [*self.notes, *(f"{name} is missing. {why}" for name, why in self.missing.items())]

    def marked(self, records: Iterable[Record]) -> list[closed.Mark]:
        return [self.marks[record.key] for record in records]

    def statistics(self, records: Sequence[Record], section: Section) -> dict[str, Statistic]:
        if not records:
            return {}
        if section == "open":
            pairs = [_pair(record) for record in records]
            return {
                name: ratio(*np.array([parts[pair] for pair in pairs]).T)
                for name, parts in self.parts.items()
            }
        marks = self.marked(records)
        found = closed.closed_statistics(marks)
        if self.medheval:
            theirs = closed.accuracies(marks, [self.medheval[record.key] for record in records])
            found |= {f"medheval_{name}": statistic for name, statistic in theirs.items()}
        return found

    def estimates(self, records: Sequence[Record], section: Section) -> dict[str, Estimate]:
        return bootstrap(self.statistics(records, section), images_of(records))

    def counts(self, records: Sequence[Record], section: Section) -> dict[str, int]:
        found = {"n": len(records), "failed": sum(bool(record.error) for record in records)}
        if section == "open":
            return found
        marks = self.marked(records)
        return found | {
            "correct": sum(mark.correct for mark in marks),
            "unparsed": sum(mark.answer is None for mark in marks),
            "odd_references": sum(mark.gold is None for mark in marks),
        }

    def to_json(self) -> dict[str, Any]:
        """A block for each arm under "arms". A lone arm's blocks are also at the top."""
        arms = grouped(self.records, lambda record: tuple(getattr(record, f) for f in ARM_FIELDS))
        blocks = [
            dict(zip(ARM_FIELDS, key, strict=True))
            | {section: self._block(within(records, section), section) for section in SECTIONS}
            | {"cost": cost(records)}
            for key, records in arms.items()
        ]
        alone = blocks[0] if len(blocks) == 1 else {}
        return alone | {"arms": blocks, "missing": self.missing, "notes": self.notes}

    def _block(self, records: Sequence[Record], section: Section) -> dict[str, Any]:
        block: dict[str, Any] = dict(self.counts(records, section))
        statistics = self.statistics(records, section)
        estimates = bootstrap(statistics, images_of(records))
        block |= dict.fromkeys(["accuracy", *statistics] if section == "closed" else statistics)
        block |= {name: estimate.value for name, estimate in estimates.items()}
        if section == "closed" and records:
            block["majority_accuracy"] = closed.majority_accuracy(self.marked(records))
        return block | {"ci95": {name: [each.low, each.high] for name, each in estimates.items()}}


def score(
    *paths: str | Path,
    data: str | Path | None = None,
    metrics: Metrics | None = None,
    track: Track = untracked,
) -> Scores:
    """Scores run folders and answer files. `data` is the dataset that the answer files answer."""
    records, notes = gather([Path(path).expanduser() for path in paths], data)
    return score_records(records, metrics, track, notes)


def score_records(
    records: Sequence[Record],
    metrics: Metrics | None = None,
    track: Track = untracked,
    notes: Sequence[str] = (),
) -> Scores:
    metrics = metrics or Metrics()
    records, counted = _scorable(records)
    asked = within(records, "closed")
    marks: dict[Hashable, closed.Mark] = {record.key: closed.mark(record) for record in asked}
    theirs: dict[Hashable, bool] = {}
    if "medheval" in metrics.extras:
        theirs = {record.key: medheval.is_correct(record) for record in asked}
    parts, missing = metrics.measure(
        list(dict.fromkeys(map(_pair, within(records, "open")))), track
    )
    yes_no = [mark for mark in marks.values() if mark.is_yes_no]
    if yes_no and all(mark.yes_probability is None for mark in yes_no):
        missing["auroc"] = "It needs scores: add a yes_probability column. auroc_hard needs none."
    return Scores(records, marks, theirs, parts, missing, [*notes, *counted])


def within(records: Iterable[Record], section: Section) -> list[Record]:
    return [record for record in records if closed.is_closed(record) == (section == "closed")]


def images_of(records: Iterable[Record]) -> list[Hashable]:
    return [record.image or (record.id,) for record in records]


def cost(records: Iterable[Record]) -> dict[str, float]:
    """Means over the answers that were timed. Time includes encoding the image and prompt."""
    timed = [
        (each.seconds, each.new_tokens or 0) for each in records if each.seconds and not each.error
    ]
    if not timed:
        return {}
    seconds, tokens = np.mean(timed, axis=0).tolist()
    return {"seconds": seconds, "new_tokens": tokens, "tokens_per_second": tokens / seconds}


def _pair(record: Record) -> Pair:
    return Pair(record.question, "" if record.error else final_answer(record.reply), record.gold)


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
