"""Operators written as reductions, which compile to quicker CPU loops than torch's own."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from medvcd_sdk.engine.kernels import in_parts

# A core reads several distant parts of a weight at once nearly twice as fast as it reads one, as
# long as the running sums fit in its registers.
_MOST_STREAMS = 4
_ACCUMULATORS = 8
_MOST_PASSES = 8
# Past either size a batch's rows leave the processor's cache, and BLAS is quicker.
SMALL_BATCH = 8
_WIDEST_BATCHED = 4096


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


def compilable_product(layer: nn.Linear, x: Tensor, *, small_batch: bool) -> Tensor:
    """The product to trace. As sums, it compiles to one loop that reads each weight once.

    The loop takes each sequence of a batch in turn, or all at once if their number is fixed.
    """
    width, varies = x.shape[-1], isinstance(x.shape[0], torch.SymInt)
    rows = x.reshape(x.shape[0] if varies else 1, -1, width)
    count = rows.shape[1]
    unrolls = isinstance(count, int) and count <= _ACCUMULATORS
    if not unrolls or (varies and not (small_batch and width <= _WIDEST_BATCHED)):
        return in_parts(x, layer.weight, layer.bias)
    streams = math.gcd(len(layer.weight), min(_MOST_STREAMS, _ACCUMULATORS // count))
    parts = layer.weight.unsqueeze(1).chunk(streams)
    sums = [(part * row).sum(-1) for row in _stored(rows).unbind(1) for part in parts]
    product = _stored(torch.cat(sums)).T.contiguous().view(*x.shape[:-1], -1)
    return product if layer.bias is None else product + layer.bias


REWRITES: dict[Any, Callable[..., Any]] = {
    torch.ops.aten.bmm.default: compilable_bmm,
    torch.ops.aten.topk.default: compilable_topk,
}
"""Applied while a step is traced. One that returns NotImplemented leaves its operator as it is."""
