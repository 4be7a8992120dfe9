"""How a prompt's tokens attend, while their attention is summed into the history."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from medvcd_sdk.engine.history import History
from medvcd_sdk.engine.passes import LayerInputs, Visibility, as_bias, as_visible
from medvcd_sdk.ops.precision import must_widen

# Queries whose weights are written out at once, so that no length × length matrix is held.
_BLOCK = 128


def sees_ahead(visibility: Visibility, queries: int) -> bool:
    """Whether the mask of a pass with so many queries lets a prompt token see a later one."""
    if visibility.source is None or visibility.source.shape[2] < queries:
        return visibility.source is not None
    square = visibility.source[..., : len(visibility.own)][..., -queries:]
    return visibility.form("ahead", lambda: bool(as_visible(square).triu(1).any()))


def attend_fused(
    layer: LayerInputs, query: Tensor, first: int, real: Tensor, history: History | None
) -> Tensor:
    """Self-attention of (batch, heads, group, tokens, width) queries, with no weights written out.

    The first query's own key is number `first`. `real`, (batch, tokens), is False for padding.
    """
    visibility, (heads, group, count) = layer.visibility, query.shape[1:4]
    # A prompt that sees ahead sees its last token too.
    reach = first + count + (visibility.source is not None)
    mask = None
    if visibility.source is not None:
        given = visibility.source[:, :, :count, :reach]
        mask = visibility.form(
            "prompt", lambda: as_bias(as_visible(given), query.dtype, -torch.inf)
        )

    def for_each_head(states: Tensor) -> Tensor:
        return states[:, :, None, :reach].expand(-1, -1, group, -1, -1).flatten(1, 2)

    def attend(query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        return scaled_dot_product_attention(
            query, key, value, mask, is_causal=mask is None, scale=layer.scaling
        )

    query, key = query.flatten(1, 2), for_each_head(layer.key)
    if history:
        # With the image's indicator for values, attention yields each query's share on the image.
        # Its gradient by those values is each key's sum of weights, from the same fused kernel.
        one_thread = torch.autograd.set_multithreading_enabled(False)
        with torch.inference_mode(False), torch.enable_grad(), one_thread:
            assert visibility.visual is not None or history.to_image is None
            on = visibility.visible if visibility.visual is None else visibility.visual
            indicator = torch.empty_like(key).copy_(on[..., :reach, None]).requires_grad_()
            saved = [t.clone() if t.is_inference() else t for t in (query, key)]
            mask = mask.clone() if mask is not None and mask.is_inference() else mask
            shares = attend(saved[0], saved[1], indicator)
            counted = torch.empty_like(shares).copy_(real[:, None, :, None])
            (sums,) = torch.autograd.grad(shares, indicator, counted)
        history.received[..., :reach].add_(sums[..., 0].unflatten(1, (heads, group)))
        if history.to_image is not None:
            given = shares.detach()[..., 0].unflatten(1, (heads, group))
            torch.mean(
                given, 2, dtype=visibility.wide, out=history.to_image[..., first : first + count]
            )
    return torch.unflatten(attend(query, key, for_each_head(layer.value)), 1, (heads, group))


def attend_in_blocks(
    layer: LayerInputs,
    query: Tensor,
    first: int | None,
    real: Tensor,
    history: History | None,
    steer: Callable[[Tensor, slice], Tensor] | None,
) -> Tensor:
    """As `attend_fused`, with the weights written out. `first` is None in cross-attention."""
    visibility, count, length = layer.visibility, query.shape[3], layer.key.shape[2]
    causal = first is not None and not sees_ahead(visibility, length - first)
    key, output = (
        layer.key.to(visibility.wide),
        query.new_empty(*query.shape[:4], layer.value.shape[-1]),
    )
    value = layer.value.float() if must_widen(layer.value) else layer.value
    # The largest block comes first, so that the others fit into the memory that it frees.
    for start in reversed(range(0, count, _BLOCK)):
        block = slice(start, min(start + _BLOCK, count))
        own = slice((first or 0) + block.start, (first or 0) + block.stop)
        reach = length if first is None else own.stop if causal else first + count + 1
        logits = layer.logits(query[:, :, :, block], key[:, :, :reach])
        if layer.position_bias is not None:
            logits += layer.position_bias[:, :, :, block, :reach]
        if visibility.source is not None:
            rows = block if visibility.source.shape[2] > 1 else slice(None)
            logits += as_bias(
                as_visible(visibility.source[:, :, None, rows, :reach]), visibility.wide
            )
        elif first is not None:
            logits[..., own] += as_bias(
                visibility.places[own] <= visibility.places[own, None], visibility.wide
            )
        weights = logits.softmax(-1)
        if history:
            counted = real[:, None, None, None, block].to(weights)
            history.received[..., :reach].add_((counted @ weights).squeeze(3))
        if history and history.to_image is not None and visibility.visual is not None:
            on_image = weights.flatten(1, 3) @ visibility.visual[..., :reach].mT.to(weights)
            history.to_image[..., own] = on_image.view(weights.shape[:4]).mean(2)
        if steer:
            weights = steer(logits, own).softmax(-1)
        read = weights.flatten(2, 3).to(value.dtype) @ value[:, :, :reach]
        output[:, :, :, block] = read.unflatten(2, weights.shape[2:4])
    return output
