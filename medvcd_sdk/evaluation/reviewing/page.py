"""review.html: the worklist as one page that asks no network for anything."""

from collections.abc import Iterable, Sequence
from typing import Any, BinaryIO

from medvcd_sdk.claims import Kind, Stance, Verification
from medvcd_sdk.claims.verification import MOST_CHARACTERS
from medvcd_sdk.evaluation.reviewing.checking import CheckedRow, Checking
from medvcd_sdk.evaluation.reviewing.folder import IMAGES
from medvcd_sdk.evaluation.reviewing.labels import Labels, image_cell
from medvcd_sdk.evaluation.reviewing.pairs import Pairs
from medvcd_sdk.evaluation.spreadsheets import inert
from medvcd_sdk.pages.marking import mark
from medvcd_sdk.pages.templates import data_url, templates

MOST_EMBEDDED_BYTES = 20 * 2**20  # More stay in their folder, and load as they are shown.


def write_page(
    file: BinaryIO,
    checking: Checking,
    source: Pairs,
    rows: Sequence[CheckedRow],
    worklist: Iterable[tuple[CheckedRow, Verification]],
) -> None:
    """Write a report at a time. Each is text to the browser, until the script shows it."""
    folder, checker = checking.folder.path / IMAGES, checking.verifier.checker
    size = sum((folder / name).stat().st_size for row in rows for name in row.pictures)
    labels = Labels(checking.verifier.synonyms)
    for finding in checker.calibration.findings if checker else ():
        labels.has_column(finding)  # Or a table of marks would say that it is never there.

    def address(name: str) -> str:
        if size > MOST_EMBEDDED_BYTES:
            return f"{IMAGES}/{name}"
        return data_url((folder / name).read_bytes(), "image/jpeg")

    is_calibrated = checker is not None and checking.calibrated_for == "auto"
    template = templates(__package__).get_template("page.html")
    pieces = template.generate(
        source=source,
        rows=rows,
        reports=(_report(row, found, is_calibrated) for row, found in worklist),
        calibration=checker.calibration if checker and is_calibrated else None,
        labels=labels,
        address=address,
    )
    file.writelines(each.encode(errors="replace") for each in pieces)


def _report(row: CheckedRow, found: Verification, is_calibrated: bool) -> dict[str, Any]:
    pair, text = row.pair, row.pair.text[:MOST_CHARACTERS]
    marked = mark(text, found.claims)
    findings = {
        each.finding
        for each in found.claims
        if each.doubtful or (each.kind is Kind.FINDING and each.stance is not Stance.DENIED)
    }
    state = "doubted" if marked.doubtful or found.omitted else ""
    state = "failed" if row.error else "unjudged" if is_calibrated and not row.is_judged else state
    data = {
        "data-state": state,
        "data-findings": "|".join(sorted(findings | found.omitted.keys())),
        "data-misses": round(found.expected_misses, 4),
        "data-digest": row.image_digest,
        "data-image": image_cell(pair.image),
        "data-patient": inert(pair.patient),
        "data-words": " ".join(f"{pair.id} {pair.image} {text}".lower().split()),
    }
    return {"row": row, "found": found, "marked": marked, "state": state, "data": data}
