"""Tensors that a call keeps beside the cache, and that follow their rows and keys."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad


@dataclass
class Memory:
    """Named batch-first tensors, of one layer or of all."""

    per_key: dict[str, Tensor] = field(default_factory=dict)
    """(batch, ..., capacity), zero for the keys yet to come."""
    other: dict[str, Tensor] = field(default_factory=dict)
    """(batch, ...)."""


def _edit_together(stores: Sequence[dict[str, Tensor]], edit: Any) -> list[dict[str, Tensor]]:
    """Layers hold tensors of the same few shapes, so each shape is edited once, as a stack."""
    alike: dict[Any, list[tuple[int, str]]] = defaultdict(list)
    for place, store in enumerate(stores):
        for name, tensor in store.items():
            alike[tensor.shape, tensor.dtype, tensor.device].append((place, name))
    edited = [dict(store) for store in stores]
    for group in alike.values():
        stack = edit(torch.stack([stores[place][name] for place, name in group]))
        for (place, name), tensor in zip(group, stack.unbind(), strict=True):
            edited[place][name] = tensor
    return edited


def take_rows(memories: Sequence[Memory], rows: Tensor) -> list[Memory]:
    """Copies that have these rows."""
    stores = [store for memory in memories for store in (memory.per_key, memory.other)]
    taken = _edit_together(stores, lambda stack: stack.index_select(1, rows.to(stack.device)))
    return list(map(Memory, taken[::2], taken[1::2]))


def resize(memories: Sequence[Memory], change: int, front: int = 0) -> list[Memory]:
    """Copies with room for `change` more keys at the end, or fewer, and `front` at the start."""
    stores = _edit_together(
        [m.per_key for m in memories], lambda stack: pad(stack, (front, change))
    )
    return [Memory(store, dict(m.other)) for store, m in zip(stores, memories, strict=True)]
