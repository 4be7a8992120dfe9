"""Quicker forms of common layers. Which one runs depends on the machine and the shapes alone."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache, partial
from inspect import unwrap
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import linear, pad, rms_norm
from transformers.models.llama.modeling_llama import LlamaRMSNorm

from medvcd_sdk.ops.precision import is_native

_SMALLEST_WEIGHT = 2**16
_FEW_ROWS, _MOST_TRANSPOSED = 4, 128


def is_plain_linear(module: nn.Module) -> bool:
    """Whether it is a large linear layer on a CPU that nothing has quantised or offloaded."""
    return (
        type(module) is nn.Linear
        and type(module.weight) is nn.Parameter
        and module.weight.device.type == "cpu"
        and module.weight.dtype in (torch.float32, torch.bfloat16, torch.float16)
        and module.weight.numel() >= _SMALLEST_WEIGHT
        and getattr(vars(module).get("forward"), "func", product)
        in (product, onednn_product, widened_product)
        and type(vars(module).get("forward")) in (partial, type(None))
    )


def product(layer: nn.Linear, x: Tensor) -> Tensor:
    """A linear layer in float32, or in a 16-bit type that the processor must widen."""
    weight, bias, rows = layer.weight, layer.bias, x.reshape(-1, x.shape[-1])
    fewest = 1 if weight.dtype == torch.float32 else _FEW_ROWS
    if len(rows) <= fewest or torch.is_autocast_enabled("cpu"):
        return linear(x, weight, bias)
    return float_product(weight.float(), bias, rows.float()).to(x.dtype).view(*x.shape[:-1], -1)


def float_product(weight: Tensor, bias: Tensor | None, rows: Tensor) -> Tensor:
    """A linear layer on (rows, width) in float32, by the quickest library for that shape."""
    count, bias = len(rows), bias if bias is None else bias.float()
    if count > _FEW_ROWS and _has_wide_vectors():
        # oneDNN uses an AMD processor's widest vectors, which torch's default BLAS does not. It
        # keeps half a megabyte of code for each shape, so allow eight in each doubling.
        rows = pad(rows, (0, 0, 0, -count % 2 ** max(0, count.bit_length() - 4)))
        result = linear(rows.to_mkldnn(), weight).to_dense()[:count]
    elif count <= _MOST_TRANSPOSED:
        result = linear(weight, rows).T.contiguous()  # BLAS then packs the rows, not the weight.
    else:
        return linear(rows, weight, bias)
    return result if bias is None else result.add_(bias)


@cache
def _has_wide_vectors() -> bool:
    return torch.backends.mkldnn.is_available() and bool(
        torch.cpu.get_capabilities().get("avx512_f")
    )


def widened_product(weight: Tensor, bias: Tensor | None, layer: nn.Linear, x: Tensor) -> Any:
    """A 16-bit layer, by its packed float32 `weight`. One row gains more from the smaller own."""
    if x.numel() == x.shape[-1]:
        return linear(x, layer.weight, layer.bias)
    return onednn_product(weight, bias, x.float()).to(x.dtype)


def onednn_product(weight: Tensor, bias: Tensor | None, x: Tensor, gelu: bool = False) -> Any:
    """A linear layer whose weight may be packed, and with `gelu` that activation after it."""
    after, form = ("gelu", "tanh") if gelu else ("none", "")
    return torch.ops.mkldnn._linear_pointwise(x, weight, bias, after, [], form)


@cache
def runs_as(function: Any, model: Any) -> bool:
    """Whether it has the code of `model`. transformers copies a layer from family to family."""
    parts = ("co_code", "co_names", "co_consts")
    ours, theirs = getattr(unwrap(function), "__code__", None), unwrap(model).__code__
    return all(getattr(ours, part, None) == getattr(theirs, part) for part in parts)


def _fused_norm(norm: Any, hidden_states: Tensor) -> Any:
    """One kernel on a GPU, where the model's own code launches eight."""
    if hidden_states.dtype != norm.weight.dtype:
        return type(norm).forward(norm, hidden_states)
    return rms_norm(hidden_states, norm.weight.shape, norm.weight, norm.variance_epsilon)


def quicken_layers(model: nn.Module) -> None:
    """Put the quicker forms on `model`, a weight-sharing copy."""
    module: Any
    for module in model.modules():
        if "forward" in vars(module):
            continue
        if is_plain_linear(module) and not is_native(module.weight.dtype):
            module.forward = partial(product, module)
        elif (
            runs_as(type(module).forward, LlamaRMSNorm.forward)
            and module.weight.dtype != torch.float64
        ):
            module.forward = partial(_fused_norm, module)


_cudnn_lock = threading.Lock()
_cudnn_was: list[bool] = []
"""The flag as each of the calls under way found it."""


@contextmanager
def without_cudnn_attention(device: torch.device) -> Iterator[None]:
    """cuDNN spends some 80 ms planning each new length, and every step has one.

    torch's flag is process-wide, so the last call to end restores what the first one found.
    """
    if device.type != "cuda":
        yield
        return
    with _cudnn_lock:
        _cudnn_was.append(torch.backends.cuda.cudnn_sdp_enabled())
        torch.backends.cuda.enable_cudnn_sdp(False)
    try:
        yield
    finally:
        with _cudnn_lock:
            torch.backends.cuda.enable_cudnn_sdp(_cudnn_was.pop())
