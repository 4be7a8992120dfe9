"""OFA's transformer layer, with the checkpoint's parameter names."""

from typing import NamedTuple

import torch
from torch import Tensor, nn
from transformers import EncoderDecoderCache, PreTrainedConfig
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS
from transformers.models.t5.modeling_t5 import eager_attention_forward


class View(NamedTuple):
    """How queries see keys: who is hidden, and what position adds to each logit."""

    mask: Tensor | None
    bias: Tensor


def split_heads(states: Tensor, heads: int) -> Tensor:
    """From (batch, tokens, width) to (batch, heads, tokens, head width)."""
    return torch.unflatten(states, -1, (heads, -1)).transpose(1, 2)


def logit_scale(head_width: int) -> float:
    """Content and position each give half of a logit's variance."""
    return float((2 * head_width) ** -0.5)


def position_logits(queries: Tensor, keys: Tensor, heads: int) -> Tensor:
    """What absolute positions add to each head's attention logits."""
    queries, keys = split_heads(queries, heads), split_heads(keys, heads)
    return queries * logit_scale(queries.shape[-1]) @ keys.mT


class Attention(nn.Module):
    """OFA's attention: position enters as a bias, and each head has a learned scale."""

    def __init__(
        self, config: PreTrainedConfig, heads: int, layer_idx: int, *, causal: bool, cross: bool
    ) -> None:
        super().__init__()
        self.config = config
        self.layer_idx = layer_idx
        self.is_causal = causal
        self.is_cross_attention = cross
        self.heads = heads
        self.scaling = logit_scale(config.d_model // heads)
        self.q_proj = nn.Linear(config.d_model, config.d_model)
        self.k_proj = nn.Linear(config.d_model, config.d_model)
        self.v_proj = nn.Linear(config.d_model, config.d_model)
        self.out_proj = nn.Linear(config.d_model, config.d_model)
        self.c_attn = nn.Parameter(torch.ones(heads))

    def forward(
        self, states: Tensor, source: Tensor, view: View, cache: EncoderDecoderCache | None
    ) -> tuple[Tensor, Tensor | None]:
        """What `states` draw from `source`, and the weights if the kernel gives them."""
        query = split_heads(self.q_proj(states), self.heads)
        key, value = self._keys_and_values(source, cache)
        attend = ALL_ATTENTION_FUNCTIONS.get_interface(
            self.config._attn_implementation, eager_attention_forward
        )
        mixed, weights = attend(
            self, query, key, value, view.mask, scaling=self.scaling, position_bias=view.bias
        )
        return self.out_proj((mixed * self.c_attn.unsqueeze(-1)).flatten(2)), weights

    def _keys_and_values(
        self, source: Tensor, cache: EncoderDecoderCache | None
    ) -> tuple[Tensor, Tensor]:
        if cache is not None and self.is_cross_attention and cache.is_updated.get(self.layer_idx):
            stored = cache.cross_attention_cache.layers[self.layer_idx]
            return stored.keys, stored.values
        key = split_heads(self.k_proj(source), self.heads)
        value = split_heads(self.v_proj(source), self.heads)
        if cache is not None and self.is_cross_attention:
            key, value = cache.cross_attention_cache.update(key, value, self.layer_idx)
            cache.is_updated[self.layer_idx] = True
        elif cache is not None:
            key, value = cache.self_attention_cache.update(key, value, self.layer_idx)
        return key, value


class Layer(nn.Module):
    """A pre-norm layer with a second norm inside each branch (NormFormer)."""

    def __init__(
        self, config: PreTrainedConfig, heads: int, inner: int, layer_idx: int, *, decoder: bool
    ) -> None:
        super().__init__()
        width = config.d_model
        self.self_attn_layer_norm = nn.LayerNorm(width)
        self.self_attn = Attention(config, heads, layer_idx, causal=decoder, cross=False)
        self.self_attn_mid_layer_norm = nn.LayerNorm(width)
        if decoder:
            self.cross_attn_layer_norm = nn.LayerNorm(width)
            self.cross_attn = Attention(config, heads, layer_idx, causal=False, cross=True)
            self.cross_attn_mid_layer_norm = nn.LayerNorm(width)
        self.final_layer_norm = nn.LayerNorm(width)
        self.fc1 = nn.Linear(width, inner)
        self.ffn_layer_norm = nn.LayerNorm(inner)
        self.fc2 = nn.Linear(inner, width)

    def forward(
        self,
        hidden_states: Tensor,
        view: View,
        encoded: Tensor | None = None,
        encoded_view: View | None = None,
        cache: EncoderDecoderCache | None = None,
    ) -> Tensor:
        """Self-attention, cross-attention if `encoded` is given, then the MLP."""
        normed = self.self_attn_layer_norm(hidden_states)
        mixed, _ = self.self_attn(normed, normed, view, cache)
        hidden_states = hidden_states + self.self_attn_mid_layer_norm(mixed)
        if encoded is not None:
            normed = self.cross_attn_layer_norm(hidden_states)
            mixed, _ = self.cross_attn(normed, encoded, encoded_view, cache)
            hidden_states = hidden_states + self.cross_attn_mid_layer_norm(mixed)
        inner = nn.functional.gelu(self.fc1(self.final_layer_norm(hidden_states)))
        output: Tensor = hidden_states + self.fc2(self.ffn_layer_norm(inner))
        return output
