"""Checks that run before any work."""

from typing import Any

from torch import Tensor
from transformers import DynamicCache

from medvcd_sdk.engine.caches import self_attention_cache
from medvcd_sdk.errors import InputError, OptionError, UnsupportedError
from medvcd_sdk.plugin.adapter import Adapter
from medvcd_sdk.plugin.method import Method, Need

TAPPED = frozenset({Need.ATTENTION, Need.HISTORY, Need.CONTRAST_ROW})
_SEARCHES = ("greedy_search", "sample", "beam_search", "beam_sample")


def check_model(adapter: Adapter, method: Method) -> None:
    model = type(adapter.model).__name__
    for need in Need:
        if need in method.needs and (reason := adapter.lacks(need)):
            raise UnsupportedError(
                f"{method.name} needs {need.value}, which {model} cannot supply: {reason}."
            )
    stop_layer = method.contrast_row().stop_layer if Need.CONTRAST_ROW in method.needs else None
    if stop_layer is None:
        return
    depth = len(adapter.layers)
    if stop_layer > depth:
        raise OptionError(
            f"stop_layer={stop_layer} is past the {depth} layers of {model}; None means the last."
        )
    if stop_layer < depth and (reason := adapter.lacks(Need.EARLY_LOGITS)):
        raise UnsupportedError(
            f"stop_layer={stop_layer} cannot apply to {model}: {reason}. Pass stop_layer=None."
        )
    first = min((site.layer for site in adapter.sites if site.cross), default=-1)
    if stop_layer <= first:
        raise UnsupportedError(
            f"With stop_layer={stop_layer} the contrast would never see the image, which enters "
            f"{model} through cross-attention in layer {first}. Pass stop_layer=None."
        )


def check_call(adapter: Adapter, method: Method, inputs: dict[str, Any], config: Any) -> None:
    """Refuse the ways of generating under which the method would not apply."""
    name, given = adapter.prompt_input, inputs.get(adapter.prompt_input)
    if not isinstance(given, Tensor) or (name == "input_ids" and given.ndim != 2):
        raise InputError(
            f"Pass `{name}`, a tensor with a row for each prompt: it shows where the image is. "
            "A processor makes one with return_tensors='pt'."
        )
    mode = config.get_generation_mode(inputs.get("assistant_model")).value
    cache = inputs.get("cache")
    refused = {
        f"generation mode {mode!r}": mode not in _SEARCHES,
        "custom_generate": inputs.get("custom_generate") is not None,
        "use_cache=False": not config.use_cache,
        f"cache_implementation={config.cache_implementation!r} (for a static cache, "
        "wrap with compile=True)": config.cache_implementation not in (None, "dynamic"),
        f"a cache of type {type(cache).__name__}": cache is not None
        and not isinstance(self_attention_cache(cache), DynamicCache),
        "prefill_chunk_size": config.prefill_chunk_size is not None,
        "guidance_scale": config.guidance_scale not in (None, 1),
        "token_healing": config.token_healing,
        "synced_gpus": inputs.get("synced_gpus"),
        "output_attentions": config.output_attentions and method.needs & (TAPPED | {Need.BRANCH}),
    }
    for what, asked in refused.items():
        if asked:
            raise UnsupportedError(
                f"{method.name} cannot apply with {what}. Leave that out; greedy search, "
                "sampling and beams all work."
            )
    method.check(len(adapter.layers), config)
