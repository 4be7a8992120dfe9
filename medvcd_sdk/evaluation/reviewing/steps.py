"""`verify_table`: from a table of images and reports to claims.csv and review.html."""

import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from medvcd_sdk.checking.verifier import Verifier
from medvcd_sdk.claims import Verification
from medvcd_sdk.engine.refusals import check_count
from medvcd_sdk.evaluation.reviewing.checking import CheckedRow, Checking
from medvcd_sdk.evaluation.reviewing.folder import PAGE, SHEET, ReviewFolder
from medvcd_sdk.evaluation.reviewing.page import write_page
from medvcd_sdk.evaluation.reviewing.pairs import ImageOptions, Pairs, read_pairs
from medvcd_sdk.evaluation.reviewing.sheet import write_claims
from medvcd_sdk.files import replacing
from medvcd_sdk.vlm.model import VLM

Place = str | os.PathLike[str]
Progress = Callable[[int, int], None]


@dataclass(frozen=True)
class Reviewed:
    """What `verify_table` made."""

    page: Path
    sheet: Path
    reports: int
    unjudged: int
    """How many were checked, but not by a calibration."""
    failures: Sequence[str] = field(repr=False)
    """For each row that could not be checked, its place and the cause."""
    retryable: int
    """How many of those failed for a file that is missing or unreadable, or for memory."""


def verify_table(
    verifier: Verifier | VLM,
    data: Place,
    *,
    out: Place,
    images: Place | None = None,
    columns: Mapping[str, str] | None = None,
    where: Mapping[str, str] | None = None,
    window: str | None = None,
    frame: int | None = None,
    overlays: bool | None = None,
    series: int | str | None = None,
    slices: int | None = None,
    calibrated_for: str = "auto",
    allow_blank: bool = False,
    batch_size: int = 8,
    on_progress: Progress = lambda done, total: None,
) -> Reviewed:
    """Check each report of a table or a run, and write claims.csv and review.html into `out`.

    A second call checks only the rows that are new, have changed or had failed. docs/review.md has
    the rest.
    """
    root = None if images is None else Path(images).expanduser()
    showing = ImageOptions(window, frame, overlays, series, slices)
    source = read_pairs(Path(data).expanduser(), root, columns or {}, where or {}, showing)
    own = verifier.verifier if isinstance(verifier, VLM) else verifier
    folder = ReviewFolder(Path(out).expanduser())
    return review(
        Checking(own, folder, calibrated_for, allow_blank, batch_size), source, on_progress
    )


def review(checking: Checking, source: Pairs, on_progress: Progress) -> Reviewed:
    """`verify_table`, for rows that have been read."""
    folder = checking.folder
    check_count("batch_size", checking.batch_size)
    checking.verifier.verify_batch([], calibrated_for=checking.calibrated_for)  # Only to refuse.
    folder.check(source.pairs)
    with folder.writing():
        found = checking.rows(source.pairs, on_progress)
        rows = sorted(found, key=_urgency)

        def worklist() -> Iterator[tuple[CheckedRow, Verification]]:
            return ((row, checking.verification(row)) for row in rows)

        with replacing(folder.path / SHEET) as file:
            write_claims(file, worklist())
        with replacing(folder.path / PAGE) as file:
            write_page(file, checking, source, rows, worklist())
        checked = [row for row in rows if not row.error]
        pictures = {name for row in rows for name in row.pictures}
        folder.close([row.pair for row in checked], {row.key for row in checked}, pictures)
    return Reviewed(
        folder.path / PAGE,
        folder.path / SHEET,
        len(rows),
        sum(not row.is_judged for row in checked),
        [f"{row.pair.where}: {row.error}" for row in found if row.error],
        sum(row.may_pass for row in rows),
    )


def _urgency(row: CheckedRow) -> tuple[bool, bool, float]:
    """Rows without probabilities cannot be ranked among those that have them, and so follow."""
    return bool(row.error), not row.is_judged, -row.expected_errors
