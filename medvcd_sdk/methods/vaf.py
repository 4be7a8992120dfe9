"""ClearSight's Visual Amplification Fusion (Yin et al., arXiv 2503.13107)."""

from dataclasses import dataclass

from torch import Tensor

from medvcd_sdk.methods.settings import Banded
from medvcd_sdk.plugin.attention import PromptAttention
from medvcd_sdk.plugin.method import Attention, Mix, Need


@dataclass(frozen=True, kw_only=True)
class VAF(Banded):
    """In the middle layers, scales the attention logits of every token that follows the image.

    As in the authors' code the logits are multiplied, so a negative one on the image falls.
    """

    name = "vaf"
    authors_layers = range(9, 15)

    enhance: float = 1.15
    """Multiplies the logits on the image."""
    suppress: float = 0.95
    """Multiplies those on the system prompt, which is all that comes before the first image."""

    def __post_init__(self) -> None:
        super().__post_init__()
        self.require("enhance", 1, 100)
        self.require("suppress", 0.01, 1)

    @property
    def needs(self) -> frozenset[Need]:
        needs = {Need.ATTENTION, Need.PROMPT_ATTENTION, Need.EVERY_LAYER}
        return frozenset(() if self.enhance == self.suppress else needs)

    def steers_layer(self, layer: int) -> bool:
        return layer in self.band(self.decoder_depth)

    def attend_prompt(self, attention: PromptAttention) -> Tensor:
        factors = self._factors(attention.visual).where(attention.after_image, 1)
        return attention.logits * factors

    def attend(self, attention: Attention) -> Mix:
        if attention.visual is None or not self.steers_layer(attention.layer):
            return Mix(attention.weights)
        return Mix((attention.logits * self._factors(attention.visual).unsqueeze(2)).softmax(-1))

    def _factors(self, visual: Tensor) -> Tensor:
        so_far = visual.cumsum(-1)
        # Once the image has left a sliding window, so has all that came before it.
        system = (so_far == 0) & (so_far[..., -1:] > 0)
        return 1 + (self.enhance - 1) * visual + (self.suppress - 1) * system
