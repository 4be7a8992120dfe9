"""Multi-Modal Mutual-Information Decoding (Favero et al., arXiv 2403.14003)."""

from dataclasses import dataclass

from torch import Tensor

from medvcd_sdk.ops.contrast import contrast
from medvcd_sdk.plugin.method import Branch, Method, Need, Prompt, Step

# At e^10 the contrast alone picks among the plausible tokens. More would only overflow.
_LARGEST_EXPONENT = 10


@dataclass(frozen=True, kw_only=True)
class M3ID(Method):
    """Contrasts with the prompt without its image, more strongly as the answer grows.

    The authors published no code. This follows AvisC's, as MedHEval does: it corrects every token,
    however sure the model is.
    """

    name = "m3id"

    decay: float = 0.02
    """λ: the contrast's weight at token t = 1, 2, … is exp(λt) − 1."""
    plausibility: float = 0.1

    def __post_init__(self) -> None:
        self.require("decay", 0, above=True)
        self.require("plausibility", 0, 1)

    @property
    def needs(self) -> frozenset[Need]:
        return frozenset({Need.BRANCH, Need.IMAGE_IN_PROMPT})

    @property
    def cutoff(self) -> float:
        return self.plausibility

    def branch(self, prompt: Prompt) -> Branch:
        return Branch(without_image=True)

    def score(self, step: Step) -> Tensor:
        assert step.contrast is not None
        exponent = self.decay * (step.index.to(step.logits) + 1)
        weight = exponent.clamp(max=_LARGEST_EXPONENT).expm1()
        return contrast(step.logits.log_softmax(-1), step.contrast.log_softmax(-1), weight)
