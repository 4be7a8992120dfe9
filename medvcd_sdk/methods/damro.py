"""DAMRO (Gong et al., arXiv 2410.04514)."""

from dataclasses import dataclass

import torch

from medvcd_sdk.errors import OptionError
from medvcd_sdk.methods.contrastive import Contrastive
from medvcd_sdk.plugin.method import Branch, Need, Prompt


@dataclass(frozen=True, kw_only=True)
class DAMRO(Contrastive):
    """Contrasts with the patches that the vision tower's class token attends to most.

    The authors published no code. This follows MedHEval's, which zeroes the other visual tokens'
    embeddings and so keeps the prompt's length.
    """

    name = "damro"
    branch_needs = frozenset({Need.CLASS_ATTENTION, Need.IMAGE_IN_PROMPT})

    alpha: float = 0.5
    outliers: int = 10
    """The visual tokens of a prompt that the branch keeps."""

    def __post_init__(self) -> None:
        super().__post_init__()
        self.require("outliers", 1, whole=True)

    def branch(self, prompt: Prompt) -> Branch:
        assert prompt.class_attention is not None
        for count in prompt.visual.sum(1).tolist():
            if 0 < count <= self.outliers:
                raise OptionError(
                    f"outliers={self.outliers} keeps all {count} visual tokens of a prompt, which "
                    "leaves nothing to contrast. Pass fewer."
                )
        drawn = prompt.class_attention.masked_fill(~prompt.visual, -torch.inf)
        outliers = drawn.argsort(dim=1, descending=True, stable=True)[:, : self.outliers]
        return Branch(blank=prompt.visual.scatter(1, outliers, False))
