"""A small decoder's weights in oneDNN's layout, kept from call to call.

oneDNN otherwise lays each weight out anew in every pass, which takes as long as the product.
A 16-bit weight that the processor must widen is kept in float32.
"""

from functools import cache, partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from medvcd_sdk.ops.precision import is_native
from medvcd_sdk.plugin.adapter import Adapter
from medvcd_sdk.speed.layers import is_plain_linear, onednn_product, widened_product

_MOST_BYTES = 2**30
# Packing costs about as much as it saves in so many passes.
_PAYS_AFTER = 12
_USUAL_ROWS = 16


class _Packed(NamedTuple):
    stamp: list[Any]
    weights: list[Tensor]


class PackedWeights:
    """One wrapper's. A copy or a pickle starts without any."""

    def __init__(self) -> None:
        self._packed: _Packed | None = None
        self._passes = 0

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), ()

    def lend(self, adapter: Adapter) -> None:
        """Give a copy of the model the weights that are packed, unless its own have changed."""
        if (packed := self._packed) and (layers := _packable(adapter)):
            if _stamp(layers) == packed.stamp:
                _use(layers, packed.weights)
            else:
                self._packed, self._passes = None, 0

    def count_pass(self, adapter: Adapter) -> None:
        """Note a decoding pass of this copy, and pack its weights once that pays."""
        self._passes += 1
        if self._passes == _PAYS_AFTER:
            self.pack(adapter)

    def pack(self, adapter: Adapter) -> None:
        """Pack this copy's weights, unless that is done or cannot be, and have it use them."""
        if not self._packed and (layers := _packable(adapter)):
            reorder = torch.ops.mkldnn._reorder_linear_weight
            weights = [
                reorder(layer.weight.detach().to(_packed_dtype(layer)), _USUAL_ROWS)
                for layer in layers
            ]
            self._packed = _Packed(_stamp(layers), weights)
            _use(layers, weights)


def packed_weight(layer: nn.Module) -> Tensor | None:
    """The one that a copy's layer has been given, if any."""
    forward: Any = vars(layer).get("forward")
    is_packed = getattr(forward, "func", None) in (onednn_product, widened_product)
    return forward.args[0] if is_packed else None


@cache
def compilable_packed_product() -> Any:
    """`onednn_product` as an operator that compiles to a call of oneDNN, for a weight that is
    handed over at each run. The compiler's own form of it takes only weights that are built in."""
    from torch._inductor import lowering, mkldnn_ir

    schema = "(Tensor weight, Tensor? bias, Tensor x) -> Tensor"
    product = torch.library.custom_op(
        "medvcd::product", onednn_product, mutates_args=(), schema=schema
    )
    product.register_fake(lambda weight, bias, x: x.new_empty(*x.shape[:-1], len(weight)))
    operator = torch.ops.medvcd.product.default

    @lowering.register_lowering(operator, type_promotion_kind=None)
    def _(weight: Any, bias: Any, x: Any) -> Any:
        call = mkldnn_ir.LinearUnary.create(x, weight, bias, "none", [], "")
        return lowering.TensorBox.create(call)  # type: ignore[attr-defined]

    return operator


def _packable(adapter: Adapter) -> list[Any]:
    if not torch.backends.mkldnn.is_available() or torch.is_autocast_enabled("cpu"):
        return []
    modules: list[Any] = [*adapter.decoder.modules(), adapter.head]
    layers = [
        each
        for each in filter(is_plain_linear, modules)
        if each.weight.is_contiguous()
        and each.in_features % 4 == each.weight.storage_offset() % 4 == 0
    ]
    size = sum(each.weight.numel() * _packed_dtype(each).itemsize for each in layers)
    return layers if size <= _MOST_BYTES else []


def _packed_dtype(layer: nn.Linear) -> torch.dtype:
    return layer.weight.dtype if is_native(layer.weight.dtype) else torch.float32


def _stamp(layers: list[Any]) -> list[Any]:
    """Sums of the weights' bits. torch's version counter misses a write through `.data`."""
    weights = [each.weight.detach() for each in layers]
    return [(each.dtype, each.shape, int(each.view(torch.int64).sum())) for each in weights]


def _use(layers: list[Any], weights: list[Tensor]) -> None:
    for layer, weight in zip(layers, weights, strict=True):
        bias = None if layer.bias is None else layer.bias.to(weight.dtype).contiguous()
        if weight.dtype == layer.weight.dtype:
            layer.forward = partial(onednn_product, weight, bias)
        else:
            layer.forward = partial(widened_product, weight, bias, layer)
