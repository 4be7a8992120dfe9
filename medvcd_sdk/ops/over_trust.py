"""OPERA's measure of how far an answer leans on one of its own tokens, the anchor."""

import math

import torch
from torch import Tensor
from torch.nn.functional import pad

_FACTOR = 1e-7
_LARGEST_EXPONENT = 80
_LARGEST_PENALTY = 999


def strongest_head(weights: Tensor) -> Tensor:
    """Each key's largest weight in any head, renormalised: (rows, heads, keys) to (rows, keys)."""
    strongest = weights.amax(1)
    return strongest / strongest.sum(-1, keepdim=True)


def extend_columns(columns: Tensor, on_answer: Tensor, scale: float) -> Tensor:
    """The logarithms of each column's product, once the newest token's row has joined them."""
    return pad(columns, (0, on_answer.shape[-1] - columns.shape[-1])) + (scale * on_answer).log()


def over_trust(columns: Tensor) -> tuple[Tensor, Tensor]:
    """The largest column product, φ, and its column."""
    largest, anchor = columns.max(-1)
    return (largest + math.log(_FACTOR)).clamp(max=_LARGEST_EXPONENT).exp(), anchor


def penalise(scores: Tensor, penalties: Tensor) -> Tensor:
    """Log-probabilities over each row's candidates. A banned one, at −∞, stays banned."""
    # Only differences count, and a huge penalty on every candidate would round their scores away.
    least = penalties.where(scores.isfinite(), torch.inf).amin(-1, keepdim=True)
    return renormalise(scores - (penalties - least).clamp(0, _LARGEST_PENALTY))


def renormalise(scores: Tensor) -> Tensor:
    """Scores as log-probabilities again, after some were changed or banned."""
    return scores.log_softmax(-1).where(scores.isfinite(), -torch.inf)
