"""CHAIR and Recall, from each report's findings, and the label files that can supply those."""

from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

from medvcd_sdk.errors import InputError
from medvcd_sdk.evaluation.datasets.tables import Row, read_table
from medvcd_sdk.evaluation.metrics.pairs import MissingMetricError, Pair, Part, Parts
from medvcd_sdk.evaluation.metrics.replies import content_words

POSITIVE, NEGATIVE, UNCERTAIN = 1, 0, -1
Labels = dict[str, int]  # By finding, in snake case. One that is not mentioned is left out.

_TEXT_COLUMNS = ("report_impression", "reports", "report", "text")
_OTHER_COLUMNS = ("", "id", "study_id", "subject_id", "index", "unnamed:_0")
_VALUES = {
    spelling: value
    for value, word in {POSITIVE: "positive", NEGATIVE: "negative", UNCERTAIN: "uncertain"}.items()
    for spelling in (word, f"{value}", f"{value}.0", f"{value},0", f"{value}.00", f"{value},00")
}


def finding_metrics(pairs: Sequence[Pair], labels: Mapping[str, Labels]) -> Parts:
    """`labels` has every text of `pairs` but the blank ones. Counts are pooled over reports."""
    rows = [_counts(labels[pair.reply] if pair.reply else {}, labels[pair.gold]) for pair in pairs]
    return {name: [row[name] for row in rows] for name in rows[0]}


def texts_of(pairs: Iterable[Pair]) -> list[str]:
    """Each reply and reference once, without the blank ones."""
    return list(dict.fromkeys(text for pair in pairs for text in (pair.reply, pair.gold) if text))


def read_labels(paths: Iterable[str | Path], texts: Sequence[str]) -> dict[str, Labels]:
    """Labels for `texts` from files like CheXbert's own: a report, then a column per finding."""
    known: dict[tuple[str, ...], Labels] = {}
    for row in (row for path in paths for row in read_table(path, _TEXT_COLUMNS)):
        column = next((name for name in _TEXT_COLUMNS if name in row), None)
        if column is None:
            raise InputError(f"{row.where}: put the labelled report in a column named 'report'.")
        labels = _row_labels(row, column)
        if known.setdefault(tuple(content_words(str(row[column]))), labels) != labels:
            raise InputError(f"{row.where}: this report has other labels above. Keep one row.")
    keys = {text: tuple(content_words(text)) for text in texts}
    if lacking := sum(key not in known for key in keys.values()):
        raise MissingMetricError(
            f"The label files lack {lacking} of the {len(texts)} replies and references. "
            "Label every one; a row is matched by its report's words."
        )
    return {text: known[key] for text, key in keys.items()}


def _row_labels(row: Row, text_column: str) -> Labels:
    labels = {}
    for finding in row.keys() - {text_column, *_OTHER_COLUMNS}:
        cell = str(row[finding]).strip().lower().replace("−", "-")
        if cell in _VALUES:
            labels[finding] = _VALUES[cell]
        elif cell not in ("", "none", "null", "nan", "na", "n/a"):
            raise InputError(
                f"{row.where}: {finding!r} must be 1, 0, -1 or empty. "
                "Remove the column if it is not a finding."
            )
    return labels


def _counts(reply: Labels, gold: Labels) -> dict[str, Part]:
    generated, real = _marked(reply, POSITIVE), _marked(gold, POSITIVE)
    denied = _marked(reply, NEGATIVE)
    contradicted = (generated & _marked(gold, NEGATIVE)) | (denied & real)
    claimed, present = generated - {"no_finding"}, real - {"no_finding"}
    return {
        "chair": (len(claimed - present), len(claimed)),
        "recall": (len(claimed & present), len(present)),
        "medheval_chair": (len(contradicted), len((generated | denied) - _marked(gold, UNCERTAIN))),
        "medheval_recall": (len(generated & real), len(real)),
    }


def _marked(labels: Labels, value: int) -> set[str]:
    return {finding for finding, label in labels.items() if label == value}
