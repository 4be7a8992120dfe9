"""A method on a vision tower that pools its patches with an attention head, as SigLIP's does.

The head's learnt query plays the newest token, and reads the patches as a decoder's
cross-attention would. The tower itself runs once, unsteered.
"""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import scaled_dot_product_attention

from medvcd_sdk.engine.attention import SteeredAttention
from medvcd_sdk.engine.memory import Memory
from medvcd_sdk.engine.passes import PromptPass, as_bias
from medvcd_sdk.errors import UnsupportedError
from medvcd_sdk.plugin.dual import DualAdapter, Pixels
from medvcd_sdk.plugin.method import Method, Need

BYPASSED = (
    "The vision tower ran without its usual attention, so the method cannot apply. "
    "Undo whatever replaced its `forward`."
)
# Queries whose weights are written out at once, so that no patches × patches matrix is held.
_BLOCK = 64


class SteeredPooling:
    """Hooks a copy's pooling head for one batch of images."""

    patches: Tensor
    """The tokens that are not padding, once the tower has begun: (images, tokens), bool."""

    def __init__(self, adapter: DualAdapter, method: Method, pixels: Pixels) -> None:
        self.adapter, self.method, self.pixels = adapter, method, pixels
        self.received: Tensor | None = None
        self.stopped: Tensor | None = None
        self.pooled = False
        (site,), layers = adapter.sites, adapter.layers
        adapter.sites = [replace(site, cross=True)]  # No key is the query's own.
        adapter.tap(site.module, self._pool)
        layers[0].register_forward_pre_hook(self._enter)
        if Need.HISTORY in method.needs:
            adapter.tap(adapter.blocks()[-1][1], self._sum_attention)
        row = method.contrast_row() if Need.CONTRAST_ROW in method.needs else None
        if row and row.stop_layer is not None and row.stop_layer < len(layers):
            layers[row.stop_layer].register_forward_pre_hook(self._stop)

    def features(self) -> Tensor:
        """The images' features under the method, and after them any contrast rows'."""
        features = self.adapter.image_features(self.pixels)
        if not self.pooled:
            raise UnsupportedError(BYPASSED)
        if self.stopped is None:
            return features
        return torch.cat([features.chunk(2)[0], self.adapter.pool(self.stopped).chunk(2)[1]])

    def _enter(self, _: nn.Module, args: tuple[Tensor, ...]) -> None:
        inputs = {"hidden_states": args[0], "pixel_values": self.pixels}
        self.patches = self.adapter.visual_tokens(inputs)

    def _stop(self, _: nn.Module, args: tuple[Tensor, ...]) -> None:
        self.stopped = args[0].clone()

    def _sum_attention(
        self, query: Tensor, key: Tensor, value: Tensor, _: Any, **options: Any
    ) -> tuple[Tensor, None]:
        """The last layer's usual attention, of which each patch's total is kept.

        One query has no history, and alone would show no sink. This layer's heads are not the
        pooling head's, so they are averaged.
        """
        patches, wide = self.patches.to(key.device), torch.promote_types(key.dtype, torch.float32)
        seen, scale = patches[:, None, None], options.get("scaling") or key.shape[-1] ** -0.5
        keys, bias = key.to(wide).mT * scale, as_bias(seen, wide)
        received = torch.zeros_like(patches, dtype=wide)
        with torch.autocast(key.device.type, enabled=False):
            for block, real in zip(query.split(_BLOCK, 2), patches.split(_BLOCK, 1), strict=True):
                weights = (block.to(wide) @ keys).add_(bias).softmax(-1).mean(1)
                received += (weights * real.unsqueeze(-1)).sum(1)
        self.received = received
        mask = None if patches.all() else seen
        output = scaled_dot_product_attention(query, key, value, mask, scale=scale)
        return output.transpose(1, 2), None

    def _pool(
        self, query: Tensor, key: Tensor, value: Tensor, _: Any, **options: Any
    ) -> tuple[Tensor, None]:
        """The head's attention. Contrast rows leave it as further images of the batch."""
        patches, history = self.patches.to(key.device), None
        if self.received is not None:
            sums = self.received.to(key.device)[:, None, None].repeat(1, key.shape[1], 1, 1)
            history = [Memory({"received": sums})]
        elif Need.HISTORY in self.method.needs:
            raise UnsupportedError(BYPASSED)
        attention = SteeredAttention(self.adapter, self.method, patches, patches, history=history)
        now = PromptPass(
            slot=0, length=attention.queries, real=patches, **attention.schedule.next(0)
        )
        queries = query.expand(-1, -1, attention.queries, -1)
        output = attention.attend(now, 0, queries, key, value, patches[:, None, None], **options)[0]
        self.pooled = True
        return torch.cat(output.split(1, 1)), None
