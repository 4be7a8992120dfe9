"""Reads the part of a prompt that ends with its images once, for all questions and methods."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from transformers import DynamicCache, DynamicLayer, GenerationMixin

from medvcd_sdk.engine.resume import READS_AFRESH, state_of
from medvcd_sdk.engine.tokens import map_tokens, media_of
from medvcd_sdk.engine.wrapped import Wrapped
from medvcd_sdk.hf.caches import fork
from medvcd_sdk.plugin.method import Need
from medvcd_sdk.store import Store, bytes_in, content_key

Inputs = dict[str, Any]

# Reading a prefix apart costs a lone question one more pass, which only a long prefix repays.
_WORTH_A_PASS = 256
# Text that follows a cache is read under a dense mask, which grows with the square of its length.
_LONGEST_QUESTION = 2048


def _size(cache: Any) -> int:
    state = state_of(cache)
    assert state and state.history
    layers = [(layer.keys, layer.values) for layer in cache.layers]
    return bytes_in((layers, [m.per_key for m in state.history], state.embeddings, state.media))


class Prefixes(Store):
    """The caches of prompts' prefixes, up to `limit` bytes."""

    def __init__(self, limit: int) -> None:
        super().__init__(limit, _size)

    @staticmethod
    def serve(wrapped: Wrapped) -> bool:
        """Whether a prefix's cache is the same whatever follows it, and however that is padded."""
        adapter, method = wrapped.adapter, wrapped.method
        model = adapter.model
        rope = getattr(model.config.get_text_config(), "rope_parameters", None) or {}
        return (
            method.needs.isdisjoint(READS_AFRESH)
            and method.search() is None
            and type(model).generate is GenerationMixin.generate
            and not (adapter.lacks(Need.HISTORY) or adapter.lacks(Need.IMAGE_IN_PROMPT))
            and rope.get("rope_type") != "longrope"
            and all(
                type(layer) is DynamicLayer for layer in DynamicCache(config=model.config).layers
            )
        )

    def batch(self, wrapped: Wrapped, rows: Sequence[Inputs]) -> Inputs | None:
        """One batch on a cached prefix, from single prompts; None if they do not share one."""
        adapter = wrapped.adapter
        names = adapter.per_token_inputs
        visual = adapter.visual_tokens(rows[0])[0].nonzero()
        # Token types mark spans that see ahead, such as PaliGemma's whole prompt.
        if not len(visual) or "token_type_ids" in rows[0]:
            return None
        end = int(visual[-1]) + 1
        # The choice rests on the call alone, so that what is cached never changes the rounding.
        longest = max(row["input_ids"].shape[1] for row in rows) - end
        if (len(rows) == 1 and end < _WORTH_A_PASS) or longest > _LONGEST_QUESTION:
            return None

        # Rows often hold the very same pixels, which are then hashed once.
        media = {tuple(map(id, m.values())): m for m in (media_of(adapter, row) for row in rows)}
        images = set(map(content_key, media.values()))
        keys = {content_key(row["input_ids"][:, :end], one) for row in rows for one in images}
        if len(keys) > 1 or any(row["input_ids"].shape[1] <= end for row in rows):
            return None
        prefix = map_tokens(rows[0], names, lambda value: value[:, : end + 1])
        cache = self.get(keys.pop(), lambda: wrapped.prefill(**prefix))
        if not ((state := state_of(cache)) and state.reusable):
            return None

        def join(name: str) -> Tensor:
            # Padding goes between prefix and question, which keeps the prefix in one place.
            filler = int(rows[0][name][0, -1]) if name == "input_ids" else 0
            tails = [row[name][0, end:] for row in rows]
            padded = pad_sequence(
                tails, batch_first=True, padding_value=filler, padding_side="left"
            )
            return torch.cat([torch.cat([row[name][:, :end] for row in rows]), padded], 1)

        return {name: join(name) for name in names if name in rows[0]} | {"cache": fork(cache)}
