"""Which questions to answer together."""

import os
from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence
from typing import Any

from PIL.Image import Image

from medvcd_sdk.engine.encodings import content_key
from medvcd_sdk.vlm.answer import Question
from medvcd_sdk.vlm.text import images_in


def batches(questions: Sequence[Question], size: int) -> Iterator[list[int]]:
    """Indices of questions on the same images, then of the rest; similar lengths go together."""
    known: dict[int, Hashable] = {}

    def identity(source: Any) -> Hashable:
        if isinstance(source, str | os.PathLike):
            return os.fspath(source)
        if isinstance(source, Image) and id(source) not in known and len(questions) > 1:
            known[id(source)] = content_key(source.mode, source.size, hash(source.tobytes()))
        return source if isinstance(source, bytes) else known.get(id(source), id(source))

    groups: dict[Hashable, list[int]] = defaultdict(list)
    for index, question in enumerate(questions):
        sources = [*(shot[0] for shot in question.examples), question.image]
        groups[tuple(identity(one) for source in sources for one in images_in(source))].append(
            index
        )
    shared = [group for group in groups.values() if len(group) > 1]
    alone = [group[0] for group in groups.values() if len(group) == 1]
    for group in (*shared, alone):
        group.sort(key=lambda index: len(str(questions[index].text)))
        for start in range(0, len(group), size):
            yield group[start : start + size]
