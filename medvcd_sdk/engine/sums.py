"""Operators written as reductions, which compile to quicker CPU loops than torch's own."""

import math
from typing import Any

import torch
from torch import Tensor, nn

from medvcd_sdk.engine.kernels import in_parts

# A core reads several distant parts of a weight at once nearly twice as fast as it reads one, as
# long as the running sums fit in its registers.
_MOST_STREAMS = 4
_ACCUMULATORS = 8
_MOST_PASSES = 8


def _stored(x: Tensor) -> Tensor:
    """Makes the compiler store `x`, where it would work it out again for each output."""
    x = x.contiguous()  # With other strides the compiler may read the wrong elements.
    return x.as_strided(x.shape, x.stride())


def compilable_bmm(few: Tensor, many: Tensor) -> Any:
    """Attention's products, as sums. For a few queries, BLAS spends longer packing the keys."""
    rows = few.shape[1]
    if few.device.type != "cpu" or not isinstance(rows, int) or rows > _ACCUMULATORS:
        return NotImplemented
    many = _stored(many) if many.is_contiguous() else many
    sums = [(row.unsqueeze(2) * many).sum(1) for row in _stored(few).unbind(1)]
    return _stored(torch.stack(sums, 1))


def compilable_topk(x: Tensor, k: int, dim: int = -1, largest: bool = True, *_: bool) -> Any:
    """The few smallest values, by one pass each. `topk` sorts each row on its own, on one core."""
    few = isinstance(k, int) and k <= _MOST_PASSES
    if largest or not few or x.device.type != "cpu" or not x.is_floating_point():
        return NotImplemented
    values = [x.amin(dim, keepdim=True)]
    for found in range(1, k):
        later = x > values[-1]
        repeats = torch.where(later, 0.0, 1.0).sum(dim, keepdim=True) > found
        values.append(values[-1].where(repeats, x.where(later, torch.inf).amin(dim, keepdim=True)))
    # The compiler drops the sort unless the indices are read.
    return torch.cat(values, dim), x.argsort(dim).narrow(dim, 0, k)


def compilable_product(layer: nn.Linear, x: Tensor) -> Tensor:
    """The product to trace. As sums, it compiles to one loop that reads each weight once."""
    rows = x.reshape(-1, x.shape[-1])
    if not isinstance(rows.shape[0], int) or rows.shape[0] > _ACCUMULATORS:
        return in_parts(x, layer.weight, layer.bias)
    rows = _stored(rows)
    streams = math.gcd(len(layer.weight), min(_MOST_STREAMS, _ACCUMULATORS // len(rows)))
    parts = layer.weight.chunk(streams)
    product = torch.cat([(part * row).sum(-1) for row in rows for part in parts])
    product = product.view(*x.shape[:-1], -1)
    return product if layer.bias is None else product + layer.bias
