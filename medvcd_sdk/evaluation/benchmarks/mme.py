"""MME (Fu et al. 2023): two yes/no questions on each image, in 14 categories, and its points."""

import io
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import ClassVar

import numpy as np

from medvcd_sdk.errors import InputError
from medvcd_sdk.evaluation.benchmarks.vlmevalkit import VLMEvalKit
from medvcd_sdk.evaluation.datasets.format import DatasetFormat, Entry
from medvcd_sdk.evaluation.datasets.tables import Row, Table, read_text
from medvcd_sdk.evaluation.metrics.closed import Mark, all_right
from medvcd_sdk.evaluation.metrics.metric import ClosedMetric, Figure
from medvcd_sdk.evaluation.metrics.statistics import Statistic, ratio

PERCEPTION = (
    *("existence", "count", "position", "color", "posters"),
    *("celebrity", "scene", "landmark", "artwork", "OCR"),
)
COGNITION = ("commonsense_reasoning", "numerical_calculation", "text_translation", "code_reasoning")
_CATEGORIES = PERCEPTION + COGNITION
_REQUEST = "Please answer yes or no."  # Our own prompt adds it again.


class MME(DatasetFormat):
    """MME: a text file for each category, as in its `eval_tool`, or a table of the same."""

    name = "mme"
    columns = frozenset({"image", "question", "category"})
    breakdowns = ("category",)

    def matches(self, table: Table) -> bool:
        """Its categories' names and its wording decide."""
        if files := _files(table.path):
            return _REQUEST in read_text(files[0])
        return (
            super().matches(table)
            and all(row.text("category") in _CATEGORIES for row in table.rows)
            and _REQUEST in table.rows[0].text("question")
        )

    def read(self, table: Table) -> Iterator[Entry]:
        """A text file's lines hold an image, a question, its answer and perhaps a reply."""
        entries: Iterator[Entry]
        if files := _files(table.path):
            entries = (entry for file in files for entry in _lines(file))
        elif VLMEvalKit().matches(table):
            entries = VLMEvalKit().read(table)
        else:
            entries = (Entry(row) for row in table.rows)
        for entry in entries:
            yield replace(entry, question=entry.row.text("question").removesuffix(_REQUEST))


def _files(path: Path) -> list[Path]:
    named = [path / f"{name}.txt" for name in _CATEGORIES] if path.is_dir() else [path]
    texts = (each for each in named if each.suffix.lower() == ".txt")
    return [each for each in texts if each.stem in _CATEGORIES and each.is_file()]


def _lines(file: Path) -> Iterator[Entry]:
    category = file.stem
    # The release keeps some categories' images in a folder of their own.
    folder = f"{category}/images" if (file.parent / category / "images").is_dir() else category
    for number, line in enumerate(io.StringIO(read_text(file), newline=None), 1):
        if not line.strip():
            continue
        where, cells = f"{file.name}, line {number}", line.split("\t", 3)
        if len(cells) < 3 or cells[2].strip().lower() not in ("yes", "no"):
            raise InputError(
                f"{where}: expected an image, a question, Yes or No, and perhaps a reply, with "
                "tabs between them. A reply must be on one line."
            )
        image, question, answer, *reply = map(str.strip, cells)
        yield Entry(
            Row({"category": category, "question": question}.items(), where),
            id=f"{category}/{image}/{answer.lower()}",
            image=f"{folder}/{image}",
            answer=answer,
            reply=reply[0] if reply else None,
        )


class MMEScores(ClosedMetric):
    """MME's points: for each category, accuracy plus the share of images with both right."""

    name = "mme"
    title = "MME"
    benchmark = MME.name
    headline = "mme_score"
    figures: ClassVar[Mapping[str, Figure]] = {
        "mme_accuracy_plus": Figure("Accuracy+"),
        "mme_perception": Figure("Perception points", percent=False),
        "mme_cognition": Figure("Cognition points", percent=False),
        "mme_score": Figure("MME points", percent=False),
    }

    def statistics(self, marks: Sequence[Mark]) -> dict[str, Statistic]:
        """Perception and cognition are given only where all of their categories are there."""
        categories = np.array([each.record.tags["category"] for each in marks])
        correct = np.array([each.correct for each in marks])
        images = [(each.record.tags["category"], each.record.image) for each in marks]
        both, counted = all_right(marks, images)

        def points(names: Sequence[str]) -> Statistic:
            members = [categories == name for name in names]
            shares = [ratio(correct * each, each) for each in members]
            shares += [ratio(both * each, counted * each) for each in members]
            return lambda weights: 100 * np.sum([share(weights) for share in shares], axis=0)

        present = sorted(set(categories))
        found = {"mme_accuracy_plus": ratio(both, counted)}
        for name, needed in {"mme_perception": PERCEPTION, "mme_cognition": COGNITION}.items():
            if set(needed) <= set(present):
                found[name] = points(needed)
        return found | {"mme_score": points(present)}
