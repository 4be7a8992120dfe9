"""Keeps users' text as text, and shares one tokenizer between threads."""

import re
import threading
from collections.abc import Sequence
from typing import Any

from medvcd_sdk.errors import InputError, OptionError
from medvcd_sdk.plugin.loader import Prompter, Turn
from medvcd_sdk.prompts import Posed, pose
from medvcd_sdk.vlm.answer import Question, check_choices
from medvcd_sdk.vlm.pictures import CheckSizes, Pictures
from medvcd_sdk.vlm.pictures import images_in as images_in

Conversation = Sequence[Turn]
MOST_CHARACTERS = 1_000_000
_ZERO_WIDTH_SPACE = "\u200b"


class Text:
    """A prompter, safe for several threads and for any text that a user may type."""

    def __init__(self, prompter: Prompter) -> None:
        self.prompter = prompter
        # A fast tokenizer keeps its padding settings as state.
        self.lock = threading.RLock()
        reserved = {*prompter.tokenizer.get_added_vocab(), *prompter.markers}
        # Some vocabularies add whitespace and plain words, which are text already.
        marked = sorted(t for t in reserved if len(t.strip()) > 1 and not t.strip().isalnum())
        self._reserved = re.compile("|".join(map(re.escape, marked)) or "(?!)")
        self.tokens_by_size: dict[tuple[int, int], int] = {}
        """How many visual tokens the prompter was seen to give an image of each size."""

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

    def pose(self, question: Question) -> Posed:
        """The question in the words that the model reads, once its text and choices are checked."""
        self.defuse(question.text)
        if question.choices is not None:
            check_choices(question.choices)
        if not isinstance(question.template, str | None):
            raise OptionError("A template is a string, such as '{question} Be brief.'")
        return pose(question.text, question.choices, question.template)

    def conversations(
        self, questions: Sequence[Question], check_sizes: CheckSizes | None = None
    ) -> list[list[Turn]]:
        """The turns of each question. An image that several share is read once."""
        pictures, conversations = Pictures(check_sizes), []
        for question in questions:
            turns = [*question.examples, (question.image, self.pose(question).prompt, None)]
            shown = pictures.of([image for image, _, _ in turns], question.allow_blank)
            conversations.append(
                [
                    Turn(images, self.defuse(text), answer and self.defuse(answer))
                    for images, (_, text, answer) in zip(shown, turns, strict=True)
                ]
            )
        return conversations

    def encode(self, conversations: Sequence[Conversation]) -> dict[str, Any]:
        """The model's inputs, on the CPU, with a row for each conversation."""
        with self.lock:
            return dict(self.prompter.encode(conversations))

    def ids(self, text: str) -> tuple[int, ...]:
        """The tokens of `text` alone, with no special token added or read into it."""
        with self.lock:
            return tuple(
                self.prompter.tokenizer.encode(self.defuse(text), add_special_tokens=False)
            )

    def spaced(self, token: int) -> bool:
        """Whether it starts with SentencePiece's mark for a space."""
        with self.lock:
            return str(self.prompter.tokenizer.convert_ids_to_tokens(token)).startswith("▁")

    def decode(self, ids: Sequence[int]) -> str:
        """The text of these tokens, without the special ones."""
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
