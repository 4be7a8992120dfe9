"""Edits to the arguments that have one entry for each token."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch
from torch import Tensor

from medvcd_sdk.plugin.adapter import Adapter


def map_tokens(
    inputs: Mapping[str, Any], names: Iterable[str], edit: Callable[[Tensor], Tensor]
) -> dict[str, Any]:
    """A copy of `inputs` with `edit` applied to the named ones, each as (batch, tokens, ...)."""
    edited = dict(inputs)
    for name in names:
        if isinstance(value := inputs.get(name), Tensor):
            # Multimodal rotary positions are (axes, batch, tokens).
            axes_first = name.endswith("position_ids") and value.ndim == 3
            edited[name] = edit(value.movedim(0, 2)).movedim(2, 0) if axes_first else edit(value)
    return edited


def prompt_ids(inputs: Mapping[str, Any]) -> Tensor:
    """`input_ids`; for a model that reads nothing but an image, a row of none for each."""
    ids: Tensor | None = inputs.get("input_ids")
    if ids is not None:
        return ids
    images = next(value for value in inputs.values() if isinstance(value, Tensor))
    return images.new_empty(len(images), 0, dtype=torch.long)


def real_tokens(inputs: Mapping[str, Any]) -> Tensor:
    """Which tokens are not padding."""
    mask: Tensor | None = inputs.get("attention_mask")
    return torch.ones_like(prompt_ids(inputs), dtype=torch.bool) if mask is None else mask.bool()


def keep_tokens(adapter: Adapter, inputs: Mapping[str, Any], keep: Tensor) -> dict[str, Any]:
    """The same width of prompt, with the tokens to `keep` moved right and the rest masked."""
    order = keep.argsort(dim=1, stable=True)
    rows = torch.arange(len(keep), device=keep.device).unsqueeze(1)
    inputs = {**inputs, "attention_mask": keep.long()}
    return map_tokens(inputs, adapter.per_token_inputs, lambda value: value[rows, order])


def media_of(adapter: Adapter, inputs: Mapping[str, Any]) -> dict[str, Any]:
    """The arguments that describe the images."""
    return {
        name: value
        for name, value in inputs.items()
        if (isinstance(value, Tensor) or name == "mm_encoder_outputs")
        and name.removeprefix("decoder_") not in adapter.per_token_inputs
        and not name.startswith("negative_prompt")
        and not name.endswith("_token_id")
    }
