"""A linear layer's product as sums, which compile to one CPU loop that reads each weight once."""

import math

import torch
from torch import Tensor, nn
from torch.nn.functional import linear

from medvcd_sdk.ops.precision import is_native

# A core reads several distant parts of a weight at once nearly twice as fast as it reads one, as
# long as the running sums fit in its registers.
_MOST_STREAMS = 4
_ACCUMULATORS = 8
# Past either size a batch's rows leave the processor's cache, and BLAS is quicker.
FEW_SEQUENCES = 8
_WIDEST_BATCHED = 4096


def _stored(x: Tensor) -> Tensor:
    """Makes the compiler store `x`, where it would work it out again for each output."""
    x = x.contiguous()  # With other strides the compiler may read the wrong elements.
    return x.as_strided(x.shape, x.stride())


def compilable_product(layer: nn.Linear, x: Tensor, *, rows: int) -> Tensor:
    """The product to trace, in a batch of so many `rows`. It sums any weights in float32.

    The loop takes each sequence of a batch in turn, or all at once if their number is fixed.
    """
    width, varies = x.shape[-1], isinstance(x.shape[0], torch.SymInt)
    tokens = x.reshape(x.shape[0] if varies else 1, -1, width)
    count = tokens.shape[1]
    unrolls = isinstance(count, int) and count <= _ACCUMULATORS
    if is_native(layer.weight.dtype) and (varies or not unrolls):
        return linear(x, layer.weight, layer.bias)
    if not unrolls or (varies and (rows > FEW_SEQUENCES or width > _WIDEST_BATCHED)):
        bias = None if layer.bias is None else layer.bias.float()
        return linear(x.float(), layer.weight.float(), bias).to(x.dtype)
    streams = math.gcd(len(layer.weight), min(_MOST_STREAMS, _ACCUMULATORS // count))
    parts = layer.weight.unsqueeze(1).chunk(streams)
    sums = [
        (part.float() * row).sum(-1) for row in _stored(tokens.float()).unbind(1) for part in parts
    ]
    product = _stored(torch.cat(sums)).T.contiguous().view(*x.shape[:-1], -1)
    return (product if layer.bias is None else product + layer.bias).to(x.dtype)
