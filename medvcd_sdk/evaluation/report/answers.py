"""Every answer of a study, with whether it was right: what the page lists and items.csv holds."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from medvcd_sdk.evaluation.items import Record
from medvcd_sdk.evaluation.report.comparison import DatasetComparison, PooledArm
from medvcd_sdk.evaluation.report.labels import by_value
from medvcd_sdk.evaluation.scores import Scores


@dataclass(frozen=True)
class MarkedAnswer:
    """One answer and its mark: a row of items.csv.

    `result` is right, wrong, unparsed or failed. For an open answer it is exact, partial or no
    overlap, by the reference's words, or else scored. `outcome` is fixed, broken, still right,
    still wrong or reworded.
    """

    arm: PooledArm
    record: Record
    read_as: str
    correct: bool | None  # None for an open answer that is only scored.
    result: str
    outcome: str  # Against plain decoding. Blank if the answer is the same.
    groups: dict[str, str]  # Its category, and its value in each column of a breakdown.
    values: Mapping[str, float]  # An open answer's own scores.


def marked_answers(scores: Scores, study: DatasetComparison) -> Iterator[MarkedAnswer]:
    """The study's answers, arm by arm."""
    groups: dict[object, dict[str, str]] = {}
    for column, parts in study.breakdowns.items():
        for value, arms in parts.items():
            for record in (record for arm in arms for record in arm.records):
                groups.setdefault(record.key, {})[column] = value
    for arm in study.arms:
        changes = arm.comparison.changes if arm.comparison else []
        outcomes = {change.record.key: change.outcome for change in changes}
        for record in sorted(arm.records, key=lambda record: by_value(record.id)):
            key = record.key
            mark, correct = scores.marks.get(key), scores.is_right(record)
            values = {} if mark else scores.item_figures(record)
            result = "unparsed" if mark and mark.answer is None else _result(correct, values)
            category = {"category": record.category} if record.category else {}
            yield MarkedAnswer(
                arm,
                record,
                read_as=(mark and mark.answer) or "",
                correct=correct,
                result="failed" if record.error else result,
                outcome=outcomes.get(key, ""),
                groups=category | groups.get(key, {}),
                values=values,
            )


def _result(correct: bool | None, values: Mapping[str, float]) -> str:
    if correct is not None:
        return "right" if correct else "wrong"
    if values.get("exact_match"):
        return "exact"
    if "token_f1" in values:
        return "partial" if values["token_f1"] else "no overlap"
    return "scored"
