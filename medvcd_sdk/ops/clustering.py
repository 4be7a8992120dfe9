"""Density-peak clustering with k nearest neighbours (DPC-kNN; Du et al. 2016)."""

from collections.abc import Iterator

import torch
from torch import Tensor

# Distances are taken a block of points at a time, so that memory grows linearly.
_BLOCK = 128


def rows_of(points: Tensor, index: Tensor) -> Tensor:
    """(..., n, width) and (..., m) give (..., m, width)."""
    return points.gather(-2, index.unsqueeze(-1).expand(*index.shape, points.shape[-1]))


def _distances(some: Tensor, points: Tensor, valid: Tensor) -> Iterator[Tensor]:
    """Squared distances from blocks of `some` to `points`; infinite to those not valid."""
    norms = points.square().sum(-1).masked_fill_(~valid, torch.inf).unsqueeze(1)
    for block in some.split(_BLOCK, 1):
        distances = torch.baddbmm(norms, block, points.mT, alpha=-2)
        yield distances.add_(block.square().sum(-1, keepdim=True))


def densities(points: Tensor, valid: Tensor, neighbours: int) -> tuple[Tensor, Tensor, Tensor]:
    """Log-densities of (sets, n, width) points, then their nearest points' distances and indices.

    A log-density is minus the mean squared distance to the nearest points, itself included.
    """
    count = min(neighbours, points.shape[1])
    blocks = [block.topk(count, largest=False) for block in _distances(points, points, valid)]
    distances, nearest = (torch.cat(parts, 1) for parts in zip(*blocks, strict=True))
    mean = distances.nan_to_num(posinf=0).sum(-1) / valid.sum(-1, keepdim=True).clamp(1, count)
    return (mean / -points.shape[-1]).masked_fill_(~valid, -torch.inf), distances, nearest


def _separations(points: Tensor, valid: Tensor, neighbours: int) -> tuple[Tensor, Tensor]:
    """Log-densities, and each point's squared distance to the nearest denser one."""
    density, distances, nearest = densities(points, valid, neighbours)
    rank = density.argsort(dim=-1, descending=True, stable=True).argsort(dim=-1)
    theirs = rank.gather(1, nearest.flatten(1)).view_as(nearest)
    separation = distances.masked_fill_(theirs >= rank.unsqueeze(-1), torch.inf).amin(-1)
    # Only the few points without a denser neighbour have to look further.
    lonely = separation.isinf() & valid
    index = lonely.byte().topk(max(1, int(lonely.sum(-1).max()))).indices
    blocks = _distances(rows_of(points, index), points, valid)
    further = [
        block.masked_fill_(rank.unsqueeze(1) >= own.unsqueeze(-1), torch.inf).amin(-1)
        for block, own in zip(blocks, rank.gather(1, index).split(_BLOCK, 1), strict=True)
    ]
    return density, separation.scatter_(1, index, torch.cat(further, 1))


def density_peaks(points: Tensor, valid: Tensor, clusters: int, neighbours: int = 5) -> Tensor:
    """Assign the valid `points`, (..., n, width), to clusters. Returns (..., clusters, n), bool.

    Centres are the points that are both dense and far from any denser point. Ties go to the earlier
    point, not to noise, and densities stay logarithms, since large keys make them underflow.
    """
    *sets, count, width = points.shape
    valid = valid.expand(*sets, count).reshape(-1, count)
    # Keys share a large offset, which would drown their differences in rounding.
    points = (points - points[..., :1, :]).reshape(-1, count, width)
    density, separation = _separations(points, valid, neighbours)
    tiny = torch.finfo(points.dtype).tiny
    peak = density.add(separation.clamp_(min=tiny).log_(), alpha=0.5).where(valid, -torch.inf)
    centres = peak.argsort(dim=-1, descending=True, stable=True)[:, :clusters]
    blocks = _distances(points, rows_of(points, centres), valid.gather(1, centres))
    labels = torch.cat([block.min(-1).indices for block in blocks], 1).where(valid, -1)
    members = labels.unsqueeze(1) == torch.arange(clusters, device=points.device).unsqueeze(-1)
    return members.view(*sets, clusters, count)


def merge_shares(members: Tensor, weights: Tensor) -> Tensor:
    """Each member's share of its cluster, so that `shares @ x` gives the weighted means."""
    tiny = torch.finfo(weights.dtype).tiny
    shares = members * weights.clamp(min=tiny).unsqueeze(-2)
    return shares / shares.sum(-1, keepdim=True).clamp(min=tiny)
