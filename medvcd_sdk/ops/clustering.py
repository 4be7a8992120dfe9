"""Density-peak clustering with k nearest neighbours (DPC-kNN; Du et al. 2016)."""

import torch
from torch import Tensor

NEIGHBOURS = 5
# Distances are taken a block of points at a time, so that memory grows linearly.
_BLOCK = 256


def rows_of(points: Tensor, index: Tensor) -> Tensor:
    """(..., n, width) and (..., m) give (..., m, width)."""
    return points.gather(-2, index.unsqueeze(-1).expand(*index.shape, points.shape[-1]))


def _blocks(count: int) -> list[slice]:
    return [slice(start, start + _BLOCK) for start in range(0, count, _BLOCK)]


def _distances(some: Tensor, points: Tensor, norms: Tensor) -> Tensor:
    """Squared distances, less the squared norm of `some`, which changes no row's order."""
    return torch.baddbmm(norms.unsqueeze(1), some, points.mT, alpha=-2)


def _norms(points: Tensor, valid: Tensor) -> Tensor:
    """Squared norms. A point that is not valid is infinitely far from all."""
    return points.square().sum(-1).where(valid, torch.inf)


def densities(points: Tensor, valid: Tensor, neighbours: int) -> Tensor:
    """Log-densities of (sets, n, width) points.

    That is minus the mean squared distance to the nearest points, the point itself included.
    """
    norms, count = _norms(points, valid), min(neighbours, points.shape[1])
    nearest = [
        _distances(points[:, block], points, norms).topk(count, largest=False).values
        for block in _blocks(points.shape[1])
    ]
    total = (torch.cat(nearest, 1) + norms.unsqueeze(-1)).nan_to_num(posinf=0).sum(-1)
    terms = valid.sum(-1, keepdim=True).clamp(max=count) * -points.shape[-1]
    return (total / terms).where(valid, -torch.inf)


def _separations(points: Tensor, norms: Tensor) -> Tensor:
    """Each point's squared distance to the nearest one before it."""
    nearest = []
    for block in _blocks(points.shape[1]):
        distances = _distances(points[:, block], points[:, : block.stop], norms[:, : block.stop])
        later = distances.new_full(distances.shape[1:], torch.inf).triu(block.start)
        nearest.append(distances.add_(later).amin(-1))
    return torch.cat(nearest, 1) + norms


def density_peaks(
    points: Tensor, valid: Tensor, clusters: int, neighbours: int = NEIGHBOURS
) -> Tensor:
    """Assign the valid `points`, (..., n, width), to clusters. Returns (..., clusters, n), bool.

    Centres are the points that are both dense and far from any denser point. Ties go to the earlier
    point, not to noise, and densities stay logarithms, since large keys make them underflow.
    """
    *sets, count, width = points.shape
    valid = valid.expand(*sets, count).reshape(-1, count)
    # Keys share a large offset, which would drown their differences in rounding.
    points = (points - points[..., :1, :]).reshape(-1, count, width)
    density, order = densities(points, valid, neighbours).sort(descending=True, stable=True)
    ranked, counts = rows_of(points, order), valid.gather(1, order)
    norms = _norms(ranked, counts)
    separation = _separations(ranked, norms).clamp(min=torch.finfo(points.dtype).tiny)
    peak = density.add(separation.log(), alpha=0.5).where(counts, -torch.inf)
    centres = peak.argsort(descending=True, stable=True)[:, :clusters]
    distances = _distances(points, rows_of(ranked, centres), norms.gather(1, centres))
    labels = distances.min(-1).indices.where(valid, -1)
    members = labels.unsqueeze(1) == torch.arange(clusters, device=points.device).unsqueeze(-1)
    return members.view(*sets, clusters, count)


def merge_shares(members: Tensor, weights: Tensor) -> Tensor:
    """Each member's share of its cluster, so that `shares @ x` gives the weighted means."""
    tiny = torch.finfo(weights.dtype).tiny
    shares = members * weights.clamp(min=tiny).unsqueeze(-2)
    return shares / shares.sum(-1, keepdim=True).clamp(min=tiny)
