"""What a metric is. The built-in ones and those of plugins have the same two base classes."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Literal

from medvcd_sdk.evaluation.items import Record
from medvcd_sdk.evaluation.metrics.closed import Mark
from medvcd_sdk.evaluation.metrics.pairs import Part, Track
from medvcd_sdk.evaluation.metrics.statistics import Statistic

Section = Literal["closed", "open"]


@dataclass(frozen=True)
class Figure:
    """One number that a metric gives, and how to show it."""

    label: str
    better: Literal["higher", "lower"] | None = "higher"
    """None if neither, as for a length."""
    percent: bool = True
    """It runs from 0 to 1, and is shown times 100."""
    section: Section = "open"
    """This and `table` are filled in from its metric."""
    table: str = ""


class Metric(ABC):
    """Figures that are computed together. Subclass `ClosedMetric` or `OpenMetric`."""

    name: ClassVar[str]
    """As `--metrics` takes it."""
    figures: ClassVar[Mapping[str, Figure]]
    """By name in the JSON."""
    section: ClassVar[Section]
    title: ClassVar[str] = ""
    """Of its table in a report."""
    automatic: ClassVar[bool] = False
    """It runs without being named."""
    benchmark: ClassVar[str | None] = None
    """It scores only this format's items, automatically."""
    headline: ClassVar[str | None] = None
    """The figure that its benchmark is judged by."""

    def __init__(self, settings: Any, track: Track) -> None:
        """`settings` is the caller's `Metrics`."""
        self.settings = settings
        self.track = track
        self.notes: list[str] = []  # Whatever a reader of its figures must know.

    @abstractmethod
    def is_for(self, record: Record) -> bool:
        """Whether it scores this answer."""

    def is_requested(self) -> bool:
        """Whether the user asked for it, and so must be told if it gives nothing."""
        return self.name in self.settings.extras


class ClosedMetric(Metric):
    """A metric of answers that are marked right or wrong."""

    section = "closed"

    def is_for(self, record: Record) -> bool:
        """Closed questions: those of its benchmark, if it has one."""
        return record.is_closed and self.benchmark in (None, record.benchmark)

    @abstractmethod
    def statistics(self, marks: Sequence[Mark]) -> Mapping[str, Statistic]:
        """Each figure over these answers of one method, as `statistics.ratio` builds it."""


class OpenMetric(Metric):
    """A metric of free text. Each answer is measured once, and the figures are pooled ratios."""

    section = "open"
    error_rate: ClassVar[str | None] = None
    """The figure that is 0 for a right answer, if any."""

    def is_for(self, record: Record) -> bool:
        """Open questions and reports: those of its benchmark, if it has one."""
        return not record.is_closed and self.benchmark in (None, record.benchmark)

    @abstractmethod
    def measure(self, records: Sequence[Record]) -> Mapping[str, Sequence[Part]]:
        """For each figure, every answer's (numerator, denominator). (0, 0) leaves it out.

        Each `reply` comes without its thoughts, and is blank if the item failed.
        Raise `MissingMetricError` if a package or a file is lacking.
        """
