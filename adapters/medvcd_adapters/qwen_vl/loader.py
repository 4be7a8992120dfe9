"""Maps Qwen-VL-Chat's checkpoint onto `QwenVLForConditionalGeneration`."""

from typing import Any

import torch
from torch import nn
from transformers import Qwen2Config

from medvcd_adapters.prompting import processor_settings
from medvcd_adapters.qwen_vl.model import (
    QwenVLConfig,
    QwenVLForConditionalGeneration,
    QwenVLVisionConfig,
)
from medvcd_adapters.qwen_vl.prompts import QwenVLPrompter
from medvcd_adapters.weights import (
    Weights,
    load_converted,
    native_config,
    read_weights,
    rename,
    split_qkv,
)
from medvcd_sdk.errors import CheckpointError
from medvcd_sdk.plugin.loader import Checkpoint, Loader, LoadOptions, Prompter

TOWER = "model.vision_tower."
RESAMPLER = "model.multi_modal_projector."
DECODER = "model.language_model."

NATIVE_NAMES = {
    r"^transformer\.visual\.attn_pool\.attn\.in_proj_": RESAMPLER + "qkv.",
    r"^transformer\.visual\.attn_pool\.(attn\.)?": RESAMPLER,
    r"^transformer\.visual\.ln_post\.": RESAMPLER + "ln_post.",
    r"^transformer\.visual\.proj$": RESAMPLER + "proj.weight",
    r"^transformer\.visual\.transformer\.resblocks\.": TOWER + "encoder.layers.",
    r"^transformer\.visual\.": TOWER + "embeddings.",
    r"(encoder\.layers\.\d+)\.ln_([12])\.": r"\1.layer_norm\2.",
    r"(encoder\.layers\.\d+)\.mlp\.c_fc\.": r"\1.mlp.fc1.",
    r"(encoder\.layers\.\d+)\.mlp\.c_proj\.": r"\1.mlp.fc2.",
    r"^transformer\.wte\.": DECODER + "embed_tokens.",
    r"^transformer\.ln_f\.": DECODER + "norm.",
    r"^transformer\.h\.": DECODER + "layers.",
    r"\.ln_1\.": ".input_layernorm.",
    r"\.ln_2\.": ".post_attention_layernorm.",
    r"\.attn\.c_attn\.": ".attn.qkv.",
    r"\.attn\.c_proj\.": ".attn.o_proj.",
    r"\.attn\.": ".self_attn.",
    r"\.mlp\.w1\.": ".mlp.up_proj.",
    r"\.mlp\.w2\.": ".mlp.gate_proj.",
    r"\.mlp\.c_proj\.": ".mlp.down_proj.",
}


class QwenVLLoader(Loader):
    """Qwen-VL-Chat, in its authors' layout."""

    name = "qwen-vl"
    priority = 10
    renames = NATIVE_NAMES

    @classmethod
    def matches(cls, checkpoint: Checkpoint) -> bool:
        """Whether config.json is a Qwen's with a vision tower."""
        return checkpoint.config.get("model_type") == "qwen" and "visual" in checkpoint.config

    @classmethod
    def load(cls, checkpoint: Checkpoint, options: LoadOptions) -> tuple[nn.Module, Prompter]:
        """The model with these weights, and its prompter."""
        processor_settings(options.processor_kwargs)
        if checkpoint.read_json("generation_config.json").get("chat_format") == "raw":
            raise CheckpointError(
                "This is the pretrained Qwen-VL, which has no chat template. Load Qwen-VL-Chat."
            )
        settings = checkpoint.config
        try:
            text, vision = _text_config(settings), _vision_config(settings["visual"])
            start_id = settings["visual"]["image_start_id"]
        except KeyError as error:
            raise CheckpointError(f"config.json lacks {error}. Copy it anew.") from None
        tokens = settings["visual"].get("n_queries", 256)
        prompter = QwenVLPrompter(checkpoint, vision.image_size, tokens)
        if prompter.token_id("<img>") != start_id:
            raise CheckpointError(
                "qwen.tiktoken is cut short or belongs to another model: it does not give <img> "
                f"the id {start_id}. Download it anew."
            )
        config = QwenVLConfig(
            vision_config=vision,
            text_config=text,
            image_token_index=prompter.token_id(prompter.placeholder),
            image_seq_length=tokens,
            vision_feature_layer=-1,
            vision_feature_select_strategy="full",
        )
        model = load_converted(
            QwenVLForConditionalGeneration,
            config,
            _native_weights(read_weights(checkpoint), vision.num_attention_heads),
            generation_config=prompter.generation_config(text.vocab_size),
            **options.model_kwargs,
        )
        return model, prompter


def _text_config(settings: dict[str, Any]) -> Any:
    return native_config(
        Qwen2Config,
        settings,
        num_key_value_heads=settings["num_attention_heads"],
        intermediate_size=settings["intermediate_size"] // 2,  # It counts gate and up together.
        rms_norm_eps=settings["layer_norm_epsilon"],
        rope_theta=settings["rotary_emb_base"],
        # Past its training length, Qwen rescales queries and rotations, and Qwen2 does not.
        max_position_embeddings=settings["seq_length"],
    )


def _vision_config(settings: dict[str, Any]) -> Any:
    return native_config(
        QwenVLVisionConfig,
        settings,
        hidden_size=settings["width"],
        intermediate_size=int(settings["width"] * settings["mlp_ratio"]),
        num_hidden_layers=settings["layers"],
        num_attention_heads=settings["heads"],
        hidden_act="gelu",
        layer_norm_eps=1e-6,
    )


def _native_weights(weights: Weights, tower_heads: int) -> Weights:
    weights = split_qkv(rename(weights, NATIVE_NAMES), "qkv")
    weights = split_qkv(weights, "in_proj", groups=tower_heads)
    if (name := RESAMPLER + "proj.weight") in weights:
        weights[name] = weights[name].map(torch.t)  # The original multiplies from the right.
    return weights
