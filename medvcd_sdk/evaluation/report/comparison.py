"""Each arm's figures, and how they differ from plain decoding's on the same items."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from medvcd_sdk.evaluation.items import Record, grouped
from medvcd_sdk.evaluation.metrics import closed
from medvcd_sdk.evaluation.metrics.bias import with_best_yes_bias
from medvcd_sdk.evaluation.metrics.statistics import Estimate, bootstrap, difference, evaluate
from medvcd_sdk.evaluation.scoring import (
    SECTIONS,
    Scores,
    Section,
    cost,
    images_of,
    within,
)

_BIASED_METRICS: tuple[Literal["accuracy", "f1"], ...] = ("accuracy", "f1")


@dataclass(frozen=True)
class YesBias:
    """One metric under the best constant yes-bias of plain decoding."""

    value: float
    lead: Estimate  # The method's value, less this one.
    explains_gain: bool


@dataclass(frozen=True)
class Change:
    record: Record
    plain_reply: str
    outcome: Literal["fixed", "broken", "still wrong", "still right", "reworded"]


@dataclass(frozen=True)
class Comparison:
    paired: int
    differences: dict[str, Estimate]
    yes_bias: dict[str, YesBias]
    changes: list[Change]
    time_ratio: float | None


@dataclass(frozen=True)
class Arm:
    """A model and a method on one dataset, with its seeds pooled."""

    records: list[Record]
    marks: list[closed.Mark]
    counts: dict[Section, dict[str, int]]
    estimates: dict[str, Estimate]
    comparison: Comparison | None

    @property
    def first(self) -> Record:
        return self.records[0]

    @property
    def flagged(self) -> list[str]:
        """The metrics whose gain a shift in the yes-rate explains."""
        biases = self.comparison.yes_bias if self.comparison else {}
        return [name for name, bias in biases.items() if bias.explains_gain]


def compare(scores: Scores) -> dict[str, list[Arm]]:
    """Arms under a title for each dataset and condition. A control comes before its methods."""
    studies = {}
    by_study = grouped(scores.records, lambda record: (record.dataset, record.condition))
    for (dataset, condition), records in by_study.items():
        arms = []
        for peers in grouped(records, lambda record: (record.model, record.search)).values():
            methods = list(grouped(peers, lambda record: record.method).values())
            methods.sort(key=lambda method: _place(method[0]))
            control = methods[0] if methods[0][0].family == "plain" else []
            arms += [_arm(scores, each, [] if each is control else control) for each in methods]
        title = dataset or "Answer files"
        studies[title if condition == "clean" else f"{title}, {condition}"] = arms
    return studies


def _place(record: Record) -> tuple[bool, list[float | str]]:
    """Plain decoding first, and a sweep by its values: 2 before 16."""
    parts = re.split(r"([0-9]+(?:\.[0-9]+)?)", record.method)
    return record.family != "plain", [float(p) if at % 2 else p for at, p in enumerate(parts)]


def _arm(scores: Scores, records: list[Record], control: list[Record]) -> Arm:
    counts = {}
    estimates: dict[str, Estimate] = {}
    for section in SECTIONS:
        counts[section] = scores.counts(within(records, section), section)
        estimates |= scores.estimates(within(records, section), section)
    marks = scores.marked(within(records, "closed"))
    return Arm(records, marks, counts, estimates, _comparison(scores, records, control))


def _comparison(scores: Scores, records: list[Record], control: list[Record]) -> Comparison | None:
    partners = {_pairing(record): record for record in control}
    ours = [record for record in records if _pairing(record) in partners]
    if not ours:
        return None
    plain = [partners[_pairing(record)] for record in ours]
    differences: dict[str, Estimate] = {}
    for section in SECTIONS:
        first, second = (
            scores.statistics(within(side, section), section) for side in (ours, plain)
        )
        paired = {name: difference(first[name], second[name]) for name in first if name in second}
        differences |= bootstrap(paired, images_of(within(ours, section)))
    marks = [scores.marked(within(side, "closed")) for side in (ours, plain)]
    changes = [_change(scores, *pair) for pair in zip(ours, plain, strict=True)]
    seconds, plain_seconds = (cost(side).get("seconds") for side in (ours, plain))
    return Comparison(
        paired=len(ours),
        differences=differences,
        yes_bias=_against_yes_bias(marks[0], marks[1], differences),
        changes=[change for change in changes if change],
        time_ratio=seconds / plain_seconds if seconds and plain_seconds else None,
    )


def _pairing(record: Record) -> tuple[object, ...]:
    # Two answer files can use one id for different items.
    return (record.seed, record.id, record.kind, record.gold)


def _against_yes_bias(
    ours: Sequence[closed.Mark], plain: Sequence[closed.Mark], gains: dict[str, Estimate]
) -> dict[str, YesBias]:
    if "yes_rate" not in gains:
        return {}
    statistics = closed.closed_statistics(ours)
    biased = {
        name: closed.closed_statistics(with_best_yes_bias(plain, name))[name]
        for name in _BIASED_METRICS
        if name in gains
    }
    leads = bootstrap(
        {name: difference(statistics[name], statistic) for name, statistic in biased.items()},
        images_of(mark.record for mark in ours),
    )
    return {
        name: YesBias(
            value=value,
            lead=leads[name],
            explains_gain=_explains(gains[name].value, leads[name]),
        )
        for name, statistic in biased.items()
        if name in leads and (value := evaluate(statistic, len(ours))) is not None
    }


def _explains(gain: float, lead: Estimate) -> bool:
    """The bias gives at least half of a gain, and the method is not clearly ahead of it."""
    clearly_ahead = lead.value > 0 and lead.excludes_zero
    return gain > 0 and round(gain - 2 * lead.value, 9) >= 0 and not clearly_ahead


def _change(scores: Scores, record: Record, plain: Record) -> Change | None:
    if not closed.is_closed(record):
        same = record.reply.strip() == plain.reply.strip()
        return None if same else Change(record, plain.reply, "reworded")
    now, before = scores.marked([record, plain])
    if now.answer == before.answer and now.correct == before.correct:
        return None
    if now.correct == before.correct:
        return Change(record, plain.reply, "still right" if now.correct else "still wrong")
    return Change(record, plain.reply, "fixed" if now.correct else "broken")
