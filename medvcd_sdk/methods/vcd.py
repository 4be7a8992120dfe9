"""Visual Contrastive Decoding (Leng et al., arXiv 2311.16922)."""

from dataclasses import dataclass
from functools import partial

from medvcd_sdk.methods.contrastive import Contrastive
from medvcd_sdk.ops.noise import NOISE_STEPS, add_noise
from medvcd_sdk.plugin.method import Branch, Need, Prompt


@dataclass(frozen=True, kw_only=True)
class VCD(Contrastive):
    """Contrasts with the same prompt on a noised image, as the authors' code does.

    They draw new noise for each request. Here `seed` fixes it, so that a run repeats.
    """

    name = "vcd"
    branch_needs = frozenset({Need.PIXELS})

    noise_step: int = 500
    """How far the image is diffused, from 0 to 999."""
    seed: int = 0

    def __post_init__(self) -> None:
        super().__post_init__()
        self.require("noise_step", 0, NOISE_STEPS - 1, whole=True)
        self.require("seed", 0, 2**63, whole=True)

    def branch(self, prompt: Prompt) -> Branch:
        return Branch(distort=partial(add_noise, step=self.noise_step, seed=self.seed))
