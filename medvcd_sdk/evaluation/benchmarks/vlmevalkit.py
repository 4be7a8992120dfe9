"""VLMEvalKit's TSV files, which hold their images."""

import base64
from collections.abc import Iterator
from functools import cache

from medvcd_sdk.evaluation.datasets.format import DatasetFormat, Entry
from medvcd_sdk.evaluation.datasets.questions import without_point
from medvcd_sdk.evaluation.datasets.tables import Table, cell_list

_LONGEST_NAME = 64  # A shorter cell is the index of the row that holds the image.


class VLMEvalKit(DatasetFormat):
    """A table with an `index`, and each image in base64."""

    name = "vlmevalkit"
    columns = frozenset({"index", "image", "question"})

    def matches(self, table: Table) -> bool:
        """A user's table can have these columns too, but its images are file names."""
        return super().matches(table) and any(
            len(cell := row.text("image")) > _LONGEST_NAME
            and cell.lstrip("['\"").startswith(("/9j/", "iVBOR"))  # JPEG, PNG.
            for row in table.rows
        )

    def read(self, table: Table) -> Iterator[Entry]:
        """A hint goes before its question."""
        cells = {without_point(row.text("index")): row.text("image") for row in table.rows}

        @cache
        def decoded(cell: str) -> list[bytes]:
            images = cell_list(cell)
            return [base64.b64decode(it) for it in (images if images is not cell else [cell])]

        for row in table.rows:
            cell = row.text("image")
            yield Entry(
                row,
                id=row["index"],
                image=decoded(cell if len(cell) > _LONGEST_NAME else cells[without_point(cell)]),
                question=f"{row.text('hint')}\n{row.text('question')}",
            )
