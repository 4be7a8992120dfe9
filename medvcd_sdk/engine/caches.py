"""Operations on transformers' key/value caches."""

from collections.abc import Iterator
from contextlib import contextmanager
from copy import copy
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad
from transformers.cache_utils import (
    DynamicCompressedLayer,
    DynamicLayer,
    DynamicSlidingWindowLayer,
)

from medvcd_sdk.engine.tap import Tap


def self_attention_cache(cache: Any) -> Any:
    return getattr(cache, "self_attention_cache", cache)


def length_of(cache: Any) -> int:
    return int(self_attention_cache(cache).get_seq_length())


def can_rewind(cache: Any) -> bool:
    """Whether the cache still holds every token, and nothing else."""
    return not hasattr(cache, "self_attention_cache") and all(
        isinstance(layer, DynamicLayer)
        and not isinstance(layer, DynamicCompressedLayer)
        and not hasattr(layer, "recurrent_states")
        and layer.is_initialized
        and layer.keys.shape[-2] == layer.get_seq_length() == length_of(cache)
        for layer in cache.layers
    )


def fork(cache: Any) -> Any:
    """A copy that shares its tensors, which dynamic layers replace but never write to."""
    forked = copy(cache)
    forked.layers = [copy(layer) for layer in cache.layers]
    return forked


@contextmanager
def forgetting_contrast_row(cache: Any, tap: Tap | None) -> Iterator[None]:
    """Drop the key and value that the enclosed pass stores for its contrast row, if it has one."""
    if not (tap and tap.row):
        yield
        return
    # Mllama keeps the image's keys in the slots of its cross-attention layers.
    image_layers = {s.layer for s in tap.sites} - {s.layer for s in tap.sites if not s.cross}
    layers = self_attention_cache(cache).layers
    # Sliding and compressing layers discard what cropping needs, unless told to record it.
    forgetful = [
        layer
        for layer in layers
        if isinstance(layer, DynamicSlidingWindowLayer | DynamicCompressedLayer)
    ]
    for layer in forgetful:
        layer.record_past = True
    try:
        yield
        for index, layer in enumerate(layers):
            if isinstance(layer, DynamicLayer) and index not in image_layers:
                # A hybrid layer's recurrent half never saw the contrast row.
                hybrid = hasattr(layer, "recurrent_states")
                (DynamicLayer if hybrid else type(layer)).crop(layer, -1)
    finally:
        for layer in forgetful:
            layer.record_past = False


def append_rows(cache: Any, other: Any) -> None:
    """Add the rows of `other`, whose prompt may be shorter, to `cache`."""
    if hasattr(cache, "self_attention_cache"):
        append_rows(cache.self_attention_cache, other.self_attention_cache)
        append_rows(cache.cross_attention_cache, other.cross_attention_cache)
        return

    def join(mine: Tensor, theirs: Tensor) -> Tensor:
        return torch.cat([mine, pad(theirs, (0, 0, mine.shape[-2] - theirs.shape[-2], 0))])

    for layer, added in zip(cache.layers, other.layers, strict=True):
        if getattr(layer, "keys", None) is not None:
            layer.keys, layer.values = (
                join(layer.keys, added.keys),
                join(layer.values, added.values),
            )
        for name in ("conv_states", "recurrent_states"):
            for index, state in getattr(layer, name, {}).items():
                if state is not None:
                    getattr(layer, name)[index] = join(state, getattr(added, name)[index])
