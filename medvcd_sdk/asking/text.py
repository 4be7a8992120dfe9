"""Keeps users' text as text, and shares one tokenizer between threads."""

import re
import threading
from collections.abc import Mapping, Sequence
from copy import copy
from dataclasses import replace
from functools import cached_property
from typing import Any

from PIL import Image

from medvcd_sdk.asking.answer import Question, check_choices
from medvcd_sdk.asking.pictures import CheckSizes, Pictures
from medvcd_sdk.errors import InputError
from medvcd_sdk.plugin.loader import Prompter, Turn
from medvcd_sdk.prompts import WordedQuestion, pose
from medvcd_sdk.thoughts import THINK, ThoughtTokens, reply_start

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
        self.thoughts = ThoughtTokens(prompter.tokenizer)

    def with_template_options(self, options: Mapping[str, Any]) -> "Text":
        """The same under further options of the chat template, or itself if none matters."""
        with self.lock:
            prompter = self.prompter.with_template_options(options)
        if prompter is self.prompter:
            return self
        other = copy(self)
        other.prompter = prompter
        vars(other).pop("open_thought", None)
        return other

    @cached_property
    def open_thought(self) -> str:
        """What a reply's text starts with if its prompt has opened a thought, or else ""."""
        return self.prompter.open_thought and THINK.opener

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

    def pose(self, question: Question) -> WordedQuestion:
        """The question in the words that the model reads, once its text and choices are checked."""
        self.defuse(question.text)
        if question.choices is not None:
            check_choices(question.choices)
        assert isinstance(question.template, str | None)  # A Question reads any messages.
        return pose(question.text, question.choices, question.template)

    def conversations(
        self, questions: Sequence[Question], check_sizes: CheckSizes | None = None
    ) -> list[list[Turn]]:
        """The turns of each question. An image that several share is read once."""
        pictures, conversations = Pictures(check_sizes), []
        for question in questions:
            own = (question.image, self.pose(question).prompt, None)
            # Models are trained to see their earlier replies without the thoughts.
            history = [(*turn[:2], turn[2][reply_start(turn[2]) :]) for turn in question.history]
            said = [turn[1:] for turn in (*question.examples, *history, own)]
            if sum(len(str(text or "")) for turn in said for text in turn) > MOST_CHARACTERS:
                raise InputError(f"The turns have over {MOST_CHARACTERS:,} characters in all.")
            shown = pictures.of(question.images_by_turn, question.allow_blank)
            conversations.append(
                [
                    Turn(
                        images,
                        self.defuse(text),
                        None if answer is None else self._defuse_any(answer),
                        system=None if place else self._defuse_any(question.system) or None,
                        follows_up=place > len(question.examples),
                    )
                    for place, (images, (text, answer)) in enumerate(zip(shown, said, strict=True))
                ]
            )
        return conversations

    def _defuse_any(self, text: str | None) -> str:
        return self.defuse(text) if text and text.strip() else ""

    def encode(self, conversations: Sequence[Conversation]) -> dict[str, Any]:
        """The model's inputs, on the CPU, with a row for each conversation."""
        with self.lock:
            return dict(self.prompter.encode(list(map(self._told, conversations))))

    def encode_each(self, conversations: Sequence[Conversation]) -> list[dict[str, Any]]:
        """The inputs of each of several conversations that show the same images."""
        with self.lock:
            return list(map(dict, self.prompter.encode_each(list(map(self._told, conversations)))))

    def _told(self, turns: Conversation) -> Conversation:
        """With any system prompt where the model will see it."""
        first, *rest = turns
        if not first.system or self._has_a_system_role:
            return turns
        question = self.defuse(f"{first.system}\n\n{first.question}")
        return [replace(first, question=question, system=None), *rest]

    @cached_property
    def _has_a_system_role(self) -> bool:
        """Tried, since a chat template or a plugin's prompter may drop one without a word."""
        card = Image.new("RGB", (224, 224))
        try:
            one, other = (
                self.prompter.encode([[Turn([card], "Why?", system=system)]])["input_ids"]
                for system in ("Say yes.", "Say no.")
            )
        except Exception:  # Templates refuse the role, each with an error of its own.
            return False
        return not one.equal(other)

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
        """The text of these tokens, without the special ones that mark no thought."""
        with self.lock:
            return self.thoughts.decode(self.prompter.tokenizer, ids)

    def answer(self, ids: Sequence[int]) -> str:
        """The text of an answer's tokens, in which a thought that the prompt opened is marked."""
        return self.open_thought + self.decode(ids)

    def pieces(self, ids: Sequence[int]) -> list[str]:
        """Each token's text. Its neighbours settle its space and any split character."""
        return [self.piece(ids, place, token) for place, token in enumerate(ids)]

    def piece(self, ids: Sequence[int], place: int, token: int) -> str:
        """The text that `token` would add after `ids[:place]`."""
        context = ids[max(0, place - 4) : place]
        before = self.answer(context).rstrip("\ufffd") if place else ""
        return self.answer([*context, token]).rstrip("\ufffd")[len(before) :]
