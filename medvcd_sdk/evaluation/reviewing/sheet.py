"""claims.csv: a row for each claim and each finding that is left out, in the worklist's order."""

import io
from collections.abc import Iterable, Iterator
from typing import BinaryIO

from medvcd_sdk.claims import Verification
from medvcd_sdk.evaluation.reviewing.checking import CheckedRow
from medvcd_sdk.evaluation.spreadsheets import EXCEL_MARK, write_sheet

_REPORT = ("rank", "id", "image", "expected_errors", "expected_misses", "error")
_CLAIM = ("finding", "verdict", "probability", "support", "stance", "kind", "side", "size")
_WORDS = ("text", "start", "end")


def write_claims(file: BinaryIO, worklist: Iterable[tuple[CheckedRow, Verification]]) -> None:
    """A report with nothing to list has one row, so that none is missing."""
    rows = (
        (rank, row.pair.id, row.pair.image, *expected, row.error, *cells)
        for rank, (row, found) in enumerate(worklist, 1)
        for expected in [
            (None, None) if row.error else (found.expected_errors, found.expected_misses)
        ]
        for cells in list(_cells(found)) or [()]
    )
    text = io.TextIOWrapper(file, "utf-8", errors="replace", newline="")
    text.write(EXCEL_MARK)
    write_sheet(text, (*_REPORT, *_CLAIM, *_WORDS), rows)
    text.detach()


def _cells(found: Verification) -> Iterator[tuple[object, ...]]:
    for it in found.claims:
        scores = (found.findings or {}).get(it.finding), it.support if it.is_scored else None
        about = it.stance, it.kind, it.side, it.size
        yield it.finding, it.verdict, *scores, *about, it.text, *it.span
    for finding, probability in found.omitted.items():
        yield finding, "left out", probability
