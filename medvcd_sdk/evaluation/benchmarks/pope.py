"""POPE (Li et al. 2023). Its metrics are the usual ones of yes/no questions."""

from collections.abc import Iterator

from medvcd_sdk.evaluation.datasets.format import DatasetFormat, Entry
from medvcd_sdk.evaluation.datasets.tables import Table


class POPE(DatasetFormat):
    """POPE: is there such an object in the image?"""

    name = "pope"
    columns = frozenset({"question_id", "image", "text", "label"})

    def matches(self, table: Table) -> bool:
        """Its columns are common ones, so its questions decide."""
        return super().matches(table) and all(
            row.text("text").startswith("Is there a") for row in table.rows
        )

    def read(self, table: Table) -> Iterator[Entry]:
        """The question is in `text`."""
        return (Entry(row, question=row["text"]) for row in table.rows)
