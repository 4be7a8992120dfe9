"""The sums of past attention that a layer keeps, and the queries that wait to be added to them."""

from typing import NamedTuple

import torch
from torch import Tensor

from medvcd_sdk.engine.passes import LayerInputs, Pass, Visibility, as_bias


def keep_waiting(now: Pass, store: dict[str, Tensor], query: Tensor, room: int) -> Tensor:
    """Keep a step's queries among `room` others, and return them."""
    if "queries" not in store:
        store["queries"] = query.new_zeros(len(query), room, *query.shape[1:])
    if isinstance(now.waiting, Tensor):
        store["queries"].index_copy_(1, now.waiting.view(1), query.unsqueeze(1))
        return query
    # The fused kernel wants this very layout, so the copy serves twice.
    return store["queries"][:, now.waiting].copy_(query)


class History(NamedTuple):
    """Views of a layer's sums, as `Attention` describes them."""

    received: Tensor
    to_image: Tensor | None

    def add(self, visibility: Visibility, weights: Tensor, own: Tensor) -> None:
        """Add weights, (batch, heads, group, queries, keys), whose queries have the keys `own`,
        (queries, keys) bool."""
        self.received.add_(weights.sum(3) if len(own) > 1 else weights[:, :, :, 0])
        if self.to_image is not None and visibility.visual is not None:
            given = (weights * visibility.visual[:, :, None, None]).sum((2, 4))
            self.to_image.add_(given @ own.to(given), alpha=1 / weights.shape[2])

    def add_waiting(self, now: Pass, layer: LayerInputs, queries: Tensor, cross: bool) -> None:
        """Add the attention of all that `keep_waiting` kept, the newest included, in one block."""
        visibility = layer.visibility

        def as_each_saw_it() -> tuple[Tensor, Tensor, Tensor, Tensor]:
            back = now.waiting - torch.arange(queries.shape[1], device=queries.device).unsqueeze(1)
            own, seen, counted = (
                visibility.places == now.slot - back,
                visibility.seen[:, :, :, :1],
                back >= 0,
            )
            if not cross:
                # A token that has left the window, or was taken back, no longer counts.
                counted = counted & (own & seen).any(-1, keepdim=True)
                seen = seen & (visibility.places <= now.slot - back)
            return back, own, as_bias(seen, visibility.wide), counted

        back, own, bias, counted = visibility.form("waiting", as_each_saw_it)
        logits = layer.logits(queries[..., 0, :].movedim(1, 3), layer.key) + bias
        if layer.position_bias is not None:
            # Such a bias depends on distance alone, so it is the newest token's, moved along.
            places = torch.arange(len(visibility.own), device=back.device) + back * (not cross)
            logits = (
                logits
                + layer.position_bias[:, :, :, 0][..., places.clamp(0, len(visibility.own) - 1)]
            )
        self.add(visibility, logits.softmax(-1) * counted, own)
