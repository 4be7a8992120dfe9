"""A method on a dual encoder, in one pass through its vision tower.

The class token plays the newest token: the patches are its prompt, and a copy of it is the contrast
row. Positions are in the embeddings already, so the layers may take the tokens in any order.
A tower that pools with an attention head instead is steered in `pooling`.
"""

from collections.abc import Mapping
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.functional import normalize

from medvcd_sdk.engine.attention import SteeredAttention
from medvcd_sdk.engine.cutoff import Scored, cut_off, refuse_unless
from medvcd_sdk.engine.passes import PromptPass
from medvcd_sdk.engine.pooling import BYPASSED, SteeredPooling
from medvcd_sdk.errors import UnsupportedError
from medvcd_sdk.plugin.dual import DualAdapter, Pixels, check_rows
from medvcd_sdk.plugin.method import ATTENTION_NEEDS, Method, Need, Step

_TEXTS_AT_ONCE = 64


class Similarities(NamedTuple):
    """How well each candidate text fits each image."""

    logits: Tensor
    """Under the method, before its cutoff: (images, candidates), float32 or wider."""
    best: Tensor
    """Each image's best candidate among those that pass the cutoff: (images,)."""


class _Steering:
    """Hooks a copy's tower, whose output then has the contrast rows after the images' own."""

    def __init__(self, adapter: DualAdapter, method: Method) -> None:
        self.adapter, self.method = adapter, method
        self.stopped: Tensor | None = None
        self.running: tuple[SteeredAttention, PromptPass, Tensor] | None = None
        """Once the tower's first layer has shown how many patches there are."""
        for index, site in enumerate(adapter.sites):
            adapter.tap(site.module, partial(self._attend, index))
        layers = adapter.layers
        layers[0].register_forward_pre_hook(self._enter)
        layers[-1].register_forward_hook(self._leave)
        row = method.contrast_row() if Need.CONTRAST_ROW in method.needs else None
        if row and row.stop_layer and row.stop_layer < len(layers):
            layers[row.stop_layer].register_forward_pre_hook(self._stop)

    def _enter(self, _: nn.Module, args: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
        states = args[0].roll(-1, 1)
        visual = self.adapter.visual_tokens({"hidden_states": args[0]}).roll(-1, 1)
        real = torch.ones_like(visual)
        attention = SteeredAttention(self.adapter, self.method, visual, real)
        slot, length = states.shape[1] - 1, states.shape[1] + attention.queries - 1
        now = PromptPass(slot=slot, length=length, real=real, **attention.schedule.next(0))
        if attention.contrast_row:
            if attention.contrast_row.stop_layer == 0:
                seen = attention.state.seen_by_contrast().unsqueeze(-1)
                self.stopped = states.where(seen, torch.nan).nanmean(1)
            states = torch.cat([states, states[:, -1:]], 1)
        attention.state.reserve(length)
        # With no mask the engine would take the attention to be causal.
        self.running = attention, now, real.new_ones(1, 1, 1, length)
        return (states, *args[1:])

    def _attend(
        self, index: int, query: Tensor, key: Tensor, value: Tensor, _: None, **options: Any
    ) -> tuple[Tensor, None]:
        assert self.running
        attention, now, mask = self.running
        return attention.attend(now, index, query, key, value, mask.to(key.device), **options)

    def _stop(self, _: nn.Module, args: tuple[Tensor, ...]) -> None:
        self.stopped = args[0][:, -1].clone()

    def _leave(self, _: nn.Module, args: tuple[Tensor, ...], states: Tensor) -> Tensor:
        assert self.running
        attention, now = self.running[:2]
        if now.notes.sites_run != len(attention.sites):
            raise UnsupportedError(BYPASSED)
        rows = list(states[:, -attention.queries :].unbind(1))
        if self.stopped is not None:
            rows[1] = self.stopped.to(states)
        # Each is now a class token at index 0, which the model's own head reads.
        return torch.cat(rows).unsqueeze(1)


def unit_length(features: Tensor) -> Tensor:
    """Each row scaled to length 1, in float32 or wider."""
    return normalize(features.to(torch.promote_types(features.dtype, torch.float32)), dim=-1)


def _image_features(adapter: DualAdapter, method: Method, pixels: Pixels) -> Tensor:
    """The images' features under the method, and after them any contrast rows'."""
    if method.needs & ATTENTION_NEEDS:
        if adapter.pooling_attention:
            return SteeredPooling(adapter, method, pixels).features()
        _Steering(adapter, method)
    return adapter.image_features(pixels)


@torch.no_grad()
def similarities(
    adapter: DualAdapter,
    method: Method,
    pixel_values: Pixels,
    input_ids: Tensor,
    attention_mask: Tensor | None,
) -> Step:
    """Each image's logits for every candidate, and its contrast row's. `adapter` is a copy's."""
    adapter.check_pixels(pixel_values)
    count = len(pixel_values["pixel_values"] if isinstance(pixel_values, Mapping) else pixel_values)
    check_rows("input_ids", input_ids, 2)
    adapter.model.eval()  # open_clip hands its models over with dropout on.
    images = unit_length(_image_features(adapter, method, pixel_values))
    texts = []
    for start in range(0, len(input_ids), _TEXTS_AT_ONCE):
        rows = slice(start, start + _TEXTS_AT_ONCE)
        mask = None if attention_mask is None else attention_mask[rows]
        texts.append(unit_length(adapter.text_features(input_ids[rows], mask)))
    logits = adapter.logits(images @ torch.cat(texts).to(images).T)
    own, *contrast = logits.split(count)
    return Step(torch.tensor(0), own, contrast[0] if contrast else None, None)


def decide(method: Method, step: Step, dtype: torch.dtype) -> Similarities:
    """The method's logits for `step`, and the best candidate that passes its cutoff."""
    scored = Scored(step, method.score(step))
    refuse_unless(scored.finite(), dtype)
    return Similarities(scored.logits, cut_off(scored.logits, scored, method.cutoff).argmax(-1))
