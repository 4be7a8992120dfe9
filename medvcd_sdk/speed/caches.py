"""Cache layers that are written in place, not copied at every step.

Each buffer has room in front for the extra keys of a method's bias, then the keys, then spare room.
"""

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad
from transformers import DynamicLayer
from transformers.cache_utils import CacheLayerMixin

from medvcd_sdk.engine.attention_state import spare_room
from medvcd_sdk.engine.passes import prepend_by_copying


class ExtraKeyBuffers:
    """Knows the buffer behind the keys and values that layers handed out in one pass."""

    def __init__(self, size: int) -> None:
        self.size = size
        self._behind: dict[int, tuple[Tensor, Tensor, dict[int, object], int]] = {}

    def view(self, buffer: Tensor, length: int, versions: dict[int, object], kind: int) -> Tensor:
        """The first `length` keys of `buffer`. `versions[kind]` names what its front holds."""
        states = buffer.narrow(2, self.size, length)
        self._behind[id(states)] = states, buffer, versions, kind
        return states

    def prepend(self, states: Tensor, extra: Tensor, version: object) -> Tensor:
        """`extra` and then `states`, without a copy of `states` if a layer handed them out."""
        if id(states) not in self._behind or extra.shape[2] != self.size:
            return prepend_by_copying(states, extra, version)
        _, buffer, versions, kind = self._behind[id(states)]
        if versions.get(kind) != version:
            versions[kind] = version
            buffer.narrow(2, 0, self.size).copy_(extra)
        return buffer.narrow(2, 0, self.size + states.shape[2])

    def clear(self) -> None:
        """Forget the pass."""
        self._behind.clear()


class GrowingLayer(DynamicLayer):
    """Stands in for a full-attention layer during one call's decoding."""

    def __init__(self, layer: DynamicLayer, fronts: ExtraKeyBuffers) -> None:
        super().__init__()
        self.is_initialized, self.device = True, layer.keys.device
        self.keys, self.values = layer.keys, layer.values
        self._fronts = fronts
        self._buffers: list[Tensor] = []
        self._versions: dict[int, object] = {}

    def update(self, keys: Tensor, values: Tensor, *_: Any, **__: Any) -> tuple[Tensor, Tensor]:
        """Append a step's keys and values, and return all."""
        front, length, count = self._fronts.size, self.keys.shape[2], keys.shape[2]
        if not self._buffers or front + length + count > self._buffers[0].shape[2]:
            # This also leaves alone the prompt's tensors, which other caches may share.
            room = (0, 0, front, count + spare_room(keys.device))
            with torch.inference_mode(False), torch.no_grad():  # The caller may get these back.
                self._buffers, self._versions = [pad(self.keys, room), pad(self.values, room)], {}
        for buffer, new in zip(self._buffers, (keys, values), strict=True):
            buffer.narrow(2, front + length, count).copy_(new)
        return self._show(length + count)

    def reorder_cache(self, beam_idx: Tensor) -> None:
        """Hold these rows."""
        if not self._buffers:
            super().reorder_cache(beam_idx)
            return
        self._buffers = [each.index_select(0, beam_idx.to(each.device)) for each in self._buffers]
        self._show(self.keys.shape[2])

    def _show(self, length: int) -> tuple[Tensor, Tensor]:
        keys = self.keys = self._fronts.view(self._buffers[0], length, self._versions, 0)
        values = self.values = self._fronts.view(self._buffers[1], length, self._versions, 1)
        return keys, values


class FixedLayer(CacheLayerMixin):
    """Writes one step's keys at `slot`. The next step overwrites the contrast row's.

    A sliding layer keeps every key too; the model's own mask limits it to its window.
    """

    is_compileable = True

    def __init__(self, layer: Any, fronts: ExtraKeyBuffers, slot: Tensor, length: int) -> None:
        super().__init__()
        self.keys, self.values, self.is_sliding = layer.keys, layer.values, layer.is_sliding
        self.fronts, self.slot, self.length, self.is_initialized = fronts, slot, length, True

    def lazy_initialization(self, *_: Tensor) -> None:
        """The tensors are given."""

    def update(self, keys: Tensor, values: Tensor, *_: Any, **__: Any) -> tuple[Tensor, Tensor]:
        """Write a step's keys and values, and return the first `length`."""
        front, length = self.fronts.size, self.length
        places = self.slot + torch.arange(front, front + keys.shape[2], device=keys.device)
        return (
            self.fronts.view(self.keys.index_copy_(2, places, keys), length, {}, 0),
            self.fronts.view(self.values.index_copy_(2, places, values), length, {}, 1),
        )

    def get_mask_sizes(self, query_length: int) -> tuple[int, int]:
        """The mask covers all the keys that are shown, from the start."""
        return self.length, 0

    def get_seq_length(self) -> Tensor:
        """The tokens before this step, as a tensor."""
        return self.slot

    def get_max_length(self) -> int:
        """How many keys are shown."""
        return self.length


class PackedLayer(FixedLayer):
    """Writes each key of a packed pass to its own row and slot."""

    def __init__(
        self, layer: Any, fronts: ExtraKeyBuffers, rows: Tensor, slots: Tensor, keys: int
    ) -> None:
        super().__init__(layer, fronts, slots, keys)
        self._places = rows, None, slots

    def get_seq_length(self) -> Tensor:
        """The tokens before the first of this pass, as a tensor."""
        return self.slot[0] - self.fronts.size

    def update(self, keys: Tensor, values: Tensor, *_: Any, **__: Any) -> tuple[Tensor, Tensor]:
        """Write the keys and values, which come as one sequence, and return all rows'."""
        shown = []
        for kind, (buffer, new) in enumerate(((self.keys, keys), (self.values, values))):
            torch.ops.aten.index_put_(buffer, self._places, new[0].transpose(0, 1))
            shown.append(self.fronts.view(buffer, self.length, {}, kind))
        return shown[0], shown[1]
