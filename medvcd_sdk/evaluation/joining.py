"""Finds the dataset's item for each row of an answer file: by id, by image, or by position."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from medvcd_sdk.errors import InputError
from medvcd_sdk.evaluation.datasets.questions import are_telling, unique_ids, without_point
from medvcd_sdk.evaluation.datasets.reading import DatasetFile, value_of
from medvcd_sdk.evaluation.items import Item, Record, item_fields
from medvcd_sdk.evaluation.metrics.replies import words

_NAME_THE_ID = "If an id column has another name, pass --column id=NAME."


class Answer(NamedTuple):
    """A row of an answer file: its place, for messages, and the fields of its record."""

    where: str
    fields: dict[str, Any]


class Join:
    """Joins the answers of `file` to `data`. `notes` says how, unless it was plainly by id."""

    def __init__(self, data: DatasetFile, file: str) -> None:
        self.notes: dict[str, None] = {}
        self._data, self._file = data, file
        self._usual = data.select()

    def records(self, arm: Sequence[Answer]) -> Iterator[Record]:
        """One method's answers, in the dataset's order. An item without one counts as wrong."""
        items = self._by_id(arm) or self._by_image(arm) or self._by_position(arm)
        answers = {}
        for (where, fields), item in zip(arm, items, strict=True):
            if item is None or not _same_question(fields["question"], item):
                raise InputError(
                    f"{where}: the dataset has {'another question' if item else 'no item'} under "
                    "this id or position. Give the very file that these answers were made from. "
                    f"{_NAME_THE_ID}"
                )
            answers[item.id] = fields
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

    def _by_id(self, arm: Sequence[Answer]) -> list[Item | None]:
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

    def _by_image(self, arm: Sequence[Answer]) -> list[Item | None]:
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

    def _by_position(self, arm: Sequence[Answer]) -> list[Item | None]:
        items = self._data.items if len(arm) == len(self._data.items) else self._usual
        questions = {answer.fields["question"] for answer in arm}
        checkable = "" not in questions and len(questions) > 1  # A lost row would then show.
        if len(arm) > len(items) or (len(arm) < len(items) and not checkable):
            raise InputError(
                f"{self._file} has {len(arm)} answers and no ids, and {self._data.name} has "
                f"{len(items)} items, so they cannot be joined by position. {_NAME_THE_ID}"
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
