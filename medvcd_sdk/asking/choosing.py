"""Weighs a question's choices, by leading the model along the replies that pick them."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from medvcd_sdk.asking.batching import grouped_batches
from medvcd_sdk.asking.choices import ChoiceTree, Tokens, pool
from medvcd_sdk.asking.forcing import teacher_forcing
from medvcd_sdk.asking.generating import Generator
from medvcd_sdk.asking.text import Conversation, Text
from medvcd_sdk.errors import InputError
from medvcd_sdk.plugin.method import Method, Step
from medvcd_sdk.prompts import WordedQuestion
from medvcd_sdk.thoughts import left_open

_THINKS = (
    "The model thinks before it answers this question, and its prompt cannot switch that off, so "
    "the choices have no probability. Ask without `choices`."
)
_END_OF_PROMPT = 8  # Tokens, enough to hold the opening of a thought.


class ChoiceQuestion:
    """A question with choices, in each of its wordings, and what the model has said to them."""

    def __init__(
        self, generator: Generator, turns: Conversation, posed: WordedQuestion, first: Tensor | None
    ) -> None:
        """`first` is the first token's log-probabilities after `posed.prompt`, if known."""
        text, self._posed = generator.text, posed
        self.trees: list[tuple[Conversation, ChoiceTree]] = []
        for prompt, replies in filter(None, [*posed.by_letter, posed.by_word]):
            tree = ChoiceTree.of(text, replies)
            if first is not None and prompt == posed.prompt:
                _refuse_a_thought(text, first)
                tree.follow((), first)
            asked = [*turns[:-1], replace(turns[-1], question=text.defuse(prompt))]
            self.trees.append((asked, tree))

    def result(self) -> tuple[list[float], float]:
        """Each choice's share, and the probability that any of them is the answer."""
        found = [tree.probabilities() for _, tree in self.trees]
        by_word = found.pop() if self._posed.by_word else None
        return pool(len(self._posed.replies), found, by_word)


def _refuse_a_thought(text: Text, first: Tensor) -> None:
    """`first` is the log-probabilities of a reply's first token."""
    if (openers := list(text.thoughts.openers)) and (first[..., openers].exp() > 0.5).any():
        raise InputError(_THINKS)


@dataclass
class _Row:
    turns: Conversation
    tree: ChoiceTree
    goal: Tokens | None
    """The fork that the row is led to next. None once it has no more to tell."""


def weigh_choices(
    generator: Generator, questions: Sequence[ChoiceQuestion], settings: dict[str, Any], most: int
) -> None:
    """Decode until no question has an open fork, `most` rows at a time. One round usually does."""
    while rows := [
        _Row(turns, tree, fork)
        for question in questions
        for turns, tree in question.trees
        for fork in tree.open_forks()
    ]:
        images = [tuple(id(each) for turn in row.turns for each in turn.images) for row in rows]
        lengths = [len(row.turns[-1].question) for row in rows]
        for batch in grouped_batches(images, lengths, most):
            guide = _Guide(
                [rows[index] for index in batch], generator.wrapped.method, generator.text
            )
            generator.generate([row.turns for row in guide.rows], settings | guide.settings())


class _Guide:
    """Leads each row to its fork, and on to the likeliest fork after that."""

    def __init__(self, rows: Sequence[_Row], method: Method, text: Text) -> None:
        self.rows, self.method, self.text, self.steps = rows, method, text, 0
        self.tokens = [0] * len(rows)

    def settings(self) -> dict[str, Any]:
        forcing = teacher_forcing(lambda _: self.tokens, max(row.tree.depth for row in self.rows))
        return forcing | {
            "on_step": self._read,
            "on_review": lambda reviewer: setattr(reviewer, "spared", range(len(self.rows))),
            "logits_processor": [self._check_prompt, *forcing["logits_processor"]],
            "stopping_criteria": [self._is_done],
        }

    def _read(self, step: Step, scored: Tensor) -> None:
        logs = self.method.log_probabilities(step, scored)
        if not self.steps:
            _refuse_a_thought(self.text, logs)
        for index, row in enumerate(self.rows):
            if (here := row.goal) is not None and len(here) == self.steps:
                row.tree.follow(here, logs[index])
                row.goal = next((ids for ids in row.tree.open_forks() if ids[:-1] == here), None)
            # A row that is done repeats a word, since any other token may stand for an image.
            self.tokens[index] = row.goal[self.steps] if row.goal else row.tree.any_token
        self.steps += 1

    def _check_prompt(self, input_ids: Tensor, scores: Tensor) -> Tensor:
        # A plugin's prompter may have left a thought open.
        if self.steps == 1 and left_open(self.text.decode(input_ids[0, -_END_OF_PROMPT:].tolist())):
            raise InputError(_THINKS)
        return scores

    def _is_done(self, input_ids: Tensor, scores: Any, **_: Any) -> Tensor:
        done = all(row.goal is None for row in self.rows)
        return torch.full((len(input_ids),), done, device=input_ids.device)
