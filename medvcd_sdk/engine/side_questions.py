"""Puts short questions to the unsteered model, on the cached prefix that ends with the image."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from medvcd_sdk.hf import caches
from medvcd_sdk.plugin.review import SideQuestion

# Each question reads a copy of its prefix. Past this size they take more than one pass.
_MOST_BYTES = 2**30


class SideQuestions:
    """`cache` holds the prompts; `visual` and `real` are (batch, tokens) bool.

    `next_position` is that of each row's first new token, in the form that `model` takes.
    """

    def __init__(
        self, model: Any, cache: Any, visual: Tensor, real: Tensor, next_position: Tensor
    ) -> None:
        after = visual.flip(1).cumsum(1).flip(1) == 0
        length = max(1, int((~after).sum(1).max()))
        self._model, self._prefix = model, caches.fork(cache)
        self._prefix.crop(length - visual.shape[1])
        self._seen, self._visual = (real & ~after)[:, :length], visual[:, :length]
        self._start = next_position - (real & after).sum(1, keepdim=True).to(next_position.device)
        held = [layer for layer in self._prefix.layers if layer.keys is not None]
        self._at_once = max(1, _MOST_BYTES // sum(2 * layer.keys[0].nbytes for layer in held))

    def ask(self, questions: Sequence[SideQuestion]) -> Tensor:
        """The logits of the token after each question: (questions, vocabulary)."""
        starts = range(0, len(questions), self._at_once)
        return torch.cat([self._ask(questions[n : n + self._at_once]) for n in starts]).float()

    def _ask(self, questions: Sequence[SideQuestion]) -> Tensor:
        device = self._seen.device
        rows = torch.tensor([question.row for question in questions], device=device)
        blind = torch.tensor([[question.blind] for question in questions], device=device)
        tokens = [torch.tensor(question.tokens) for question in questions]
        ids = pad_sequence(tokens, batch_first=True, padding_value=-1, padding_side="left").to(
            device
        )
        real = ids >= 0
        cache = caches.fork(self._prefix)
        cache.reorder_cache(rows)
        logits: Tensor = self._model(
            input_ids=ids.where(real, ids[:, -1:]),
            attention_mask=torch.cat(
                [self._seen[rows] & ~(self._visual[rows] & blind), real], 1
            ).long(),
            position_ids=self._start.index_select(-2, rows) + (real.cumsum(1) - 1).clamp(min=0),
            cache=cache,
            use_cache=True,
            logits_to_keep=1,
        ).logits
        return logits[:, -1]
