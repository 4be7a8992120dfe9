"""Each arm's figures, and how they differ from plain decoding's on the same items."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Literal

from medvcd_sdk.evaluation.items import Record, grouped
from medvcd_sdk.evaluation.metrics import closed
from medvcd_sdk.evaluation.metrics.bias import with_best_yes_bias, with_yes_rate_of
from medvcd_sdk.evaluation.metrics.metric import Figure
from medvcd_sdk.evaluation.metrics.statistics import (
    Estimate,
    Statistic,
    difference,
    evaluate,
    intervals,
)
from medvcd_sdk.evaluation.plugins import figures
from medvcd_sdk.evaluation.report.labels import by_value, units
from medvcd_sdk.evaluation.scores import SECTIONS, Scores, Section, cost, images_of, within


@dataclass(frozen=True)
class BestYesBias:
    """One metric under the best constant yes-bias of plain decoding."""

    value: float
    lead: Estimate  # The method's value, less this one.
    is_shift: bool  # The method's own shift in the yes-rate can account for its gain.
    explains_gain: bool  # So can this bias.


@dataclass(frozen=True)
class ChangedAnswer:
    """An answer that differs from plain decoding's."""

    record: Record
    plain_reply: str
    outcome: Literal["fixed", "broken", "still wrong", "still right", "reworded"]


@dataclass(frozen=True)
class Comparison:
    """A method against plain decoding, on the `paired` answers that both have."""

    paired: int
    differences: dict[str, Estimate]
    yes_bias: dict[str, BestYesBias]
    changes: list[ChangedAnswer]
    time_ratio: float | None


@dataclass(frozen=True, eq=False)
class PooledArm:
    """A model and a method on one dataset, with its seeds pooled."""

    records: list[Record]
    marks: list[closed.Mark]
    counts: dict[Section, dict[str, int]]
    estimates: dict[str, Estimate]
    comparison: Comparison | None

    @property
    def first(self) -> Record:
        """A record that stands for the arm: all share its model, method and search."""
        return self.records[0]

    @property
    def flagged(self) -> list[str]:
        """The metrics whose gain a shift in the yes-rate explains."""
        biases = self.comparison.yes_bias if self.comparison else {}
        return [name for name, bias in biases.items() if bias.explains_gain]


@dataclass(frozen=True, eq=False)
class DatasetComparison:
    """Every arm on one dataset under one condition. Plain decoding comes before its methods."""

    title: str
    arms: list[PooledArm]
    abouts: dict[str, Figure]  # Each metric that an arm has a value of, in the order to show.
    mains: list[str]  # The metric to judge by, then the other section's if there is one.
    breakdowns: dict[str, dict[str, list[PooledArm]]]  # By column and value.

    @property
    def metric(self) -> str:
        """The metric to judge by. Blank if none could be computed."""
        return self.mains[0] if self.mains else ""

    @property
    def about(self) -> Figure:
        """How that metric is shown."""
        return self.abouts[self.metric]

    @property
    def sign(self) -> int:
        """1 if more of that metric is better, and -1 if less is."""
        return -1 if self.about.better == "lower" else 1

    @property
    def many_models(self) -> bool:
        """Whether a row needs its model's name."""
        return any(arm.first.model != self.arms[0].first.model for arm in self.arms)

    @property
    def caption(self) -> str:
        """The title, with the model if there is only one."""
        model = "" if self.many_models else self.arms[0].first.model
        return (
            f"{model} on {self.title}"
            if model and self.arms[0].first.dataset
            else model or self.title
        )

    @property
    def size(self) -> str:
        """How many items there are, and how many images they rest on."""
        items = {(record.id, record.image) for arm in self.arms for record in arm.records}
        size = f"{len(items):,} item{'s' * (len(items) != 1)}"
        if not all(image for _, image in items):
            return size
        images = len({image for _, image in items})
        return f"{size} on {images:,} image{'s' * (images != 1)}"

    @property
    def units(self) -> str:
        """Says which scores are not in per cent."""
        return units(self.abouts.values())

    @property
    def contests(self) -> list[list[PooledArm]]:
        """The arms that vie for the best value: each model's, if several have rivals."""
        models: dict[str, list[PooledArm]] = {}
        for arm in self.arms:
            models.setdefault(arm.first.model, []).append(arm)
        apart = sum(len(arms) > 1 for arms in models.values()) > 1
        return list(models.values()) if apart else [self.arms]

    def name(self, arm: PooledArm) -> str:
        """What tells this arm from the others."""
        model, method = arm.first.model, arm.first.method
        if not arm.first.family and method == "as given":  # An answer file with no method column.
            return model
        return f"{model}, {method}" if self.many_models else method

    def plain_name(self, arm: PooledArm) -> str:
        """Plain decoding under this arm's search, which is named unless all arms are greedy."""
        if all(each.first.search == "greedy" for each in self.arms):
            return "plain decoding"
        return f"plain decoding ({arm.first.search})"

    def heading(self, metric: str) -> str:
        """A metric's label, with an arrow if lower is better."""
        return self.abouts[metric].label + " ↓" * (self.abouts[metric].better == "lower")

    def gain(self, arm: PooledArm) -> Estimate | None:
        """The arm's difference from plain decoding in the metric to judge by."""
        return arm.comparison.differences.get(self.metric) if arm.comparison else None


def compare(scores: Scores) -> list[DatasetComparison]:
    """A study for each dataset and condition."""
    studies = []
    by_study = grouped(scores.records, lambda record: (record.dataset, record.condition))
    for (dataset, condition), records in by_study.items():
        arms = _arms(scores, records)
        valued = {name for arm in arms for name in arm.estimates}
        abouts = {name: about for name, about in figures().items() if name in valued}
        mains = [name for name in main_metrics(scores, records) if name in valued]
        mains = mains or [name for name, about in abouts.items() if about.better][:1]
        breakdowns = {
            column: {value: _arms(scores, part, with_bias=False) for value, part in groups.items()}
            for column, groups in scores.breakdowns(records).items()
        }
        title = (dataset or "Answer files") + ("" if condition == "clean" else f", {condition}")
        studies.append(DatasetComparison(title, arms, abouts, mains, breakdowns))
    return studies


def main_metrics(scores: Scores, records: Sequence[Record]) -> list[str]:
    """The metric to judge these records by, then that of each section which it leaves out."""
    parts = (records, *(within(records, section) for section in SECTIONS))
    return list(dict.fromkeys(name for part in parts if part and (name := scores.headline(part))))


def paired_differences(
    scores: Scores, records: Sequence[Record], others: Sequence[Record]
) -> dict[str, Estimate]:
    """Each metric of `records` less that of `others`, on the items and seeds that both have."""
    ours, theirs = _paired(records, others)
    differences: dict[str, Estimate] = {}
    for section in SECTIONS:
        first, second = (
            scores.statistics(within(side, section), section) for side in (ours, theirs)
        )
        paired = {name: difference(first[name], second[name]) for name in first if name in second}
        differences |= intervals(paired, images_of(within(ours, section)))
    return differences


def explains(gain: float, lead: Estimate) -> bool:
    """Whether a rival gives at least half of a gain, and the method's `lead` on it is unclear."""
    clearly_ahead = lead.value > 0 and lead.excludes_zero
    return gain > 0 and round(gain - 2 * lead.value, 9) >= 0 and not clearly_ahead


def _arms(scores: Scores, records: Sequence[Record], with_bias: bool = True) -> list[PooledArm]:
    arms = []
    for peers in grouped(records, lambda record: (record.model, record.search)).values():
        methods = list(grouped(peers, lambda record: record.method).values())
        methods.sort(key=lambda method: (method[0].family != "plain", by_value(method[0].method)))
        control = methods[0] if methods[0][0].family == "plain" else []
        for each in methods:
            comparison = None if each is control else _comparison(scores, each, control, with_bias)
            arms.append(_arm(scores, each, comparison))
    return arms


def _arm(scores: Scores, records: list[Record], comparison: Comparison | None) -> PooledArm:
    counts = {}
    estimates: dict[str, Estimate] = {}
    for section in SECTIONS:
        counts[section] = scores.counts(within(records, section), section)
        estimates |= scores.estimates(within(records, section), section)
    marks = scores.marked(within(records, "closed"))
    return PooledArm(records, marks, counts, estimates, comparison)


def _comparison(
    scores: Scores, records: list[Record], control: list[Record], with_bias: bool
) -> Comparison | None:
    ours, plain = _paired(records, control)
    if not ours:
        return None
    differences = paired_differences(scores, ours, plain)
    changes = [_change(scores, *pair) for pair in zip(ours, plain, strict=True)]
    seconds, plain_seconds = (cost(side).get("seconds") for side in (ours, plain))
    return Comparison(
        paired=len(ours),
        differences=differences,
        yes_bias=_against_yes_bias(scores, ours, plain, differences) if with_bias else {},
        changes=[change for change in changes if change],
        time_ratio=seconds / plain_seconds if seconds and plain_seconds else None,
    )


def _paired(
    records: Sequence[Record], others: Sequence[Record]
) -> tuple[list[Record], list[Record]]:
    partners = {_pairing(record): record for record in others}
    ours = [record for record in records if _pairing(record) in partners]
    return ours, [partners[_pairing(record)] for record in ours]


def _pairing(record: Record) -> tuple[object, ...]:
    # Two answer files can use one id for different items.
    return (record.seed, record.id, record.kind, record.gold)


def _against_yes_bias(
    scores: Scores, ours: list[Record], plain: list[Record], gains: dict[str, Estimate]
) -> dict[str, BestYesBias]:
    if "yes_rate" not in gains:
        return {}
    ours, plain = within(ours, "closed"), within(plain, "closed")
    statistics, marks = scores.statistics(ours, "closed"), scores.marked(plain)

    def under(changed: Sequence[closed.Mark]) -> dict[str, Statistic]:
        leaning = replace(scores, marks={mark.record.key: mark for mark in changed})
        return leaning.statistics(plain, "closed")

    shifted, found = under(with_yes_rate_of(marks, scores.marked(ours))), {}
    for name in dict.fromkeys(["accuracy", "f1", scores.headline(ours) or ""]):
        if name not in gains or name not in statistics:
            continue
        # A benchmark's own metric meets the bias that is best for accuracy.
        biased = under(with_best_yes_bias(marks, "f1" if name == "f1" else "accuracy"))[name]
        rivals = {"bias": biased, "shift": shifted[name]}
        leads = intervals(
            {key: difference(statistics[name], rival) for key, rival in rivals.items()},
            images_of(ours),
        )
        if len(leads) == len(rivals) and (value := evaluate(biased, len(ours))) is not None:
            by_bias, by_shift = (explains(gains[name].value, leads[key]) for key in rivals)
            found[name] = BestYesBias(value, leads["bias"], by_shift, by_shift and by_bias)
    return found


def _change(scores: Scores, record: Record, plain: Record) -> ChangedAnswer | None:
    now, before = scores.is_right(record), scores.is_right(plain)
    if now != before:
        return ChangedAnswer(record, plain.reply, "fixed" if now else "broken")
    if not record.is_closed:
        same = record.reply.strip() == plain.reply.strip()
        return None if same else ChangedAnswer(record, plain.reply, "reworded")
    if scores.marks[record.key].answer == scores.marks[plain.key].answer:
        return None
    return ChangedAnswer(record, plain.reply, "still right" if now else "still wrong")
