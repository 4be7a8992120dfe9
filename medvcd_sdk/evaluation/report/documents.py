"""What the page, the Markdown and the LaTeX all say, and the Markdown itself."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from medvcd_sdk.evaluation.report.comparison import DatasetComparison
from medvcd_sdk.evaluation.report.labels import one_line
from medvcd_sdk.evaluation.report.tables import DIFFERENCE, LEGEND, Cell, ScoreGrid, terms_in


@dataclass(frozen=True)
class Chapter:
    """A study in words and tables. `slug` names its files, labels and links."""

    study: DatasetComparison
    slug: str
    sentences: list[str]
    cautions: list[str]
    tables: list[ScoreGrid]


def markdown(headline: str, chapters: Sequence[Chapter], notes: Sequence[str]) -> str:
    """report.md. Names are users' text, so everything is escaped."""
    blocks = ["# Results", f"**{_escape(headline)}**", *map(_escape, notes)]
    for chapter in chapters:
        blocks += [f"## {_escape(chapter.study.caption)}", *map(_escape, chapter.sentences)]
        blocks += [f"{chapter.study.size}. {_escape(chapter.study.units)}."]
        blocks += [f"**Caution.** {_escape(caution)}" for caution in chapter.cautions]
        for table in chapter.tables:
            lines = (f"| {' | '.join(row)} |" for row in _rows(table))
            blocks += [f"### {_escape(table.title)}", "\n".join(lines)]
    terms = terms_in(table for chapter in chapters for table in chapter.tables)
    return "\n\n".join([*blocks, "## How to read this", *map(_escape, [LEGEND, *terms])]) + "\n"


def _rows(table: ScoreGrid) -> Iterator[list[str]]:
    yield [_escape(name) for name in table.header]
    yield ["---"] * table.names + ["---:"] * (len(table.header) - table.names)
    for row in table.rows:
        yield [_cell(cell) for cell in row]
        if any(cell.change for cell in row):
            names = [""] * (table.names - 1) + [DIFFERENCE]
            yield names + [cell.change for cell in row[table.names :]]


def _cell(cell: Cell) -> str:
    text = f"**{_escape(cell.text)}**" if cell.is_best else _escape(cell.text)
    return f"{text} {cell.interval}".strip()


def _escape(text: str) -> str:
    # Brackets are left alone unless they could open a link, to keep intervals readable.
    return re.sub(r"[\\`*_|<>&#~$]|(?<=\])[(\[:]|(?<=!)\[", r"\\\g<0>", one_line(text))
