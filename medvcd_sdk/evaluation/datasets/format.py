"""What a dataset format is. The built-in ones and those of plugins have the same base class."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, ClassVar

from medvcd_sdk.evaluation.datasets.tables import Row, Table


@dataclass(frozen=True)
class Entry:
    """One question of a file. A role left at None is taken from the row's usual column for it."""

    row: Row
    id: Any = None
    image: Any = None
    """A path under the images' folder, an image file's bytes, or a list of them."""
    question: Any = None
    answer: Any = None
    options: Any = None
    kind: str | None = None
    """yes_no, choice, closed, open or report."""
    category: str | None = None
    reply: str | None = None
    """If the file holds a model's answers too."""
    tags: Mapping[str, str] = field(default_factory=dict)
    """Kept with each answer, for metrics."""


class DatasetFormat:
    """A published layout: how to know its files, and what their rows mean.

    It reads answer files in that layout too. As it stands, this class reads a user's own table.
    """

    name: ClassVar[str] = ""
    columns: ClassVar[frozenset[str]] = frozenset()
    """A file with all of these is in this format."""
    default_rows: ClassVar[Mapping[str, str]] = {}
    """The `--where` that results are published on."""
    breakdowns: ClassVar[tuple[str, ...]] = ()
    """Columns or tags that its scores are given by."""
    sampled: ClassVar[bool] = False
    """Studies draw their own items, so unanswered ones don't count."""

    def matches(self, table: Table) -> bool:
        """Whether the file is in this format."""
        return bool(self.columns) and table.columns.issuperset(self.columns)

    def read(self, table: Table) -> Iterable[Entry]:
        """The file's questions, in order."""
        return map(Entry, table.rows)

    @staticmethod
    def references(gold: str) -> list[str]:
        """The answers that an open question's published reference accepts."""
        return [gold]
