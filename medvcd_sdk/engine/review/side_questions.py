"""Puts short questions to the unsteered model, on the cached prefix that ends with the image."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import takewhile
from math import inf
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers import DynamicCache

from medvcd_sdk.engine.cutoff import refuse_unless
from medvcd_sdk.hf import caches
from medvcd_sdk.hf.routing import attention_kernel
from medvcd_sdk.plugin.review import SideQuestion

# Each pack reads a copy of its prefix. Past these sizes they take more than one pass.
_MOST_BYTES, _MOST_PACKS = 2**30, 8
# Attention within a pack grows with the square of its tokens.
_FULL_PACK = 384
_IMPOSSIBLE = -1e4


@dataclass
class _Pack:
    """Questions on one image as a tree of tokens, in which a start that several share is one path.

    The model reads it as one sequence, under a mask that shows each token its own path alone.
    """

    row: int
    blind: bool
    tokens: list[int] = field(default_factory=list)
    parents: dict[int, int] = field(default_factory=dict)
    """The place in `tokens` that comes before each on its path."""
    path: list[int] = field(default_factory=list)
    """That of the latest question."""
    wanted: list[tuple[int, int, int]] = field(default_factory=list)
    """(question, place, token): the log-probability of that token after that place."""

    def shared_with(self, read: Sequence[int]) -> list[int]:
        """The part of the latest path with which `read` starts."""
        pairs = zip(self.path, read, strict=False)
        return [
            place for place, _ in takewhile(lambda pair: self.tokens[pair[0]] == pair[1], pairs)
        ]

    def add(self, index: int, read: Sequence[int], reply: Sequence[int]) -> None:
        path, size = self.shared_with(read), len(self.tokens)
        self.tokens += read[len(path) :]
        path += range(size, len(self.tokens))
        self.path = path
        self.parents.update(zip(path[1:], path, strict=False))
        self.wanted += [(index, *pair) for pair in zip(path[-len(reply) :], reply, strict=True)]

    def laid_out(self, width: int, reorder: bool) -> tuple[Tensor, Tensor, dict[int, int]]:
        """Its tokens, padded to `width`; who sees whom; and each place's column.

        With `reorder`, the places whose logits are wanted come last, and the head reads no others.
        Without it the padding comes last, where it takes no room in a sliding window.
        """
        last = {place for _, place, _ in self.wanted if reorder}
        order = sorted(range(len(self.tokens)), key=last.__contains__)
        column = {place: at for at, place in enumerate(order, (width - len(order)) * reorder)}
        sees = np.zeros((width, width), bool)
        for place in range(len(self.tokens)):
            if place in self.parents:
                sees[column[place]] = sees[column[self.parents[place]]]
            sees[column[place], column[place]] = True
        ids = np.full(width, self.tokens[-1])
        ids[list(column.values())] = [self.tokens[place] for place in column]
        return torch.from_numpy(ids), torch.from_numpy(sees), column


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
        fit = _MOST_BYTES // sum(2 * layer.keys[0].nbytes for layer in held)
        self._at_once = max(1, min(fit, _MOST_PACKS))
        # Flash attention takes no mask of ours, and one would override a sliding window.
        dense = attention_kernel(model.config.get_text_config(decoder=True)) in ("sdpa", "eager")
        layers = DynamicCache(config=model.config).layers
        window = min(getattr(each, "sliding_window", inf) for each in layers)
        self._reach = window - length if dense else 0
        """The longest question that can be packed with others. Longer ones get the model's mask."""

    def ask(self, questions: Sequence[SideQuestion]) -> list[float]:
        """The log-probability of each question's reply."""
        branches = all(len(each.tokens) + len(each.reply) < self._reach for each in questions)
        packs, totals = self._packed(questions, branches), [0.0] * len(questions)
        for start in range(0, len(packs), self._at_once):
            batch = packs[start : start + self._at_once]
            asked = [index for pack in batch for index, _, _ in pack.wanted]
            for index, log_probability in zip(asked, self._read(batch, branches), strict=True):
                totals[index] += log_probability
        return totals

    def _packed(self, questions: Sequence[SideQuestion], branches: bool) -> list[_Pack]:
        packs: list[_Pack] = []
        # In this order, each question shares the most with the one before it.
        for row, blind, read, index in sorted(
            (each.row, each.blind, [*each.tokens, *each.reply[:-1]], index)
            for index, each in enumerate(questions)
        ):
            pack = packs[-1] if packs and (packs[-1].row, packs[-1].blind) == (row, blind) else None
            if not pack or not (
                len(pack.shared_with(read)) == len(pack.tokens)
                or (branches and len(pack.tokens) < _FULL_PACK)
            ):
                packs.append(pack := _Pack(row, blind))
            pack.add(index, read, questions[index].reply)
        return packs

    def _read(self, packs: Sequence[_Pack], branches: bool) -> list[float]:
        device, width = self._seen.device, max(len(pack.tokens) for pack in packs)
        ids, seeing, columns = zip(*(pack.laid_out(width, branches) for pack in packs), strict=True)
        sees = torch.stack(seeing).to(device)
        rows = torch.tensor([pack.row for pack in packs], device=device)
        blind = torch.tensor([[pack.blind] for pack in packs], device=device)
        prefix = self._seen[rows] & ~(self._visual[rows] & blind)
        if branches:
            allowed = torch.cat([prefix[:, None].expand(-1, width, -1), sees], 2)[:, None]
            dtype = self._model.dtype
            mask = torch.zeros_like(allowed, dtype=dtype).masked_fill_(
                ~allowed, torch.finfo(dtype).min
            )
        else:
            mask = torch.cat([prefix, sees.any(2)], 1).long()
        cache = caches.fork(self._prefix)
        cache.reorder_cache(rows)
        wanted = [
            (at, column[place] - width, token)
            for at, (pack, column) in enumerate(zip(packs, columns, strict=True))
            for _, place, token in pack.wanted
        ]
        kept = -min(column for _, column, _ in wanted)
        logits: Tensor = self._model(
            input_ids=torch.stack(ids).to(device),
            attention_mask=mask,
            position_ids=self._start.index_select(-2, rows) + (sees.sum(2) - 1).clamp(min=0),
            cache=cache,
            use_cache=True,
            logits_to_keep=kept,
        ).logits[:, -kept:]
        totals = torch.stack([each.float().logsumexp(-1) for each in logits])
        at, column, token = torch.tensor(wanted, device=logits.device).unbind(1)
        found = logits[at, column, token].float() - totals[at, column]
        refuse_unless(~found.isnan().any(), self._model.dtype)
        result: list[float] = found.clamp(min=_IMPOSSIBLE).tolist()
        return result
