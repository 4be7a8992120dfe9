"""Contrastive decoding: Eq. 6, its random mask and the plausibility cutoff."""

import math

import torch
from torch import Tensor

from medvcd_sdk.ops.selection import share_of


def contrast(logits: Tensor, distorted: Tensor, alpha: float | Tensor) -> Tensor:
    """Eq. 6: (1 + α)·logits − α·distorted. A token that either side bans keeps its own logit."""
    return logits + alpha * (logits - distorted).nan_to_num(nan=0.0, posinf=0.0, neginf=0.0)


def plausible(logits: Tensor, plausibility: float) -> Tensor:
    """The tokens with at least `plausibility` times the best token's probability."""
    return logits >= logits.amax(-1, keepdim=True) + math.log(plausibility)


def random_subset(members: Tensor, ratio: float, seed: int) -> Tensor:
    """A random `ratio` of each row's members, whatever the row's place or padding."""
    chosen = torch.zeros_like(members, device="cpu")
    for row, places in zip(chosen, members.cpu(), strict=True):
        count = places.sum()
        order = torch.randperm(int(count), generator=torch.Generator().manual_seed(seed))
        row[places] = order < share_of(count, ratio)
    return chosen.to(members.device)
