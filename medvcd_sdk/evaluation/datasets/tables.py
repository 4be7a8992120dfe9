"""Rows from CSV, JSON, JSON Lines or parquet, however a spreadsheet or an editor saved them."""

import csv
import io
import json
import re
from collections.abc import Collection, Iterable, Iterator
from contextlib import suppress
from functools import lru_cache
from itertools import islice
from pathlib import Path
from typing import Any
from unicodedata import normalize

from ftfy import guess_bytes

from medvcd_sdk.errors import InputError

MAX_TEXT_BYTES = 1 << 30
_ROWS_ABOVE_HEADER = 50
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


def read_table(path: str | Path, columns: Collection[str]) -> Iterator[Row]:
    """The rows of a file. `columns` are names to expect: they mark a CSV file's header."""
    path = Path(path).expanduser()
    if path.suffix.lower() == ".parquet":
        return _parquet_rows(path)
    if path.suffix.lower() in (".xlsx", ".xls", ".ods", ".pkl"):
        raise InputError(f"{path.name}: save it as CSV, JSON, JSON Lines or parquet.")
    text = read_text(path)
    if path.suffix.lower() in (".json", ".jsonl", ".ndjson"):
        return _json_rows(text, path.name)
    return _csv_rows(text, path.name, columns)


def read_text(path: Path) -> str:
    try:
        if path.stat().st_size > MAX_TEXT_BYTES:
            raise InputError(f"{path.name} is over 1 GiB. Split it into several files.")
        data = path.read_bytes()
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from None
    return guess_bytes(data)[0].removeprefix("\ufeff")


def cell_text(cell: Any) -> str:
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
    return "_".join(name.lower().replace("-", " ").split())


def _parquet_rows(path: Path) -> Iterator[Row]:
    import pyarrow
    from pyarrow.parquet import ParquetFile

    try:
        with ParquetFile(path) as file:
            rows = (row for batch in file.iter_batches(batch_size=64) for row in batch.to_pylist())
            for number, row in enumerate(rows, 1):
                yield Row(row.items(), f"{path.name}, row {number}")
    except (OSError, pyarrow.ArrowException) as error:
        raise InputError(f"Cannot read {path} as parquet: {error}") from None


def _json_rows(text: str, name: str) -> Iterator[Row]:
    values = list(_json_values(text, name))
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


def _csv_rows(text: str, name: str, columns: Collection[str]) -> Iterator[Row]:
    delimiter, above = _find_header(text, name, columns)
    lines = islice(io.StringIO(text, newline=None), above, None)
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=True)
    try:
        header = [cell.strip() for cell in next(reader)]
        for cells in reader:
            where = f"{name}, line {above + reader.line_num}"
            cells = [cell.strip() for cell in cells]
            if any(cells[len(header) :]):
                raise InputError(
                    f"{where}: {len(cells)} cells under {len(header)} columns. "
                    f"Put quotes round any cell that holds {delimiter!r}."
                )
            if any(cells) and cells not in (header, _CODE_FENCE):
                cells += [""] * (len(header) - len(cells))
                yield Row((pair for pair in zip(header, cells, strict=False) if pair[0]), where)
    except csv.Error as error:
        raise InputError(
            f"{name}, line {above + reader.line_num}: {error}. Look for an unmatched quote."
        ) from None


def _find_header(text: str, name: str, columns: Collection[str]) -> tuple[str, int]:
    """The delimiter, and the number of lines above the one that names the most columns."""
    most, found = 0, None
    for above, line in enumerate(islice(io.StringIO(text, newline=None), _ROWS_ABOVE_HEADER)):
        for delimiter in ",;\t|":
            names = {column_name(cell.strip().strip('"')) for cell in line.split(delimiter)}
            if (count := len(names.intersection(columns))) > most:
                most, found = count, (delimiter, above)
    if found is None:
        raise InputError(f"{name} has no header row. Name its columns: {', '.join(columns)}.")
    return found
