"""What a method sees of one layer's attention, and the two ways in which it can steer it.

In every shape, `heads` counts key/value heads and `group` the query heads that share each.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

HIDDEN_FROM_CONTRAST = "hidden from the contrast row"
"""The name under which `Attention.hide_from_contrast` hands its keys on to the engine."""


@dataclass(slots=True)
class Attention:
    """The newest token's attention in one layer, before any steering.

    Some keys are padding or free space: `visible` says which are not.
    """

    layer: int
    """The decoder layer, counted from 0."""
    cross: bool
    """Whether this is cross-attention, whose keys are the image and not the text."""
    refresh: bool
    """Whether `Method.refreshes` chose this step."""
    late: bool
    """Whether a bias that is made at this refresh applies only from the next token."""
    logits: Tensor
    """Scaled and masked, in float32 or wider: (batch, heads, group, keys)."""
    weights: Tensor
    """Their softmax."""
    contrast_logits: Tensor | None
    """With Need.CONTRAST_ROW, that row's logits, shaped like `logits`."""
    keys: Tensor
    """(batch, heads, keys, width), in float32 or wider."""
    values: Tensor
    """(batch, heads, keys, width), in the model's own precision."""
    logits_for: Callable[[Tensor], Tensor]
    """The logits that this token would give to other keys: (batch, heads, n, width) to
    (batch, heads, group, n)."""
    position_bias: Tensor | None
    """The part of `logits` that comes from positions alone, in models that have one."""
    visible: Tensor
    """The keys that the token may see, bool: (batch, 1, keys)."""
    mask: Tensor
    """`visible` as a term to add to logits: (batch, 1, 1, keys)."""
    own: Tensor
    """The token's own key, bool: (keys,)."""
    visual: Tensor | None
    """The image's keys, bool: (batch, 1, keys). None in self-attention if the image is in
    cross-attention."""
    received: Tensor | None
    """With Need.HISTORY, each key's attention from all queries so far, shaped like `logits`."""
    to_image: Tensor | None
    """With Need.HISTORY, the attention that each token gave to the image: (batch, heads, keys)."""
    per_key: Callable[..., Tensor]
    """`per_key(name)` is a (batch, heads, keys) tensor to write in place, and `per_key(name, n)` a
    (batch, heads, n, keys) one. It lasts from step to step, and is zero for each new key."""
    memory: dict[str, Tensor]
    """Other batch-first tensors to keep for this layer. Both kinds follow their beam."""
    handed_on: dict[str, Tensor]
    """Tensors that one layer leaves for the later layers of the same step."""

    def hide_from_contrast(self, keys: Tensor) -> None:
        """Hide these keys, (batch, keys) bool, from the contrast row in this step's later layers.

        Those layers need no `attend` for it, so they can stay fused. Not for cross-attention.
        """
        self.handed_on[HIDDEN_FROM_CONTRAST] = keys


class Mix(NamedTuple):
    """What the newest token reads in one layer."""

    weights: Tensor
    """Over the values: (batch, heads, group, keys)."""
    extra: Tensor | None = None
    """Added to what those weights read: (batch, heads, group, width)."""
    contrast_weights: Tensor | None = None
    """What the contrast row reads, shaped like `weights`. None leaves that row unsteered."""


class ExtraKeys(NamedTuple):
    """Keys that stand for no token, such as the mean of several."""

    keys: Tensor
    """(batch, heads, n, width)."""
    values: Tensor
    """(batch, heads, n, width)."""
    bias: Tensor
    """Added to their logits: (batch, heads, group or 1, n)."""


class Bias(NamedTuple):
    """Steering that holds until the next refresh, and that a fused attention kernel can apply."""

    logits: Tensor
    """Added to the logits: (batch, heads or 1, group or 1, keys). Later keys get 0."""
    extra: ExtraKeys | None = None
    """Further keys to attend to. Their number must be the same at every refresh."""


class PromptAttention(NamedTuple):
    """The attention of a block of the prompt's tokens, all but its last, in one layer."""

    layer: int
    logits: Tensor
    """Scaled and masked, in float32 or wider: (batch, heads, group, queries, keys)."""
    visual: Tensor
    """The image's keys, bool: (batch, 1, 1, 1, keys)."""
    after_image: Tensor
    """The queries that come after the last visual token, bool: (batch, 1, 1, queries, 1)."""


def mix_with_bias(
    attention: Attention, renew: Callable[[Attention], Bias], logits: Tensor | None = None
) -> Mix:
    """Apply a Bias with the weights written out. `renew` makes a new one at each refresh.

    `logits` take the place of the attention's own, for a method that also rescales them.
    """
    held, memory = attention.per_key("bias", attention.logits.shape[2]), attention.memory

    def keep_renewed() -> None:
        bias = renew(attention)
        held.copy_(bias.logits)
        if bias.extra:
            memory.update({f"extra_{name}": part for name, part in bias.extra._asdict().items()})

    if attention.refresh and not attention.late:
        keep_renewed()
    logits = (attention.logits if logits is None else logits) + held
    if "extra_keys" in memory:
        extra = attention.logits_for(memory["extra_keys"]) + memory["extra_bias"]
        weights, count = torch.cat([logits, extra], -1).softmax(-1), logits.shape[-1]
        mix = Mix(weights[..., :count], weights[..., count:] @ memory["extra_values"])
    else:
        mix = Mix(logits.softmax(-1))
    if attention.late:
        keep_renewed()
    return mix
