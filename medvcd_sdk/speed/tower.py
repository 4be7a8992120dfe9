"""Quicker forms of an image encoder's layers, on a CPU."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import conv2d
from transformers.activations import GELUTanh
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.models.siglip.modeling_siglip import SiglipEncoderLayer, SiglipMLP

from medvcd_sdk.hf.copying import hooks_on
from medvcd_sdk.hf.routing import attention_kernel, route_attention
from medvcd_sdk.ops.precision import is_native, must_widen
from medvcd_sdk.plugin.adapter import Adapter
from medvcd_sdk.plugin.inspection import uses_attention_interface
from medvcd_sdk.speed.layers import (
    float_product,
    is_plain_linear,
    onednn_product,
    runs_as,
)

# Below this a product is too small for oneDNN, and above it one head's weights leave the cache.
_FEWEST_PATCHES, _MOST_PATCHES = 512, 2048
_BLOCK = 512


def gains(dtype: torch.dtype) -> bool:
    """Whether this processor gains. With AMX, torch's own 16-bit layers are quick already."""
    has_amx = torch.cpu.get_capabilities().get("amx_bf16")
    return torch.backends.mkldnn.is_available() and dtype.itemsize <= 4 and not has_amx


def quicken_tower(adapter: Adapter) -> None:
    """Put the quicker forms on the modules outside the decoder of a weight-sharing copy."""
    model = adapter.model
    if model.device.type != "cpu" or not gains(model.dtype) or torch.is_autocast_enabled("cpu"):
        return
    module: Any
    room: dict[Any, Tensor] = {}
    for module in set(model.modules()) - set(adapter.decoder.modules()):
        if "forward" in vars(module):
            continue
        if runs_as(type(module).forward, SiglipEncoderLayer.forward):
            if not any(map(hooks_on, list(module.modules())[1:])):
                module.forward = partial(_image_by_image, module.forward)
        elif _is_gelu_mlp(module):
            module.forward = (
                partial(_fused_mlp, module)
                if is_native(module.fc1.weight.dtype)
                else partial(_float_mlp, module, room)
            )
        elif (
            is_native(model.dtype)
            and attention_kernel(vars(module).get("config")) == "sdpa"
            and hasattr(module, "is_causal")
            and uses_attention_interface(module)
        ):
            route_attention(module, partial(_attend, module))
        elif isinstance(module, nn.Conv2d) and module.stride == module.kernel_size:
            is_plain = type(module) is nn.Conv2d and module.padding_mode == "zeros"
            if is_plain and must_widen(module.weight):
                vars(module)["forward"] = partial(_float_convolution, module)
            # The tokens inherit the patches' layout, and every layer would copy them out of it.
            module.register_forward_hook(_with_channels_last)


def _float_convolution(layer: nn.Conv2d, pixels: Tensor) -> Tensor:
    """torch's own 16-bit one takes a hundred times as long."""
    bias = None if layer.bias is None else layer.bias.float()
    steps: Any = layer.stride, layer.padding, layer.dilation, layer.groups
    return conv2d(pixels.float(), layer.weight.float(), bias, *steps).to(pixels.dtype)


def _with_channels_last(_: nn.Module, __: Any, patches: Tensor) -> Tensor:
    by_token = patches.ndim == 4 and patches.shape[2:] != (1, 1)
    return patches.contiguous(memory_format=torch.channels_last) if by_token else patches


def _image_by_image(
    forward: Callable[..., Any], hidden_states: Tensor, attention_mask: Any = None, **kwargs: Any
) -> Any:
    """A batch's activations would leave the processor's cache, and need fresh pages of memory."""
    if attention_mask is not None or len(hidden_states) == 1 or kwargs.get("output_attentions"):
        return forward(hidden_states, attention_mask, **kwargs)
    parts = hidden_states.split(-(-_FEWEST_PATCHES // hidden_states.shape[1]))
    return torch.cat([forward(part, None, **kwargs) for part in parts])


def _is_gelu_mlp(module: Any) -> bool:
    return (
        runs_as(type(module).forward, SiglipMLP.forward)
        and type(module.activation_fn) is GELUTanh
        and all(map(is_plain_linear, (module.fc1, module.fc2)))
        and not any(map(hooks_on, module.children()))
    )


def _fused_mlp(mlp: Any, hidden_states: Tensor) -> Any:
    return mlp.fc2(onednn_product(mlp.fc1.weight, mlp.fc1.bias, hidden_states, gelu=True))


def _float_mlp(mlp: Any, room: dict[Any, Tensor], hidden_states: Tensor) -> Tensor:
    """Fresh pages of memory cost more than the copies. So it takes a block of tokens at a time, and
    all layers widen their weights into one `room`."""

    def in_float32(name: str) -> Callable[[Tensor], Tensor]:
        layer = getattr(mlp, name)
        if must_widen(weight := layer.weight):
            if (name, weight.shape) not in room:
                room[name, weight.shape] = torch.empty_like(weight, dtype=torch.float32)
            weight = room[name, weight.shape].copy_(weight)
        return partial(float_product, weight, layer.bias)

    first, second = in_float32("fc1"), in_float32("fc2")
    blocks = hidden_states.reshape(-1, hidden_states.shape[-1]).split(_BLOCK)
    parts = [
        second(torch.ops.aten.gelu_(first(block.float()), approximate="tanh")).to(block.dtype)
        for block in blocks
    ]
    return torch.cat(parts).view(*hidden_states.shape[:-1], -1)


def _attend(
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None = None,
    **options: Any,
) -> Any:
    """Unmasked attention, a head at a time. oneDNN's products take half the time of torch's
    fused kernel, and the logits are in float32 as they are there."""
    scaling, others = options.get("scaling"), options.keys() - {"scaling", "return_dict"}
    if (
        attention_mask is not None
        or options.get("is_causal", module.is_causal)
        or any(isinstance(options[name], Tensor) or options[name] for name in others)
        or not query.shape == key.shape == value.shape
        or not _FEWEST_PATCHES <= key.shape[2] <= _MOST_PATCHES
    ):
        return sdpa_attention_forward(module, query, key, value, attention_mask, **options)
    scaling = query.shape[-1] ** -0.5 if scaling is None else scaling
    output = query.new_empty(query.shape)
    for row in zip(query, key, value, output, strict=True):
        for queries, keys, values, out in zip(row[0].float() * scaling, *row[1:], strict=True):
            weights = onednn_product(keys.float(), None, queries).softmax(-1)
            torch.mm(weights.to(values.dtype), values, out=out)
    return output.transpose(1, 2).contiguous(), None
