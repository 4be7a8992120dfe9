"""Matrix products for the few rows of a decoding step or a short prompt.

On some processors `F.linear` reads the weights at half the speed for a few rows that it does for
one, and other forms of the product do not. They are timed once a process, on the model's weights.
"""

import math
import time
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from functools import cache, partial
from itertools import accumulate

import torch
from torch import Tensor, nn
from torch.nn.functional import linear

from medvcd_sdk.engine.swaps import holding

Product = Callable[..., Tensor]

# For up to so many rows, the choice is measured at so many. Round numbers flatter some forms.
_ROW_CLASSES = {4: 4, 64: 14, 192: 90}
_SMALLEST_WEIGHT = 2**16
# More than a processor's cache holds, as in a real step.
_SAMPLE_BYTES = 48 * 2**20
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


def _measure(rows: int, weights: Sequence[Tensor]) -> Product:
    inputs = {weight.shape[1]: weight.new_ones(rows, weight.shape[1]) for weight in weights}

    def seconds(product: Product) -> float:
        start = time.perf_counter()
        for weight in weights:
            product(inputs[weight.shape[1]], weight)
        return time.perf_counter() - start

    products: list[Product] = [linear, weights_first, in_parts]
    if rows > min(_ROW_CLASSES):  # The likeliest winner goes first, as it takes a near-tie.
        products.reverse()
    rounds = [list(map(seconds, products)) for _ in range(3)]
    times = [min(each) for each in zip(*rounds, strict=True)]
    # The margin keeps noise from changing the choice, and so the rounding, between processes.
    return next(p for p, took in zip(products, times, strict=True) if took < 1.1 * min(times))


def use_few_row_products(linears: Sequence[nn.Linear]) -> None:
    sizes = accumulate(layer.weight.nbytes for layer in linears)
    sample = [m.weight for m, size in zip(linears, sizes, strict=True) if size <= _SAMPLE_BYTES]
    sample = sample or [layer.weight for layer in linears[:1]]

    @cache
    def product_for(rows: int) -> Product:
        measured = next((at for most, at in _ROW_CLASSES.items() if 1 < rows <= most), None)
        if measured is None:
            return linear
        kind = (measured, sample[0].shape[1])
        return _quickest.get(kind) or _quickest.setdefault(kind, _measure(measured, sample))

    def forward(layer: nn.Linear, x: Tensor) -> Tensor:
        return product_for(x.numel() // x.shape[-1])(x, layer.weight, layer.bias)

    for layer in linears:
        vars(layer)["forward"] = partial(forward, layer)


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
