"""Marked and measured answers, and the figures of any subset of them."""

from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from operator import attrgetter
from pathlib import Path
from typing import Any, TypeVar

import numpy as np

from medvcd_sdk.errors import PluginError
from medvcd_sdk.evaluation.gathering import RECORD_COLUMNS
from medvcd_sdk.evaluation.items import Item, Record, grouped
from medvcd_sdk.evaluation.metrics import closed
from medvcd_sdk.evaluation.metrics.metric import ClosedMetric, Metric, OpenMetric
from medvcd_sdk.evaluation.metrics.metric import Section as Section
from medvcd_sdk.evaluation.metrics.pairs import Part
from medvcd_sdk.evaluation.metrics.statistics import Estimate, Statistic, intervals, ratio
from medvcd_sdk.evaluation.plugins import plugins

MAX_GROUPS = 200  # In one breakdown.
ARM_FIELDS = ("model", "dataset", "method", "seed", "condition", "search")
SECTIONS: tuple[Section, ...] = ("closed", "open")
Value = TypeVar("Value")


@dataclass(frozen=True, repr=False)
class Scores:
    """Every answer, marked and measured once. Any subset of them can then be summed up."""

    records: list[Record]
    marks: dict[Hashable, closed.Mark]  # Of the closed answers, by the record's key.
    parts: dict[str, dict[Hashable, Part]]  # Of the open ones, by figure and then by key.
    metrics: list[Metric]
    missing: dict[str, str]  # Why a metric has no value, and the fix.
    notes: list[str]
    by: Sequence[str] = ()  # The columns that the user asked to break scores down by.
    paths: tuple[Path, ...] = ()  # What was scored.
    items: Sequence[Item] = ()  # Of the dataset that was given with it.

    def __repr__(self) -> str:
        return f"<Scores: answers={len(self.records)}, arms={len(self._arms())}>"

    @property
    def remarks(self) -> list[str]:
        """The notes, and why each missing metric is missing."""
        return [*self.notes, *(f"{name} is missing. {why}" for name, why in self.missing.items())]

    def marked(self, records: Iterable[Record]) -> list[closed.Mark]:
        """The mark of each of these closed answers."""
        return [self.marks[record.key] for record in records]

    def item_figures(self, record: Record) -> dict[str, float]:
        """One open answer's own value of each figure that it counts in."""
        parts = {name: each.get(record.key, (0, 0)) for name, each in self.parts.items()}
        return {name: above / below for name, (above, below) in parts.items() if below}

    def is_right(self, record: Record) -> bool | None:
        """Whether an answer is right; None for free text that no metric calls right or wrong."""
        if record.is_closed:
            return self.marks[record.key].correct
        values = self.item_figures(record)
        rates = (each.error_rate for each in self.metrics if isinstance(each, OpenMetric))
        return next((values[rate] == 0 for rate in rates if rate in values), None)

    def headline(self, records: Sequence[Record]) -> str | None:
        """The figure to judge these answers by: their benchmark's own, accuracy or ROUGE-L."""
        for metric in self.metrics:
            if metric.headline and metric.name not in self.missing and metric.is_for(records[0]):
                return metric.headline
        if any(record.is_closed for record in records):
            return "accuracy"
        return "rouge_l" if records[0].key in self.parts.get("rouge_l", ()) else None

    def statistics(self, records: Sequence[Record], section: Section) -> dict[str, Statistic]:
        """Each figure over one method's answers, which must all be of `section`."""
        if section == "open":
            keys = [record.key for record in records]
            return {
                name: ratio(*np.array([parts.get(key, (0, 0)) for key in keys]).T)
                for name, parts in self.parts.items()
                if any(key in parts for key in keys)
            }
        marks, found = self.marked(records), dict[str, Statistic]()
        for metric in self.metrics:
            if isinstance(metric, ClosedMetric) and records and all(map(metric.is_for, records)):
                found |= declared(metric, metric.statistics(marks))
        return found

    def estimates(self, records: Sequence[Record], section: Section) -> dict[str, Estimate]:
        """The value and 95% interval of each figure that these answers define."""
        return intervals(self.statistics(records, section), images_of(records))

    def counts(self, records: Sequence[Record], section: Section) -> dict[str, int]:
        """How many answers there are, failed and, if closed, are right or could not be read."""
        found = {"n": len(records), "failed": sum(bool(record.error) for record in records)}
        if section == "open":
            return found
        marks = self.marked(records)
        return found | {
            "correct": sum(mark.correct for mark in marks),
            "unparsed": sum(mark.answer is None for mark in marks),
            "odd_references": sum(mark.gold is None and not mark.record.closed for mark in marks),
        }

    def breakdowns(self, records: Sequence[Record]) -> dict[str, dict[str, list[Record]]]:
        """These answers by each value of each column: those of `by`, and their benchmark's own."""
        formats = (plugins().datasets.get(name) for name in {each.benchmark for each in records})
        columns = sorted(column for each in formats if each for column in each.breakdowns)
        # MedHEval's categories have figures of their own.
        if {record.category for record in records} - {None, *closed.CATEGORIES}:
            columns.append("category")
        found = {}
        for column in dict.fromkeys([*self.by, *columns]):
            groups = by_value(records, column)
            if column in self.by or 1 < len(groups) <= MAX_GROUPS:
                found[column] = dict(sorted(groups.items()))
        return found

    def to_json(self) -> dict[str, Any]:
        """A block for each arm under "arms". A lone arm's blocks are also at the top."""
        blocks = []
        for key, records in self._arms().items():
            by = {
                column: {value: self._sections(group) for value, group in groups.items()}
                for column, groups in self.breakdowns(records).items()
            }
            named = dict(zip(ARM_FIELDS, key, strict=True))
            blocks.append(named | self._sections(records) | {"cost": cost(records), "by": by})
        alone = blocks[0] if len(blocks) == 1 else {}
        return alone | {"arms": blocks, "missing": self.missing, "notes": self.notes}

    def _arms(self) -> dict[tuple[Any, ...], list[Record]]:
        return grouped(self.records, attrgetter(*ARM_FIELDS))

    def _sections(self, records: Sequence[Record]) -> dict[str, Any]:
        return {section: self._block(within(records, section), section) for section in SECTIONS}

    def _block(self, records: Sequence[Record], section: Section) -> dict[str, Any]:
        block: dict[str, Any] = dict(self.counts(records, section))
        statistics = self.statistics(records, section)
        estimates = intervals(statistics, images_of(records))
        block |= dict.fromkeys(["accuracy", *statistics] if section == "closed" else statistics)
        block |= {name: estimate.value for name, estimate in estimates.items()}
        if section == "closed" and records:
            block["majority_accuracy"] = closed.majority_accuracy(self.marked(records))
        return block | {"ci95": {name: [each.low, each.high] for name, each in estimates.items()}}


def within(records: Iterable[Record], section: Section) -> list[Record]:
    """The closed answers among these, or the open ones."""
    return [record for record in records if record.is_closed == (section == "closed")]


def images_of(records: Iterable[Record]) -> list[Hashable]:
    """A key for each answer, shared by those that an interval must treat as one observation."""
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


def by_value(records: Sequence[Record], column: str) -> dict[str, list[Record]]:
    """The answers by their value in one column."""

    def value(record: Record) -> str:
        own = getattr(record, column) if column in RECORD_COLUMNS else None
        return own or record.tags.get(column) or "(blank)"

    return grouped(records, value)


def declared(metric: Metric, found: Mapping[str, Value]) -> Mapping[str, Value]:
    """What a metric found, once it is known that its `figures` list it all."""
    if extra := found.keys() - metric.figures.keys():
        raise PluginError(f"The metric {metric.name!r} must list {min(extra)!r} in its `figures`.")
    return found
