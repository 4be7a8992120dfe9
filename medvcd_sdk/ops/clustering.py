"""Density-peak clustering with k nearest neighbours (DPC-kNN; Du et al. 2016)."""

from collections.abc import Iterator

import torch
from torch import Tensor

# Distances are taken a block of points at a time, so that memory grows linearly.
_BLOCK = 128


def _squared_distances(points: Tensor, others: Tensor) -> Tensor:
    norms = points.square().sum(-1, keepdim=True) + others.square().sum(-1).unsqueeze(-2)
    return norms.sub_(points @ others.mT, alpha=2).clamp_(min=0)


def _blocks(points: Tensor) -> Iterator[tuple[slice, Tensor]]:
    for start in range(0, points.shape[-2], _BLOCK):
        block = slice(start, start + _BLOCK)
        yield block, _squared_distances(points[..., block, :], points)


def log_density(points: Tensor, valid: Tensor, neighbours: int) -> Tensor:
    """Minus each point's mean squared distance to its nearest points, itself included."""
    parts = []
    for _, distances in _blocks(points):
        distances.masked_fill_(~valid.unsqueeze(-2), torch.inf)
        nearest = distances.topk(min(neighbours, points.shape[-2]), largest=False).values
        parts.append(-nearest.masked_fill(nearest.isinf(), torch.nan).nanmean(-1))
    return (torch.cat(parts, -1) / points.shape[-1]).masked_fill(~valid, -torch.inf)


def density_peaks(points: Tensor, valid: Tensor, clusters: int, neighbours: int = 5) -> Tensor:
    """Assign the valid `points`, (..., n, width), to clusters. Returns (..., clusters, n), bool.

    Centres are the points that are both dense and far from any denser point. Ties go to the earlier
    point, not to noise, and densities stay logarithms, since large keys make them underflow.
    """
    valid = valid.expand(points.shape[:-1])
    # Keys share a large offset, which would drown their differences in rounding.
    points = points - points[..., :1, :]
    density = log_density(points, valid, neighbours)
    rank = density.argsort(dim=-1, descending=True, stable=True).argsort(dim=-1)
    separation = torch.cat(
        [
            distances.masked_fill_(rank.unsqueeze(-2) >= rank[..., block, None], torch.inf).amin(-1)
            for block, distances in _blocks(points)
        ],
        -1,
    )
    tiny = torch.finfo(points.dtype).tiny
    peak = (density + separation.clamp(min=tiny).log() / 2).masked_fill(~valid, -torch.inf)
    chosen = peak.argsort(dim=-1, descending=True, stable=True)[..., :clusters]
    distances = _squared_distances(points.take_along_dim(chosen.unsqueeze(-1), -2), points)
    distances.masked_fill_(~valid.gather(-1, chosen).unsqueeze(-1), torch.inf)
    labels = torch.arange(clusters, device=points.device).unsqueeze(-1)
    return (distances.min(-2, keepdim=True).indices == labels) & valid.unsqueeze(-2)


def merge_shares(members: Tensor, weights: Tensor) -> Tensor:
    """Each member's share of its cluster, so that `shares @ x` gives the weighted means."""
    tiny = torch.finfo(weights.dtype).tiny
    shares = members * weights.clamp(min=tiny).unsqueeze(-2)
    return shares / shares.sum(-1, keepdim=True).clamp(min=tiny)
