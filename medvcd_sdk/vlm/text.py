"""Keeps users' text as text, and shares one tokenizer between threads."""

import os
import re
import threading
from collections.abc import Sequence
from typing import Any

from medvcd_sdk.errors import InputError
from medvcd_sdk.images import read_image
from medvcd_sdk.plugin.loader import Prompter, Turn
from medvcd_sdk.vlm.answer import Question

MOST_CHARACTERS = 1_000_000
_ZERO_WIDTH_SPACE = "\u200b"


def images_in(image: Any) -> list[Any]:
    if image is None:
        return []
    return list(image) if isinstance(image, list | tuple) else [image]


class Text:
    def __init__(self, prompter: Prompter) -> None:
        self.prompter = prompter
        # A fast tokenizer keeps its padding settings as state.
        self.lock = threading.RLock()
        reserved = {*prompter.tokenizer.get_added_vocab(), *prompter.markers}
        # Some vocabularies add whitespace and plain words, which are text already.
        marked = sorted(t for t in reserved if len(t.strip()) > 1 and not t.strip().isalnum())
        self._reserved = re.compile("|".join(map(re.escape, marked)) or "(?!)")

    def defuse(self, text: str) -> str:
        """Break each special token in `text` with an invisible space, so that it is spelt out."""
        if not isinstance(text, str) or not text.strip():
            raise InputError("A question, example or choice must be a string that is not blank.")
        if len(text) > MOST_CHARACTERS:
            raise InputError(f"The text has over {MOST_CHARACTERS:,} characters. Shorten it.")
        if re.search("[\ud800-\udfff]", text):
            raise InputError("The text holds bytes that are not UTF-8. Save it as UTF-8.")
        broken = 1
        while broken:  # Markers can overlap, as in "####".
            text, broken = self._reserved.subn(
                lambda m: m[0][0] + _ZERO_WIDTH_SPACE + m[0][1:], text
            )
        return text

    def conversations(self, questions: Sequence[Question]) -> list[list[Turn]]:
        """The turns of each question. An image that several share is read once."""
        read: dict[Any, Any] = {}

        def turn(image: Any, question: str, answer: str | None = None) -> Turn:
            images = []
            for source in images_in(image):
                key = os.fspath(source) if isinstance(source, str | os.PathLike) else id(source)
                if key not in read:
                    read[key] = read_image(source)
                images.append(read[key])
            return Turn(images, self.defuse(question), answer and self.defuse(answer))

        return [[*(turn(*shot) for shot in q.examples), turn(q.image, q.text)] for q in questions]

    def encode(self, conversations: Sequence[Sequence[Turn]]) -> dict[str, Any]:
        with self.lock:
            return dict(self.prompter.encode(conversations))

    def ids(self, text: str) -> tuple[int, ...]:
        with self.lock:
            return tuple(
                self.prompter.tokenizer.encode(self.defuse(text), add_special_tokens=False)
            )

    def spaced(self, token: int) -> bool:
        """Whether it starts with SentencePiece's mark for a space."""
        with self.lock:
            return str(self.prompter.tokenizer.convert_ids_to_tokens(token)).startswith("▁")

    def decode(self, ids: Sequence[int]) -> str:
        with self.lock:
            return str(self.prompter.tokenizer.decode(ids, skip_special_tokens=True))

    def pieces(self, ids: Sequence[int]) -> list[str]:
        """Each token's text. Its neighbours settle its space and any split character."""
        pieces = []
        for index in range(len(ids)):
            context = max(0, index - 4)
            before = self.decode(ids[context:index]).rstrip("\ufffd")
            pieces.append(self.decode(ids[context : index + 1]).rstrip("\ufffd")[len(before) :])
        return pieces
