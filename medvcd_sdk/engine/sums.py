"""Matrix products written as sums, from which the compiler makes quicker CPU loops than BLAS's."""

import math
from typing import Any

import torch
from torch import Tensor, nn

from medvcd_sdk.engine.kernels import in_parts

# A core reads several distant parts of a weight at once nearly twice as fast as it reads one, as
# long as the running sums fit in its registers.
_MOST_STREAMS = 4
_ACCUMULATORS = 8


def _stored(x: Tensor) -> Tensor:
    """Makes the compiler store `x`, where it would work it out again for each output."""
    x = x.contiguous()
    return x.as_strided(x.shape, x.stride())


def compilable_bmm(few: Tensor, many: Tensor) -> Any:
    """Attention's products, as sums. For a few queries, BLAS spends longer packing the keys."""
    rows = few.shape[1]
    if few.device.type != "cpu" or not isinstance(rows, int) or rows > _ACCUMULATORS:
        return NotImplemented
    sums = [(row.unsqueeze(2) * many).sum(1) for row in _stored(few).unbind(1)]
    return _stored(torch.stack(sums, 1))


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
