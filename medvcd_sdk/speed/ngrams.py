"""Counts which token followed each run of tokens, and drafts a text's next tokens from that."""

import threading
from collections import OrderedDict
from collections.abc import Container, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

# For each length of run, how many unseen continuations to allow for. A short run says little.
_DOUBT = {8: 0.3, 5: 0.6, 3: 1.0, 2: 2.0, 1: 5.0}
LONGEST_RUN = max(_DOUBT)
_MOST_RUNS = 2**17
# What happened this many tokens ago counts a third as much towards trust in the guesses.
_TRUST_SPAN = 24


class Guess(NamedTuple):
    """A token that may come next."""

    chance: float
    token: int


_NO_GUESS = Guess(0.0, -1)


class DraftTable:
    """Earlier text as counts of n-grams. The runs that were seen longest ago are dropped first.

    It is safe across threads. A copy or a pickle is empty, since the text may be a patient's.
    """

    def __init__(self) -> None:
        self._counts: OrderedDict[int, dict[int, int]] = OrderedDict()
        self._lock = threading.Lock()

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), ()

    def __len__(self) -> int:
        return len(self._counts)

    def add(self, tokens: Sequence[int], start: int = 1) -> None:
        """Count each of `tokens` from `start` on as a continuation of those before it."""
        with self._lock:
            for place in range(start, len(tokens)):
                for run in _runs_before(tokens, place):
                    counts = self._counts.setdefault(run, {})
                    counts[tokens[place]] = counts.get(tokens[place], 0) + 1
                    self._counts.move_to_end(run)
                while len(self._counts) > _MOST_RUNS:
                    self._counts.popitem(last=False)

    def guess(self, tokens: Sequence[int]) -> Guess:
        """The likeliest continuation, by the longest run that has been seen."""
        with self._lock:
            runs = _runs_before(tokens, len(tokens))
            for run, doubt in zip(runs, list(_DOUBT.values())[-len(runs) :], strict=False):
                if counts := self._counts.get(run):
                    token = max(reversed(counts), key=counts.__getitem__)
                    return Guess(counts[token] / (sum(counts.values()) + doubt), token)
        return _NO_GUESS

    def clear(self) -> None:
        """Forget all text."""
        with self._lock:
            self._counts.clear()


def _runs_before(tokens: Sequence[int], place: int) -> list[int]:
    """Their hashes, longest first. One that collides costs only a wrong guess."""
    return [hash(tuple(tokens[place - size : place])) for size in _DOUBT if size <= place]


@dataclass(frozen=True)
class DraftSources:
    """The text that a wrapper drafts from, besides each call's prompts."""

    supplied: DraftTable = field(default_factory=DraftTable)
    answers: DraftTable = field(default_factory=DraftTable)

    def without_answers(self) -> "DraftSources":
        """Sources that neither hold nor keep other calls' answers."""
        return DraftSources(self.supplied)

    def clear(self) -> None:
        """Forget all text."""
        self.supplied.clear()
        self.answers.clear()


class Drafter:
    """Drafts for one call, from its prompts and from `sources`, to which it adds its answers."""

    def __init__(self, sources: DraftSources, prompts: Sequence[Sequence[int]]) -> None:
        self._answers, self._prompts = sources.answers, DraftTable()
        self._tables = [self._answers, self._prompts] + [sources.supplied] * bool(sources.supplied)
        for prompt in dict.fromkeys(map(tuple, prompts)):
            self._prompts.add(prompt)
        self._right = self._expected = 0.0

    def learn(self, tokens: Sequence[int]) -> None:
        """Note the last of `tokens`, and whether it would have been guessed."""
        guess, kept = self._guess(tokens[-LONGEST_RUN - 1 : -1]), 1 - 1 / _TRUST_SPAN
        self._right = self._right * kept + (guess.token == tokens[-1])
        self._expected = self._expected * kept + guess.chance
        self._answers.add(tokens, start=len(tokens) - 1)

    def draft(
        self, tokens: Sequence[int], most: int, least_chance: float, ends: Container[int]
    ) -> list[Guess]:
        """What may follow `tokens`, each with the chance that it and all before it are right.

        The chances shrink while guesses miss, so that drafting stops until they hit again.
        """
        trust = min(1.0, (self._right + 1) / (self._expected + 1)) ** 2
        text, chance, drafted = list(tokens[-LONGEST_RUN:]), trust, list[Guess]()
        while len(drafted) < most:
            guess = self._guess(text)
            chance *= guess.chance
            if chance < least_chance or guess.token in ends:
                break
            drafted.append(Guess(chance, guess.token))
            text.append(guess.token)
        return drafted

    def _guess(self, tokens: Sequence[int]) -> Guess:
        return max(table.guess(tokens) for table in self._tables)
