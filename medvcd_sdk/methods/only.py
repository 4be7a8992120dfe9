"""One-Layer Intervention (Wan et al., arXiv 2507.00898)."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from medvcd_sdk.errors import OptionError
from medvcd_sdk.ops.contrast import contrast
from medvcd_sdk.plugin.method import Attention, ContrastRow, Method, Mix, Need, Shortcut, Step

# The authors' shares of the token's own state in the contrast: entering the last layer, and after.
_ENTERING, _FINAL = 0.2, 0.5


def without_peaks(weights: Tensor, among: Tensor) -> Tensor:
    """The weights `among` some keys, less those over a standard deviation above their mean."""
    count, weights = among.sum(-1, keepdim=True), weights * among
    excess = (weights - weights.sum(-1, keepdim=True) / count.clamp(min=1)) * among
    deviation: Tensor = excess.norm(dim=-1, keepdim=True) / (count - 1).clamp(min=1).sqrt()
    return weights * (excess <= deviation)


def textual_heads(weights: Tensor, image: Tensor, visible: Tensor) -> Tensor:
    """The weights without their peaks, in the heads of high text-to-visual entropy ratio alone.

    `weights` is (batch, heads, group, keys), and the others (batch, 1, 1, keys) bool.
    """
    first = visible & (visible.cumsum(-1) == 1) & ~image  # It draws attention that means nothing.
    parts = without_peaks(weights, torch.stack([visible & ~image & ~first, visible & image]))
    shares = parts / parts.sum(-1, keepdim=True)
    on_text, on_image = torch.special.entr(shares).sum(-1, keepdim=True)
    ratio: Tensor = (on_text / on_image).nan_to_num(nan=0.0, posinf=0.0)
    return (parts.sum(0) + weights * first) * (ratio >= ratio.mean((1, 2), keepdim=True))


@dataclass(frozen=True, kw_only=True)
class ONLY(Method):
    """Makes second logits from one layer's text-leaning heads. They are added to the model's own
    where the two agree, and contrasted with them where they do not.

    As in the authors' code for LLaVA, those heads' output skips to the last layer's MLP.
    """

    name = "only"
    measures_image = False

    layer: int = 0
    """The layer whose heads are chosen."""
    agreement: float = 3.0
    """α₁: the weight of the second logits where the two agree."""
    alpha: float = 1.0
    """α₂: the strength of the contrast where they do not."""
    threshold: float = 0.25
    """γ: they agree if their probabilities differ by less than this in all. The authors use 0.25
    for captions and 0.2 for POPE."""
    plausibility: float = 0.1

    def __post_init__(self) -> None:
        self.require("layer", 0, whole=True)
        self.require("agreement", 0)
        self.require("alpha", 0)
        self.require("threshold", 0, 2)
        self.require("plausibility", 0, 1)

    @property
    def needs(self) -> frozenset[Need]:
        needs = {Need.ATTENTION, Need.CONTRAST_ROW, Need.IMAGE_IN_PROMPT, Need.EVERY_LAYER}
        return frozenset(needs if self.alpha or self.agreement else ())

    @property
    def cutoff(self) -> float:
        return self.plausibility if self.needs else 0.0

    def check(self, depth: int, generation_config: Any) -> None:
        if self.layer >= depth - 1:
            raise OptionError(f"layer={self.layer} is not before the decoder's last, {depth - 1}.")

    def contrast_row(self) -> ContrastRow:
        return ContrastRow(torch.zeros_like, shortcut=Shortcut(self.layer, _ENTERING))

    def steers_layer(self, layer: int) -> bool:
        return layer == self.layer

    def attend(self, attention: Attention) -> Mix:
        assert attention.visual is not None
        keys = attention.visual.unsqueeze(2), attention.visible.unsqueeze(2)
        return Mix(attention.weights, contrast_weights=textual_heads(attention.weights, *keys))

    def score(self, step: Step) -> Tensor:
        if step.contrast is None:
            return step.logits
        logits, textual = step.logits, step.contrast + _FINAL * step.logits
        distance = (logits.softmax(-1) - textual.softmax(-1)).abs().sum(-1, keepdim=True)
        together = logits + self.agreement * textual
        return together.where(distance < self.threshold, contrast(logits, textual, self.alpha))
