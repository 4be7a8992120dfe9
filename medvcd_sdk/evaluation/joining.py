"""Finds the dataset's item for each row of an answer file: by id, image, key or position."""

from collections.abc import Collection, Iterator, Sequence
from typing import Any, NamedTuple

from medvcd_sdk.errors import InputError
from medvcd_sdk.evaluation.datasets.questions import are_telling, unique_ids, without_point
from medvcd_sdk.evaluation.datasets.reading import DatasetFile, value_of
from medvcd_sdk.evaluation.datasets.tables import Row
from medvcd_sdk.evaluation.items import Item, Record, item_fields
from medvcd_sdk.evaluation.metrics.replies import words

_NAME_THE_ID = "If an id column has another name, pass --column id=NAME."


class AnswerRow(NamedTuple):
    """A row of an answer file, and the fields of its record."""

    row: Row
    fields: dict[str, Any]


class Join:
    """Joins the answers of `file` to `data`. `notes` says how, unless it was plainly by id.

    `spare` are the file's columns that fill no role, any of which may be a key of the dataset.
    """

    def __init__(self, data: DatasetFile, file: str, spare: Collection[str]) -> None:
        self.notes: dict[str, None] = {}
        self._data, self._file = data, file
        self._usual = data.select()
        self._images = {item.image for item in data.items} - {""}
        self._shared = sorted(column for column in spare if column in data.items[0].columns)

    def records(self, arm: Sequence[AnswerRow]) -> Iterator[Record]:
        """One method's answers, in the dataset's order. An item without one counts as wrong."""
        items = self._by_id(arm) or self._by_image(arm) or self._by_key(arm)
        items = items or self._by_position(arm)
        answers: dict[str, dict[str, Any]] = {}
        for (row, fields), item in zip(arm, items, strict=True):
            if item is None or not _same_question(fields["question"], item):
                raise InputError(
                    f"{row.where}: the dataset has {'another question' if item else 'no item'} "
                    "under this id. Give the very file that these answers were made from. "
                    f"{_NAME_THE_ID}"
                )
            if answers.setdefault(item.id, fields) is not fields:
                raise InputError(f"{self._file} answers an item twice. Keep one answer for each.")
        if all(answers[item.id]["reply"] == item.question for item in items if item):
            raise InputError(
                f"{self._file}: the column taken for the replies holds the questions. Name the "
                "right one: --column reply=NAME."
            )
        blank = {key: arm[0].fields[key] for key in ("model", "method", "family", "seed")}
        blank |= {"error": "No answer.", "tags": {}}
        for item in self._expected([item for item in items if item]):
            fields = answers.get(item.id, blank)
            tags: dict[str, Any] = {"tags": {**fields["tags"], **item.tags}}
            yield Record(**fields | item_fields(item) | tags)

    def _by_id(self, arm: Sequence[AnswerRow]) -> list[Item | None]:
        stated = [without_point(answer.fields["id"]) for answer in arm]
        if not are_telling(stated):
            return []
        items = {without_point(item.id): item for item in self._data.items}
        if not self._data.has_ids:
            items |= {str(position): item for position, item in enumerate(self._data.items)}
            self._note(f"its ids were taken as positions in {self._data.name}, from 0", True)
        elif len(set(stated)) < len(stated):
            self._note("rows that share an id were joined by position among themselves", True)
        return [items.get(id) for id in unique_ids(stated)]

    def _by_image(self, arm: Sequence[AnswerRow]) -> list[Item | None]:
        items = {item.image: item for item in self._data.items}
        if len(items) < len(self._data.items):
            return []
        if self._data.format.sampled:  # COCO's results give the image's id.
            items |= {item.id: item for item in self._data.items}
        found = [items.get(without_point(answer.fields["image"])) for answer in arm]
        if not any(found):
            return []
        if len({item.id for item in found if item}) < sum(map(bool, found)):
            raise InputError(f"{self._file} answers an image twice. Keep one answer for each.")
        return found

    def _by_key(self, arm: Sequence[AnswerRow]) -> list[Item | None]:
        """By whatever both files have that tells the dataset's rows apart, such as an `index`."""
        joins, counters = {}, {}
        for name, ours, theirs in self._keys(arm):
            items = dict(zip(theirs, self._data.items, strict=True))
            found = [items.get(key) for key in ours]
            fits = len(items) == len(theirs) and 2 * len(items.keys() & ours) > len(ours)
            if not fits or self._first_misfit(arm, found):
                continue
            if ours != [str(number) for number in range(len(arm))]:
                joins[name] = found
            elif all(found):  # pandas numbers rows in this way, whatever they were called before.
                counters[name] = found
        if not (candidates := joins or counters):
            return []
        (name, found), *others = candidates.items()
        for other, theirs_found in others:
            if theirs_found != found:
                raise InputError(
                    f"{self._file}: {name} and {other} lead to different items of "
                    f"{self._data.name}. Name the one to join by: --column id=NAME."
                )
        in_order = self._in_order(arm)[: len(arm)]
        if not joins and found != in_order and not self._first_misfit(arm, in_order):
            raise InputError(
                f"{self._file}: {name} counts from 0, and is in another order in "
                f"{self._data.name}, so it could be row numbers or ids. To join by it, pass "
                "--column id=NAME. To join by position, delete it."
            )
        self._note(f"its rows were joined to {self._data.name} by {name}")
        return found

    def _keys(self, arm: Sequence[AnswerRow]) -> Iterator[tuple[str, list[str], list[str]]]:
        """Each possible key's name, with its value in every answer and in every item."""
        items = self._data.items
        for column in self._shared:
            ours = [without_point(answer.row.text(column)) for answer in arm]
            yield repr(column), ours, [without_point(value_of(item, column)) for item in items]
        for names in (["question"], ["image", "question"]):
            ours = [repr([answer.fields[name] for name in names]) for answer in arm]
            theirs = [repr([getattr(item, name) for name in names]) for item in items]
            if set(ours) <= set(theirs):  # A prompt may have added to the others.
                yield " and ".join(names), ours, theirs

    def _first_misfit(self, arm: Sequence[AnswerRow], items: Sequence[Item | None]) -> Row | None:
        """The first row whose question or image shows that it is not about its item."""
        for (row, fields), item in zip(arm, items, strict=False):
            if item is None:
                continue
            is_anothers = fields["image"] in self._images and fields["image"] != item.image
            if is_anothers or not _same_question(fields["question"], item):
                return row
        return None

    def _in_order(self, arm: Sequence[AnswerRow]) -> list[Item]:
        return self._data.items if len(arm) == len(self._data.items) else self._usual

    def _by_position(self, arm: Sequence[AnswerRow]) -> list[Item | None]:
        items = self._in_order(arm)
        questions = {answer.fields["question"] for answer in arm}
        checkable = "" not in questions and len(questions) > 1  # A lost row would then show.
        if len(arm) > len(items) or (len(arm) < len(items) and not checkable):
            raise InputError(
                f"{self._file} has {len(arm)} answers and no ids, and {self._data.name} has "
                f"{len(items)} items, so they cannot be joined by position. {_NAME_THE_ID}"
            )
        if row := self._first_misfit(arm, items):
            raise InputError(
                f"{row.where}: the dataset has another question or another image at this position. "
                f"Give the very file that these answers were made from. {_NAME_THE_ID}"
            )
        self._note(f"it has no ids, so its rows were joined to {self._data.name} by position", True)
        return list(items[: len(arm)])

    def _expected(self, answered: Sequence[Item]) -> list[Item]:
        """The items to score: those of each part of the benchmark that has any answer."""
        format, ids = self._data.format, {item.id for item in answered}
        if not format.sampled:
            usual = {item.id for item in self._usual}

            def part(item: Item) -> object:
                return item.id in usual or tuple(value_of(item, c) for c in format.default_rows)

            parts = set(map(part, answered))
            ids = {item.id for item in self._data.items if part(item) in parts}
        if len(ids) < len(self._data.items):
            self._note(f"it is scored on {len(ids)} of the {len(self._data.items)} items")
        return [item for item in self._data.items if item.id in ids]

    def _note(self, text: str, name_the_id: bool = False) -> None:
        self.notes[f"{self._file}: {text}. {_NAME_THE_ID * name_the_id}".strip()] = None


def _same_question(question: str, item: Item) -> bool:
    """A prompt may add to its question. A report has none of its own."""
    if not question or item.kind == "report" or item.question in question:
        return True
    return " ".join(words(item.question)) in " ".join(words(question))
