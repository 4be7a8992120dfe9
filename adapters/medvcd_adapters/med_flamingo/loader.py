"""Loads `model.pt` over the LLaMA and CLIP weights that it was trained on."""

import math
import re
from functools import partial
from pathlib import Path
from typing import Any

from torch import Tensor, nn
from transformers import GenerationConfig

from medvcd_adapters.med_flamingo.model import MedFlamingo, MedFlamingoConfig
from medvcd_adapters.med_flamingo.prompter import END_OF_CHUNK, IMAGE, MedFlamingoPrompter
from medvcd_adapters.prompting import processor_settings, read_sentencepiece
from medvcd_adapters.weights import (
    Weights,
    load_converted,
    native_config,
    read_file,
    read_weights,
    rename,
)
from medvcd_sdk.errors import CheckpointError
from medvcd_sdk.plugin.loader import Checkpoint, Loader, LoadOptions, Prompter

HUB_ID = "med-flamingo/med-flamingo"
OPENAI_TOWER = "timm/vit_large_patch14_clip_224.openai"
TOWER_FILES = ("open_clip_model.safetensors", "open_clip_pytorch_model.bin")
TOWER_HEAD_WIDTH = 64

ROTARY_BUFFERS = r"\.rotary_emb\.inv_freq$"
CLIP_TEXT_SIDE = (
    r"^(vision_encoder\.)?"
    r"(transformer|token_embedding|positional_embedding|ln_final|text_projection|logit_scale)\b"
)
TOWER_NAMES = {CLIP_TEXT_SIDE: None, r"^(vision_encoder\.)?visual\.": "vision_tower."}
TRAINED_NAMES = {
    **TOWER_NAMES,
    ROTARY_BUFFERS: None,
    r"^lang_encoder\.": "",
    r"\.decoder_layer\.": ".",
    r"\.gated_cross_attn_layer\.": ".gated_block.",
}
# Each gated block is saved under a second name too.
GATE_ALIAS = r"^gated_cross_attn_layers\.(\d+)\."


class MedFlamingoLoader(Loader):
    """Med-Flamingo's model.pt, on top of LLaMA and CLIP."""

    name = "med-flamingo"
    priority = 10
    parts = ("base", "vision_tower")

    @classmethod
    def matches(cls, checkpoint: Checkpoint) -> bool:
        """Whether it is the authors' repository, or a folder with model.pt and no config."""
        # It has no small file to be known by.
        if (folder := Path(checkpoint.place)).is_dir():
            return (folder / "model.pt").is_file() and not checkpoint.config
        return checkpoint.source.lower() == HUB_ID

    @classmethod
    def load(cls, checkpoint: Checkpoint, options: LoadOptions) -> tuple[nn.Module, Prompter]:
        """The model from its three sources of weights, and its prompter."""
        processor_settings(options.processor_kwargs)
        base = _base(options)
        tokenizer = _tokenizer(base)
        weights = {
            **rename(read_weights(base), {ROTARY_BUFFERS: None}),
            **_tower_weights(options.parts.get("vision_tower", OPENAI_TOWER)),
            **_trained_weights(checkpoint),
        }
        if "lm_head.weight" in weights:
            grow = partial(_with_rows, len(tokenizer))
            weights["lm_head.weight"] = weights["lm_head.weight"].map(grow)

        end_of_chunk, image = tokenizer.convert_tokens_to_ids([END_OF_CHUNK, IMAGE])
        tokens = {
            "bos_token_id": tokenizer.bos_token_id,
            "eos_token_id": [end_of_chunk, tokenizer.eos_token_id],
            "pad_token_id": tokenizer.pad_token_id,
        }
        tower = _tower_sizes(weights)
        config = native_config(
            MedFlamingoConfig,
            base.config,
            vocab_size=len(tokenizer),
            image_token_id=image,
            vision_tower=tower,
            **tokens,
        )
        model = load_converted(MedFlamingo, config, weights, **options.model_kwargs)
        model.generation_config = GenerationConfig(**tokens)
        return model, MedFlamingoPrompter(tokenizer, tower["image_size"])


def _base(options: LoadOptions) -> Checkpoint:
    base = Checkpoint(options.parts["base"]) if "base" in options.parts else None
    if base is None or base.config.get("model_type") != "llama":
        raise CheckpointError(
            "Med-Flamingo's model.pt goes on top of LLaMA-7B (v1) in transformers' format. Pass "
            'parts={"base": ...} with a folder or Hub id whose config.json has model_type "llama".'
        )
    return base


def _tokenizer(base: Checkpoint) -> Any:
    # As in training: a start token, a new word after each mark, and three tokens in this order.
    tokenizer = read_sentencepiece(base, legacy=True, special_tokens_pattern="bos")
    tokenizer.add_tokens([END_OF_CHUNK, IMAGE], special_tokens=True)
    tokenizer.add_special_tokens({"pad_token": "<PAD>"})
    return tokenizer


def _trained_weights(checkpoint: Checkpoint) -> Weights:
    weights = rename(read_file(checkpoint.folder("model.pt") / "model.pt"), TRAINED_NAMES)
    aliased = {name: weight for name, weight in weights.items() if re.match(GATE_ALIAS, name)}
    return {
        **rename(aliased, {GATE_ALIAS: r"model.layers.\1.gated_block."}),
        **rename(weights, {GATE_ALIAS: None}),
    }


def _tower_weights(source: str) -> Weights:
    if (file := Path(source).expanduser()).is_file():
        return rename(read_file(file), TOWER_NAMES)
    for name in TOWER_FILES:
        if (file := Checkpoint(source).folder(name) / name).is_file():
            return _tower_weights(str(file))
    raise CheckpointError(
        f"{source} has no {' and no '.join(TOWER_FILES)}. The vision_tower part is OpenAI's "
        f"ViT-L/14 in open_clip's format, as in {OPENAI_TOWER}."
    )


def _tower_sizes(weights: Weights) -> dict[str, int]:
    """open_clip's weights come without a config, so their shapes say how large the tower is."""
    try:
        width, _, _, patch_size = weights["vision_tower.conv1.weight"].meta.shape
        patches = len(weights["vision_tower.positional_embedding"].meta) - 1
        output_dim = weights["vision_tower.proj"].meta.shape[1]
    except KeyError as error:
        raise CheckpointError(
            f"The vision_tower part lacks {error}. Pass a ViT in open_clip's format, as in "
            f"{OPENAI_TOWER}."
        ) from None
    return {
        "image_size": math.isqrt(patches) * patch_size,
        "patch_size": patch_size,
        "width": width,
        "layers": sum(name.endswith(".ln_1.weight") for name in weights),
        "heads": width // TOWER_HEAD_WIDTH,
        "mlp_ratio": 4,
        "output_dim": output_dim,
    }


def _with_rows(count: int, head: Tensor) -> Tensor:
    """LLaMA's head has no rows for the added tokens. The authors' are random, with mean zero."""
    return nn.functional.pad(head, (0, 0, 0, count - len(head))) if len(head) < count else head
