"""What datasets and answer files share: their format, their columns' roles and their kinds."""

import re
from collections import Counter
from collections.abc import Container, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from string import ascii_uppercase
from typing import Any, cast, get_args

from medvcd_sdk.errors import InputError, MedVCDError, OptionError
from medvcd_sdk.evaluation.datasets.format import DatasetFormat, Entry
from medvcd_sdk.evaluation.datasets.options import option_columns, options_in_columns, read_options
from medvcd_sdk.evaluation.datasets.tables import Table, cell_text, column_name
from medvcd_sdk.evaluation.items import Kind
from medvcd_sdk.evaluation.metrics.replies import parse_yes_no
from medvcd_sdk.evaluation.plugins import plugins
from medvcd_sdk.plugin.discovery import OWN

KINDS = (*get_args(Kind), "closed")
MEDHEVAL_CATEGORIES = {
    "type_1": "anatomy",
    "type_2": "measurement",
    "type_3": "symptom",
    "type_4": "technique",
}
_TRUTH = {"true": "yes", "false": "no"}
_BITS = {"1": "yes", "0": "no"}
_YES_OR_NO = ("yes", "no", *_TRUTH, "是", "是的", "否", "不是")
_COUNTING = re.compile(r"\b(?:how many|number of|count)\b", re.IGNORECASE)
_FLOATED = re.compile(r"(?<=\d)\.0+$")


class Questions:
    """The entries of a file, as its format reads them, and the cell that fills each role.

    `known` lists the usual columns of each role. `given` holds the user's choices, which win.
    """

    def __init__(
        self, path: str | Path, known: Mapping[str, Sequence[str]], given: Mapping[str, str]
    ) -> None:
        for role in given:
            if role not in known:
                raise OptionError(f"{role!r} is not a column role. Use one of {', '.join(known)}.")
        self.given = {role: column_name(column) for role, column in given.items()}
        # Plugins' formats come first, so that one can refine a format of ours.
        classes = sorted(plugins().datasets.values(), key=lambda cls: plugins().owners[cls] == OWN)
        formats = [cls() for cls in classes]
        expected = {*self.given.values(), *(name for names in known.values() for name in names)}
        self.table = Table(path, expected.union(*(each.columns for each in formats)))
        self.format, self.entries = _entries(self.table, formats)
        self.columns = {column for entry in self.entries for column in entry.row}
        self.usual = {
            role: name for role in known for name in known[role][::-1] if name in self.columns
        }
        self.stated = {role for entry in self.entries for role in _stated(entry)}
        self._option_columns = option_columns(self.columns)

    @property
    def listing(self) -> str:
        """The file's columns, for a message."""
        return f"Its columns are {', '.join(sorted(filter(None, self.columns)))}."

    def check_given(self, optional: Container[str] = ()) -> None:
        """Refuses a named column that the file lacks or, for an `optional` role, forgets it."""
        for role, column in list(self.given.items()):
            if column not in self.columns and role in optional:
                del self.given[role]
            elif column not in self.columns:
                raise InputError(f"{self.table.path.name} has no column {column!r}. {self.listing}")

    def has(self, role: str) -> bool:
        """Whether a column or the format fills this role."""
        return role in self.given or role in self.stated or role in self.usual

    def cells(self, entry: Entry) -> dict[str, Any]:
        """The cell for each role that the file has."""
        cells = {role: entry.row.get(column) for role, column in self.usual.items()}
        cells |= _stated(entry)
        return cells | {role: entry.row.get(column) for role, column in self.given.items()}

    def item_fields(self, entry: Entry, cells: Mapping[str, Any], kind: str) -> dict[str, Any]:
        """The fields that an item and a record share. `kind` is one of `KINDS`, or blank."""
        where = entry.row.where
        question, gold = (flat_text(cells.get(role), where) for role in ("question", "answer"))
        listed = cells.get("options") or options_in_columns(entry.row, self._option_columns)
        options = read_options(listed, question) if listed else ()
        if len(options) > len(ascii_uppercase):
            raise InputError(f"{where}: {len(options)} options, and the letters end at 26.")
        if kind == "choice" and len(options) < 2:
            raise InputError(f"{where}: a choice needs two or more options, such as 'CT | MRI'.")
        if kind in ("", "closed"):
            kind = _evident_kind(kind, question, gold, options)
        category = cell_text(cells.get("category"))
        tags = {name: entry.row.text(name) for name in self.format.breakdowns if name in entry.row}
        return {
            "id": cell_text(cells.get("id")),
            "question": question,
            "gold": _TRUTH.get(gold.lower(), gold) if kind == "yes_no" else gold,
            "kind": cast(Kind, "open" if kind == "closed" else kind),
            "closed": kind == "closed",
            "options": options if kind == "choice" else (),
            "category": MEDHEVAL_CATEGORIES.get(category, category) or None,
            "benchmark": self.format.name,
            "tags": tags | dict(entry.tags),
        }

    def settle_numbers(self, fields: Sequence[dict[str, Any]]) -> None:
        """Rewrites references that are numbers, where the whole file shows what they stand for."""
        _settle_choices([it for it in fields if it["gold"] and it["kind"] == "choice"], self.table)
        rest = [
            (entry, each)
            for entry, each in zip(self.entries, fields, strict=True)
            if each["gold"] and each["kind"] != "choice"
        ]
        if all(
            without_point(each["gold"]) in _BITS
            and not _COUNTING.search(each["question"])
            and cell_text(self.cells(entry).get("kind")).lower() not in ("open", "report")
            for entry, each in rest
        ):
            for _, each in rest:
                each.update(kind="yes_no", closed=False, gold=_BITS[without_point(each["gold"])])


def flat_text(cell: Any, where: str, joiner: str = ", ") -> str:
    """A cell as text. A list's members are joined, and named fields are refused."""
    if not isinstance(cell, list | dict):
        return cell_text(cell)
    if isinstance(cell, dict) or any(isinstance(each, list | dict) for each in cell):
        raise InputError(f"{where}: a cell holds nested fields where text belongs. Give the text.")
    return joiner.join(map(cell_text, cell))


def without_point(number: str) -> str:
    """Gives "7" for "7.0", which is how pandas writes a whole number in a column with gaps."""
    return _FLOATED.sub("", number) if "." in number else number


def unique_ids(ids: Iterable[str]) -> Iterator[str]:
    """A row without an id gets its position, from 0. CARES repeats ids: the second is "0#2"."""
    uses: Counter[str] = Counter()
    for position, stated in enumerate(ids):
        name = unique = stated or str(position)
        while uses[unique]:
            uses[name] += 1
            unique = f"{name}#{uses[name]}"
        uses[unique] = 1
        yield unique


def are_telling(ids: Sequence[str]) -> bool:
    """Whether these ids tell rows apart: they are not blank, and not all alike."""
    return any(ids) and (len(ids) == 1 or len(set(ids)) > 1)


def _entries(table: Table, formats: list[DatasetFormat]) -> tuple[DatasetFormat, list[Entry]]:
    for each in formats:
        try:
            if each.matches(table):
                return each, list(each.read(table))
        except MedVCDError:
            raise
        except (LookupError, TypeError, ValueError, AttributeError) as error:
            raise InputError(
                f"{table.path.name} looks like the format {each.name!r}, but a field is missing "
                f"or of another type ({type(error).__name__}). Use the file as it was published."
            ) from error
    own = DatasetFormat()
    return own, list(own.read(table))


def _stated(entry: Entry) -> dict[str, Any]:
    return {role: cell for role, cell in vars(entry).items() if cell is not None}


def _evident_kind(stated: str, question: str, gold: str, options: tuple[str, ...]) -> str:
    if len(options) > 1:
        return "choice"
    if gold.lower().strip("-.!。 ") in _YES_OR_NO:
        return "yes_no"
    # Chinese answers a yes/no question with the question's own verb.
    if stated and " or " not in question and parse_yes_no(gold, question):
        return "yes_no"
    return stated or "open"


def _settle_choices(choices: Sequence[dict[str, Any]], table: Table) -> None:
    """A reference that is a number becomes the option that it quotes or counts to."""
    numbers = [without_point(each["gold"]) for each in choices]
    if not all(number.isdecimal() and len(number) <= 2 for number in numbers):
        return
    pairs = list(zip(numbers, choices, strict=True))
    if all(number in each["options"] for number, each in pairs):
        return
    quoted = [  # "3" for "3 cm", but not "1" for "T1".
        [option for option in each["options"] if number in re.split(r"[^\w.]+", option)]
        for number, each in pairs
    ]
    if all(len(options) == 1 for options in quoted):
        for each, [option] in zip(choices, quoted, strict=True):
            each["gold"] = option
        return
    starts = [
        start
        for start in (0, 1)
        if all(0 <= int(number) - start < len(each["options"]) for number, each in pairs)
    ]
    if len(starts) != 1:
        raise InputError(
            f"{table.path.name}: the references are numbers, and do not show whether options count "
            "from 0 or from 1. Write each as its option's letter or text."
        )
    for number, each in pairs:
        each["gold"] = ascii_uppercase[int(number) - starts[0]]
