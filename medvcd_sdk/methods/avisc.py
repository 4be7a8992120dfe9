"""Attentional Vision Calibration (Woo et al., arXiv 2405.17820)."""

from dataclasses import dataclass

import torch
from torch import Tensor

from medvcd_sdk.methods.contrastive import Contrastive
from medvcd_sdk.plugin.method import Branch, Need, Prompt


def blind_tokens(attention: Tensor, layer_share: float, deviations: float) -> Tensor:
    """The visual tokens that draw outsized attention: (layers, tokens) to (tokens,), bool."""
    totals, order = attention.sum(1).sort(descending=True, stable=True)
    layers = 1 + int((totals.cumsum(0) < layer_share * totals.sum()).sum())
    drawn = attention[order[:layers]].mean(0)
    return drawn >= drawn.mean() + deviations * drawn.std(correction=int(len(drawn) > 1))


@dataclass(frozen=True, kw_only=True)
class AvisC(Contrastive):
    """Contrasts with a prompt in which only the "blind" visual tokens keep their embeddings.

    As in the authors' code, they are chosen once, by the prompt's last token. That code falls back
    to plain decoding if the branch gives NaN; here that is an error.
    """

    name = "avisc"
    branch_needs = frozenset({Need.ATTENTION, Need.IMAGE_IN_PROMPT})

    layer_share: float = 0.5
    """γ: use the layers that attend most to the image, until they hold this share of it."""
    deviations: float = 1.0
    """λ: a blind token draws this many standard deviations more attention than the mean."""

    def __post_init__(self) -> None:
        super().__post_init__()
        self.require("layer_share", 0, 1)
        self.require("deviations", 0)

    def steers_layer(self, layer: int) -> bool:
        return False  # It only reads the prompt's attention.

    def branch(self, prompt: Prompt) -> Branch:
        blank = prompt.visual.clone()
        attention = torch.stack([layer.to(blank.device) for layer in prompt.attention], 1)
        for row, visual in enumerate(prompt.visual):
            if visual.any():
                on_image = attention[row][:, visual]
                blank[row, visual] = ~blind_tokens(on_image, self.layer_share, self.deviations)
        return Branch(blank=blank)
