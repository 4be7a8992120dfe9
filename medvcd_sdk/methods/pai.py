"""Paying More Attention to Image (Liu et al., arXiv 2407.21771)."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from medvcd_sdk.errors import OptionError
from medvcd_sdk.ops.contrast import contrast
from medvcd_sdk.plugin.method import Attention, Branch, Method, Mix, Need, Prompt, Step


def boost(logits: Tensor, image: Tensor, alpha: float) -> Tensor:
    """Raise the attention logits on the image by α times their size."""
    return logits + alpha * logits.abs().where(image, 0)


@dataclass(frozen=True, kw_only=True)
class PAI(Method):
    """Boosts the attention on the image, and contrasts with the prompt without it.

    The defaults are those of the authors' README. Their code leaves the first token unboosted, and
    with it the whole of a yes/no answer; here it is boosted like the rest.
    """

    name = "pai"

    alpha: float = 0.2
    """Strength of the boost. 0 turns it off."""
    gamma: float = 1.1
    """Strength of the guidance. 1 turns it off, with its cutoff."""
    start_layer: int = 2
    """The boost acts from this layer to the last."""
    plausibility: float = 0.1

    def __post_init__(self) -> None:
        self.require("alpha", 0)
        self.require("gamma", 1)
        self.require("start_layer", 0, whole=True)
        self.require("plausibility", 0, 1)

    @property
    def needs(self) -> frozenset[Need]:
        needs = {Need.ATTENTION} if self.alpha else set()
        if self.gamma > 1:
            needs.add(Need.BRANCH)
        return frozenset(needs and {*needs, Need.IMAGE_IN_PROMPT})

    @property
    def cutoff(self) -> float:
        return self.plausibility if self.gamma > 1 else 0.0

    def parts(self) -> Sequence[str]:
        return ["attention boost"] * bool(self.alpha) + ["guidance"] * (self.gamma > 1)

    def check(self, depth: int, generation_config: Any) -> None:
        if self.alpha and self.start_layer >= depth:
            raise OptionError(
                f"start_layer={self.start_layer} leaves none of the decoder's {depth} layers to "
                f"boost. Pass at most {depth - 1}."
            )

    def steers_layer(self, layer: int) -> bool:
        return layer >= self.start_layer

    def attend(self, attention: Attention) -> Mix:
        if attention.layer < self.start_layer or attention.visual is None:
            return Mix(attention.weights)
        image = (attention.visual & attention.visible).unsqueeze(2)
        return Mix(boost(attention.logits, image, self.alpha).softmax(-1))

    def branch(self, prompt: Prompt) -> Branch:
        return Branch(without_image=True)

    def score(self, step: Step) -> Tensor:
        if step.contrast is None:
            return step.logits
        return contrast(step.logits.log_softmax(-1), step.contrast.log_softmax(-1), self.gamma - 1)
