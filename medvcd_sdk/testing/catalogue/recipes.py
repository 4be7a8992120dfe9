"""What the general rules cannot work out, for each type of model."""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor

from medvcd_sdk.testing.catalogue.configs import IMAGE_SIDE, PATCH_SIDE, WIDTH

Settings = dict[str, Any]


@dataclass(frozen=True)
class Recipe:
    """What one model type needs, beyond the defaults, to be built tiny and prompted."""

    config: Settings = field(default_factory=dict)
    """Changes to the shrunken config, by dotted path."""
    processor: Settings = field(default_factory=dict)
    start: Settings = field(default_factory=dict)
    """Arguments of the config before it is shrunk, where its defaults leave a part out."""
    images_like: str | None = None
    """The type whose image processor to use."""
    marker: str = "image_token_id"
    placeholders: int = 16
    """Needed only if the model does not say how many it wants."""
    inputs: Callable[[Settings, Tensor], Settings] = lambda inputs, image: {}
    """Further arguments, from the others and the placeholders' positions."""
    packed: tuple[str, ...] = ()
    """As in `check_adapter`."""


def _from(image: Tensor) -> Tensor:
    """The image's position and all later ones."""
    return image.cumsum(1).clamp(max=1)


def _with_qformer(inputs: Settings, image: Tensor) -> Settings:
    return {"qformer_input_ids": inputs["input_ids"][:, -4:]}


def _between(start: int, end: int) -> Callable[[Settings, Tensor], Settings]:
    def mark(inputs: Settings, image: Tensor) -> Settings:
        ids = inputs["input_ids"].where(image | ~image.roll(-1), start)
        return {"input_ids": ids.where(image | ~image.roll(1), end)}

    return mark


def _codes(name: Callable[[int], str]) -> Settings:
    """The vocabulary of a model that turns an image into tokens."""
    codes = {name(code): 16 + code for code in range(32)}
    return {"image_token_id": 3, "vocabulary_map": {"<image>": 3, "<|extra_200|>": 4, **codes}}


_MIXED = ["dense", "sparse"] * 2
_ROPE = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [4, 2, 2]}
_ONE_TILE = {"image_grid_pinpoints": [[IMAGE_SIDE, IMAGE_SIDE]]}
_AREA = {"size": {"shortest_edge": IMAGE_SIDE**2, "longest_edge": 4 * IMAGE_SIDE**2}}
_PATCH = {"patch_size": {"height": PATCH_SIDE, "width": PATCH_SIDE}, "max_patches": 64}
_PATCH_WIDTH = {"vision_config.patch_embed_hidden_size": 3 * PATCH_SIDE**2}
_BOUNDS = {"image_start_token_id": 60, "image_end_token_id": 61}

_ANY_RESOLUTION = Recipe(_ONE_TILE, _ONE_TILE)
_GEMMA4 = Recipe(
    {
        "text_config.global_head_dim": 32,
        "text_config.num_kv_shared_layers": 2,
        "text_config.use_bidirectional_attention": "vision",
    },
    {"max_soft_tokens": 70},
    start={"vision_config": {}},
)
_GLM = Recipe(processor=_AREA, images_like="glm4v")
_KOSMOS = Recipe(inputs=lambda inputs, image: {"image_embeds_position_mask": image.long()})
_MINICPM = Recipe(
    {"insert_layer_id": 0}, {"scale_resolution": 2 * IMAGE_SIDE}, packed=("pixel_values",)
)
_MOLMO = Recipe(
    {"vision_config.num_position_embeddings": 64}, {"max_crops": 1, "overlap_margins": [1, 1]}
)
_MUSE = Recipe({"out_hidden_size": 4 * WIDTH})
_QWEN = Recipe(images_like="qwen2_vl")
_OMNI = replace(_QWEN, config={"vision_start_token_id": 60}, inputs=_between(60, 61))
_UNSPLIT = Recipe(processor={"do_image_splitting": False})

_SPECIAL = {
    "apertus1p5": Recipe(
        {
            "image_token_offset": 64,
            "audio_token_offset": 96,
            "vision_config.channel_multiplier": [1] * 4,
            "vision_config.num_res_blocks": 1,
        },
        {"spatial_factor": 8},
    ),
    "aria": Recipe(
        {"projector_patch_to_query_dict": {49: 16}, "vision_config.image_size": 490}
        | {"vision_config.patch_size": 70},
        {"max_image_size": 490},
    ),
    "chameleon": Recipe(
        _codes(lambda code: f"IMGIMG{code}Z")
        | {"vq_config.channel_multiplier": [1] * 4, "vq_config.resolution": IMAGE_SIDE}
    ),
    "cohere_compass": Recipe(
        {
            "text_config.layer_types": ["sliding_attention", "full_attention"] * 2,
            "text_config.rope_parameters": {"sliding_attention": _ROPE, "full_attention": _ROPE},
        }
    ),
    "deepseek_ocr2": Recipe(
        {"text_config.mlp_layer_types": _MIXED, "text_config.num_experts_per_tok": 2},
        {"crop_to_patches": False},
    ),
    "diffusion_gemma": Recipe(
        {
            "text_config.num_experts": 4,
            "text_config.top_k_experts": 2,
            "text_config.moe_intermediate_size": WIDTH,
        }
    ),
    "dots3_note": Recipe(
        {"text_config.per_layer_config": {}, "text_config.head_dim": 16},
        {"temporal_patch_size": 1},
    ),
    "emu3": Recipe(
        _codes(lambda code: f"<|visual token {code:06}|>")
        | {"vq_config.channel_multiplier": [1] * 4},
        {"min_pixels": IMAGE_SIDE**2},
    ),
    "ernie4_5_vl_moe": Recipe(
        {"text_config.rope_parameters.mrope_section": [3, 3, 2]},
        inputs=lambda inputs, image: {"moe_mm_token_type_ids": image.long()},
    ),
    "fast_vlm": Recipe(
        {
            "vision_config.model_args": {
                "layers": [1] * 5,
                "embed_dims": [32] * 5,
                "inference_mode": True,
            }
        },
        {"size": {"shortest_edge": 256}, "crop_size": {"height": 256, "width": 256}},
        images_like="llava",
    ),
    "florence2": Recipe(
        {
            "vision_config.depths": [1] * 4,
            "vision_config.patch_size": [3] * 4,
            "vision_config.patch_stride": [2, 2, 2, 1],
            "vision_config.patch_padding": [1] * 4,
            "vision_config.num_groups": [4] * 4,
            "vision_config.window_size": 4,
        }
    ),
    "fuyu": Recipe(
        images_like="llava",
        inputs=lambda inputs, image: {
            "pixel_values": inputs["pixel_values"].view(1, -1, 3 * PATCH_SIDE**2)[:, :16]
        },
    ),
    "gemma3n": Recipe(
        {
            "vision_config.architecture": "test_convnext",
            "vision_config.model_args": {"dims": [WIDTH] * 4},
            "vision_config.vocab_offset": 120,
            "vision_config.vocab_size": 4,
            "audio_config.vocab_offset": 124,
            "audio_config.vocab_size": 4,
            "image_token_id": 121,
            "vision_soft_tokens_per_image": 16,
        },
        {"size": {"height": 128, "width": 128}},
    ),
    "gemma4": _GEMMA4,
    "gemma4_unified": _GEMMA4,
    "glm46v": _GLM,
    "glm4v": _GLM,
    "glm4v_moe": _GLM,
    "glm5_next": _GLM,
    "glm_ocr": _GLM,
    "glmga": _GLM,
    "granite4_vision": Recipe(
        _ONE_TILE | {"downsample_rate": "1/2", "deepstack_layer_map": [[-1, 0], [-2, 1]]}, _ONE_TILE
    ),
    "hunyuan_vl": Recipe(
        {"text_config.head_dim": 16, "text_config.rope_parameters.mrope_section": [2] * 4},
        placeholders=22,
    ),
    "idefics": Recipe(
        {"cross_layer_interval": 2},
        images_like="llava",
        placeholders=1,
        inputs=lambda inputs, image: {
            "pixel_values": inputs["pixel_values"][None],
            "image_attention_mask": _from(image)[..., None],
        },
    ),
    "idefics3": _UNSPLIT,
    "inkling2_loop": Recipe(
        {
            "text_config.n_layers_per_attn_res_block": 1,
            "text_config.loop_layer_index_start": 1,
            "text_config.loop_layer_index_end": 3,
        }
    ),
    "inkling_mm_model": Recipe({"vision_config.n_layers": 2}),
    "instructblip": Recipe(inputs=_with_qformer),
    "instructblipvideo": Recipe(
        {"video_token_index": 3},
        images_like="instructblip",
        marker="video_token_id",
        inputs=lambda inputs, image: (
            _with_qformer(inputs, image) | {"pixel_values": inputs["pixel_values"][None]}
        ),
    ),
    "kosmos-2": _KOSMOS,
    "kosmos-2.5": replace(_KOSMOS, config=_PATCH_WIDTH, processor=_PATCH),
    "lfm2_vl": Recipe(
        {"text_config.layer_types": ["conv", "full_attention"] * 2},
        {"encoder_patch_size": PATCH_SIDE, "min_image_tokens": 16, "max_image_tokens": 16},
    ),
    "llama4": Recipe({"vision_config.intermediate_size": 4 * WIDTH}),
    "llava_next": _ANY_RESOLUTION,
    "llava_next_video": _ANY_RESOLUTION,
    "llava_onevision": _ANY_RESOLUTION,
    "llava_onevision1_5": Recipe(processor={"temporal_patch_size": 1}),
    "minicpm_ocr": _MINICPM,
    "minicpmv4_6": _MINICPM,
    "minicpmv4_7": _MINICPM,
    "minimax_m3_vl": Recipe(
        {"text_config.layer_types": ["full_attention", "indexed_attention"] * 2}
        | {"text_config.index_n_heads": 2, "merged_hidden_size": 4 * WIDTH}
    ),
    "mllama": Recipe(
        {"vision_config.vision_output_dim": 2 * WIDTH, "vision_config.patch_size": 2 * PATCH_SIDE},
        placeholders=1,
        inputs=lambda inputs, image: {
            "cross_attention_mask": _from(image)[..., None, None] * torch.tensor([1, 0, 0, 0])
        },
    ),
    "molmo2": _MOLMO,
    "molmo3": replace(_MOLMO, config=_MOLMO.config | {"point_query_dims": [16, 16, 32]}),
    "muse_glimmer": _MUSE,
    "muse_spark": _MUSE,
    "nemotron_h_omni": Recipe(processor={"min_num_patches": 64}),
    "ovis2_5": Recipe(_BOUNDS, inputs=_between(*_BOUNDS.values())),
    "paddleocr_vl": Recipe({"text_config.rope_parameters": _ROPE}),
    "paligemma": Recipe(inputs=lambda inputs, image: {"token_type_ids": 0 * image.long()}),
    "perception_lm": Recipe(
        {
            "vision_config.architecture": "vit_pe_core_large_patch14_336",
            "vision_config.model_args": {
                "embed_dim": WIDTH,
                "depth": 2,
                "num_heads": 4,
                "img_size": IMAGE_SIDE,
                "patch_size": 8,
                "ref_feat_shape": [4, 4],
                "global_pool": "",
            },
        },
        {"max_num_tiles": 1},
    ),
    # Its attention is unscaled, so wider random heads leave most keys tied at zero.
    "pix2struct": Recipe(
        _PATCH_WIDTH | {"text_config.d_kv": 4, "text_config.num_heads": 16}, _PATCH
    ),
    "qwen2_5_omni_thinker": _OMNI,
    "qwen3_omni_moe_thinker": _OMNI,
    "qwen3_vl_moe": _QWEN,
    "qwen4_exp": Recipe(
        {
            "text_config.indexer_n_heads": 4,
            "text_config.indexer_kv_heads": 1,
            "text_config.indexer_head_dim": 16,
            "text_config.indexer_budget": 16,
            "text_config.indexer_compress_ratio": 4,
        }
    ),
    "smolvlm": _UNSPLIT,
    "step3p7": Recipe(
        {
            "text_config.layer_types": ["full_attention", "sliding_attention"] * 2,
            "text_config.sliding_window": 12,
            "text_config.rope_parameters": None,
        },
        {"patch_size": 504},
    ),
    "vision-encoder-decoder": Recipe(
        {"decoder_start_token_id": 1, "pad_token_id": 0},
        start={
            "encoder": {"model_type": "vit"},
            "decoder": {"model_type": "mbart", "is_decoder": True, "add_cross_attention": True},
        },
        images_like="vit",
    ),
}
RECIPES = defaultdict(Recipe, _SPECIAL)
