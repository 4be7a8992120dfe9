"""Rows from CSV, Excel, JSON or parquet files, however a spreadsheet or an editor saved them."""

import csv
import io
import json
import re
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import closing, suppress
from functools import cached_property, lru_cache
from itertools import chain, islice
from pathlib import Path
from typing import Any
from unicodedata import normalize
from warnings import catch_warnings
from zipfile import ZipFile

from ftfy import guess_bytes

from medvcd_sdk.errors import InputError
from medvcd_sdk.evaluation.datasets import hub

MAX_TEXT_BYTES = 1 << 30
_ROWS_ABOVE_HEADER = 50
_JSON = (".json", ".jsonl", ".ndjson")
_UNREAD = {
    suffix: name
    for name, suffixes in {
        "XML": ".xml",
        "a web page": ".html .htm",
        "YAML": ".yaml .yml",
        "a spreadsheet of an older or other kind": ".xls .xlsb .ods .numbers",
        "a pickle, which can run code when loaded": ".pkl .pickle",
        "an archive": ".zip .gz .tar",
    }.items()
    for suffix in suffixes.split()
}
_CODE_FENCE = ["```"]  # Ends a table that was copied from a chat or a README.
_GAP = re.compile(r"\s*")
_QUOTED = re.compile(r"""'[^']*'|"[^"]*\"""")
_PRINTED_LIST = re.compile(rf"\[(?:\s*(?:{_QUOTED.pattern}),?)+\s*\]")


class Row(dict[str, Any]):
    """Cells by column name, in snake case. `where` names the file and the line or row."""

    def __init__(self, cells: Iterable[tuple[str, Any]], where: str) -> None:
        super().__init__()
        self.where = where
        for name, value in cells:
            if self.setdefault(column_name(name), value) not in (value,):
                raise InputError(
                    f"{where}: two columns are named {column_name(name)!r}. Rename one."
                )

    def text(self, column: str) -> str:
        """The cell as trimmed text; blank if it is empty or the column is absent."""
        return cell_text(self.get(column))


class Table:
    """A data file, a folder or a Hub dataset, read when first needed.

    `expected` are column names to look for: they mark the header of a CSV file or a sheet.
    """

    def __init__(self, path: str | Path, expected: Collection[str]) -> None:
        self.path = Path(path).expanduser()
        self._expected = expected

    @property
    def rows(self) -> list[Row]:
        """Every row. Raises `InputError` if the file is not a table."""
        if isinstance(self._rows, InputError):
            raise self._rows
        return self._rows

    @cached_property
    def columns(self) -> frozenset[str]:
        """The names that any row has; none if the file is not a table."""
        return frozenset(() if isinstance(self._rows, InputError) else chain(*self._rows))

    @property
    def document(self) -> dict[str, Any]:
        """The contents of a JSON file that holds one object; empty for any other file."""
        with suppress(InputError):
            if self.path.suffix.lower() in _JSON and len(self._json) == 1:
                return self._json[0] if isinstance(self._json[0], dict) else {}
        return {}

    @cached_property
    def _json(self) -> list[Any]:
        return list(_json_values(read_text(self.path), self.path.name))

    @cached_property
    def _rows(self) -> list[Row] | InputError:
        try:
            return list(self._read())
        except InputError as error:
            return error  # A format may yet know the file in another way.

    def _read(self) -> Iterator[Row]:
        name, suffix = self.path.name, self.path.suffix.lower()
        if hub.is_dataset(self.path):
            return _arrow_rows(hub.read_rows(self.path), name)
        if suffix in _UNREAD:
            raise InputError(
                f"{name} is {_UNREAD[suffix]}. Save its table as CSV, .xlsx, JSON or parquet."
            )
        if suffix == ".parquet":
            return _arrow_rows(_parquet_rows(self.path), name)
        if suffix in (".xlsx", ".xlsm"):
            return iter(_workbook_rows(self.path, self._expected))
        if suffix in _JSON:
            return _json_rows(self._json, name)
        return iter(_csv_rows(read_text(self.path), name, self._expected))


def read_table(path: str | Path, columns: Collection[str]) -> Iterator[Row]:
    """The rows of a file. `columns` are names to expect: they mark a CSV file's header."""
    return iter(Table(path, columns).rows)


def read_text(path: Path) -> str:
    """The text of a file in UTF-8, UTF-16 or Windows-1252, which are what Excel saves."""
    try:
        if path.stat().st_size > MAX_TEXT_BYTES:
            raise InputError(f"{path.name} is over 1 GiB. Split it into several files.")
        text, _ = guess_bytes(path.read_bytes())
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from None
    except UnicodeError:
        raise InputError(f"{path.name} is cut short or damaged. Save it again as UTF-8.") from None
    if "\0" in text:
        raise InputError(f"{path.name} holds NUL bytes, so it is not text. Save it as UTF-8.")
    return text.removeprefix("\ufeff")


def cell_text(cell: Any) -> str:
    """A cell of any type as trimmed text."""
    if cell is None or cell != cell:  # pandas writes an empty cell as NaN, and 3 as 3.0.
        return ""
    whole = isinstance(cell, float) and cell.is_integer()
    return normalize("NFC", str(int(cell) if whole else cell)).replace("\xa0", " ").strip()


def cell_list(cell: Any) -> Any:
    """The list in a cell, as JSON or pandas writes it into a CSV file. Any other cell as it is."""
    if isinstance(cell, str) and cell.startswith("["):
        with suppress(ValueError, RecursionError):
            return json.loads(cell)
        if _PRINTED_LIST.fullmatch(cell):
            return [each[1:-1] for each in _QUOTED.findall(cell)]
    return cell


@lru_cache(maxsize=1 << 12)  # Every row asks for the same few.
def column_name(name: str) -> str:
    """A heading in snake case: "Model Answer" is model_answer."""
    return "_".join(name.lower().replace("-", " ").split())


def _parquet_rows(path: Path) -> Iterator[dict[str, Any]]:
    import pyarrow
    from pyarrow.parquet import ParquetFile

    try:
        with ParquetFile(path) as file:
            for batch in file.iter_batches(batch_size=64):
                yield from batch.to_pylist()
    except (OSError, pyarrow.ArrowException) as error:
        raise InputError(f"Cannot read {path} as parquet: {error}") from None


def _arrow_rows(rows: Iterable[dict[str, Any]], name: str) -> Iterator[Row]:
    """The Hub's files repeat an image's bytes for each of its questions. This keeps one copy."""
    seen: dict[bytes, bytes] = {}

    def shared(cell: Any) -> Any:
        if isinstance(cell, list):
            return [shared(each) for each in cell]
        if isinstance(cell, dict) and "bytes" in cell:
            cell = cell["bytes"] or cell.get("path")
        return seen.setdefault(cell, cell) if isinstance(cell, bytes) else cell

    for number, row in enumerate(rows, 1):
        yield Row(((key, shared(cell)) for key, cell in row.items()), f"{name}, row {number}")


def _json_rows(values: list[Any], name: str) -> Iterator[Row]:
    if len(values) == 1 and isinstance(values[0], list):
        values = values[0]
    elif len(values) == 1 and isinstance(values[0], dict) and _is_keyed(values[0]):
        raise InputError(f"{name} holds its rows under keys. Save them as one list of objects.")
    for number, value in enumerate(values, 1):
        if not isinstance(value, dict):
            raise InputError(f"{name}, row {number}: expected an object with named fields.")
        yield Row(value.items(), f"{name}, row {number}")


def _is_keyed(document: dict[str, Any]) -> bool:
    """Such keys are often patients' ids or file names, which must not be listed as columns."""
    return all(isinstance(value, dict | list) for value in document.values())


def _json_values(text: str, name: str) -> Iterator[Any]:
    """One document or many, since published `.json` files are often JSON Lines."""
    decoder, position = json.JSONDecoder(), 0
    while (gap := _GAP.match(text, position)) and gap.end() < len(text):
        try:
            value, position = decoder.raw_decode(text, gap.end())
        except json.JSONDecodeError as error:
            raise InputError(
                f"{name}, line {error.lineno}, column {error.colno}: not valid JSON ({error.msg})."
            ) from None
        except (RecursionError, ValueError):
            raise InputError(f"{name}: nested too deeply, or a number is too long.") from None
        yield value


def _csv_rows(text: str, name: str, columns: Collection[str]) -> list[Row]:
    top = list(islice(io.StringIO(text, newline=None), _ROWS_ABOVE_HEADER))
    headers = {mark: _header([line.split(mark) for line in top], columns) for mark in ",;\t|"}
    delimiter = max(headers, key=lambda mark: (headers[mark][0], -headers[mark][1]))
    known, above = headers[delimiter]
    if not known:
        raise _no_header(name)
    lines = islice(io.StringIO(text, newline=None), above, None)
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=True)
    placed = ((f"{name}, line {above + reader.line_num}", cells) for cells in reader)
    limit = csv.field_size_limit(MAX_TEXT_BYTES)  # A cell can hold an image.
    try:
        return list(_under_header(placed, f"Put quotes round any cell that holds {delimiter!r}."))
    except csv.Error as error:
        raise InputError(
            f"{name}, line {above + reader.line_num}: {error}. Look for an unmatched quote."
        ) from None
    finally:
        csv.field_size_limit(limit)


def _workbook_rows(path: Path, columns: Collection[str]) -> list[Row]:
    sheets = _read_sheets(path)
    headers = {title: _header(rows, columns) for title, rows in sheets.items()}
    most = max((known for known, _ in headers.values()), default=0)
    if not most:
        raise _no_header(path.name)
    title, *others = (title for title, (known, _) in headers.items() if known == most)
    if others:
        raise InputError(f"{path.name} has the table on {len(others) + 1} sheets. Keep one.")
    placed = ((f"{path.name}, row {at}", cells) for at, cells in enumerate(sheets[title], 1))
    return list(_under_header(islice(placed, headers[title][1], None), "Give each a heading."))


def _read_sheets(path: Path) -> dict[str, list[list[str]]]:
    """The text of each visible sheet. A formula gives the value that was saved with it."""
    from openpyxl import load_workbook

    sheets = {}
    try:
        with ZipFile(path) as archive:
            if sum(part.file_size for part in archive.infolist()) > MAX_TEXT_BYTES:
                raise InputError(f"{path.name} unpacks to over 1 GiB. Split it into several files.")
        # It warns of each feature that it would drop on saving, such as a list of allowed values.
        quiet = catch_warnings(action="ignore", category=UserWarning)
        with quiet, closing(load_workbook(path, read_only=True, data_only=True)) as book:
            for sheet in (each for each in book.worksheets if each.sheet_state == "visible"):
                sheet.reset_dimensions()  # Some programs state a wrong size, which would cut rows.
                sheets[sheet.title] = [list(map(_as_shown, row)) for row in sheet.rows]
    except InputError:
        raise
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror or 'not a workbook'}.") from None
    except Exception:  # openpyxl passes on whatever its parsers raise.
        raise InputError(
            f"{path.name} is damaged, has a password, or is not an Excel workbook. Save it again."
        ) from None
    return sheets


def _as_shown(cell: Any) -> str:
    """Excel keeps a typed 5% as 0.05."""
    if type(cell.value) in (int, float) and re.search(r"[0#] ?%", cell.number_format):
        return f"{100 * cell.value:.15g}%"
    return cell_text(cell.value)


def _header(lines: Sequence[Sequence[str]], columns: Collection[str]) -> tuple[int, int]:
    """How many of `columns` the line with the most of them names, and the lines above it."""
    counts = [
        len({column_name(cell[:100].strip().strip('"')) for cell in cells}.intersection(columns))
        for cells in lines[:_ROWS_ABOVE_HEADER]
    ] or [0]
    return max(counts), counts.index(max(counts))


def _no_header(name: str) -> InputError:
    return InputError(
        f"{name} has no header row. Name its columns, such as image, question and answer, or "
        "prediction and reference."
    )


def _under_header(lines: Iterator[tuple[str, list[str]]], fix: str) -> Iterator[Row]:
    header = [cell.strip() for cell in next(lines)[1]]
    for where, written in lines:
        cells = [cell.strip() for cell in written]
        if any(cells[len(header) :]):
            raise InputError(f"{where}: {len(cells)} cells under {len(header)} columns. {fix}")
        if any(cells) and cells not in (header, _CODE_FENCE):
            cells += [""] * (len(header) - len(cells))
            yield Row((pair for pair in zip(header, cells, strict=False) if pair[0]), where)
