"""What the baselines that contrast two prompts have in common."""

from dataclasses import dataclass
from typing import ClassVar

from torch import Tensor

from medvcd_sdk.ops.contrast import contrast
from medvcd_sdk.plugin.method import Method, Need, Step


@dataclass(frozen=True, kw_only=True)
class Contrastive(Method):
    """Scores (1 + α)·logits − α·(the branch's logits). A subclass supplies `branch`."""

    branch_needs: ClassVar[frozenset[Need]] = frozenset()
    """What `branch` asks of the model."""

    alpha: float = 1.0
    """Strength of the contrast. 0 turns it off, with its cutoff."""
    plausibility: float = 0.1

    def __post_init__(self) -> None:
        self.require("alpha", 0)
        self.require("plausibility", 0, 1)

    @property
    def needs(self) -> frozenset[Need]:
        return self.branch_needs | {Need.BRANCH} if self.alpha else frozenset()

    @property
    def cutoff(self) -> float:
        return self.plausibility if self.alpha else 0.0

    def score(self, step: Step) -> Tensor:
        if step.contrast is None:
            return step.logits
        return contrast(step.logits, step.contrast, self.alpha)
