"""Decoding by Contrasting Layers (Chuang et al., arXiv 2309.03883)."""

import math
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Literal

import torch
from torch import Tensor

from medvcd_sdk.errors import OptionError
from medvcd_sdk.ops import MASKED
from medvcd_sdk.ops.contrast import plausible
from medvcd_sdk.plugin.method import Method, Need, Step

_WIDEST_SPAN = 20


def divergence(final: Tensor, early: Tensor) -> Tensor:
    """The mean of KL(m‖final) and KL(m‖early), where m is their mixture. Takes log-probabilities.

    This is the authors' code. The Jensen-Shannon divergence of their paper has m second.
    """
    mixture = torch.logaddexp(final, early) - math.log(2)
    terms = mixture.exp() * (mixture - (final + early) / 2)
    # A token that the model itself bans would make every layer infinitely far.
    return terms.where(final > MASKED, 0).sum(-1)


@dataclass(frozen=True, kw_only=True)
class DoLa(Method):
    """Contrasts each token with the early layer that disagrees most with the last.

    As in the authors' code, early states reach the head without the final norm, and disagreement
    is the KL divergence from the mixture. The candidate layers scale with the depth.
    """

    name = "dola"
    generation_defaults: ClassVar[Mapping[str, Any]] = {"repetition_penalty": 1.2}

    layers: Literal["low", "high"] | Sequence[int] = "low"
    """The candidates; 0 is the embeddings. "low" and "high" are every other layer of that half of
    the decoder, or of its 20 lowest or highest layers."""
    plausibility: float = 0.1

    def __post_init__(self) -> None:
        self.require("plausibility", 0, 1)
        layers = self.layers
        if layers in ("low", "high"):
            return
        if not (
            isinstance(layers, Sequence)
            and layers
            and all(type(layer) is int and layer >= 0 for layer in layers)
        ):
            raise OptionError(
                f"layers={layers!r} is not 'low', 'high' or a list of layers such as [0, 2, 4]."
            )
        object.__setattr__(self, "layers", tuple(sorted(set(layers))))

    @property
    def needs(self) -> frozenset[Need]:
        return frozenset({Need.EARLY_LOGITS})

    @property
    def cutoff(self) -> float:
        return self.plausibility

    def check(self, depth: int, generation_config: Any) -> None:
        if (deepest := max(self.early_layers(depth))) >= depth:
            raise OptionError(
                f"layers holds {deepest}, but the decoder's are numbered 0 to {depth - 1}."
            )

    def early_layers(self, depth: int) -> Sequence[int]:
        if not isinstance(self.layers, str):
            return self.layers
        span = min(max(depth // 2, 1), _WIDEST_SPAN)
        return range(0, span, 2) if self.layers == "low" else range(depth - span, depth, 2)

    def score(self, step: Step) -> Tensor:
        assert step.early is not None
        final, early = step.logits.log_softmax(-1), step.early.log_softmax(-1)
        farthest = divergence(final.unsqueeze(1), early).argmax(1)
        # `take_along_dim` would tie a compiled step to one number of rows.
        return final - early.gather(1, farthest[:, None, None].expand_as(early[:, :1])).squeeze(1)

    def log_probabilities(self, step: Step, scored: Tensor) -> Tensor:
        """The score is a ratio, which rare tokens win. So it shares out only the plausible mass."""
        own = step.logits.log_softmax(-1)
        kept = plausible(own, self.plausibility or sys.float_info.min)
        mass = own.where(kept, -torch.inf).logsumexp(-1, keepdim=True)
        return (scored.where(kept, -torch.inf).log_softmax(-1) + mass).where(kept, own)
