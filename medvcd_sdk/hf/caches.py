"""Operations on transformers' key/value caches."""

from collections.abc import Container, Iterator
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


def self_attention_cache(cache: Any) -> Any:
    """The cache itself or, of an encoder-decoder's, the half that holds the text."""
    return getattr(cache, "self_attention_cache", cache)


def length_of(cache: Any) -> int:
    """How many tokens the cache has seen."""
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


def take_over(cache: Any, other: Any) -> None:
    """Make the object `cache`, which a caller holds, into `other`."""
    vars(cache).clear()
    vars(cache).update(vars(other))


def keep_every_token(cache: Any) -> None:
    """A sliding layer forgets what going back needs. Its window still holds, through the mask."""
    for index, layer in enumerate(cache.layers):
        if type(layer) is DynamicSlidingWindowLayer:
            cache.layers[index] = DynamicLayer()
            if layer.is_initialized:
                cache.layers[index].update(layer.keys, layer.values)


@contextmanager
def forgetting_last_token(cache: Any, image_layers: Container[int]) -> Iterator[None]:
    """Drop the last key and value that the enclosed pass stores, except in `image_layers`."""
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
                # A hybrid layer's recurrent half never saw that token.
                hybrid = hasattr(layer, "recurrent_states")
                (DynamicLayer if hybrid else type(layer)).crop(layer, -1)
    finally:
        for layer in forgetful:
            layer.record_past = False


def append_rows(cache: Any, other: Any) -> None:
    """Add the rows of `other` to `cache`. The shorter of the two is padded on the left."""
    if hasattr(cache, "self_attention_cache"):
        append_rows(cache.self_attention_cache, other.self_attention_cache)
        append_rows(cache.cross_attention_cache, other.cross_attention_cache)
        return

    def join(mine: Tensor, theirs: Tensor) -> Tensor:
        length = max(mine.shape[-2], theirs.shape[-2])
        return torch.cat([pad(t, (0, 0, length - t.shape[-2], 0)) for t in (mine, theirs)])

    for layer, added in zip(cache.layers, other.layers, strict=True):
        if getattr(layer, "keys", None) is not None:
            layer.keys, layer.values = (
                join(layer.keys, added.keys),
                join(layer.values, added.values),
            )
        if isinstance(layer, DynamicSlidingWindowLayer):
            layer.cumulative_length = max(layer.cumulative_length, added.cumulative_length)
        for name in ("conv_states", "recurrent_states"):
            for index, state in getattr(layer, name, {}).items():
                if state is not None:
                    getattr(layer, name)[index] = join(state, getattr(added, name)[index])


def keep_last(cache: Any, length: int) -> None:
    """Drop the padding that `append_rows` put before the last `length` tokens."""
    for layer in cache.layers:
        if getattr(layer, "keys", None) is not None:
            layer.keys, layer.values = layer.keys[:, :, -length:], layer.values[:, :, -length:]
        if isinstance(layer, DynamicSlidingWindowLayer):
            layer.cumulative_length = length
