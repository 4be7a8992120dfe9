"""OFA, the encoder-decoder behind BiomedGPT, for text output."""

from collections import OrderedDict
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torchvision.models.resnet import Bottleneck, ResNet
from transformers import (
    DynamicCache,
    EncoderDecoderCache,
    GenerationMixin,
    PreTrainedConfig,
    PreTrainedModel,
)
from transformers.masking_utils import create_bidirectional_mask, create_causal_mask
from transformers.modeling_outputs import BaseModelOutput, Seq2SeqLMOutput

from medvcd_biomedgpt.layers import Layer, View, position_logits
from medvcd_biomedgpt.positions import MAX_TOKENS, patch_positions, token_buckets
from medvcd_sdk.errors import InputError, OptionError

PATCH_SIZE = 16
RESNET_WIDTH = 1024
RESNET_STAGES = {
    "resnet18": (2, 2, 2),
    "resnet34": (3, 4, 6),
    "resnet50": (3, 4, 6),
    "resnet101": (3, 4, 23),
    "resnet152": (3, 8, 36),
}


class OFAConfig(PreTrainedConfig):
    """The sizes of an OFA model, under the checkpoint's names."""

    model_type = "ofa"
    attribute_map = {  # noqa: RUF012
        "hidden_size": "d_model",
        "num_attention_heads": "decoder_attention_heads",
        "num_hidden_layers": "decoder_layers",
    }

    vocab_size: int = 59457
    d_model: int = 512
    encoder_layers: int = 4
    encoder_attention_heads: int = 8
    encoder_ffn_dim: int = 2048
    decoder_layers: int = 4
    decoder_attention_heads: int = 8
    decoder_ffn_dim: int = 2048
    max_position_embeddings: int = MAX_TOKENS
    token_bucket_size: int = 256
    image_bucket_size: int = 42
    resnet_type: str = "resnet101"
    bos_token_id: int | None = None
    pad_token_id: int | None = None
    eos_token_id: int | None = None
    decoder_start_token_id: int | None = None
    is_encoder_decoder: bool = True
    tie_word_embeddings: bool = True


@dataclass
class Encoded(BaseModelOutput):
    """The patches, then the question."""

    attention_mask: Any = None
    position_keys: Any = None


class Stack(nn.Module):
    """What the encoder and the decoder both have."""

    def __init__(self, config: OFAConfig, depth: int, heads: int, inner: int, *, decoder: bool):
        super().__init__()
        self.config = config
        self.heads = heads
        self.embed_tokens = nn.Embedding(config.vocab_size, config.d_model)
        self.layernorm_embedding = nn.LayerNorm(config.d_model)
        self.embed_positions = nn.Embedding(config.max_position_embeddings + 2, config.d_model)
        self.pos_ln = nn.LayerNorm(config.d_model)
        self.token_rel_pos_table_list = nn.ModuleList(
            nn.Embedding(2 * config.token_bucket_size - 1, heads) for _ in range(depth)
        )
        self.layers = nn.ModuleList(
            Layer(config, heads, inner, index, decoder=decoder) for index in range(depth)
        )
        self.layer_norm = nn.LayerNorm(config.d_model)

    def place(self, positions: Tensor) -> Tensor:
        """The normed embedding of each position."""
        # Only the free slots of a static cache lie past the limit.
        positions = positions.clamp(max=self.config.max_position_embeddings)
        places: Tensor = self.pos_ln(self.embed_positions(positions))
        return places


class Encoder(Stack):
    """Reads an image's ResNet patches and the question together."""

    main_input_name = "input_ids"

    def __init__(self, config: OFAConfig) -> None:
        sizes = config.encoder_layers, config.encoder_attention_heads, config.encoder_ffn_dim
        super().__init__(config, *sizes, decoder=False)
        width, grid = config.d_model, config.image_bucket_size
        resnet = ResNet(Bottleneck, [*RESNET_STAGES[config.resnet_type], 1])
        del resnet.layer4, resnet.avgpool, resnet.fc
        self.embed_images = nn.Sequential(OrderedDict(resnet.named_children()))
        self.image_proj = nn.Linear(RESNET_WIDTH, width)
        self.type_embedding = nn.Embedding(2, width)
        self.patch_layernorm_embedding = nn.LayerNorm(width)
        self.embed_image_positions = nn.Embedding(grid**2 + 1, width)
        self.image_pos_ln = nn.LayerNorm(width)
        self.image_rel_pos_table_list = nn.ModuleList(
            nn.Embedding((2 * grid - 1) ** 2 + 3, self.heads) for _ in self.layers
        )
        self.pos_q_linear = nn.Linear(width, width)
        self.pos_k_linear = nn.Linear(width, width)
        # The checkpoint has this in the decoder, which would repeat the work at every step.
        self.cross_pos_k_linear = nn.Linear(width, width)

    def forward(
        self,
        input_ids: Tensor,
        attention_mask: Tensor | None = None,
        pixel_values: Tensor | None = None,
        has_image: Tensor | None = None,
        **_: Any,
    ) -> Encoded:
        """The states of the patches and the question, with what cross-attention needs of them."""
        if input_ids.shape[1] > (limit := self.config.max_position_embeddings):
            raise InputError(f"BiomedGPT reads at most {limit} tokens. Shorten the question.")
        kept = torch.ones_like(input_ids) if attention_mask is None else attention_mask.long()
        positions = (kept.cumsum(dim=1) - 1).clamp(min=0)
        buckets = token_buckets(positions, positions, self.config.token_bucket_size)
        places = self.place(positions)
        text_type = self.type_embedding(input_ids.new_zeros(1))
        states = self.layernorm_embedding(self.embed_tokens(input_ids) + text_type)

        count = 0
        if pixel_values is not None:
            patches, patch_places, patch_buckets = self._embed_patches(pixel_values)
            count = patches.shape[1]
            shown = kept.new_ones(len(kept)) if has_image is None else has_image.long()
            states = torch.cat([patches, states], dim=1)
            places = torch.cat([patch_places, places], dim=1)
            kept = torch.cat([shown.unsqueeze(1).expand(-1, count), kept], dim=1)

        mask = create_bidirectional_mask(self.config, states, kept)
        absolute = position_logits(self.pos_q_linear(places), self.pos_k_linear(places), self.heads)
        for index, layer in enumerate(self.layers):
            bias = absolute.clone()
            bias[..., count:, count:] += relative(self.token_rel_pos_table_list[index], buckets)
            if count:
                table = self.image_rel_pos_table_list[index]
                bias[..., :count, :count] += relative(table, patch_buckets)
            states = layer(states, View(mask, bias))
        return Encoded(
            last_hidden_state=self.layer_norm(states),
            attention_mask=kept,
            position_keys=self.cross_pos_k_linear(places),
        )

    def _embed_patches(self, pixel_values: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The patches' states, their position embeddings and their relative buckets."""
        features = self.embed_images(pixel_values.to(self.image_pos_ln.weight.dtype))
        height, width = features.shape[2:]
        grid = patch_positions(height, width, self.config.image_bucket_size)
        positions, buckets = (indices.to(features.device) for indices in grid)
        image_type = self.type_embedding(positions.new_ones(1))
        states = self.image_proj(features.flatten(2).mT) + image_type
        places = self.image_pos_ln(self.embed_image_positions(positions))
        return self.patch_layernorm_embedding(states), places.expand_as(states), buckets


class Decoder(Stack):
    """Writes the answer, attending to the encoder's states."""

    def __init__(self, config: OFAConfig) -> None:
        sizes = config.decoder_layers, config.decoder_attention_heads, config.decoder_ffn_dim
        super().__init__(config, *sizes, decoder=True)
        self.self_pos_q_linear = nn.Linear(config.d_model, config.d_model)
        self.self_pos_k_linear = nn.Linear(config.d_model, config.d_model)
        self.cross_pos_q_linear = nn.Linear(config.d_model, config.d_model)

    def forward(
        self,
        input_ids: Tensor,
        encoded: Encoded,
        attention_mask: Tensor | None,
        cache: EncoderDecoderCache | None,
    ) -> Tensor:
        """The new tokens' states after the last norm."""
        count = input_ids.shape[1]
        past = 0 if cache is None else cache.get_seq_length()
        slots = count if cache is None else cache.get_mask_sizes(count, 0)[0]
        positions = torch.arange(slots, device=input_ids.device).unsqueeze(0)
        new_positions = past + positions[:, :count]
        buckets = token_buckets(new_positions, positions, self.config.token_bucket_size)
        places, new_places = self.place(positions), self.place(new_positions)
        absolute = position_logits(
            self.self_pos_q_linear(new_places), self.self_pos_k_linear(places), self.heads
        )

        states = self.layernorm_embedding(self.embed_tokens(input_ids))
        source = encoded.last_hidden_state
        mask = create_causal_mask(self.config, states, attention_mask, cache=cache)
        source_view = View(
            create_bidirectional_mask(
                self.config, states, encoded.attention_mask, encoder_hidden_states=source
            ),
            position_logits(self.cross_pos_q_linear(new_places), encoded.position_keys, self.heads),
        )
        for layer, table in zip(self.layers, self.token_rel_pos_table_list, strict=True):
            view = View(mask, absolute + relative(table, buckets))
            states = layer(states, view, source, source_view, cache=cache)
        output: Tensor = self.layer_norm(states)
        return output


def relative(table: nn.Module, buckets: Tensor) -> Tensor:
    """A layer's bias for each pair of positions, with the heads before the pair."""
    bias: Tensor = table(buckets)
    return bias.movedim(-1, -3)


class BiomedGPT(PreTrainedModel, GenerationMixin):
    """Takes `pixel_values` as (batch, 3, height, width). `has_image` marks the rows that count."""

    config: OFAConfig
    input_modalities = ("image", "text")
    _supports_sdpa = True
    _supports_attention_backend = True
    _no_split_modules = ("Encoder", "Decoder")
    _tied_weights_keys = {  # noqa: RUF012
        "decoder.embed_tokens.weight": "encoder.embed_tokens.weight",
        "lm_head.weight": "encoder.embed_tokens.weight",
    }

    def __init__(self, config: OFAConfig) -> None:
        super().__init__(config)
        self.encoder = Encoder(config)
        self.decoder = Decoder(config)
        self.lm_head = nn.Linear(config.d_model, config.vocab_size, bias=False)
        self.post_init()

    def get_input_embeddings(self) -> nn.Module:
        """The token embeddings, which the encoder and the head share."""
        return self.decoder.embed_tokens

    def forward(
        self,
        input_ids: Tensor | None = None,
        attention_mask: Tensor | None = None,
        pixel_values: Tensor | None = None,
        has_image: Tensor | None = None,
        *,
        decoder_input_ids: Tensor,
        decoder_attention_mask: Tensor | None = None,
        encoder_outputs: Encoded | None = None,
        cache: EncoderDecoderCache | None = None,
        use_cache: bool = False,
        **_: Any,
    ) -> Seq2SeqLMOutput:
        """The answer's logits. The encoder runs unless its outputs are given."""
        if encoder_outputs is None:
            encoder_outputs = self.encoder(input_ids, attention_mask, pixel_values, has_image)
        if use_cache and cache is None:
            cache = EncoderDecoderCache(DynamicCache(), DynamicCache())
        states = self.decoder(
            decoder_input_ids, encoder_outputs, decoder_attention_mask, cache=cache
        )
        return Seq2SeqLMOutput(
            logits=self.lm_head(states),
            cache=cache,
            encoder_last_hidden_state=encoder_outputs.last_hidden_state,
        )

    def _validate_generated_length(self, generation_config: Any, *args: Any) -> None:
        if generation_config.max_length > (limit := self.config.max_position_embeddings) + 1:
            raise OptionError(f"BiomedGPT writes at most {limit} tokens. Lower max_new_tokens.")
        super()._validate_generated_length(generation_config, *args)
