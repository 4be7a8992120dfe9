"""Visual-aware token selection (VATS): Eq. 4 and 5."""

from fractions import Fraction
from functools import lru_cache

import torch
from torch import Tensor


def visual_saliency(to_image: Tensor, visible: Tensor) -> Tensor:
    """Eq. 5: the softmax, over tokens, of the attention that each gave to the image."""
    return to_image.where(visible, -torch.inf).softmax(-1)


def vats_scores(attention: Tensor, saliency: Tensor, saliency_weight: float) -> Tensor:
    """Eq. 4; higher means keep. (batch, heads, group, keys) gives (batch, heads, keys).

    The paper squares the logit q·k. Most logits are negative, so that ranks the least attended
    keys first; pass softmax weights instead. The query heads that share a key vote by their mean.
    """
    return attention.square().mean(-2).add(saliency, alpha=saliency_weight)


@lru_cache
def _fraction(ratio: float) -> Fraction:
    return Fraction(ratio).limit_denominator(10_000)


def share_of(count: Tensor, ratio: float) -> Tensor:
    """ceil(count * ratio), in integers so that 0.8 of 5,000 is never 4,001."""
    exact = _fraction(ratio)
    return (count * exact.numerator + (exact.denominator - 1)) // exact.denominator


def least_salient(
    scores: Tensor, visible: Tensor, protected: Tensor, keep_ratio: float
) -> tuple[Tensor, Tensor]:
    """The keys to prune so that `keep_ratio` of the visible ones remain.

    Rows of a padded batch prune different numbers, so this returns indices, (batch, heads, n), and
    which of them count, (batch, 1, n).
    """
    count = visible.sum(-1, keepdim=True)
    to_prune = count - share_of(count, keep_ratio).clamp(min=1)
    keys = scores.shape[-1]
    most = min(keys, int(keys * (1 - _fraction(keep_ratio))) + 1)
    order = scores.masked_fill(~visible | protected, torch.inf).argsort(dim=-1, stable=True)
    return order[..., :most], torch.arange(most, device=scores.device) < to_prune
