"""What a transformers model's code and config show of it, before it has run."""

import ast
import inspect
import textwrap
from collections.abc import Callable, Iterable
from functools import cache
from typing import Any

from torch import nn
from transformers import DynamicCache, cache_utils

# Of the arguments that modules give their attention function, the engine applies the first line.
# The rest repeat what the mask says, or matter only in training.
_UNDERSTOOD = {"attention_mask", "scaling", "softcap", "position_bias"}
_UNDERSTOOD |= {"sliding_window", "is_causal", "indices", "position_ids", "dropout"}
_STREAMS = ("altup_num_inputs", "hc_count", "hc_mult")


@cache
def _signature(forward: Callable[..., Any]) -> inspect.Signature:
    return inspect.signature(forward)


@cache
def _names(forward: Callable[..., Any]) -> tuple[str, ...]:
    return getattr(getattr(inspect.unwrap(forward), "__code__", None), "co_names", ())


def uses_attention_interface(module: nn.Module) -> bool:
    """Whether the module looks its attention function up in transformers' registry."""
    return "ALL_ATTENTION_FUNCTIONS" in _names(type(module).forward)


def takes_cache(module: nn.Module) -> bool:
    """Whether the module's `forward` has a cache argument."""
    return not {"cache", "cache_params"}.isdisjoint(_signature(type(module).forward).parameters)


@cache
def _attention_arguments(forward: Callable[..., Any]) -> set[str]:
    try:
        source = textwrap.dedent(inspect.getsource(forward))
    except OSError:  # Typed at a prompt.
        return set()
    return {
        keyword.arg
        for node in ast.walk(ast.parse(source))
        if isinstance(node, ast.Call) and getattr(node.func, "id", None) == "attention_interface"
        for keyword in node.keywords
        if keyword.arg
    }


def ignored_arguments(attention: Iterable[nn.Module]) -> list[str]:
    """What these modules pass to their attention function that the engine would not apply."""
    forwards = {type(module).forward for module in attention if uses_attention_interface(module)}
    return sorted({name for one in forwards for name in _attention_arguments(one)} - _UNDERSTOOD)


def has_residual_streams(config: Any) -> bool:
    """Whether the decoder's layers pass on several hidden states for each token."""
    text = config.get_text_config(decoder=True)
    return any(getattr(text, name, 1) > 1 for name in _STREAMS)


def compresses_keys(config: Any) -> bool:
    """Whether the cache merges several tokens' keys into one."""
    layers = DynamicCache(config=config).layers
    return any(isinstance(layer, cache_utils.DynamicCompressedLayer) for layer in layers)


def private_state(model: Any) -> str | None:
    """What the model carries from step to step, beyond a cache that the engine knows."""
    for name in inspect.signature(model.forward).parameters:
        if name.endswith("_state"):
            return f"`{name}`"
    for layer in DynamicCache(config=model.config).layers:
        if type(layer).__module__ != cache_utils.__name__:
            return f"a `{type(layer).__name__}`"
    return None
