from pathlib import Path

import torch

from original_layouts.parts import (
    CLIP,
    DECODER,
    affine,
    decoder_shapes,
    layers,
    random_weights,
    sentencepiece_model,
    under,
    write_json,
    write_weights,
)


def clip_weights():
    width, inner = CLIP["hidden_size"], CLIP["intermediate_size"]
    layer = affine("mlp.fc1", inner, width) | affine("mlp.fc2", width, inner)
    layer |= affine("layer_norm1", width) | affine("layer_norm2", width)
    for name in ("q", "k", "v", "out"):
        layer |= affine(f"self_attn.{name}_proj", width, width)
    shapes = {
        "embeddings.class_embedding": (width,),
        "embeddings.patch_embedding.weight": (width, 3, 14, 14),
        "embeddings.position_embedding.weight": (17, width),
        **affine("pre_layrnorm", width),
        **affine("post_layernorm", width),
        **layers("encoder.layers", CLIP["num_hidden_layers"], layer),
    }
    return random_weights(under("vision_model.", shapes), seed=1)


def write_clip(folder):
    """The tower of both LLaVA-Med builders, as part of a whole CLIP."""
    folder = Path(folder)
    write_json(folder / "config.json", {"model_type": "clip", "vision_config": CLIP})
    others = random_weights({"text_projection.weight": (4, 4), "logit_scale": ()})
    others["vision_model.embeddings.position_ids"] = torch.arange(17)[None]
    torch.save(clip_weights() | others, folder / "pytorch_model.bin")
    return folder


def write_llava_med(folder):
    """Version 1.5: 16 visual tokens an image."""
    folder = Path(folder)
    config = DECODER | {
        "model_type": "llava_mistral",
        "architectures": ["LlavaMistralForCausalLM"],
        "vocab_size": 400,
        "rope_theta": 1e6,
        "sliding_window": None,
        "image_aspect_ratio": "pad",
        "mm_vision_tower": "openai/clip-vit-large-patch14-336",
        "mm_hidden_size": CLIP["hidden_size"],
        "mm_projector_type": "mlp2x_gelu",
        "mm_vision_select_layer": -2,
        "mm_use_im_start_end": False,
        "mm_use_im_patch_token": False,
    }
    write_json(folder / "config.json", config)
    write_json(folder / "tokenizer_config.json", {"tokenizer_class": "LlamaTokenizer"})
    (folder / "tokenizer.model").write_bytes(sentencepiece_model())
    shapes = decoder_shapes(config) | affine("model.mm_projector.0", 32, CLIP["hidden_size"])
    weights = random_weights(shapes | affine("model.mm_projector.2", 32, 32))
    write_weights(folder, weights | under("model.vision_tower.vision_tower.", clip_weights()))
    return folder


def write_llava_med_v1(folder, base=None):
    """Version 1.0, with its tower in a subfolder. Given a folder for its base, it is a delta."""
    folder = Path(folder)
    llama = DECODER | {"model_type": "llama", "vocab_size": 400, "num_key_value_heads": 4}
    config = llama | {
        "model_type": "llava",
        "architectures": ["LlavaLlamaForCausalLM"],
        "vocab_size": 404,
        "pad_token_id": -1,
        "use_mm_proj": True,
        "mm_vision_tower": str(write_clip(folder.resolve() / "vision_tower")),
        "mm_hidden_size": CLIP["hidden_size"],
        "mm_vision_select_layer": -2,
        "mm_use_im_start_end": True,
    }
    write_json(folder / "config.json", config)
    write_json(folder / "tokenizer_config.json", {"tokenizer_class": "LlamaTokenizer"})
    tokens = ["[PAD]", "<im_patch>", "<im_start>", "<im_end>"]
    write_json(folder / "added_tokens.json", {token: 400 + i for i, token in enumerate(tokens)})
    (folder / "tokenizer.model").write_bytes(sentencepiece_model())
    projector = affine("model.mm_projector", 32, CLIP["hidden_size"])
    weights = random_weights(decoder_shapes(config) | projector)
    frequencies = {"self_attn.rotary_emb.inv_freq": 1e4 ** -(torch.arange(4) / 4)}
    weights |= {
        name: value.clone() for name, value in layers("model.layers", 2, frequencies).items()
    }
    if base is not None:
        originals = {}
        for name in [name for name in weights if name not in projector]:
            shared = weights[name][:400] if len(weights[name]) == 404 else weights[name]
            originals[name] = 0.99 * shared
            shared -= originals[name]
        write_json(Path(base) / "config.json", llama)
        write_weights(Path(base), originals)
    write_weights(folder, weights, "pytorch_model.bin")
    return folder
