"""Sends one module's attention to a function of ours, through transformers' attention interface."""

from collections.abc import Callable
from copy import copy, deepcopy
from typing import Any

from torch import nn
from transformers import AttentionInterface, PreTrainedConfig

_ROUTED = "medvcd_tap"


def _routed(module: Any, *args: Any, **kwargs: Any) -> Any:
    return module.medvcd_attend(*args, **kwargs)


def attention_kernel(config: Any) -> str | None:
    """The name of the attention function that a module with this config calls."""
    return getattr(config, "_attn_implementation", None)


def route_attention(module: Any, attend: Callable[..., Any]) -> None:
    """Make `module`, part of a weight-sharing copy, compute its attention with `attend`."""
    AttentionInterface.register(_ROUTED, _routed)
    module.config = copy(module.config)
    # The public setter is for a whole model, and reaches into configs that the user's shares.
    module.config._attn_implementation_internal = _ROUTED
    module.medvcd_attend = attend


def use_dense_masks(model: nn.Module, decoder: nn.Module) -> None:
    """Flash and flex kernels get no plain mask, which is where the engine learns who sees whom."""
    if attention_kernel(getattr(decoder, "config", None)) in (None, "eager", "sdpa"):
        return
    copies: dict[int, Any] = {}
    within = {id(module) for module in decoder.modules()}
    for module in model.modules():
        around = any(part is decoder for part in module.modules())
        config = vars(module).get("config")
        if (around or id(module) in within) and isinstance(config, PreTrainedConfig):
            config = deepcopy(config, copies)
            config._attn_implementation_internal = "sdpa"
            module.config = config
