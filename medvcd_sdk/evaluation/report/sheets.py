"""CSV files: every figure at full precision, and every changed answer."""

import csv
import io
from collections.abc import Iterable, Iterator, Sequence

from medvcd_sdk.evaluation.metrics.closed import majority_accuracy
from medvcd_sdk.evaluation.metrics.statistics import Estimate
from medvcd_sdk.evaluation.report.comparison import Arm
from medvcd_sdk.evaluation.scoring import cost

_ARM = ("dataset", "condition", "model", "method", "search")
_FIGURES = ("metric", "value", "low", "high", "vs_plain", "vs_plain_low", "vs_plain_high")
_BIAS = ("best_yes_bias", "yes_shift_explains_gain")
_CHANGES = ("seed", "id", "outcome", "question", "reference", "plain_reply", "reply")


def figures(arms: Sequence[Arm]) -> str:
    rows = ((*_names(arm), *row) for arm in arms for row in _figures(arm))
    return _sheet((*_ARM, *_FIGURES, *_BIAS), rows)


def changes(arms: Sequence[Arm]) -> str:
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
        for arm in arms
        for each in (arm.comparison.changes if arm.comparison else [])
        for it in [each.record]
    )
    return _sheet((*_ARM, *_CHANGES), rows)


def _names(arm: Arm) -> list[str]:
    return [getattr(arm.first, field) for field in _ARM]


def _figures(arm: Arm) -> Iterator[tuple[object, ...]]:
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
    writer = csv.writer(text)
    writer.writerow(header)
    writer.writerows([*map(_inert, row), *[""] * (len(header) - len(row))] for row in rows)
    return text.getvalue()


def _inert(cell: object) -> object:
    """A spreadsheet would run text that starts like a formula."""
    is_formula = isinstance(cell, str) and cell.lstrip().startswith(("=", "+", "-", "@"))
    return f"'{cell}" if is_formula else cell
