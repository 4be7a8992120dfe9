"""Records the probability of each token that a search picks, and keeps no step's logits."""

from collections.abc import Sequence
from itertools import compress
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers import LogitsProcessorList, StoppingCriteriaList

from medvcd_sdk.plugin.method import Method, Step
from medvcd_sdk.plugin.review import Reviewer


class TokenRecord(NamedTuple):
    """What the method made of one token."""

    log_probability: float
    image_dependence: float | None
    alternatives: list[tuple[int, float]]
    """The likeliest tokens at its place, with their probabilities."""


class Trace:
    """Watches one call of `generate`, and can then tell of any reply that its search reached."""

    def __init__(self, prompts: int, method: Method, spared: Sequence[int] = ()) -> None:
        self.prompts, self.method, self._spared = prompts, method, spared
        self.reviewer: Reviewer | None = None
        """The call's, if the method has one. It passes over the `spared` prompts."""
        self.start: int | None = None
        """The column of the first new token."""
        self.first: Tensor
        """The first token's log-probabilities: (prompts, vocabulary)."""
        self.prompt_tokens: list[int] = []
        """The length of each prompt."""
        self._seen: dict[tuple[int, int], TokenRecord] = {}
        self._stops: dict[tuple[int, int], Any] = {}

    def arguments(self, given: dict[str, Any]) -> dict[str, Any]:
        """`given`, with this trace's observers added."""
        self._criteria = list(given.get("stopping_criteria") or [])
        self._alternatives = given.get("top_logprobs", 0)
        return given | {
            "on_prompts": self.prompt_tokens.extend,
            "on_step": self._on_step,
            "on_review": self._on_review,
            "logits_processor": LogitsProcessorList(
                [*(given.get("logits_processor") or []), self._before_search]
            ),
            "stopping_criteria": StoppingCriteriaList([self._after_search]),
        }

    def stop(self, prompt: int, tokens: list[int]) -> tuple[int, Any] | None:
        """How many tokens came before a row's padding, and the criterion that ended them."""
        for count in range(1, len(tokens) + 1 if self._stops else 0):
            if criterion := self._stops.get((prompt, hash(tuple(tokens[:count])))):
                return count, criterion
        return None

    def evidence(self, prompt: int, tokens: list[int]) -> list[TokenRecord]:
        """For each of `tokens`, the start of a reply to the prompt of that index."""
        return [self._seen[prompt, hash(tuple(tokens[: n + 1]))] for n in range(len(tokens))]

    def _on_review(self, reviewer: Reviewer) -> None:
        self.reviewer, reviewer.spared = reviewer, self._spared

    def _on_step(self, step: Step, scored: Tensor) -> None:
        self._scored = self.method.log_probabilities(step, scored)
        self._dependence = None
        if step.contrast is not None:
            self._dependence = step.logits.log_softmax(-1) - step.contrast.log_softmax(-1)

    def _before_search(self, input_ids: Tensor, scores: Tensor) -> Tensor:
        if self.start is None:
            self.start = input_ids.shape[1]
            self.first = self._scored[:: len(input_ids) // self.prompts]
        self._rows = {key: row for row, key in enumerate(self._keys(input_ids))}
        return scores

    def _after_search(self, input_ids: Tensor, scores: Any, **_: Any) -> Tensor:
        # Beam search shows its candidates here, in an order of its own.
        parents = [self._rows[key] for key in self._keys(input_ids[:, :-1])]
        tokens = input_ids[:, -1].tolist()
        dependence = self._dependence
        top = self._scored.topk(self._alternatives)
        likeliest = zip(top.indices.tolist(), top.values.exp().tolist(), strict=True)
        alternatives = [[each for each in zip(*row, strict=True) if each[1]] for row in likeliest]
        found = zip(
            self._scored[parents, tokens].tolist(),
            [None] * len(tokens) if dependence is None else dependence[parents, tokens].tolist(),
            [alternatives[parent] for parent in parents],
            strict=True,
        )
        keys = self._keys(input_ids)
        self._seen.update(zip(keys, map(TokenRecord._make, found), strict=True))
        done = torch.zeros_like(input_ids[:, 0], dtype=torch.bool)
        for criterion in self._criteria:
            fired = torch.zeros_like(done) | criterion(input_ids, scores)
            self._stops.update(dict.fromkeys(compress(keys, fired.tolist()), criterion))
            done |= fired
        return done

    def _keys(self, input_ids: Tensor) -> list[tuple[int, int]]:
        each = len(input_ids) // self.prompts
        rows = input_ids[:, self.start :].tolist()
        return [(row // each, hash(tuple(tokens))) for row, tokens in enumerate(rows)]
