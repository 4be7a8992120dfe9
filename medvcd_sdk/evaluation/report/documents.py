"""Markdown and LaTeX. Model, method and dataset names are users' text, so every cell is escaped."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from medvcd_sdk.evaluation.report.tables import LEGEND, Table

_LATEX = str.maketrans(
    {mark: "\\" + mark for mark in "&%$#_{}"}
    # Braced so that a row's first character is never read as an argument of the line break.
    | {mark: "{" + mark + "}" for mark in "[]*"}
    | {
        "\\": r"\textbackslash{}",
        "~": r"\textasciitilde{}",
        "^": r"\textasciicircum{}",
        "<": r"\textless{}",
        ">": r"\textgreater{}",
        "|": r"\textbar{}",
    }
)


@dataclass(frozen=True)
class Study:
    title: str
    cautions: list[str]
    tables: list[Table]


def one_line(text: str) -> str:
    return " ".join("".join(mark if mark.isprintable() else " " for mark in text).split())


def markdown(studies: Sequence[Study], notes: Sequence[str]) -> str:
    blocks = ["# Results", _markdown(LEGEND), *map(_markdown, notes)]
    for study in studies:
        blocks += [f"## {_markdown(study.title)}"]
        blocks += [f"**Caution.** {_markdown(caution)}" for caution in study.cautions]
        for table in study.tables:
            rows = [table.header, ["---"] * len(table.header), *table.rows]
            lines = (f"| {' | '.join(map(_markdown, row))} |" for row in rows)
            blocks += [f"### {table.title}", "\n".join(lines)]
    return "\n\n".join(blocks) + "\n"


def latex(studies: Sequence[Study], notes: Sequence[str]) -> str:
    """A fragment to \\input."""
    lines = [r"% Needs \usepackage{booktabs,graphicx}."]
    lines += [f"% {one_line(note)}" for note in (LEGEND, *notes)]
    for study in studies:
        for position, table in enumerate(study.tables):
            cautions = study.cautions if position == 0 else []
            lines += _latex_table(table, " ".join([f"{study.title}: {table.title}.", *cautions]))
    return "\n".join(lines) + "\n"


def _markdown(text: str) -> str:
    # Brackets are left alone unless they could open a link, to keep intervals readable.
    return re.sub(r"[\\`*_|<>&#~$]|(?<=\])[(\[:]|(?<=!)\[", r"\\\g<0>", one_line(text))


def _latex_table(table: Table, caption: str) -> Iterator[str]:
    def row(cells: list[str]) -> str:
        return " & ".join(one_line(cell).translate(_LATEX) for cell in cells) + r" \\"

    names = table.header.index("n")
    yield from ("", r"\begin{table}[htp]", r"\centering")
    yield rf"\caption{{{one_line(caption).translate(_LATEX)}}}"
    yield r"\resizebox{\ifdim\width>\linewidth\linewidth\else\width\fi}{!}{%"
    yield rf"\begin{{tabular}}{{{'l' * names}{'r' * (len(table.header) - names)}}}"
    yield from (r"\toprule", row(table.header), r"\midrule", *map(row, table.rows))
    yield from (r"\bottomrule", r"\end{tabular}}", r"\end{table}")
