"""Writes out the newest token's attention for a method to see: of one layer, or of many at once."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from medvcd_sdk.engine.history import History
from medvcd_sdk.engine.passes import LayerInputs, Pass, PromptPass
from medvcd_sdk.plugin.adapter import Site
from medvcd_sdk.plugin.attention import Attention

# Layers that are weighed together are copied, so only this much of their keys at a time. A CPU
# is quickest while the work stays in its cache.
_MOST_STACKED_BYTES, _MOST_STACKED_ON_CPU = 2**26, 2**20


class NewestToken(NamedTuple):
    """One layer's inputs for the newest token and its contrast row."""

    layer: LayerInputs
    query: Tensor
    """(batch, heads, group, 1 or 2, width)."""
    position_bias: Tensor | None
    history: History | None
    waiting: Tensor | None
    """The queries that `keep_waiting` holds."""


def weigh(
    now: Pass,
    site: Site,
    newest: NewestToken,
    per_key: Callable[..., Tensor],
    memory: dict[str, Tensor],
) -> tuple[Tensor, Attention]:
    """Both queries' weights, and what a method sees of them. This brings the history up to date."""
    layer, query, position_bias, history, waiting = newest
    visibility, key = layer.visibility, layer.key.to(layer.visibility.wide)
    logits, has_row = layer.logits(query, key) + visibility.bias, query.shape[3] > 1
    if position_bias is not None:
        logits = logits + position_bias
    weights = logits.softmax(-1)
    if has_row and site.cross:
        # With the whole image hidden the row reads nothing, not an even mix of it.
        weights = weights * visibility.seen
    if history and now.catches_up and waiting is not None and not isinstance(now, PromptPass):
        history.add_waiting(now, layer._replace(key=key), waiting, site.cross)
    elif history and now.catches_up:
        history.add(visibility, weights[:, :, :, :1], visibility.own.unsqueeze(0))
    return weights, Attention(
        layer=site.layer,
        cross=site.cross,
        refresh=now.refresh,
        late=now.late,
        logits=logits[:, :, :, 0],
        weights=weights[:, :, :, 0],
        contrast_logits=logits[:, :, :, 1] if has_row else None,
        keys=key,
        values=layer.value,
        logits_for=partial(layer.logits, query[:, :, :, 0]),
        position_bias=None if position_bias is None else position_bias[:, :, :, 0],
        visible=visibility.visible,
        mask=visibility.bias[:, :, :, 0],
        own=visibility.own,
        visual=visibility.visual,
        received=history.received if history else None,
        to_image=history.to_image if history else None,
        per_key=per_key,
        memory=memory,
        handed_on=now.notes.handed_on,
    )


def alike(layers: Sequence[NewestToken]) -> Iterator[list[NewestToken]]:
    """Groups of layers that have the same mask and shapes, and that fit in memory together."""
    groups = defaultdict(list)
    for each in layers:
        layer = each.layer
        shapes = each.query.shape, layer.value.shape, each.position_bias is None
        groups[id(layer.visibility), layer.scaling, shapes].append(each)
    for group in groups.values():
        key = group[0].layer.key
        size = max(1, (_MOST_STACKED_ON_CPU if key.is_cpu else _MOST_STACKED_BYTES) // key.nbytes)
        yield from (group[start : start + size] for start in range(0, len(group), size))


def stacked(group: Sequence[NewestToken]) -> NewestToken:
    """Layers that are `alike`, as one whose batch has the rows of each in turn."""

    def join(parts: Sequence[Any]) -> Any:
        return None if parts[0] is None else torch.cat(list(parts))

    layers, queries, position_biases, histories, waiting = zip(*group, strict=True)
    visibility, count = layers[0].visibility, len(group)
    visibility = replace(
        visibility, seen=join([visibility.seen] * count), visual=join([visibility.visual] * count)
    )
    layer = layers[0]._replace(
        visibility=visibility,
        **{
            n: join([getattr(each, n) for each in layers])
            for n in ("key", "value", "position_bias")
        },
    )
    history = histories[0] and History(*map(join, zip(*histories, strict=True)))
    return NewestToken(layer, join(queries), join(position_biases), history, join(waiting))
