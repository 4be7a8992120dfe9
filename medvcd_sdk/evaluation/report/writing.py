"""Writing a report's files."""

from pathlib import Path

from medvcd_sdk.errors import InputError
from medvcd_sdk.evaluation.report import documents, sheets
from medvcd_sdk.evaluation.report.comparison import compare
from medvcd_sdk.evaluation.report.page import page
from medvcd_sdk.evaluation.report.tables import cautions, tables
from medvcd_sdk.evaluation.scoring import Scores

FILES = ("report.html", "report.md", "report.tex", "report.csv", "changed.csv")
_STAMP = ".medvcd-report"  # Marks a folder whose files of those names are ours to replace.


def write_report(scores: Scores, folder: str | Path) -> list[Path]:
    folder = Path(folder).expanduser()
    check_folder(folder)
    arms = compare(scores)
    studies = [
        documents.Study(key, list(cautions(each)), tables(each)) for key, each in arms.items()
    ]
    every_arm = [arm for each in arms.values() for arm in each]
    notes = scores.remarks
    texts = (
        page(studies, notes, arms),
        documents.markdown(studies, notes),
        documents.latex(studies, notes),
        sheets.figures(every_arm),
        "\ufeff" + sheets.changes(every_arm),  # Excel needs the mark to read replies as UTF-8.
    )
    try:
        folder.mkdir(parents=True, exist_ok=True)
        (folder / _STAMP).touch()
        for name, text in zip(FILES, texts, strict=True):
            (folder / name).write_text(text, encoding="utf-8", errors="replace", newline="")
    except OSError as error:
        raise InputError(
            f"Cannot write to {folder}: {error.strerror}. Choose another --out."
        ) from None
    return [folder / name for name in FILES]


def check_folder(folder: Path) -> None:
    taken = [name for name in FILES if (folder / name).exists()]
    if taken and not (folder / _STAMP).exists():
        raise InputError(f"{folder} has a {taken[0]} of its own. Choose another --out.")
