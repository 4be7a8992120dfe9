"""Which answers a release gives differently from the one before, under the same settings.

Each answer records its edition. A release that changes answers raises `EDITION`, and adds to
`CHANGES` what it changed. It imports no torch.
"""

from collections.abc import Callable, Iterable
from enum import IntEnum
from typing import NamedTuple

EDITION = 3


class Pixels(IntEnum):
    """How much of a picture is the reader's own work, from least to most."""

    EIGHT_BIT = 0  # PNG, JPEG, BMP or WebP.
    OTHER_RASTER = 1
    MEDICAL = 2  # DICOM or NIfTI.


class AnswerTraits(NamedTuple):
    """What is known of an answer that decides which changes touch it."""

    edition: int
    family: str
    closed: bool
    pixels: Pixels
    thinks: bool

    @property
    def method(self) -> str:
        """The method's name, with or without retrieval."""
        return self.family.partition("+")[0]


class EditionChange(NamedTuple):
    """One way in which answers differ from `edition` on."""

    edition: int
    before: str
    """What earlier releases did. It follows "an earlier release"."""
    touches: Callable[[AnswerTraits], bool]
    slight: bool = False
    """Whether it only refines an approximation, so that a run may go on across it."""


CHANGES = (
    EditionChange(2, "asked and weighed closed questions in another way", lambda case: case.closed),
    EditionChange(
        2,
        "may have shown DICOM, TIFF and 16-bit images with other pixels",
        lambda case: case.pixels > Pixels.EIGHT_BIT,
    ),
    EditionChange(
        2,
        "renewed Med-VCD's sinks and selections at other steps, which can turn a near-tie",
        lambda case: case.method in ("medvcd", "medvcd-paper"),
        slight=True,
    ),
    EditionChange(
        3,
        "may have shown TIFF, DICOM and NIfTI images in another orientation or window",
        lambda case: case.pixels > Pixels.EIGHT_BIT,
    ),
    EditionChange(
        3,
        "read and withheld medvcd-grounded's claims by other rules",
        lambda case: case.method == "medvcd-grounded",
    ),
    EditionChange(3, "took a thinking model's thought for its reply", lambda case: case.thinks),
)


def changes_between(cases: Iterable[AnswerTraits]) -> list[EditionChange]:
    """The changes that have some of these answers on each side."""
    cases = set(cases)
    return [
        change
        for change in CHANGES
        if len({case.edition < change.edition for case in cases if change.touches(case)}) == 2
    ]
