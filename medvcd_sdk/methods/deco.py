"""Dynamic Correction Decoding (Wang et al., arXiv 2410.11779)."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from medvcd_sdk.methods.settings import Banded
from medvcd_sdk.plugin.method import Need, Step

# Taken from the logit of each token that is no candidate. That leaves it no probability, yet the
# search still has a best token if the caller bans every candidate.
_DROP = 1000.0


@dataclass(frozen=True, kw_only=True)
class DeCo(Banded):
    """Adds the logits of the earlier layer that is surest of one of the likeliest tokens.

    The head reads the states that enter `layers`, through the final norm.
    """

    name = "deco"
    authors_layers = range(20, 29)

    alpha: float = 0.6
    """The weight of those logits, times how sure that layer is. 0 turns the method off."""
    candidates: int = 20
    """Only the likeliest tokens may be chosen: at most this many, the authors' top-k."""
    candidate_mass: float = 0.9
    """And no more than it takes to hold this much probability, their top-p."""

    def __post_init__(self) -> None:
        super().__post_init__()
        self.require("alpha", 0, 5)
        self.require("candidates", 1, whole=True)
        self.require("candidate_mass", 0, 1, above=True)

    @property
    def needs(self) -> frozenset[Need]:
        return frozenset({Need.EARLY_LOGITS} if self.alpha else ())

    @property
    def norms_early_logits(self) -> bool:
        return True

    def early_layers(self, depth: int) -> Sequence[int]:
        return self.band(depth)

    def score(self, step: Step) -> Tensor:
        logits, early = step.logits, step.early
        if early is None:
            return logits
        likely, tokens = logits.softmax(-1).topk(min(self.candidates, logits.shape[-1]))
        counts = likely.cumsum(-1) - likely < self.candidate_mass
        on_candidates = early.softmax(-1).gather(-1, tokens[:, None].expand(-1, early.shape[1], -1))
        sureness, layer = (on_candidates * counts.unsqueeze(1)).amax(-1).max(-1, keepdim=True)
        anchor = early.gather(1, layer[:, None].expand(-1, -1, early.shape[2])).squeeze(1)
        dropped = torch.ones_like(logits).scatter(-1, tokens, (~counts).to(logits))
        return logits + self.alpha * sureness * anchor - _DROP * dropped

    def log_probabilities(self, step: Step, scored: Tensor) -> Tensor:
        dropped = scored < step.logits - _DROP / 2
        return (scored + _DROP * dropped).log_softmax(-1)
