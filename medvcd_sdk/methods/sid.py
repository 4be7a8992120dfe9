"""Self-Introspective Decoding (Huo et al., arXiv 2408.02032)."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from medvcd_sdk.methods.contrastive import Contrastive
from medvcd_sdk.methods.settings import require_layer
from medvcd_sdk.ops.selection import share_of
from medvcd_sdk.plugin.method import Attention, ContrastRow, Mix, Need


def all_but_least_attended(weights: Tensor, image: Tensor, keep_ratio: float) -> Tensor:
    """The image's keys without the `keep_ratio` of them that weigh least. All are (batch, keys)."""
    kept = share_of(image.sum(-1, keepdim=True), keep_ratio).clamp(min=1)
    heaviest_kept = weights.where(image, torch.inf).sort(-1).values.gather(-1, kept - 1)
    return image & (weights > heaviest_kept)


@dataclass(frozen=True, kw_only=True)
class SID(Contrastive):
    """Contrasts with a reading of only the visual tokens that an early layer attends to least.

    The authors read the whole prompt again that way, into a second cache. Here only the newest
    token does, so it still reads text that saw the whole image, and the contrast is milder.
    """

    name = "sid"

    alpha: float = 0.5
    keep_ratio: float = 100 / 576
    """The share of visual tokens that the contrast sees: the authors keep 100 of LLaVA's 576."""
    start_layer: int = 2
    """The others are hidden from this layer on. The layer before it chooses them at each step."""

    def __post_init__(self) -> None:
        super().__post_init__()
        self.require("keep_ratio", 0, 0.99, above=True)
        self.require("start_layer", 1, whole=True)

    @property
    def needs(self) -> frozenset[Need]:
        needs = {Need.ATTENTION, Need.CONTRAST_ROW, Need.IMAGE_IN_PROMPT, Need.EVERY_LAYER}
        return frozenset(needs if self.alpha else ())

    def check(self, depth: int, generation_config: Any) -> None:
        if self.alpha:
            require_layer("start_layer", self.start_layer, depth)

    def contrast_row(self) -> ContrastRow:
        return ContrastRow(hide=torch.zeros_like)

    def steers_layer(self, layer: int) -> bool:
        return layer == self.start_layer - 1

    def attend(self, attention: Attention) -> Mix:
        assert attention.visual is not None
        weights, image = attention.weights, (attention.visual & attention.visible)[:, 0]
        hidden = all_but_least_attended(weights.mean((1, 2)), image, self.keep_ratio)
        attention.hide_from_contrast(hidden)
        return Mix(weights)
