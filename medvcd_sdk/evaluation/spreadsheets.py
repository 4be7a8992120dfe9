"""CSV files in which users' text stays text."""

import csv
import re
from collections.abc import Iterable, Sequence
from typing import TextIO

EXCEL_MARK = "\ufeff"  # Excel needs it to read replies as UTF-8.
# A spreadsheet that splits at ";" or tabs ignores our quotes, so a cell may start at any of these.
_FORMULA_START = re.compile(r"""(?:^|(?<=[;\t\r\n]))(?=(?:[^\S\t\r\n]|")*[=+\-@])""")


def write_sheet(file: TextIO, header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Write a row at a time. A short one is filled with blanks."""
    writer = csv.writer(file)
    writer.writerow(map(inert, header))
    writer.writerows([*map(inert, row), *[""] * (len(header) - len(row))] for row in rows)


def inert(cell: object) -> object:
    """The cell, with a `'` before any text that a spreadsheet would run as a formula."""
    return _FORMULA_START.sub("'", cell) if isinstance(cell, str) else cell
