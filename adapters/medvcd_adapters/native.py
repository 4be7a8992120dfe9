"""Adapters for models that follow transformers' own conventions."""

import inspect
from typing import Any

import torch
from torch import Tensor
from transformers import GenerationMixin

from medvcd_adapters.towers import TowerAdapter
from medvcd_sdk.plugin.adapter import Inputs
from medvcd_sdk.plugin.method import Need

_TOKEN_IDS = ("image_token_id", "image_token_index", "video_token_id", "video_token_index")


def visual_token_ids(config: Any) -> list[int]:
    """The ids that a config reserves for images and videos."""
    return [value for name in _TOKEN_IDS if isinstance(value := getattr(config, name, None), int)]


def _generates_from(model: Any, *arguments: str) -> bool:
    """Whether `model` generates text and takes any of these."""
    return isinstance(model, GenerationMixin) and not set(arguments).isdisjoint(
        inspect.signature(model.forward).parameters
    )


class NativeAdapter(TowerAdapter):
    """What all adapters for transformers' own models share."""

    def lacks(self, need: Need) -> str | None:
        if need is Need.REVIEW and self.model.config.model_type.startswith("paligemma"):
            return "its image's tokens see the question, so no other can share them"
        return super().lacks(need)

    @property
    def ignores_padding(self) -> bool:
        # Kosmos counts padding in new tokens' positions; HunYuan numbers images across rows.
        return self.model.config.model_type not in ("hunyuan_vl", "kosmos-2", "kosmos-2.5")


class TokenIdAdapter(NativeAdapter):
    """Models that mark each visual token of the prompt with an id from their config."""

    name = "token-id"
    priority = -20

    @classmethod
    def matches(cls, model: Any) -> bool:
        return isinstance(model, GenerationMixin) and bool(visual_token_ids(model.config))

    def visual_tokens(self, inputs: Inputs) -> Tensor:
        ids = inputs["input_ids"]
        visual = torch.isin(ids, ids.new_tensor(visual_token_ids(self.model.config)))
        mask = inputs.get("attention_mask")
        return visual if mask is None else visual & mask.bool()


class CrossAttentionAdapter(TokenIdAdapter):
    """Models whose text reads the images through cross-attention, under a mask for each token."""

    name = "cross-attention"
    priority = -10
    masks = ("cross_attention_mask", "image_attention_mask")

    @classmethod
    def matches(cls, model: Any) -> bool:
        return _generates_from(model, *cls.masks) and cls(model).image_in_cross_attention

    def visual_tokens(self, inputs: Inputs) -> Tensor:
        for name in self.masks:
            if (mask := inputs.get(name)) is not None:
                seen_by_last_token: Tensor = mask[:, -1].flatten(1).bool()
                return seen_by_last_token
        return torch.zeros_like(inputs["input_ids"][:, :1], dtype=torch.bool)


class PositionMaskAdapter(NativeAdapter):
    """Models that take a mask of the image's positions beside the prompt, as Kosmos-2 does."""

    name = "position-mask"
    priority = -10
    mask = "image_embeds_position_mask"

    @classmethod
    def matches(cls, model: Any) -> bool:
        return _generates_from(model, cls.mask)

    def visual_tokens(self, inputs: Inputs) -> Tensor:
        visual: Tensor = inputs.get(self.mask, torch.zeros_like(inputs["input_ids"])) == 1
        return visual


class ImageEncoderAdapter(NativeAdapter):
    """Encoder-decoders whose encoder reads nothing but the image, as in Pix2Struct and Donut."""

    name = "image-encoder"
    priority = -30

    def __init__(self, model: Any) -> None:
        super().__init__(model)
        self.prompt_input = model.main_input_name

    @classmethod
    def matches(cls, model: Any) -> bool:
        return (
            _generates_from(model, "encoder_outputs")
            and model.config.is_encoder_decoder
            and model.main_input_name in ("pixel_values", "flattened_patches")
        )

    def visual_tokens(self, inputs: Inputs) -> Tensor:
        images: Tensor = inputs[self.prompt_input]
        return images.new_ones(len(images), 1, dtype=torch.bool)
