"""Refuses by cause what a method cannot do, nearly always before any work."""

import inspect
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from difflib import get_close_matches
from numbers import Integral
from typing import Any

from torch import Tensor
from transformers import DynamicCache

from medvcd_sdk.errors import InputError, MedVCDError, OptionError, PluginError, UnsupportedError
from medvcd_sdk.hf.caches import self_attention_cache
from medvcd_sdk.plugin.adapter import Adapter
from medvcd_sdk.plugin.method import ATTENTION_NEEDS, HOOKS, Method, Need

_SEARCHES = ("greedy_search", "sample", "beam_search", "beam_sample")
_ACTS = (*HOOKS, "score", "cutoff", "search", "generation_defaults")


@contextmanager
def explaining_image_mismatch(*, new_turn: bool, repeats_image_token: bool) -> Iterator[None]:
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
    """Refuse a setting that is not a whole number from `least` up."""
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < least:
        raise OptionError(f"{name}={value!r} is not a whole number from {least} up.")


def _reads_settings(needs: Any) -> bool:
    """Whether a class's `needs` is a property that depends on the method's settings."""
    with suppress(AttributeError, TypeError):
        needs.fget(None)  # Without a method to read, this fails if it reads any setting.
        return False
    return isinstance(needs, property)


def _turned_off(method: Method, hook: str) -> bool:
    """Whether a setting may explain why `needs` lacks the need of `hook`."""
    for kind in type(method).__mro__:
        if _reads_settings(vars(kind).get("needs")):
            return True
        if hook in vars(kind):
            # A `needs` from further up knows nothing of this hook, but may turn the method off.
            return _reads_settings(type(method).needs) and not method.needs
    return False


def _check_hooks(method: Method) -> None:
    """A hook that would never run, or a method without any, is refused: none is silently off."""
    name, needs = method.name, method.needs
    if not any(map(method.defines, ("needs", *_ACTS))):
        raise PluginError(f"{name} would do nothing: it defines none of {', '.join(_ACTS)}.")
    missing = [hook for hook in (*HOOKS, "score") if not method.defines(hook)]
    for member in set(dir(type(method))) - set(dir(Method)):
        close = get_close_matches(member, missing, 1, 0.88)
        if close and inspect.isfunction(getattr(type(method), member)) and member[0] != "_":
            raise PluginError(f"{name} defines `{member}`, which is no hook. Is it `{close[0]}`?")
    for hook, need in HOOKS.items():
        if method.defines(hook) and need not in needs and not _turned_off(method, hook):
            raise PluginError(
                f"{name} defines `{hook}`, which never runs because `needs` lacks {need}."
            )
        # A branch may read the attention without steering it.
        if need in needs and not method.defines(hook) and hook != "attend":
            raise PluginError(f"{name} needs {need}, but defines no `{hook}`.")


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
    """Refuse a model that cannot supply what the method needs."""
    if not isinstance(method.needs, set | frozenset) or not method.needs <= set(Need):
        raise PluginError(f"`needs` of {method.name} is not a property that gives a set of Need.")
    model = type(adapter.model).__name__
    for need in Need:
        if need in method.needs and (reason := adapter.lacks(need)):
            raise UnsupportedError(
                f"{method.name} needs {need.value}, which {model} cannot supply: {reason}."
            )
    _check_hooks(method)
    if Need.PAST in method.needs and (Need.REVIEW in method.needs or method.search()):
        raise PluginError(
            f"{method.name} defines `score_with_past`, whose memory cannot follow a `reviewer` or "
            "a `search` that takes tokens back. Keep the state there."
        )
    if Need.HIDDEN_STATES in method.needs and (reason := adapter.lacks(Need.ATTENTION)):
        raise UnsupportedError(f"{method.name} cannot edit the states of {model}: {reason}.")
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
        "output_attentions": config.output_attentions
        and method.needs & (ATTENTION_NEEDS | {Need.BRANCH, Need.HIDDEN_STATES}),
    }
    for what, asked in refused.items():
        if asked:
            raise UnsupportedError(
                f"{method.name} cannot apply with {what}. Leave that out; greedy search, "
                "sampling and beams all work."
            )
    if Need.REVIEW in method.needs and (config.num_beams > 1 or config.output_hidden_states):
        raise UnsupportedError(
            f"{method.name} takes words back, which it cannot do with beams or with "
            "output_hidden_states. Pass num_beams=1; greedy search and sampling work."
        )
    method.check(len(adapter.layers), config)
