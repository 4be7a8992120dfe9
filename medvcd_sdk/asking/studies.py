"""Turns a study among a question's images into as many of its slices as suit the model."""

import os
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from cachetools import LRUCache

from medvcd_sdk.asking.answer import Question
from medvcd_sdk.asking.messages import images_in
from medvcd_sdk.asking.pictures import Pictures
from medvcd_sdk.images import Series, Shown, Study, WindowSpec, choose_series, is_study, read_study

Fit = Callable[[tuple[int, int], int], int]
"""From the size of a study's images, and how many sources share the prompt, to its slices."""

_KEPT = 8  # Questions on one study are asked together, so few need be remembered.


@dataclass(frozen=True)
class PendingStudy:
    """A series with the way to show it, which waits for a model to say how many slices fit."""

    series: Series
    window: WindowSpec | None = None
    overlays: bool | None = None


def unread(
    source: Any,
    series: int | str | None = None,
    window: WindowSpec | None = None,
    overlays: bool | None = None,
    frame: int | None = None,
) -> Any:
    """A PendingStudy for a study of which no one `frame` is wanted. Any other source as it is."""
    if frame is None and not isinstance(source, PendingStudy) and is_study(source):
        return PendingStudy(choose_series(source, series), window, overlays)
    return source


def read_but_studies(
    sources: Sequence[Any], series: int | str | None, allow_blank: bool, **reading: Any
) -> list[Any]:
    """Each image as `read_image` gives it under `reading`, and a PendingStudy for each study."""
    sources = [unread(each, series, **reading) for each in sources]
    plain = [each for each in sources if not isinstance(each, PendingStudy)]
    images = iter(Pictures(**reading).of([plain or None], allow_blank)[0])
    return [each if isinstance(each, PendingStudy) else next(images) for each in sources]


class Studies:
    """Reads `slices` of each study, or as many as `fit`. `series` chooses among several."""

    def __init__(
        self, fit: Fit, slices: int | None = None, series: int | str | None = None
    ) -> None:
        self._fit, self._slices, self._series = fit, slices, series
        self._read = LRUCache[Any, tuple[Any, Study]](_KEPT)

    def read(self, source: Any, sharing: int) -> Any:
        """A `Study` for a source that holds one. Any other source is returned as it is."""
        key = source if isinstance(source, str | bytes | os.PathLike) else id(source), sharing
        if key not in self._read:
            if not isinstance(wanted := unread(source, self._series), PendingStudy):
                return source
            slices = self._slices
            study = read_study(
                wanted.series,
                slices=self._fit(wanted.series.size, sharing) if slices is None else slices,
                window=wanted.window,
                overlays=wanted.overlays,
            )
            self._read[key] = source, study  # While the source is held, no other has its id.
        return self._read[key][1]

    def read_in(self, question: Question) -> Question:
        """The question, with each study in any of its turns read."""
        sharing = len(sources_of(question))

        def read(image: Any) -> Any:
            return image if image is None else [self.read(one, sharing) for one in images_in(image)]

        return replace(
            question,
            examples=[(read(image), asked, said) for image, asked, said in question.examples],
            history=[(read(image), asked, said) for image, asked, said in question.history],
            image=read(question.image),
        )


def sources_of(question: Question) -> list[Any]:
    """Each image or study in the question's turns, in order."""
    return [source for image in question.images_by_turn for source in images_in(image)]


def slices_shown(sources: Iterable[Any]) -> tuple[Shown, ...]:
    """Which slices each study among these sources shows."""
    return tuple(source.shown for source in sources if isinstance(source, Study))
