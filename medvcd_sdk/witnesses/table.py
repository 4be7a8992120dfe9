"""A witness that is a table of scores, from a classifier that the site already runs."""

from collections.abc import Sequence
from pathlib import Path, PureWindowsPath
from typing import Any

import numpy as np

from medvcd_sdk.errors import InputError
from medvcd_sdk.plugin.witness import Floats, Sample, Witness


class ScoreTable(Witness):
    """A table with a row for each image's file name, and a column of scores for each finding."""

    name = "table"
    needs_model = False

    def __init__(self, source: str, model: Any) -> None:
        super().__init__(source, model)
        self._path = Path(source).expanduser()
        self._changed: int | None = None
        self._scores: dict[str, dict[str, float]] = {}
        self._refresh()

    def measure(self, samples: Sequence[Sample], findings: Sequence[str]) -> Floats:
        self._refresh()
        rows = [self._scores.get(sample.name or "", {}) for sample in samples]
        return np.array([[row.get(each, np.nan) for each in findings] for row in rows])

    def score(self, measured: Floats, findings: Sequence[str]) -> Floats:
        # Probabilities crowd near 0, where their logarithms tell them apart. Other scores keep
        # their order.
        return np.asarray(np.arcsinh(measured * 1000))

    def _refresh(self) -> None:
        """The classifier may add rows while a model is loaded."""
        from medvcd_sdk.evaluation.calibrating.cases import finding_columns, number_in
        from medvcd_sdk.evaluation.datasets.reading import COLUMNS
        from medvcd_sdk.evaluation.datasets.tables import Table

        changed = self._path.stat().st_mtime_ns if self._path.is_file() else 0
        if changed == self._changed:
            return
        table = Table(self._path, COLUMNS["image"])
        rows, columns = table.rows, finding_columns(table.columns, self.model.synonyms)
        image = next((name for name in COLUMNS["image"] if name in table.columns), None)
        if image is None or not columns:
            raise InputError(
                f"{self._path.name} needs rows of scores: an `image` column, and one for each "
                "finding."
            )
        scores: dict[str, dict[str, float]] = {}
        for row in rows:
            own = {finding: number_in(row, column) for column, finding in columns.items()}
            name = PureWindowsPath(row.text(image)).name
            if repr(scores.setdefault(name, own)) != repr(own):
                raise InputError(
                    f"{row.where}: an earlier row has other scores for a file of this name. "
                    "Keep one row for each name."
                )
        self._scores, self._changed = scores, changed
