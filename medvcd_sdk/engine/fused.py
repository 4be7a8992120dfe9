"""One layer's attention for the newest token and its contrast row, as one call of a fused kernel.

A layer's `Memory` holds its bias in the kernel's layout: any extra keys first, then the call's own.
"""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn.functional import pad, scaled_dot_product_attention

from medvcd_sdk.engine.memory import Memory
from medvcd_sdk.engine.passes import LayerInputs, Pass, as_bias
from medvcd_sdk.plugin.attention import Bias


def extra_keys(memory: Memory) -> int:
    """How many keys the layer's bias adds to its own."""
    return memory.other["keys"].shape[2] if "keys" in memory.other else 0


def keep_bias(
    now: Pass,
    layer: LayerInputs,
    memory: Memory,
    bias: Bias,
    query: Tensor,
    capacity: int,
    where_active: Callable[[Tensor, float], Tensor],
) -> None:
    """Hold `bias` for the token's row. The contrast row gets none, and sees no extra key."""
    extra = bias.extra
    count = extra.keys.shape[2] if extra else 0
    if "bias" not in memory.per_key:
        memory.per_key["bias"] = query.new_zeros(*query.shape[:4], count + capacity)
        memory.per_key["bias"][..., :count].fill_(-torch.inf)
    held = memory.per_key["bias"][:, :, :, 0]
    held[..., count:][..., layer.visibility.window].copy_(where_active(bias.logits, 0))
    if extra:
        held[..., :count].copy_(where_active(extra.bias, -torch.inf))
        for name, states in (("keys", extra.keys), ("values", extra.values)):
            kept = memory.other[name].copy_(states) if now.in_place else states.to(query.dtype)
            memory.other[name] = kept


def add_unsteered_rows(memory: Memory, rows: int, padding: int) -> None:
    """Clear the bias of all rows after the first `rows`, and put `padding` keys before all."""
    if (bias := memory.per_key.get("bias")) is not None:
        count = extra_keys(memory)
        bias[rows:, ..., :count].fill_(-torch.inf)
        bias[rows:, ..., count:].zero_()
        memory.per_key["bias"] = torch.cat(
            [bias[..., :count], pad(bias[..., count:], (padding, 0))], -1
        )


def attend(
    now: Pass,
    layer: LayerInputs,
    memory: Memory,
    renewals: int,
    position_bias: Tensor | None,
    query: Tensor,
) -> Tensor:
    """The output for (batch, heads, group, queries, width) queries, after so many `renewals`.

    The queries are the newest tokens, and then any contrast rows.
    """
    visibility, key, value = layer.visibility, layer.key, layer.value
    count, length, bias = extra_keys(memory), key.shape[2], memory.per_key.get("bias")
    if bias is not None and visibility.window.start:
        bias = torch.cat([bias[..., :count], bias[..., count + visibility.window.start :]], -1)
    # The sum is taken over the spare room too, which keeps its rows aligned as CUDA wants them.
    room = (count, 0 if bias is None else bias.shape[-1] - count - length)

    def laid_out() -> Tensor:
        with now.for_all_layers():
            seen = visibility.seen.expand(-1, -1, query.shape[2], -1, -1)
            return pad(as_bias(seen, query.dtype, -torch.inf), room).contiguous()

    mask = visibility.form(("fused", query.shape[2], count, str(room[1])), laid_out)
    if position_bias is not None:
        mask = mask + pad(position_bias.to(mask.dtype), room)
    if bias is not None:
        if mask.shape[3] == bias.shape[3]:
            mask = (mask + bias)[..., : count + length]
        else:  # All the tokens of a packed pass share one bias.
            by_kind = torch.unflatten(mask, 3, (bias.shape[3], -1))
            mask = (by_kind + bias.unsqueeze(4)).flatten(3, 4)[..., : count + length]
    if count:
        key = now.prepend(key, memory.other["keys"], (layer.site, renewals))
        value = now.prepend(value, memory.other["values"], (layer.site, renewals))
    # The query heads that share a key become rows of one head, so that its keys are read once.
    output = scaled_dot_product_attention(
        query.flatten(2, 3), key, value, mask.flatten(2, 3), scale=layer.scaling
    )
    return torch.unflatten(output, 2, query.shape[2:4])
