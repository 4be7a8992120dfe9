"""Forms of a linear layer's product on a CPU, and the choice of the quickest.

On some processors `F.linear` runs at half the speed of another form, and which one depends on the
number of rows. They are timed once a process, on the model's weights.
"""

import math
import time
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from functools import cache, partial
from itertools import accumulate

import torch
from torch import Tensor, nn
from torch.nn.functional import linear, pad

from medvcd_sdk.engine.swaps import Place, holding

Product = Callable[..., Tensor]

_SMALLEST_WEIGHT = 2**16
# More than a processor's cache holds, as in a real step.
_SAMPLE_BYTES = 48 * 2**20
# Past so many rows memory no longer matters, and a smaller sample will do.
_ROWS_OF_WHOLE_SAMPLE = 90
_quickest: dict[tuple[int, int], Product] = {}

# What makes `torch.inference_mode` quick, without its tensors, which a caller could not reuse.
without_view_tracking = torch._C._AutoDispatchBelowADInplaceOrView


def plain_linears(model: nn.Module) -> list[nn.Linear]:
    """The float32 linear layers on the CPU that nothing has quantised, wrapped or offloaded."""
    return [
        module
        for module in model.modules()
        if type(module) is nn.Linear
        and "forward" not in vars(module)
        and type(module.weight) is nn.Parameter
        and (module.weight.dtype, module.weight.device.type) == (torch.float32, "cpu")
        and module.weight.numel() >= _SMALLEST_WEIGHT
    ]


def weights_first(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    product = torch.t_copy(linear(weight, x.flatten(0, -2)))
    return (product if bias is None else product.add_(bias)).view(*x.shape[:-1], -1)


def in_parts(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """Each thread multiplies by parts of the weight that are its own. Two each was quickest."""
    parts = math.gcd(len(weight), 2 * torch.get_num_threads())
    rows = x.reshape(1, -1, x.shape[-1]).expand(parts, -1, -1)
    product = torch.bmm(rows, weight.unflatten(0, (parts, -1)).mT).transpose(0, 1)
    product = product.reshape(*x.shape[:-1], -1)
    return product if bias is None else product.add_(bias)


def by_onednn(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """oneDNN uses an AMD processor's widest vectors, which torch's default BLAS does not."""
    rows = x.flatten(0, -2)
    count = len(rows)
    # It builds and keeps half a megabyte of code for each shape, so allow eight in each doubling.
    if spare := -count % 2 ** max(0, count.bit_length() - 4):
        rows = pad(rows, (0, 0, 0, spare))
    bias = None if bias is None else bias.contiguous()  # It would ignore the strides.
    product: Tensor = torch.ops.mkldnn._linear_pointwise(rows, weight, bias, "none", [], "")
    return product[:count].view(*x.shape[:-1], -1)


# For up to so many rows: the number at which to measure, since round ones flatter some forms, and
# the forms. The earlier one takes a near-tie.
_ROW_CLASSES: dict[float, tuple[int, list[Product]]] = {
    4: (4, [linear, weights_first, in_parts]),
    64: (14, [in_parts, weights_first, linear, by_onednn]),
    192: (90, [in_parts, weights_first, linear, by_onednn]),
    math.inf: (350, [linear, by_onednn]),
}


def _measure(rows: int, products: list[Product], linears: Sequence[nn.Linear]) -> Product:
    budget = _SAMPLE_BYTES * min(1, _ROWS_OF_WHOLE_SAMPLE / rows)
    sizes = accumulate(layer.weight.nbytes for layer in linears)
    weights = [m.weight for m in linears[: max(1, sum(size <= budget for size in sizes))]]
    inputs = {weight.shape[1]: weight.new_ones(rows, weight.shape[1]) for weight in weights}

    def seconds(product: Product) -> float:
        start = time.perf_counter()
        for weight in weights:
            product(inputs[weight.shape[1]], weight)
        return time.perf_counter() - start

    products = [p for p in products if p is not by_onednn or torch.backends.mkldnn.is_available()]
    rounds = [list(map(seconds, products)) for _ in range(3)]
    times = [min(each) for each in zip(*rounds, strict=True)]
    # The margin keeps noise from changing the choice, and so the rounding, between processes.
    return next(p for p, took in zip(products, times, strict=True) if took < 1.1 * min(times))


def _quickest_product(linears: Sequence[nn.Linear], rows: int) -> Product:
    # oneDNN's product neither casts nor has a gradient.
    if rows < 2 or torch.is_autocast_enabled("cpu") or torch.is_grad_enabled():
        return linear
    measured, products = next(kind for most, kind in _ROW_CLASSES.items() if rows <= most)
    kind = (measured, linears[0].in_features)
    return _quickest.get(kind) or _quickest.setdefault(kind, _measure(measured, products, linears))


def quick_forwards(linears: Sequence[nn.Linear]) -> list[tuple[Place, Product]]:
    """A `forward` for each layer, and where it goes."""
    product_for = cache(partial(_quickest_product, linears))

    def forward(layer: nn.Linear, x: Tensor) -> Tensor:
        return product_for(x.numel() // x.shape[-1])(x, layer.weight, layer.bias)

    return [((vars(layer), "forward"), partial(forward, layer)) for layer in linears]


def skipping_padding(linears: Sequence[nn.Linear], real: Tensor) -> AbstractContextManager[None]:
    """For one pass, multiply only the tokens that are `real`: (batch, tokens), bool."""
    places = real.flatten().nonzero().flatten()

    def forward(whole: Product, x: Tensor) -> Tensor:
        if x.shape[:-1] != real.shape:
            return whole(x)
        product = whole(x.flatten(0, 1).index_select(0, places))
        spread = product.new_zeros(real.numel(), product.shape[1]).index_copy_(0, places, product)
        return spread.view(*real.shape, -1)

    return holding([((vars(m), "forward"), partial(forward, m.forward)) for m in linears])
