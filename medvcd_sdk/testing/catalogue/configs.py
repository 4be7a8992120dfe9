"""Shrinks a default config, by rules on the names of its settings."""

import re
from collections.abc import Mapping
from copy import deepcopy
from itertools import cycle, islice
from typing import Any

WIDTH, HEADS, VOCABULARY = 64, 4, 128
IMAGE_SIDE, PATCH_SIDE = 32, 4
FIRST_WORD = 64
"""The ids below this one are kept for special tokens."""

_HEAD = WIDTH // HEADS
_DEPTH = re.compile(r"num_hidden_layers|depth|layers|num_layers|(en|de)coder_layers")
_TOKEN = re.compile(r".*(_token_id|_token_index|_id)")
_TOWER = re.compile(r"vision|audio|qformer|perceiver|vq|sound|adapter")

# The first pattern that matches a setting's name gives its ceiling.
_CEILINGS = {
    r"vocab_size.*|unpadded_vocab_size": VOCABULARY,
    r"sliding_window(_size)?|attention_chunk_size": 12,
    r"index_topk|indexer_budget": 16,
    # With few heads, an indexer's scores tie at zero.
    r"index(er)?_n_heads": 16,
    r"index_kpool|index_block_size|index_topk_blocks": 4,
    r"image_size": IMAGE_SIDE,
    r"patch_size": PATCH_SIDE,
    r"qk_(nope|rope)_head_dim|rotary_dim": _HEAD // 2,
    r".*(head_dim|dim_head)|d_kv|query_pre_attn_scalar": _HEAD,
    r".*num_key_value_heads|linear_num_key_heads": HEADS // 2,
    r".*heads": HEADS,
    r"num_experts_per_tok|moe_k|top_k_experts": 2,
    r"n_group|topk_group|first_k_dense_replace": 1,
    r".*(routed|local|num)_experts|n_groups": 4,
    r"num_query_tokens|latent_query_num|resampler_n_latents|mm_tokens_per_image": 16,
    r"codebook_size|num_embeddings": 32,
    r".*_depth|num_global_layers|conf_num_hidden_layers|num_kv_shared_layers": 2,
    r"max_position_embeddings": 1024,
    r".*(hidden|intermediate|input|conv_output)_size.*": WIDTH,
    r".*_(dims?|channels|rank|lowrank)|d_model|d_ff": WIDTH,
}


def tiny_config(default: Any, changes: Mapping[str, Any]) -> Any:
    """`changes` are applied after the rules, each under a dotted path."""
    settings = _shrink(default, 4, {})
    for path, value in changes.items():
        *parents, name = path.split(".")
        owner = settings
        for parent in parents:
            owner = owner[parent]
        owner[name] = deepcopy(value)
    return type(default).from_dict(settings)


def _shrink(config: Any, depth: int, tokens: dict[int, int]) -> dict[str, Any]:
    settings: dict[str, Any] = config.to_dict()
    # What differs between layers is dropped; some configs then work it out again.
    settings.pop("per_layer_config", None)
    full_depth = next((value for name, value in settings.items() if _DEPTH.fullmatch(name)), None)
    for name, value in settings.items():
        if name in config.sub_configs and value is not None:
            inner = 2 if _TOWER.match(name) else depth
            settings[name] = _shrink(getattr(config, name), inner, tokens)
        elif isinstance(value, list | tuple) and len(value) == full_depth and len(value) > depth:
            kinds = islice(cycle(dict.fromkeys(value)), depth)
            settings[name] = [_shrink_value(name, kind, depth, tokens) for kind in kinds]
        else:
            settings[name] = _shrink_value(name, value, depth, tokens)
    # Towers and latent attention do not group their heads.
    if "num_key_value_heads" in settings and (depth < 4 or "kv_lora_rank" in settings):
        settings["num_key_value_heads"] = HEADS
    if "qk_rope_head_dim" in settings:
        settings["head_dim"] = settings["qk_rope_head_dim"]
    _fit_rotary_sections(config, settings)
    return settings


def _shrink_value(name: str, value: Any, depth: int, tokens: dict[int, int]) -> Any:
    if isinstance(value, list | tuple):
        if name == "vision_feature_layer":
            return [0, 1]
        if name.endswith(("_indexes", "_indices", "attention_layers", "target_layers")):
            return [1]
        return [_shrink_value(name, item, depth, tokens) for item in value]
    if name.startswith("image_token_i") and value is None:
        value = -1
    if type(value) is not int:
        return value
    if _TOKEN.fullmatch(name):
        return value if 0 <= value < 3 else tokens.setdefault(value, 3 + len(tokens))
    if _DEPTH.fullmatch(name):
        return min(value, depth)
    ceilings = (ceiling for pattern, ceiling in _CEILINGS.items() if re.fullmatch(pattern, name))
    return min(value, next(ceilings, value))


def _fit_rotary_sections(config: Any, settings: dict[str, Any]) -> None:
    """Share a head's few frequencies between time, height and width."""
    rope = settings.get("rope_parameters")
    if not rope or "mrope_section" not in (config.ignore_keys_at_rope_validation or ()):
        return
    if rope.get("partial_rotary_factor", 1) < 1:
        rope["partial_rotary_factor"] = settings["partial_rotary_factor"] = 0.5
    half = rope.get("partial_rotary_factor") == 0.5 or "qk_rope_head_dim" in settings
    rope["mrope_section"] = [2, 1, 1] if half else [4, 2, 2]
