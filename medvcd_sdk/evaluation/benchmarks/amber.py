"""AMBER's yes/no questions (Wang et al. 2023), and its scores, which count "no" as positive."""

from collections.abc import Iterator, Mapping, Sequence
from typing import ClassVar

import numpy as np

from medvcd_sdk.errors import InputError
from medvcd_sdk.evaluation.datasets.format import DatasetFormat, Entry
from medvcd_sdk.evaluation.datasets.tables import Table
from medvcd_sdk.evaluation.metrics.closed import Mark
from medvcd_sdk.evaluation.metrics.metric import ClosedMetric, Figure
from medvcd_sdk.evaluation.metrics.statistics import Statistic, ratio

_LABELS = "annotations.json"


class AMBER(DatasetFormat):
    """AMBER: yes/no questions on existence, attributes and relations."""

    name = "amber"
    columns = frozenset({"id", "image", "query"})
    default_rows: ClassVar[Mapping[str, str]] = {"kind": "yes_no"}
    breakdowns = ("dimension", "type")

    def matches(self, table: Table) -> bool:
        """Its images are named after it."""
        return super().matches(table) and table.rows[0].text("image").startswith("AMBER_")

    def read(self, table: Table) -> Iterator[Entry]:
        """The labels are in a second file. A request for a description gets no reference."""
        places = [folder / _LABELS for folder in table.path.absolute().parents[:2]]
        if (path := next((place for place in places if place.is_file()), None)) is None:
            raise InputError(
                f"AMBER's labels are in {_LABELS}. Put it beside {table.path.name}, or in the "
                "folder above, as in AMBER's repository."
            )
        labels = {row.text("id"): row for row in Table(path, ()).rows}
        for row in table.rows:
            label = labels[row.text("id")]
            if label["type"] == "generative":
                yield Entry(row, question=row["query"], answer="", kind="report")
                continue
            parts = label["type"].replace("hallucination", "existence").split("-")
            tags = {"dimension": parts[:2][-1], "type": parts[-1]}
            yield Entry(row, question=row["query"], answer=label["truth"], tags=tags)


class AMBERScores(ClosedMetric):
    """AMBER's precision, recall and F1: those of the answer "no"."""

    name = "amber"
    title = "AMBER"
    benchmark = AMBER.name
    headline = "amber_f1"
    figures: ClassVar[Mapping[str, Figure]] = {
        "amber_precision": Figure("Precision of no"),
        "amber_recall": Figure("Recall of no"),
        "amber_f1": Figure("F1 of no"),
    }

    def statistics(self, marks: Sequence[Mark]) -> dict[str, Statistic]:
        """An unparsed reply is not a no."""
        no = np.array([each.gold == "no" for each in marks], float)
        said_no = np.array([each.answer == "no" for each in marks], float)
        return {
            "amber_precision": ratio(no * said_no, said_no),
            "amber_recall": ratio(no * said_no, no),
            "amber_f1": ratio(2 * no * said_no, no + said_no),
        }
