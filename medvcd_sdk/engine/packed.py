"""A pass that reads several new tokens of each row, so that drafted ones are checked at once.

The model gets the tokens of all rows as one sequence, and then their contrast rows likewise. Only
the attention knows the rows. Each token's key goes where a pass of its own would have put it, so a
wrong draft is undone by writing over it.
"""

from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from medvcd_sdk.engine.passes import Pass, Visibility


@dataclass(frozen=True, kw_only=True)
class PackedPass(Pass):
    """`slot` and `waiting` are those of each row's first token: (batch,)."""

    slot: Tensor
    waiting: Tensor
    rows: Tensor
    """The row of each token: (tokens,)."""
    offsets: Tensor
    """How many of that row's tokens come before it in this pass."""
    grid: Tensor
    """Each row's tokens, as indices, with any token as padding: (batch, width)."""
    real: Tensor
    """The keys that are not a prompt's padding: (batch, keys), bool."""
    queries: int
    """2 if each token has a contrast row, or else 1."""

    @property
    def key_places(self) -> tuple[Tensor, Tensor]:
        """The row and the slot of each new key. Those of the contrast rows follow a row's grid."""
        own = self.slot[self.rows] + self.offsets
        slots = [own + part * self.grid.shape[1] for part in range(self.queries)]
        return self.rows.repeat(self.queries), torch.cat(slots)

    @cached_property
    def waiting_places(self) -> tuple[Tensor, Tensor]:
        """The row of each token's query, and its place among those that wait for the history."""
        with self.for_all_layers():
            return self.rows, self.waiting[self.rows] + self.offsets

    def visibility(self, hidden: Tensor | None, wide: torch.dtype) -> Visibility:
        """What the grid's tokens may see, and then its contrast rows, which do not see `hidden`."""
        width, places = self.grid.shape[1], torch.arange(self.length, device=self.slot.device)
        own = (self.slot.unsqueeze(1) + torch.arange(width, device=places.device)).unsqueeze(2)
        real = self.real[:, None, : self.length]
        seen = real & (places <= own)
        if self.queries > 1:
            earlier = real & (places < own)
            earlier = earlier if hidden is None else earlier & ~hidden[:, None, : self.length]
            seen = torch.cat([seen, earlier | (places == own + width)], 1)
        window = slice(0, self.length)
        return Visibility(None, window, places, places < 0, seen[:, None, None], None, wide)

    def by_token(self, query: Tensor) -> Tensor:
        """The model's (1, heads, group, all, width) as (tokens, heads, group, 1 or 2, width)."""
        return torch.unflatten(query[0], 2, (self.queries, -1)).permute(3, 0, 1, 2, 4)

    def by_row(self, by_token: Tensor) -> Tensor:
        """Those as (batch, heads, group, grid and contrast rows, width)."""
        return by_token[self.grid].permute(0, 2, 3, 4, 1, 5).flatten(3, 4)

    def for_model(self, by_row: Tensor) -> Tensor:
        """An output in that shape, as transformers takes it: (1, all, heads × group, width)."""
        by_token = torch.unflatten(by_row, 3, (self.queries, -1))[self.rows, :, :, :, self.offsets]
        return by_token.permute(3, 0, 1, 2, 4).flatten(0, 1).flatten(1, 2).unsqueeze(0)
