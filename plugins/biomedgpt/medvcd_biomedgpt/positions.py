"""OFA's positions, which enter only as biases on the attention logits."""

import math

import torch
from torch import Tensor

MAX_TOKENS = 1024


def token_buckets(queries: Tensor, keys: Tensor, size: int) -> Tensor:
    """Rows of a relative-position table, (batch, queries, keys), from two sets of positions.

    Distances up to size / 2 have a row each; longer ones share rows on a logarithmic scale.
    """
    offset = queries.unsqueeze(-1) - keys.unsqueeze(-2)
    near = size // 2
    growth = torch.log(offset.abs().clamp(near, MAX_TOKENS - 1) / near)
    far = near + torch.ceil(growth / math.log((MAX_TOKENS - 1) / near) * (near - 1)).long()
    return torch.where(offset.abs() <= near, offset, offset.sign() * far) + size - 1


def patch_positions(height: int, width: int, size: int) -> tuple[Tensor, Tensor]:
    """Patches fill the top left of a size × size grid.

    Returns each patch's row in the absolute table and each pair's row in a relative table.
    """
    rows, columns = torch.cartesian_prod(torch.arange(height), torch.arange(width)).unbind(-1)
    down, across = (line.unsqueeze(-1) - line + size - 1 for line in (rows, columns))
    return rows * size + columns + 1, down * (2 * size - 1) + across
