"""Checks of a call, nearly all of which run before any work."""

import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from copy import copy
from numbers import Integral
from typing import Any

import torch
from torch import Tensor
from transformers import DynamicCache

from medvcd_sdk.engine.caches import self_attention_cache
from medvcd_sdk.errors import InputError, MedVCDError, OptionError, UnsupportedError
from medvcd_sdk.plugin.adapter import Adapter
from medvcd_sdk.plugin.method import Method, Need

TAPPED = frozenset({Need.ATTENTION, Need.HISTORY, Need.CONTRAST_ROW})
_SEARCHES = ("greedy_search", "sample", "beam_search", "beam_sample")


def naming_options(check: Callable[..., Any]) -> Callable[..., Any]:
    """One of transformers' checks of its arguments, raising our error."""

    def checked(*args: Any, **kwargs: Any) -> Any:
        try:
            return check(*args, **kwargs)
        except MedVCDError:
            raise
        except (TypeError, ValueError) as error:
            raise OptionError(f"`generate` refuses its arguments: {error}") from None

    return checked


@contextmanager
def naming_image_mismatch(*, new_turn: bool, repeats_image_token: bool) -> Iterator[None]:
    """Only the model can count its image tokens, and it knows of no cache or contrast row."""
    try:
        yield
    except ValueError as error:
        if isinstance(error, MedVCDError) or not (new_turn or repeats_image_token):
            raise
        fix = (
            "The prompt ends with an image, which a contrast row cannot repeat. Put text after it."
            if repeats_image_token
            else "With `cache`, pass pixels for the new images alone; or all, without `cache`."
        )
        raise InputError(f"The prompt does not fit its images ({error}). {fix}") from None


def check_count(name: str, value: object, least: int = 1) -> None:
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < least:
        raise OptionError(f"{name}={value!r} is not a whole number from {least} up.")


def settle_search(adapter: Adapter, inputs: dict[str, Any]) -> Any:
    """The call's generation config. What a checkpoint prefers for speed alone gives way."""
    for name in ("num_beams", "num_return_sequences", "max_new_tokens"):
        if inputs.get(name) is not None:
            check_count(name, inputs[name])
    for module in adapter.model.modules():
        if preferred := vars(module).get("generation_config"):
            module.generation_config = copy(preferred)
            module.generation_config.cache_implementation = None
            module.generation_config.use_cache = True
    settings = {name: value for name, value in inputs.items() if name != "generation_config"}
    prepare = naming_options(adapter.model._prepare_generation_config)
    config = prepare(inputs.get("generation_config"), **settings)[0]
    ids, pad = inputs.get("input_ids"), config.pad_token_id
    ends = (
        torch.tensor([] if config.eos_token_id is None else config.eos_token_id).flatten().tolist()
    )
    unmasked = inputs.get("attention_mask") is None and not adapter.model.config.is_encoder_decoder
    if unmasked and isinstance(ids, Tensor) and pad is not None and pad not in ends:
        # As transformers would infer it, but in time for the engine to see the padding too.
        inputs["attention_mask"] = (ids != pad).long()
    return config


def check_images(adapter: Adapter, inputs: dict[str, Any], unread: Tensor) -> None:
    """Without pixels, a model reads the `unread` placeholders as words."""
    carriers = ("pixel", "image", "video", "patches", "embeds", "encoder_outputs")
    given = [name for name, value in inputs.items() if value is not None]
    if (
        "pixel_values" in inspect.signature(adapter.model.forward).parameters
        and not adapter.image_in_cross_attention
        and not any(word in name for word in carriers for name in given)
        and unread.any()
    ):
        raise InputError(
            "The prompt has image placeholders but no pixels. Pass all that the processor "
            "returned; after several turns with images, pass all of them, without `cache`."
        )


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
