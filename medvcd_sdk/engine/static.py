"""Key/value cache layers that are written in place, not copied at every step."""

from contextlib import AbstractContextManager
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad
from transformers.cache_utils import CacheLayerMixin, DynamicLayer

from medvcd_sdk.engine.swaps import holding


def spare_room(device: torch.device) -> int:
    """How many tokens a cache grows by. A compiled step attends over the empty ones too."""
    return 64 if device.type == "cpu" else 256


def _append(held: Tensor, new: Tensor, *, own: bool) -> Tensor:
    batch, heads, length, width = held.shape
    shape = batch, heads, length + new.shape[2], width
    room = held.untyped_storage().nbytes() // (held.element_size() * batch * heads * width)
    if own and room >= shape[2]:
        grown = held.as_strided(shape, (heads * room * width, room * width, width, 1))
    else:
        grown = held.new_empty(batch, heads, shape[2] + spare_room(held.device), width)
        grown = grown[:, :, : shape[2]]
        grown[:, :, :length] = held
    grown[:, :, length:] = new
    return grown


def appending_in_place(layers: list[Any], *, own: bool) -> AbstractContextManager[None]:
    """For one step, let full-attention layers grow into spare room.

    Tensors that are not the call's `own` may be shared with another cache, and are copied first.
    """

    def update(layer: Any, keys: Tensor, values: Tensor, *_: Any, **__: Any) -> tuple[Any, Any]:
        layer.keys = _append(layer.keys, keys, own=own)
        layer.values = _append(layer.values, values, own=own)
        return layer.keys, layer.values

    plain = [layer for layer in layers if type(layer) is DynamicLayer and layer.is_initialized]
    return holding([((vars(layer), "update"), partial(update, layer)) for layer in plain])


class FixedLayer(CacheLayerMixin):
    """Writes a step's keys at `slot`. The next step overwrites the contrast row's.

    A sliding layer keeps every key too; the model's own mask limits it to its window.
    """

    is_compileable = True

    def __init__(self, keys: Tensor, values: Tensor, slot: Tensor, sliding: bool) -> None:
        super().__init__()
        self.keys, self.values, self.slot, self.is_sliding = keys, values, slot, sliding
        self.is_initialized = True

    def lazy_initialization(self, *_: Tensor) -> None:
        """The tensors are given."""

    def update(self, keys: Tensor, values: Tensor, *_: Any, **__: Any) -> tuple[Tensor, Tensor]:
        places = self.slot + torch.arange(keys.shape[2], device=keys.device)
        return self.keys.index_copy_(2, places, keys), self.values.index_copy_(2, places, values)

    def get_mask_sizes(self, query_length: int) -> tuple[int, int]:
        return self.keys.shape[2], 0

    def get_seq_length(self) -> Tensor:
        return self.slot

    def get_max_length(self) -> int:
        return self.keys.shape[2]


def widen(layer: Any, length: int, capacity: int, *, widened: bool) -> None:
    """Give a dynamic layer of `length` tokens a place for each, and room up to `capacity`."""
    slid = 0 if widened else length - layer.keys.shape[2]
    padding = (0, 0, slid, capacity - slid - layer.keys.shape[2])
    layer.keys, layer.values = pad(layer.keys, padding), pad(layer.values, padding)


def narrow(layer: Any, length: int) -> None:
    """Undo `widen`."""
    start = 0
    if layer.is_sliding:
        start, layer.cumulative_length = max(0, length - layer.sliding_window + 1), length
    layer.keys, layer.values = layer.keys[:, :, start:length], layer.values[:, :, start:length]


def reassign(places: list[int], parents: list[int]) -> tuple[list[int], list[tuple[int, int]]]:
    """Where each beam lives after a reordering, and the (to, from) copies that this takes.

    A parent's first child stays where the parent was, so only forks move any memory.
    """
    sources = [places[parent] for parent in parents]
    free = iter(sorted(set(places) - set(sources)))
    moved = [s if s not in sources[:row] else next(free) for row, s in enumerate(sources)]
    return moved, [(to, source) for to, source in zip(moved, sources, strict=True) if to != source]
