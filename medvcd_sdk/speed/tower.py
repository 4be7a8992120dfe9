"""Quicker forms of an image encoder's layers, on a CPU that has wide vectors."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers.activations import GELUTanh
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.models.siglip.modeling_siglip import SiglipEncoderLayer, SiglipMLP

from medvcd_sdk.hf.copying import hooks_on
from medvcd_sdk.hf.routing import attention_kernel, route_attention
from medvcd_sdk.plugin.adapter import Adapter
from medvcd_sdk.plugin.inspection import uses_attention_interface
from medvcd_sdk.speed.layers import is_native, is_plain_linear, onednn_product, runs_as

# Below this a product is too small for oneDNN, and above it one head's weights leave the cache.
_FEWEST_PATCHES, _MOST_PATCHES = 512, 2048


def gains(dtype: torch.dtype) -> bool:
    """Whether this processor gains. With AMX, torch's own attention is quick already."""
    has_amx = torch.cpu.get_capabilities().get("amx_bf16")
    return torch.backends.mkldnn.is_available() and is_native(dtype) and not has_amx


def quicken_tower(adapter: Adapter) -> None:
    """Put the quicker forms on the modules outside the decoder of a weight-sharing copy."""
    model = adapter.model
    if model.device.type != "cpu" or not gains(model.dtype) or torch.is_autocast_enabled("cpu"):
        return
    module: Any
    for module in set(model.modules()) - set(adapter.decoder.modules()):
        if "forward" in vars(module):
            continue
        if runs_as(type(module).forward, SiglipEncoderLayer.forward):
            if not any(map(hooks_on, list(module.modules())[1:])):
                module.forward = partial(_image_by_image, module.forward)
        elif _is_gelu_mlp(module):
            module.forward = partial(_fused_mlp, module)
        elif (
            attention_kernel(vars(module).get("config")) == "sdpa"
            and hasattr(module, "is_causal")
            and uses_attention_interface(module)
        ):
            route_attention(module, partial(_attend, module))
        elif isinstance(module, nn.Conv2d) and module.stride == module.kernel_size:
            # The tokens inherit the patches' layout, and every layer would copy them out of it.
            module.register_forward_hook(_with_channels_last)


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
        and is_plain_linear(module.fc1)
        and not (hooks_on(module.fc1) or hooks_on(module.activation_fn))
    )


def _fused_mlp(mlp: Any, hidden_states: Tensor) -> Any:
    return mlp.fc2(onednn_product(mlp.fc1.weight, mlp.fc1.bias, hidden_states, gelu=True))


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
