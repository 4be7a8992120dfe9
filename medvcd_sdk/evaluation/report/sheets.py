"""CSV files: every figure at full precision, every answer, and every changed answer."""

import io
from collections.abc import Iterable, Iterator, Sequence

from medvcd_sdk.evaluation.metrics.closed import majority_accuracy
from medvcd_sdk.evaluation.metrics.statistics import Estimate
from medvcd_sdk.evaluation.report.answers import MarkedAnswer
from medvcd_sdk.evaluation.report.comparison import DatasetComparison, PooledArm
from medvcd_sdk.evaluation.scores import cost
from medvcd_sdk.evaluation.spreadsheets import EXCEL_MARK, write_sheet

_ARM = ("dataset", "condition", "model", "method", "search")
_FIGURES = ("metric", "value", "low", "high", "vs_plain", "vs_plain_low", "vs_plain_high")
_BIAS = ("best_yes_bias", "yes_shift_explains_gain")
_CHANGES = ("seed", "id", "outcome", "question", "reference", "plain_reply", "reply")
_ITEM = ("seed", "id", "image", "kind", "question", "options", "reference")
_ANSWER = ("reply", "read_as", "result", "correct", "vs_plain", "confidence", "error")


def figures(studies: Sequence[DatasetComparison]) -> str:
    """report.csv: a row for each arm and figure."""
    arms = (arm for study in studies for arm in study.arms)
    rows = ((*_names(arm), *row) for arm in arms for row in _figures(arm))
    return _sheet((*_ARM, *_FIGURES, *_BIAS), rows)


def breakdowns(studies: Sequence[DatasetComparison]) -> str:
    """breakdowns.csv: the same figures, for each value of each column that scores are split by."""
    rows = (
        (*_names(arm), column, value, *row)
        for study in studies
        for column, groups in study.breakdowns.items()
        for value, arms in groups.items()
        for arm in arms
        for row in _figures(arm)
    )
    return EXCEL_MARK + _sheet((*_ARM, "by", "group", *_FIGURES), rows)


def items(answers: Sequence[MarkedAnswer]) -> str:
    """items.csv: a row for each answer, with its groups and its own value of each open metric."""
    columns = list(dict.fromkeys(name for each in answers for name in each.groups))
    metrics = list(dict.fromkeys(name for each in answers for name in each.values))
    rows = (
        (
            *_names(each.arm),
            *(it.seed, it.id, it.image, it.kind, it.question, " | ".join(it.options), it.gold),
            *(it.reply, each.read_as, each.result, each.correct, each.outcome),
            *(it.confidence, it.error),
            *map(each.groups.get, columns),
            *map(each.values.get, metrics),
        )
        for each in answers
        for it in [each.record]
    )
    header = (*_ARM, *_ITEM, *_ANSWER, *(f"by_{name}" for name in columns), *metrics)
    return EXCEL_MARK + _sheet(header, rows)


def changes(studies: Sequence[DatasetComparison]) -> str:
    """changed.csv: each answer that differs from plain decoding's, beside that one."""
    rows = (
        (
            *_names(arm),
            it.seed,
            it.id,
            each.outcome,
            it.question,
            it.gold,
            each.plain_reply,
            it.reply,
        )
        for study in studies
        for arm in study.arms
        for each in (arm.comparison.changes if arm.comparison else [])
        for it in [each.record]
    )
    return EXCEL_MARK + _sheet((*_ARM, *_CHANGES), rows)


def _names(arm: PooledArm) -> list[str]:
    return [getattr(arm.first, field) for field in _ARM]


def _figures(arm: PooledArm) -> Iterator[tuple[object, ...]]:
    gains = arm.comparison.differences if arm.comparison else {}
    biases = arm.comparison.yes_bias if arm.comparison else {}
    for name, estimate in arm.estimates.items():
        bias = (biases[name].value, biases[name].explains_gain) if name in biases else ()
        yield (name, *_cells(estimate), *_cells(gains.get(name)), *bias)
    if arm.marks:
        yield ("majority_accuracy", majority_accuracy(arm.marks))
    for section, counts in arm.counts.items():
        yield from ((f"{section}_{name}", count) for name, count in counts.items())
    yield from cost(arm.records).items()


def _cells(estimate: Estimate | None) -> tuple[float | None, ...]:
    return (estimate.value, estimate.low, estimate.high) if estimate else (None, None, None)


def _sheet(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    text = io.StringIO()
    write_sheet(text, header, rows)
    return text.getvalue()
