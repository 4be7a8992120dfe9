"""Where one forward pass stands, and which keys its last queries may see.

A pass holds any prompt tokens, then the newest token, then its contrast row if there is one.
"""

from collections.abc import Callable, Hashable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

from medvcd_sdk.engine.memory import Memory
from medvcd_sdk.ops import MASKED

Form = TypeVar("Form")


def prepend_by_copying(states: Tensor, extra: Tensor, version: object) -> Tensor:
    """`extra` keys or values, and then a layer's own."""
    return torch.cat([extra, states], 2)


@dataclass
class AttentionNotes:
    """What the steered attention notes down during one pass. Nothing else writes to it."""

    sites_run: int = 0
    visibilities: dict[Any, "Visibility"] = field(default_factory=dict)
    handed_on: dict[str, Tensor] = field(default_factory=dict)
    hidden: Tensor | None = None
    """The keys that a method has hidden from the contrast row since the pass began."""
    renewed_late: list[Any] = field(default_factory=list)
    history: list[Memory] = field(default_factory=list)
    """Each layer's, as it stood before a prompt's last token, where a later call resumes."""
    last_attention: list[Tensor] = field(default_factory=list)
    """That token's, in each layer."""


@dataclass(frozen=True, kw_only=True)
class Pass:
    """One forward pass. Its numbers are tensors where the pass is to be compiled."""

    slot: int | Tensor
    """The newest token's index."""
    length: int
    """The keys that a full-attention layer holds during the pass."""
    refresh: bool = False
    late: bool = False
    """Whether what this refresh makes applies only from the next pass."""
    catches_up: bool = True
    """Whether the history is brought up to date. If not, the newest query waits."""
    waiting: int | Tensor = 0
    """How many queries of the passes before this one are waiting."""
    in_place: bool = False
    """Whether what a method stores must go into the tensors that it replaces."""
    prepend: Callable[[Tensor, Tensor, object], Tensor] = prepend_by_copying
    """Puts extra keys or values before a layer's own. The third argument changes when they do."""
    shared_work: Callable[[], AbstractContextManager[None]] = nullcontext
    """Encloses work that one layer does for all."""
    notes: AttentionNotes = field(default_factory=AttentionNotes)

    def for_all_layers(self) -> AbstractContextManager[None]:
        """`shared_work`, unless the masks now depend on what an earlier layer chose."""
        return self.shared_work() if self.notes.hidden is None else nullcontext()


@dataclass(frozen=True, kw_only=True)
class PromptPass(Pass):
    """The pass that reads a prompt, or the part of it that the cache lacks."""

    real: Tensor
    """Which of its tokens are not padding: (batch, tokens), bool."""
    earlier_embeddings: Tensor | None = None
    """Those of the part that the cache holds."""


def as_visible(mask: Tensor) -> Tensor:
    """A mask that is boolean or to be added to logits, as booleans."""
    return mask if mask.dtype == torch.bool else mask > -1e4


def as_bias(visible: Tensor, dtype: torch.dtype, masked: float = MASKED) -> Tensor:
    """A boolean mask as a term to add to logits."""
    return torch.full_like(visible, masked, dtype=dtype).masked_fill_(visible, 0)


def for_last_queries(per_query: Tensor, own: Tensor, queries: int) -> Tensor:
    """The newest token's row of a mask or bias, then the contrast row's.

    That is the same, but the contrast row has its own key, which comes next, in place of the
    token's.
    """
    row = per_query.narrow(-2, -min(queries, per_query.shape[-2]), 1)
    if queries == 1:
        return row
    swapped = row.where(~own.roll(1), row.roll(1, -1)).where(~own, row.roll(-1, -1))
    return torch.cat([row, swapped], -2)


@dataclass(frozen=True)
class Visibility:
    """What the last queries may see. Layers that are given the same mask share one."""

    source: Tensor | None
    """The mask that the model gave."""
    window: slice
    """The places, among all the call's keys, of those that the layer holds."""
    places: Tensor
    own: Tensor
    """The newest token's key, bool: (keys,)."""
    seen: Tensor
    """By the newest token and by any contrast row, bool: (batch, 1, 1, 1 or 2, keys)."""
    visual: Tensor | None
    """Bool: (batch, 1, keys)."""
    wide: torch.dtype
    """The precision of logits: float32 or wider."""
    _forms: dict[Any, Any] = field(default_factory=dict, init=False)

    def form(self, name: Hashable, make: Callable[[], Form]) -> Form:
        """Another form of the mask. The first layer that wants it makes it, for all."""
        if name not in self._forms:
            self._forms[name] = make()
        form: Form = self._forms[name]
        return form

    @property
    def visible(self) -> Tensor:
        """By the newest token: (batch, 1, keys)."""
        return self.seen[:, :, 0, 0]

    @property
    def bias(self) -> Tensor:
        """`seen` as a term to add to logits."""
        return self.form("bias", lambda: as_bias(self.seen, self.wide))


class LayerInputs(NamedTuple):
    """What one attention module hands over beside its queries."""

    site: int
    """Its place among the adapter's sites."""
    visibility: Visibility
    key: Tensor
    value: Tensor
    """Both (batch, heads, keys, width)."""
    scaling: float
    softcap: float | None
    position_bias: Tensor | None
    """(batch, heads, group, queries, keys)."""

    def logits(self, query: Tensor, key: Tensor) -> Tensor:
        """(batch, heads, ..., width) queries on (batch, heads, keys, width) keys."""
        # In 16 bits, an offset that all the logits share would round their differences away.
        wide = self.visibility.wide
        logits: Tensor = (query.flatten(2, -2).to(wide) * self.scaling) @ key.to(wide).mT
        logits = torch.unflatten(logits, 2, query.shape[2:-1])
        return logits if self.softcap is None else (logits / self.softcap).tanh() * self.softcap
