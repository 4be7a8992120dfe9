"""From a model's next-token probabilities to the probability of each of a question's choices."""

from collections import defaultdict
from collections.abc import Sequence

import torch
from torch import Tensor

from medvcd_sdk.asking.text import Text
from medvcd_sdk.prompts import LEAD_IN

Tokens = tuple[int, ...]
# A fork is followed only if it holds this much, as a share of what the choices hold already.
_WORTH_FOLLOWING = 1e-3
_LEAST = 1e-300


def spellings(text: Text, replies: Sequence[str]) -> set[Tokens]:
    """The ways to start with one of `replies`: as given or capitalised, after a space or not."""
    cases = {case for reply in replies for case in (reply, reply[0].upper() + reply[1:])}
    ways = {text.ids(space + case) for case in cases for space in ("", " ")}
    # SentencePiece adds a space of its own, and no reply starts with two.
    return {ids for ids in ways if ids and not (ids[1:] in ways and text.spaced(ids[1]))}


class ChoiceTree:
    """Shares out the probability of a reply among choices, as its tokens tell them apart.

    A spelling counts up to the first token that no other choice has there, so the length of its
    wording costs a choice nothing. A fork is a start that several choices still share.
    """

    def __init__(self, ways: Sequence[set[Tokens]]) -> None:
        self._below: dict[Tokens, set[int]] = defaultdict(set)
        self._ending: dict[Tokens, set[int]] = defaultdict(set)
        self._next: dict[Tokens, set[int]] = defaultdict(set)
        for choice, spelt in enumerate(ways):
            for ids in spelt:
                self._ending[ids].add(choice)
                for length in range(len(ids) + 1):
                    self._below[ids[:length]].add(choice)
                    self._next[ids[:length]].update(ids[length : length + 1])
        self.depth = max(len(ids) + 1 for ids in self._below if self._is_fork(ids) or not ids)
        """The most steps of decoding that it can take to tell two choices apart."""
        self.any_token = max(self._next[()])
        self._held = [0.0] * len(ways)
        self._forks: dict[Tokens, float] = {(): 1.0}

    @classmethod
    def of(cls, text: Text, replies: Sequence[Sequence[str]]) -> "ChoiceTree":
        """For each choice's replies, with or without the words that may lead up to them."""
        led = ([*each, *(LEAD_IN + r[0].upper() + r[1:] for r in each)] for each in replies)
        return cls([spellings(text, each) for each in led])

    def open_forks(self) -> list[Tokens]:
        """The forks still to follow, the likeliest first."""
        least = _WORTH_FOLLOWING * sum(self._held)
        forks = [ids for ids, probability in self._forks.items() if probability > least]
        return sorted(forks, key=self._forks.__getitem__, reverse=True)

    def follow(self, fork: Tokens, log_probabilities: Tensor) -> None:
        """Share out an open fork by the probabilities of the token after it."""
        if (whole := self._forks.pop(fork, None)) is None:
            return
        tokens = sorted(self._next[fork])
        parts = (whole * log_probabilities[tokens].cpu().double().exp()).tolist()
        for token, part in zip(tokens, parts, strict=True):
            if self._is_fork(ids := (*fork, token)):
                self._forks[ids] = part
            else:
                _share(self._held, self._below[ids], part)
        # A reply that goes on to "left lung" is not also the choice "left".
        _share(self._held, self._ending[fork], max(0.0, whole - sum(parts)))

    def probabilities(self) -> list[float]:
        """Each choice's. They sum to the probability that the reply is any of them."""
        held = list(self._held)
        for ids, probability in self._forks.items():
            if len(self._below[ids]) < len(held):  # One that leads to all says nothing of any.
                _share(held, self._below[ids], probability)
        return held

    def _is_fork(self, ids: Tokens) -> bool:
        return len(self._below[ids]) > 1 and bool(self._next[ids])


def _share(held: list[float], among: set[int], probability: float) -> None:
    for choice in among:
        held[choice] += probability / len(among)


def pool(
    count: int, by_letter: Sequence[Sequence[float]], by_word: Sequence[float] | None
) -> tuple[list[float], float]:
    """The share of each of `count` choices, and the probability that any of them is the answer.

    The rotations' geometric mean cancels a bias toward any letter. Letters and words weigh alike.
    """
    logs, fit = [], sum(by_word or ())
    if by_word is not None:
        logs.append(_logs(by_word))
    if by_letter:
        mean = _logs(by_letter).mean(0)
        logs.append(mean[:count])
        fit = float(mean.softmax(0)[:count].sum()) * sum(map(sum, by_letter)) / len(by_letter)
    return torch.stack(logs).mean(0).softmax(0).tolist(), min(fit, 1.0)


def _logs(probabilities: Sequence[float] | Sequence[Sequence[float]]) -> Tensor:
    return torch.tensor(probabilities, dtype=torch.float64).clamp(min=_LEAST).log()
