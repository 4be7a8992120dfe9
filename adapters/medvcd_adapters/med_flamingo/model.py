"""Med-Flamingo as a transformers model. It keeps no state between calls."""

from typing import Any

import torch
from torch import Tensor
from transformers import Cache, LlamaConfig, LlamaForCausalLM
from transformers.models.llama.modeling_llama import LlamaDecoderLayer

from medvcd_adapters.med_flamingo.blocks import GatedBlock, Perceiver
from medvcd_sdk.errors import InputError

LAYERS_PER_GATE = 4


class MedFlamingoConfig(LlamaConfig):
    """LLaMA's config, with the image token and the vision tower's sizes."""

    model_type = "med_flamingo"

    image_token_id: int = 32001
    vision_tower: Any = None
    """The sizes that open_clip's VisionTransformer takes."""


class FlamingoLayer(LlamaDecoderLayer):
    """A LLaMA layer. Every fourth looks at the images first."""

    def __init__(self, config: MedFlamingoConfig, layer_idx: int) -> None:
        super().__init__(config, layer_idx)
        is_gated = (layer_idx + 1) % LAYERS_PER_GATE == 0
        self.gated_block = GatedBlock(config, layer_idx) if is_gated else None

    def forward(
        self,
        hidden_states: Tensor,
        cache: Cache | None = None,
        image_hidden_states: Tensor | None = None,
        cross_attention_mask: Tensor | None = None,
        **kwargs: Any,
    ) -> Any:
        """The gated block if this layer has one, then LLaMA's own layer."""
        if self.gated_block is not None:
            hidden_states = self.gated_block(
                hidden_states, image_hidden_states, cross_attention_mask
            )
        return super().forward(hidden_states, cache=cache, **kwargs)


class MedFlamingo(LlamaForCausalLM):
    """Takes `pixel_values` as (batch, images, 3, height, width), one image for each `<image>`.

    A row with fewer images than another has its unused slots last. `image_hidden_states` are the
    encoded images, and `cross_attention_mask`, (batch, tokens, images), says who sees which.
    """

    config: MedFlamingoConfig
    input_modalities = ("image", "text")
    _no_split_modules = ("FlamingoLayer", "Perceiver", "VisionTransformer")
    # These take no mask for cross-attention.
    _supports_flash_attn = False
    _supports_flex_attn = False

    def __init__(self, config: MedFlamingoConfig) -> None:
        # Slow to import, and plugin discovery imports this module for every model.
        from open_clip.transformer import QuickGELU, VisionTransformer

        super().__init__(config)
        for index in range(config.num_hidden_layers):
            self.model.layers[index] = FlamingoLayer(config, index)
        # As in the open_clip of its day: QuickGELU, and patch tokens that skip the last norm.
        self.vision_tower = VisionTransformer(
            **config.vision_tower, act_layer=QuickGELU, final_ln_after_pool=True, output_tokens=True
        )
        self.perceiver = Perceiver(self.vision_tower.conv1.out_channels)
        self.post_init()

    def forward(
        self,
        input_ids: Tensor,
        attention_mask: Tensor | None = None,
        position_ids: Tensor | None = None,
        cache: Cache | None = None,
        pixel_values: Tensor | None = None,
        image_hidden_states: Tensor | None = None,
        cross_attention_mask: Tensor | None = None,
        logits_to_keep: int | Tensor = 0,
        **kwargs: Any,
    ) -> Any:
        """LLaMA's output, with each token seeing its image. Pixels are encoded if need be."""
        return super().forward(
            input_ids=input_ids,
            attention_mask=attention_mask,
            position_ids=position_ids,
            cache=cache,
            logits_to_keep=logits_to_keep,
            **self.image_inputs(input_ids, pixel_values, image_hidden_states, cross_attention_mask),
            **kwargs,
        )

    def image_inputs(
        self,
        input_ids: Tensor,
        pixel_values: Tensor | None = None,
        image_hidden_states: Tensor | None = None,
        cross_attention_mask: Tensor | None = None,
    ) -> dict[str, Tensor]:
        """What `forward` needs to know of the images, filling in what the caller left out."""
        images = pixel_values if image_hidden_states is None else image_hidden_states
        if images is None:
            return {}
        visible = self.visible_images(input_ids, images.shape[1], cross_attention_mask)
        if image_hidden_states is None:
            image_hidden_states = self._encode(images, used=visible.any(dim=1))
        return {"image_hidden_states": image_hidden_states, "cross_attention_mask": visible}

    def visible_images(self, input_ids: Tensor, slots: int, mask: Tensor | None) -> Tensor:
        """Unless `mask` says otherwise, each token sees the image of the latest `<image>`."""
        if mask is not None:
            return mask.bool()
        seen = (input_ids == self.config.image_token_id).cumsum(dim=1)
        if (marks := int(seen.max())) != slots:
            raise InputError(
                f"The fullest row has {marks} <image> marks, but there are {slots} images a row. "
                "Pass pixel_values as (batch, images, 3, height, width), one image for each mark."
            )
        return seen.unsqueeze(-1) == torch.arange(1, slots + 1, device=seen.device)

    def get_image_features(self, pixel_values: Tensor) -> Tensor:
        """From (images, 3, height, width) to (images, latents, width)."""
        _, patches = self.vision_tower(pixel_values.to(self.vision_tower.conv1.weight.dtype))
        latents: Tensor = self.perceiver(patches)
        return latents

    def _encode(self, pixel_values: Tensor, used: Tensor) -> Tensor:
        """(batch, images, latents, width), with zeros in the slots that are not `used`."""
        latents = self.get_image_features(pixel_values[used])
        padded = latents.new_zeros(*used.shape, *latents.shape[1:])
        padded[used.to(padded.device)] = latents
        return padded

    def _maybe_prepare_encoder_kwargs_for_generation(
        self, inputs_tensor: Tensor, model_kwargs: dict[str, Any], *_: Any
    ) -> dict[str, Any]:
        """Encode the images once, before beam search copies the rows."""
        names = "pixel_values", "image_hidden_states", "cross_attention_mask"
        given = [model_kwargs.pop(name, None) for name in names]
        given = [None if tensor is None else tensor.to(inputs_tensor.device) for tensor in given]
        return model_kwargs | self.image_inputs(inputs_tensor, *given)

    def prepare_inputs_for_generation(self, input_ids: Tensor, **kwargs: Any) -> dict[str, Any]:
        """One step's inputs, with the images' mask cut to that step's tokens."""
        inputs: dict[str, Any] = super().prepare_inputs_for_generation(input_ids, **kwargs)
        if (mask := inputs.get("cross_attention_mask")) is not None:
            past = inputs["cache"].get_seq_length() if "cache" in inputs else 0
            places = past + torch.arange(inputs["input_ids"].shape[1], device=mask.device)
            # Generated tokens see what the prompt's last token sees.
            inputs["cross_attention_mask"] = mask[:, places.clamp(max=mask.shape[1] - 1)]
        return inputs
