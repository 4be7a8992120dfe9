"""Qwen-VL as a LLaVA: a Qwen2 decoder, with the tower and resampler that transformers lacks."""

from math import isqrt
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import interpolate, scaled_dot_product_attention
from transformers import (
    AutoModel,
    CLIPVisionConfig,
    LlavaConfig,
    LlavaForConditionalGeneration,
    LlavaModel,
    LlavaPreTrainedModel,
    PreTrainedModel,
    Qwen2Config,
)
from transformers.configuration_utils import SubConfigSpec
from transformers.modeling_outputs import BaseModelOutputWithPooling
from transformers.models.clip.modeling_clip import CLIPEncoder

TOWER_POSITIONS = 256
RESAMPLER_HEAD_WIDTH = 128


class QwenVLVisionConfig(CLIPVisionConfig):
    """The sizes of Qwen-VL's vision tower."""

    model_type = "qwen_vl_vision"


class QwenVLConfig(LlavaConfig):
    """LLaVA's config, for Qwen-VL's tower and a Qwen2 decoder."""

    model_type = "qwen_vl"
    sub_configs_defaults = {  # noqa: RUF012
        "vision_config": SubConfigSpec(config_class=QwenVLVisionConfig),
        "text_config": SubConfigSpec(config_class=Qwen2Config),
    }


def resize_positions(positions: Tensor, count: int) -> Tensor:
    """Stretches the embeddings of one square grid, (positions, width), over one of `count`."""
    grid = positions.float().T.unflatten(1, (isqrt(len(positions)), -1))
    resized = interpolate(grid[None], size=isqrt(count), mode="bicubic")
    return resized[0].flatten(1).T.to(positions.dtype)


class QwenVLPatchEmbeddings(nn.Module):
    """Cuts an image into patches, and adds positions that are stretched to fit them."""

    def __init__(self, config: Any) -> None:
        super().__init__()
        width, patch = config.hidden_size, config.patch_size
        self.conv1 = nn.Conv2d(3, width, patch, stride=patch, bias=False)
        self.positional_embedding = nn.Parameter(torch.zeros(TOWER_POSITIONS, width))
        self.ln_pre = nn.LayerNorm(width, eps=config.layer_norm_eps)

    def forward(self, pixel_values: Tensor) -> Any:
        """From pixels to (images, patches, width)."""
        positions = self.positional_embedding
        patches = self.conv1(pixel_values.to(positions.dtype)).flatten(2).transpose(1, 2)
        return self.ln_pre(patches + resize_positions(positions, patches.shape[1]))


class QwenVLVisionModel(PreTrainedModel):
    """CLIP's encoder, with no class token and no final norm."""

    config: QwenVLVisionConfig
    main_input_name = "pixel_values"
    _no_split_modules = ("QwenVLPatchEmbeddings", "CLIPEncoderLayer")
    _supports_sdpa = _supports_flash_attn = _supports_attention_backend = True

    def __init__(self, config: Any) -> None:
        super().__init__(config)
        self.embeddings = QwenVLPatchEmbeddings(config)
        self.encoder = CLIPEncoder(config)
        self.post_init()

    def forward(self, pixel_values: Tensor) -> Any:
        """The patches' states after the last layer."""
        return self.encoder(self.embeddings(pixel_values))


class QwenVLResampler(nn.Module):
    """Learned queries attend once to the patches, giving a fixed number of visual tokens."""

    def __init__(self, config: Any) -> None:
        super().__init__()
        width, eps = config.text_config.hidden_size, config.vision_config.layer_norm_eps
        self.query = nn.Parameter(torch.zeros(config.image_seq_length, width))
        self.pos_embed = nn.Parameter(torch.zeros(config.image_seq_length, width))
        self.kv_proj = nn.Linear(config.vision_config.hidden_size, width, bias=False)
        self.ln_q, self.ln_kv, self.ln_post = (nn.LayerNorm(width, eps=eps) for _ in range(3))
        self.q_proj, self.k_proj, self.v_proj, self.out_proj = (
            nn.Linear(width, width) for _ in range(4)
        )
        self.proj = nn.Linear(width, width, bias=False)

    def forward(self, patches: Tensor) -> Any:
        """From the tower's patches to (images, visual tokens, the decoder's width)."""
        patches = self.ln_kv(self.kv_proj(patches))
        query = self.q_proj(self.ln_q(self.query) + self.pos_embed).expand(len(patches), -1, -1)
        key = self.k_proj(patches + resize_positions(self.pos_embed, patches.shape[1]))
        query, key, value = (
            states.unflatten(2, (-1, RESAMPLER_HEAD_WIDTH)).transpose(1, 2)
            for states in (query, key, self.v_proj(patches))
        )
        pooled = scaled_dot_product_attention(query, key, value).transpose(1, 2).flatten(2)
        return self.proj(self.ln_post(self.out_proj(pooled)))


class QwenVLModel(LlavaModel):
    """The tower, the resampler and the decoder, without the head."""

    config: QwenVLConfig
    _no_split_modules = ("QwenVLResampler",)

    def __init__(self, config: Any) -> None:
        LlavaPreTrainedModel.__init__(self, config)  # LLaVA's own would build a CLIP tower.
        self.vision_tower = QwenVLVisionModel(config.vision_config)
        self.multi_modal_projector = QwenVLResampler(config)
        self.language_model = AutoModel.from_config(config.text_config)
        self.post_init()

    def get_image_features(self, pixel_values: Tensor, **kwargs: Any) -> Any:
        """Each image's visual tokens, as `pooler_output`."""
        patches = self.vision_tower(pixel_values).last_hidden_state
        return BaseModelOutputWithPooling(
            last_hidden_state=patches, pooler_output=list(self.multi_modal_projector(patches))
        )


class QwenVLForConditionalGeneration(LlavaForConditionalGeneration):
    """Qwen-VL with its head, ready to `generate`."""

    config: QwenVLConfig

    def __init__(self, config: Any) -> None:
        LlavaPreTrainedModel.__init__(self, config)
        text = config.text_config
        self.model = QwenVLModel(config)
        self.lm_head = nn.Linear(text.hidden_size, text.vocab_size, bias=False)
        self.post_init()
