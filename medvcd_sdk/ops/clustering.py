"""Density-peak clustering with k nearest neighbours (DPC-kNN; Du et al. 2016)."""

from collections.abc import Callable

import torch
from torch import Tensor

NEIGHBOURS = 5
# Distances are taken a block of points at a time, so that memory grows linearly.
_BLOCK = 256


def rows_of(points: Tensor, index: Tensor) -> Tensor:
    """(..., n, width) and (..., m) give (..., m, width)."""
    return points.gather(-2, index.unsqueeze(-1).expand(*index.shape, points.shape[-1]))


def _by_block(count: int, compute: Callable[[slice], Tensor]) -> Tensor:
    parts = [compute(slice(start, start + _BLOCK)) for start in range(0, count, _BLOCK)]
    return torch.cat(parts, 1) if parts[1:] else parts[0]


def _distances(some: Tensor, points: Tensor, norms: Tensor) -> Tensor:
    """Squared distances, less the squared norm of `some`, which changes no row's order."""
    return torch.baddbmm(norms.unsqueeze(1), some, points.mT, alpha=-2)


def squared_norms(points: Tensor, valid: Tensor) -> Tensor:
    """Of (..., n, width) points. One that is not valid is infinitely far from all."""
    return points.square().sum(-1).div_(valid).nan_to_num_(torch.inf, torch.inf)


def densities(points: Tensor, norms: Tensor, neighbours: int) -> Tensor:
    """Log-densities of (sets, n, width) points, given their `squared_norms`.

    That is minus the mean squared distance to the nearest points, the point itself included.
    """
    count = min(neighbours, points.shape[1])
    nearest = _by_block(
        points.shape[1],
        lambda block: _distances(points[:, block], points, norms).topk(count, largest=False).values,
    )
    # A set may have fewer valid points than neighbours.
    found = nearest < torch.inf
    mean = nearest.nan_to_num_(posinf=0).sum(-1).div_(found.sum(-1)).add_(norms)
    return mean.div_(-points.shape[-1])


def _separations(points: Tensor, norms: Tensor) -> Tensor:
    """Each point's squared distance to the nearest one before it."""

    def nearest(block: slice) -> Tensor:
        distances = _distances(points[:, block], points[:, : block.stop], norms[:, : block.stop])
        later = distances.new_full(distances.shape[1:], torch.inf).triu_(block.start)
        return distances.add_(later).amin(-1)

    return _by_block(points.shape[1], nearest) + norms


def density_peaks(
    points: Tensor, valid: Tensor, clusters: int, neighbours: int = NEIGHBOURS
) -> Tensor:
    """Assign the valid `points`, (..., n, width), to clusters. Returns (..., clusters, n), bool.

    Centres are the points that are both dense and far from any denser point. Ties go to the earlier
    point, not to noise, and densities stay logarithms, since large keys make them underflow.
    """
    *sets, count, width = points.shape
    # Keys share a large offset, which would drown their differences in rounding.
    points = points - points[..., :1, :]
    norms, points = (
        squared_norms(points, valid).reshape(-1, count),
        points.reshape(-1, count, width),
    )
    density, order = densities(points, norms, neighbours).sort(descending=True, stable=True)
    ranked, norms = rows_of(points, order), norms.gather(1, order)
    separation = _separations(ranked, norms).clamp_(min=torch.finfo(points.dtype).tiny)
    peak = density.add_(separation.log_(), alpha=0.5).nan_to_num_(-torch.inf, torch.inf, -torch.inf)
    centres = peak.argsort(descending=True, stable=True)[:, :clusters]
    labels = _distances(points, rows_of(ranked, centres), norms.gather(1, centres)).argmin(-1)
    members = labels.unsqueeze(1) == torch.arange(clusters, device=points.device).unsqueeze(-1)
    return members.view(*sets, clusters, count) & valid.unsqueeze(-2)


def merge_shares(members: Tensor, weights: Tensor) -> Tensor:
    """Each member's share of its cluster, so that `shares @ x` gives the weighted means."""
    tiny = torch.finfo(weights.dtype).tiny
    shares = members * weights.clamp(min=tiny).unsqueeze(-2)
    return shares / shares.sum(-1, keepdim=True).clamp(min=tiny)
