"""Writing a report's files."""

import re
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path

from medvcd_sdk.errors import InputError
from medvcd_sdk.evaluation.report import sheets
from medvcd_sdk.evaluation.report.answers import marked_answers
from medvcd_sdk.evaluation.report.comparison import compare
from medvcd_sdk.evaluation.report.documents import Chapter, markdown
from medvcd_sdk.evaluation.report.labels import slugs
from medvcd_sdk.evaluation.report.latex import latex
from medvcd_sdk.evaluation.report.page import page
from medvcd_sdk.evaluation.report.pictures import FOLDER, Thumbnails, find_pictures
from medvcd_sdk.evaluation.report.plots import plots
from medvcd_sdk.evaluation.report.tables import cautions, tables
from medvcd_sdk.evaluation.report.verdicts import decide
from medvcd_sdk.evaluation.scores import Scores
from medvcd_sdk.files import make_private_folder, replace_file

_STAMP = ".medvcd-report"  # Makes _BASIC ours to replace, and lists the other files that are.
_BASIC = ("report.html", "report.md", "report.tex", "report.csv", "changed.csv")
_LISTED = re.compile(rf"(items|breakdowns)\.csv|(plots|{FOLDER})/[a-z0-9][a-z0-9.-]*")


def write_report(
    scores: Scores,
    folder: str | Path,
    *,
    images: str | Path | None = None,
    show_images: bool = True,
    latex_rows: Sequence[str] = (),
    latex_columns: Sequence[str] = (),
) -> list[Path]:
    """Write the page, tables and plots into `folder`, and return their paths, the page's first.

    `images` is the images' folder, if it has moved or no run records it. `latex_rows` names the
    methods or models, and `latex_columns` the metrics, that report.tex holds, in that order.
    """
    folder = Path(folder).expanduser()
    check_folder(folder)
    studies = compare(scores)
    verdicts, notes = decide(scores, studies), scores.remarks
    chapters = [
        Chapter(it, slug, verdicts.sentences[it], list(cautions(it)), tables(it, verdicts.words))
        for it, slug in zip(studies, slugs(study.title for study in studies), strict=True)
    ]
    paper = latex(chapters, verdicts, notes, latex_rows, latex_columns)  # It checks the names.
    moved = None if images is None else Path(images).expanduser()
    pictures = find_pictures(scores, moved) if show_images else Thumbnails()
    answers = {study: list(marked_answers(scores, study)) for study in studies}
    drawn = {chapter.study: plots(chapter.study, chapter.slug) for chapter in chapters}
    texts = {
        "report.html": page(verdicts.headline, chapters, notes, drawn, answers, pictures),
        "report.md": markdown(verdicts.headline, chapters, notes),
        "report.tex": paper,
        "report.csv": sheets.figures(studies),
        "changed.csv": sheets.changes(studies),
        "items.csv": sheets.items([answer for each in answers.values() for answer in each]),
    }
    if any(study.breakdowns for study in studies):
        texts["breakdowns.csv"] = sheets.breakdowns(studies)
    files = {name: text.encode(errors="replace") for name, text in texts.items()}
    for plot in (plot for each in drawn.values() for plot in each):
        files |= {f"plots/{plot.name}.{ending}": content for ending, content in plot.files.items()}
    try:
        _replace(folder, pictures.files | files)
    except OSError as error:
        raise InputError(
            f"Cannot write to {folder}: {error.strerror}. Choose another --out."
        ) from None
    return [folder / name for name in files]


def check_folder(folder: Path, names: Collection[str] = (*_BASIC, "items.csv")) -> None:
    """Refuse a folder in which a report would replace a file that no report wrote."""
    try:
        ours = _ours(folder)
        taken = [name for name in names if name not in ours and (folder / name).exists()]
    except OSError as error:
        raise InputError(f"Cannot open {folder}: {error.strerror}. Choose another --out.") from None
    if taken:
        raise InputError(f"{folder} has a {taken[0]} of its own. Choose another --out.")


def _ours(folder: Path) -> set[str]:
    if not (folder / _STAMP).exists():
        return set()
    listed = (folder / _STAMP).read_text("utf-8", errors="replace").split()
    return {*_BASIC, *filter(_LISTED.fullmatch, listed)}


def _replace(folder: Path, files: Mapping[str, bytes]) -> None:
    check_folder(folder, files)
    stale = _ours(folder) - files.keys()
    for place in sorted({folder, *((folder / name).parent for name in files)}):
        make_private_folder(place)
    replace_file(folder / _STAMP, "\n".join([*files, *stale]).encode())
    for name, content in files.items():
        replace_file(folder / name, content)
    for name in stale:  # An earlier report's images must not outlive --no-images.
        (folder / name).unlink(missing_ok=True)
    replace_file(folder / _STAMP, "\n".join(files).encode())
