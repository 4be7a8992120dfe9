"""report.tex: tables for a paper, which pdfLaTeX compiles whatever the methods are called."""

import re
import unicodedata
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import groupby

from medvcd_sdk.errors import OptionError
from medvcd_sdk.evaluation.report.comparison import DatasetComparison, PooledArm
from medvcd_sdk.evaluation.report.documents import Chapter
from medvcd_sdk.evaluation.report.labels import one_line, slugs
from medvcd_sdk.evaluation.report.tables import (
    DIFFERENCE,
    LEGEND,
    Cell,
    ScoreGrid,
    change_cell,
    score_cells,
    table,
    tables,
)
from medvcd_sdk.evaluation.report.verdicts import Verdicts

_CHANGE = "_vs_plain"
_MOST_ROWS = 32  # A float cannot break across pages.
_MOST_FLOATS = 16  # LaTeX holds only so many that wait for a page.
_PREAMBLE = (
    r"% Needs \usepackage{booktabs,graphicx}.",
    r"% To hide the intervals, put \newcommand{\medvcdinterval}[1]{} before the \input.",
    r"\providecommand{\medvcdinterval}[1]{ {\scriptsize #1}}",
    r"% A character that only XeLaTeX and LuaLaTeX can set, and what pdfLaTeX shows for it.",
    r"\providecommand{\medvcdchar}[2]{\ifdefined\Umathcode#1\else{[U+#2]}\fi}",
)
_SIGNS = (
    {mark: "\\" + mark for mark in "&%$#_{}"}
    # Braced so that a row's first character is never read as an argument of the line break.
    | {mark: "{" + mark + "}" for mark in "[]*`"}
    | {mark: f"${mark}$" for mark in "<>|"}
    | {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}"}
    | {"↓": r"$\downarrow$", "±": r"$\pm$", "×": r"$\times$", "≤": r"$\le$", "≥": r"$\ge$"}
    | {"−": "$-$", "–": "--", "—": "---", "’": "'", "ß": r"\ss{}", "ø": r"\o{}", "ł": r"\l{}"}
    | {
        letter: "$\\" + unicodedata.name(letter).split()[-1].lower().replace("lamd", "lambd") + "$"
        for letter in "αβγδεζηθικλμνξπρστυφχψω"
    }
)
_ACCENTS = dict(zip("\u0300\u0301\u0302\u0303\u0308\u030a\u030c\u0327", "`'^~\"rvc", strict=True))


def latex(
    chapters: Sequence[Chapter],
    verdicts: Verdicts,
    notes: Sequence[str],
    rows: Sequence[str] = (),
    columns: Sequence[str] = (),
) -> str:
    """A fragment to \\input. With `columns`, each study has one table, of those metrics."""
    _check([chapter.study for chapter in chapters], rows, columns)
    lines = [*_PREAMBLE, *(_comment(note) for note in (verdicts.headline, LEGEND, *notes))]
    floats = 0
    for chapter in chapters:
        study, found = chapter.study, chapter.tables
        if rows:
            chosen = (arm for row in rows for arm in study.arms if row in _names(arm))
            study = replace(study, arms=list(dict.fromkeys(chosen)))
            found = tables(study, verdicts.words)
        if columns:
            found = [
                table(study, "Scores", {arm: _chosen(study, arm, columns) for arm in study.arms})
            ]
        lines += ["", *map(_comment, [*chapter.sentences, *chapter.cautions])]
        parts = [
            replace(each, rows=each.rows[start : start + _MOST_ROWS])
            for each in found
            for start in range(0, len(each.rows), _MOST_ROWS)
        ]
        for part, slug in zip(parts, slugs(part.title for part in parts), strict=True):
            lines += _float(study, part, f"tab:{chapter.slug}:{slug}")
            floats += 1
            lines += [r"\clearpage"] * (floats % _MOST_FLOATS == 0)
    return "\n".join(lines) + "\n"


def _check(
    studies: Sequence[DatasetComparison], rows: Sequence[str], columns: Sequence[str]
) -> None:
    names = dict.fromkeys(n for study in studies for arm in study.arms for n in _names(arm) if n)
    metrics = dict.fromkeys(metric for study in studies for metric in study.abouts)
    for row in rows:
        if row not in names:
            raise OptionError(f"No LaTeX row is called {row!r}. Choose from {'; '.join(names)}.")
    for column in columns:
        if column != "n" and column.removesuffix(_CHANGE) not in metrics:
            raise OptionError(
                f"No LaTeX column is called {column!r}. Choose from n, {', '.join(metrics)}. "
                f"Add {_CHANGE} to a metric for its difference."
            )


def _names(arm: PooledArm) -> tuple[str, ...]:
    return arm.first.method, arm.first.family, arm.first.model


def _chosen(study: DatasetComparison, arm: PooledArm, columns: Sequence[str]) -> dict[str, Cell]:
    cells: dict[str, Cell] = {}
    for column in columns:
        if column == "n":
            cells["n"] = Cell(str(len(arm.records)))
        elif column in study.abouts:
            cells |= score_cells(study, arm, [column])
        elif (metric := column.removesuffix(_CHANGE)) in study.abouts:
            cells[f"{study.heading(metric)} {DIFFERENCE}"] = change_cell(study, arm, metric)
    return cells


def _float(study: DatasetComparison, part: ScoreGrid, label: str) -> Iterator[str]:
    cells = [cell for row in part.rows for cell in row]
    caption = f"{study.caption}: {part.title}."
    caption += " Brackets are 95% intervals." * any(cell.interval for cell in cells)
    scope = " for each model" * (len(study.contests) > 1)
    caption += f" The best value{scope} is in bold." * any(cell.is_best for cell in cells)
    yield from ("", r"\begin{table}[!htbp]", r"\centering")
    yield from (rf"\caption{{{_escape(caption)}}}", rf"\label{{{label}}}", r"\smallskip")
    yield r"\resizebox{\ifdim\width>\linewidth\linewidth\else\width\fi}{!}{%"
    yield rf"\begin{{tabular}}{{{'l' * part.names}{'r' * (len(part.header) - part.names)}}}"
    yield from (r"\toprule", " & ".join(map(_escape, part.header)) + r" \\")
    for _, rows in groupby(part.rows, lambda row: row[0].text if scope else ""):
        yield r"\midrule"
        for row in rows:
            names = [_escape(cell.text) for cell in row[: part.names]]
            yield " & ".join([*names, *map(_figure, row[part.names :])]) + r" \\"
    yield from (r"\bottomrule", r"\end{tabular}}", r"\end{table}")


def _figure(cell: Cell) -> str:
    text, interval = (
        _escape(re.sub(r"(?<![\w)])-(?=\d)", "−", each)) for each in (cell.text, cell.interval)
    )
    text = rf"\textbf{{{text}}}" if cell.is_best else text
    return rf"{text}\medvcdinterval{{{interval}}}" if interval else text


def _comment(text: str) -> str:
    return f"% {one_line(text)}"


def _escape(text: str) -> str:
    return "".join(map(_character, unicodedata.normalize("NFC", one_line(text))))


def _character(mark: str) -> str:
    if mark.isascii() or mark in _SIGNS:
        return _SIGNS.get(mark, mark)
    base, *accents = list(unicodedata.normalize("NFD", mark))
    if base.isascii() and base.isalpha() and len(accents) == 1 and accents[0] in _ACCENTS:
        return f"\\{_ACCENTS[accents[0]]}{{{base}}}"
    return rf"\medvcdchar{{{mark}}}{{{ord(mark):04X}}}"
