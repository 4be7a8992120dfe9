"""Retrieval in a run: the references, and those of them that each item may not see."""

import json
from collections.abc import Callable, Sequence
from hashlib import sha256
from pathlib import Path
from typing import Any

from PIL.Image import Image

from medvcd_sdk.errors import InputError, StorageError
from medvcd_sdk.evaluation.items import Item
from medvcd_sdk.evaluation.patients import Ids, ids_in_row
from medvcd_sdk.evaluation.retrieval.asking import PREAMBLE
from medvcd_sdk.evaluation.retrieval.references import Neighbour, References
from medvcd_sdk.evaluation.retrieval.table import ReferenceCase, read_cases
from medvcd_sdk.evaluation.runs.config import ReferenceTable
from medvcd_sdk.evaluation.runs.selection import Selection
from medvcd_sdk.vlm.encoders import load_encoder

Shown = tuple[str, tuple[Path | bytes, ...]]  # A dataset's name, and an item's sources.


class Retriever:
    """Finds each item's reference reports, among those of other patients."""

    def __init__(self, table: ReferenceTable, selections: Sequence[Selection]) -> None:
        """Reads the tables alone, so that a finished run encodes nothing."""
        self.table, self._selections = table, selections
        self._cases = read_cases(table.data, table.images, table.columns, table.where)
        self._ids: dict[Shown, Ids] = {}
        for selection in selections:
            columns = selection.dataset.columns | table.columns
            for item in selection.items:
                key = item.dataset, item.sources
                self._ids[key] = ids_in_row(item, columns).union(self._ids.get(key, ()))
        self._own: dict[Shown, set[int] | InputError] = {}
        self._digests = list(map(_image_digests, self._cases))

    @property
    def sources(self) -> list[Path | bytes]:
        """The references' images."""
        return [source for case in self._cases for source in case.sources]

    def settings(self) -> dict[str, Any]:
        """What decides the reports that an item gets, as digests: reports are patient data."""
        pairs = zip(self._cases, self._digests, strict=True)
        cases = [(case.report, sorted(case.ids), digests) for case, digests in pairs]
        contents = json.dumps([cases, [sorted(ids) for ids in self._ids.values()]])
        return self.table.model_dump(include={"columns", "window"}) | {
            "cases": len(cases),
            "sha256": sha256(contents.encode()).hexdigest(),
            "preamble": PREAMBLE,
        }

    def prepare(self, k: int, on_progress: Callable[[int, int], None]) -> None:
        """Encode the references, and find each item's own by its clean image, before any answer."""
        references = sum(len(case.sources) for case in self._cases)
        total = references + len(self._ids)
        on_progress(0, total)
        encoder = load_encoder(self.table.encoder, self.table.parts)
        self._references = References(
            self._cases,
            encoder,
            self.table.window or None,
            lambda done, _: on_progress(done, total),
        )
        for case, digests in zip(self._cases, self._digests, strict=True):
            if _image_digests(case) != digests:
                raise StorageError(
                    f"{case.where}: an image has changed since the run began. Restore it."
                )
        for selection in self._selections:
            for item in selection.items:
                if (key := (item.dataset, item.sources)) not in self._own:
                    self._own[key] = self._own_cases(item, selection, k)
                    on_progress(references + len(self._own), total)

    def _own_cases(self, item: Item, selection: Selection, k: int) -> set[int] | InputError:
        ids = self._ids[item.dataset, item.sources]
        try:
            with selection.unchanged(item):
                shown = self._references.show(item.sources, ids, selection.dataset.frame)
        except InputError as error:
            return error  # An unreadable image fails its own items, as it does without retrieval.
        try:
            return self._references.own_cases(shown, k)
        except InputError as error:
            raise InputError(f"{item.where}: {error}") from None

    def neighbours(self, item: Item, images: Sequence[Image], k: int) -> list[Neighbour]:
        """`images` are as the model sees them, with any noise or attack."""
        if isinstance(own := self._own[item.dataset, item.sources], InputError):
            raise own
        return self._references.search(images, k, own)


def _image_digests(case: ReferenceCase) -> list[str]:
    try:
        files = (each if isinstance(each, bytes) else each.read_bytes() for each in case.sources)
        return [sha256(file).hexdigest() for file in files]
    except OSError as error:
        raise InputError(f"{case.where}: an image cannot be opened: {error.strerror}.") from None
