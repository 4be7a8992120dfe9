"""The parts that Flamingo adds to CLIP and LLaMA, with the checkpoint's parameter names."""

import torch
from torch import Tensor, nn
from transformers import PreTrainedConfig
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS
from transformers.models.llama.modeling_llama import eager_attention_forward

from medvcd_sdk.hf.routing import attention_kernel

HEADS = 8
HEAD_WIDTH = 64
LATENTS_PER_IMAGE = 64
PERCEIVER_DEPTH = 6


def feed_forward(width: int) -> nn.Sequential:
    """A norm and a two-layer MLP, as both kinds of block have."""
    return nn.Sequential(
        nn.LayerNorm(width),
        nn.Linear(width, 4 * width, bias=False),
        nn.GELU(),
        nn.Linear(4 * width, width, bias=False),
    )


class Projections(nn.Module):
    """The linear maps that both kinds of attention have."""

    def __init__(self, width: int, source_width: int) -> None:
        super().__init__()
        self.to_q = nn.Linear(width, HEADS * HEAD_WIDTH, bias=False)
        self.to_kv = nn.Linear(source_width, 2 * HEADS * HEAD_WIDTH, bias=False)
        self.to_out = nn.Linear(HEADS * HEAD_WIDTH, width, bias=False)

    def project(self, states: Tensor, source: Tensor) -> list[Tensor]:
        """Queries, keys and values, each (batch, heads, tokens, head width)."""
        parts = self.to_q(states), *self.to_kv(source).chunk(2, dim=-1)
        return [part.unflatten(-1, (HEADS, HEAD_WIDTH)).transpose(1, 2) for part in parts]


class PerceiverAttention(Projections):
    """Attention from the latents to an image's patches and to themselves."""

    def __init__(self, width: int) -> None:
        super().__init__(width, width)
        self.norm_media = nn.LayerNorm(width)
        self.norm_latents = nn.LayerNorm(width)

    def forward(self, latents: Tensor, patches: Tensor) -> Tensor:
        """What to add to the latents."""
        latents = self.norm_latents(latents)
        source = torch.cat([self.norm_media(patches), latents], dim=1)
        query, key, value = self.project(latents, source)
        mixed = nn.functional.scaled_dot_product_attention(query, key, value)
        output: Tensor = self.to_out(mixed.transpose(1, 2).flatten(2))
        return output


class Perceiver(nn.Module):
    """Turns (images, patches, width) into (images, 64, width)."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.latents = nn.Parameter(torch.empty(LATENTS_PER_IMAGE, width))
        self.layers = nn.ModuleList(
            nn.ModuleList([PerceiverAttention(width), feed_forward(width)])
            for _ in range(PERCEIVER_DEPTH)
        )
        self.norm = nn.LayerNorm(width)

    def forward(self, patches: Tensor) -> Tensor:
        """Each image's latents."""
        latents = self.latents.expand(len(patches), -1, -1)
        for layer in self.layers:
            attention, mlp = layer.children()
            latents = latents + attention(latents, patches)
            latents = latents + mlp(latents)
        output: Tensor = self.norm(latents)
        return output


class CrossAttention(Projections):
    """Attention from the text to the latents of all images, laid end to end."""

    is_cross_attention = True
    is_causal = False
    num_key_value_groups = 1
    scaling = HEAD_WIDTH**-0.5

    def __init__(self, config: PreTrainedConfig, layer_idx: int) -> None:
        super().__init__(config.hidden_size, config.vision_tower["width"])
        self.config = config
        self.layer_idx = layer_idx
        self.norm = nn.LayerNorm(config.hidden_size)

    def forward(self, hidden_states: Tensor, latents: Tensor, visible: Tensor) -> Tensor:
        """`visible` is (batch, tokens, images). A token that sees no image gets zeros."""
        query, key, value = self.project(self.norm(hidden_states), latents.flatten(1, 2))
        hidden = ~visible.repeat_interleave(LATENTS_PER_IMAGE, dim=-1).unsqueeze(1)
        mask = hidden.to(query.dtype) * torch.finfo(query.dtype).min
        attend = ALL_ATTENTION_FUNCTIONS.get_interface(
            attention_kernel(self.config), eager_attention_forward
        )
        mixed, _ = attend(self, query, key, value, mask, scaling=self.scaling)
        mixed = mixed.flatten(2).masked_fill(~visible.any(dim=-1, keepdim=True), 0)
        output: Tensor = self.to_out(mixed)
        return output


class GatedBlock(nn.Module):
    """Cross-attention to the images, then an MLP, each scaled by a learned gate."""

    def __init__(self, config: PreTrainedConfig, layer_idx: int) -> None:
        super().__init__()
        self.attn = CrossAttention(config, layer_idx)
        self.ff = feed_forward(config.hidden_size)
        self.attn_gate = nn.Parameter(torch.zeros(1))
        self.ff_gate = nn.Parameter(torch.zeros(1))

    def forward(self, states: Tensor, latents: Tensor | None, visible: Tensor | None) -> Tensor:
        """The states after both. Without images, only the MLP applies."""
        if latents is not None:
            states = states + self.attn_gate.tanh() * self.attn(states, latents, visible)
        output: Tensor = states + self.ff_gate.tanh() * self.ff(states)
        return output
