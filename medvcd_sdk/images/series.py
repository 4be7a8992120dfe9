"""A series: slices that belong together, described from their headers and not yet decoded."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import TypeAlias

from medvcd_sdk.images.display import Frame
from medvcd_sdk.images.limits import checked_size
from medvcd_sdk.images.planes import Plane, Reorientation

Decode: TypeAlias = Callable[[Sequence[int], bool | None], list[Frame]]
"""Takes slices' indices in viewing order, and whether to draw overlays."""


@dataclass(frozen=True, repr=False, eq=False)
class Series:
    """One entry of `list_series`. Printing it gives a line without patient data."""

    kind: str  # the modality, or "NIfTI"
    count: int
    plane: Plane | None  # None for frames in time, or images without a position
    stored: tuple[int, int, float]  # width, height, and a pixel's height over its width
    decode: Decode
    turn: Reorientation = field(default_factory=Reorientation)
    labels: tuple[str, ...] = ()  # what sets it apart, in our own words
    description: str = ""  # free text or a file's name, which may name the patient
    number: int = 1
    missing: int = 0  # about how many slices are lost from between the others

    @property
    def size(self) -> tuple[int, int]:
        """The (width, height) of each of its images."""
        return self.turn.size(checked_size(*self.stored))

    def __repr__(self) -> str:
        matrix = f"{self.stored[0]} x {self.stored[1]}"
        lost = (f"about {self.missing:,} missing",) * (self.missing > 0)
        parts = self.kind, counted(self.count, self.plane), *lost, matrix, *self.labels
        return f"{self.number}: {', '.join(parts)}"


def counted(count: int, plane: Plane | None) -> str:
    """Such as "120 axial slices" or "1 frame"."""
    return f"{count:,} {f'{plane} slice' if plane else 'frame'}{'s' * (count != 1)}"
