"""ProbMed (Yan et al. 2024): each true question has a made-up twin, and both must be right."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import ClassVar

import numpy as np

from medvcd_sdk.evaluation.datasets.format import DatasetFormat, Entry
from medvcd_sdk.evaluation.datasets.questions import without_point
from medvcd_sdk.evaluation.datasets.tables import Table
from medvcd_sdk.evaluation.metrics.closed import Mark, all_right
from medvcd_sdk.evaluation.metrics.metric import ClosedMetric, Figure
from medvcd_sdk.evaluation.metrics.statistics import Statistic, ratio

_ASPECTS = ("modality", "body_part", "abnormality", "entity", "grounding")


class ProbMed(DatasetFormat):
    """ProbMed: yes/no questions on modality, organ, abnormality, finding and position."""

    name = "probmed"
    columns = frozenset({"id", "qa_type", "question"})
    breakdowns = ("aspect", "image_type")

    def matches(self, table: Table) -> bool:
        """Its types of question decide."""
        return super().matches(table) and all(
            row.text("qa_type").startswith(_ASPECTS) for row in table.rows
        )

    def read(self, table: Table) -> Iterator[Entry]:
        """`id` names the image, so a question's id also has its type."""
        for row in table.rows:
            case, asked = without_point(row.text("id")), row.text("qa_type")
            aspect = next(name for name in _ASPECTS if asked.startswith(name))
            yield Entry(
                row,
                id=f"{case}/{asked}",
                image=row.get("image") or case,
                kind="yes_no",
                tags={"aspect": aspect, "qa_type": asked},
            )


class ProbMedScores(ClosedMetric):
    """ProbMed's accuracy: an image counts for an aspect only if all its answers there are right."""

    name = "probmed"
    title = "ProbMed"
    benchmark = ProbMed.name
    headline = "probmed_paired"
    figures: ClassVar[Mapping[str, Figure]] = {
        "probmed_paired": Figure("Paired accuracy"),
        "probmed_unpaired": Figure("Without the twins"),
    }

    def statistics(self, marks: Sequence[Mark]) -> dict[str, Statistic]:
        """Without the twins, the authors also leave out abnormality, which has none."""
        tags = [each.record.tags for each in marks]
        groups = [(each.record.image, each.record.tags["aspect"]) for each in marks]
        true = [
            # A normal image's only question on findings is a made-up one, and it stays.
            group if "_gt" in each["qa_type"] or each["qa_type"] == "entity_hallu" else None
            for group, each in zip(groups, tags, strict=True)
        ]
        # The authors weight an aspect by all the images of a type, even those that lack it.
        typed = {(it.get("image_type"), *group) for it, group in zip(tags, groups, strict=True)}
        images = Counter(kind for kind, _ in {(kind, image) for kind, image, _ in typed})
        asked = Counter((kind, aspect) for kind, _, aspect in typed)
        weights = np.array(
            [
                images[it.get("image_type")] / asked[it.get("image_type"), it["aspect"]]
                for it in tags
            ]
        )
        return {
            "probmed_paired": ratio(*(weights * side for side in all_right(marks, groups))),
            "probmed_unpaired": ratio(*(weights * side for side in all_right(marks, true))),
        }
