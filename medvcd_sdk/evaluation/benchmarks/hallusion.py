"""HallusionBench (Guan et al. 2024), and its accuracy by question, figure and question pair."""

from collections.abc import Iterator, Mapping, Sequence
from typing import ClassVar

import numpy as np

from medvcd_sdk.evaluation.datasets.format import DatasetFormat, Entry
from medvcd_sdk.evaluation.datasets.questions import without_point
from medvcd_sdk.evaluation.datasets.tables import Table
from medvcd_sdk.evaluation.metrics.closed import Mark, all_right
from medvcd_sdk.evaluation.metrics.metric import ClosedMetric, Figure
from medvcd_sdk.evaluation.metrics.replies import is_hedged
from medvcd_sdk.evaluation.metrics.statistics import Statistic, ratio

_SET = ("category", "subcategory", "set_id")
_VERDICTS = {"1": "yes", "0": "no"}


class HallusionBench(DatasetFormat):
    """HallusionBench: the same yes/no question on an image and on edited copies of it."""

    name = "hallusionbench"
    columns = frozenset({*_SET, "figure_id", "question_id", "visual_input", "question"})
    # The other rows have no image, and so nothing for a decoding method to work on.
    default_rows: ClassVar[Mapping[str, str]] = {"visual_input": "1|2"}
    breakdowns = ("category", "visual_input")

    def read(self, table: Table) -> Iterator[Entry]:
        """No column is an id: five together are. References are 1 for yes and 0 for no."""
        for row in table.rows:
            group = "_".join(row.text(column) for column in _SET)
            figure, question = row.text("figure_id"), row.text("question_id")
            gold = without_point(row.text("gt_answer"))
            yield Entry(
                row,
                id=f"{group}_{figure}_{question}",
                image=row.get("image") or row.text("filename").removeprefix("./") or None,
                answer=_VERDICTS[gold] if gold else None,
                kind="yes_no",
                tags={"figure": f"{group}_{figure}", "pair": f"{group}_{question}"},
            )


class HallusionScores(ClosedMetric):
    """HallusionBench's aAcc, fAcc and qAcc."""

    name = "hallusionbench"
    title = "HallusionBench"
    benchmark = HallusionBench.name
    headline = "hallusion_q_acc"
    figures: ClassVar[Mapping[str, Figure]] = {
        "hallusion_a_acc": Figure("aAcc"),
        "hallusion_f_acc": Figure("fAcc"),
        "hallusion_q_acc": Figure("qAcc"),
    }

    def statistics(self, marks: Sequence[Mark]) -> dict[str, Statistic]:
        """A figure or a pair counts if all of its answers are right."""
        tags = [each.record.tags for each in marks]
        blind = [each["visual_input"] == "0" for each in tags]
        # Where no image is shown, the authors accept "I don't know".
        correct = [
            each.correct or (no_image and each.answer is None and is_hedged(each.record.reply))
            for each, no_image in zip(marks, blind, strict=True)
        ]
        figures = [None if no else each["figure"] for each, no in zip(tags, blind, strict=True)]
        return {
            "hallusion_a_acc": ratio(correct, np.ones(len(marks))),
            "hallusion_f_acc": ratio(*all_right(marks, figures, correct)),
            "hallusion_q_acc": ratio(*all_right(marks, [each["pair"] for each in tags], correct)),
        }
