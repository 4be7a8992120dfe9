"""Visual Information Steering with Token-logit Augmentation (Li et al., arXiv 2502.03628)."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import normalize

from medvcd_sdk.errors import OptionError
from medvcd_sdk.methods.settings import Banded
from medvcd_sdk.plugin.method import Branch, Need, Reading, States, Step


def steer(states: Tensor, direction: Tensor, strength: float) -> Tensor:
    """Turn states toward a unit direction, more so if they oppose it, and keep their length."""
    length: Tensor = states.norm(dim=-1, keepdim=True)
    opposed = (states @ direction.mT).clamp(max=0)
    return normalize(states.addcmul(length - opposed, direction, value=strength), dim=-1) * length


@dataclass(frozen=True, kw_only=True)
class VISTA(Banded):
    """Steers every MLP's output toward what the image adds, and mixes in late layers' logits.

    The head reads the states that enter `layers`. `strength` is the authors' for POPE. Theirs for
    captions, 0.17, makes SmolVLM-256M write nonsense. The direction is the plain difference of
    states, without the unit vector that their PCA of one sample adds.
    """

    name = "vista"
    authors_layers = range(26, 32)

    strength: float = 0.01
    """λ, of the steering. This is the authors' value for POPE. The 0.17 of their captions suits
    LLaVA-1.5, and makes SmolVLM write nonsense. 0 turns it off."""
    early_share: float = 0.3
    """γ: the share of the logits that is the mean of those layers'. 0 turns that off."""
    normed: bool = True
    """Whether their states pass the final norm. The authors' do not, which suits only a model
    whose states are about as large before that norm as after it."""

    def __post_init__(self) -> None:
        super().__post_init__()
        self.require("strength", 0)
        self.require("early_share", 0, 1)
        if not isinstance(self.normed, bool):
            raise OptionError(f"normed={self.normed!r} is not True or False.")

    @property
    def needs(self) -> frozenset[Need]:
        steering = {Need.HIDDEN_STATES, Need.IMAGE_IN_PROMPT} if self.strength else set()
        return frozenset(steering | ({Need.EARLY_LOGITS} if self.early_share else set()))

    @property
    def norms_early_logits(self) -> bool:
        return self.normed

    @property
    def edits_mlp(self) -> bool:
        return True

    def parts(self) -> Sequence[str]:
        return ["steering"] * bool(self.strength) + ["early logits"] * bool(self.early_share)

    def study_prompt(self, read: Callable[[Branch], Reading]) -> Mapping[str, Tensor]:
        seeing, blind = read(Branch()).states, read(Branch(without_image=True)).states
        wide = torch.promote_types(seeing.dtype, torch.float32)
        added = seeing.to(wide) - blind.to(wide)
        # A layer that the image has not reached differs by rounding, which points nowhere.
        rounding = max(torch.finfo(seeing.dtype).eps, 1e-4) * seeing.to(wide).norm(dim=-1)
        directions = normalize(added, dim=-1) * (added.norm(dim=-1) > rounding).unsqueeze(-1)
        # A tensor apiece, so that every layer compiles to the same code.
        return {str(layer): each.clone() for layer, each in enumerate(directions.split(1, 1))}

    def edit_states(self, states: States) -> Tensor:
        direction = states.studied[str(states.layer)]
        return steer(states.hidden.to(direction.dtype), direction, self.strength)

    def early_layers(self, depth: int) -> Sequence[int]:
        return self.band(depth)

    def score(self, step: Step) -> Tensor:
        if step.early is None:
            return step.logits
        return (1 - self.early_share) * step.logits + self.early_share * step.early.mean(1)
