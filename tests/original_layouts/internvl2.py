import json
from pathlib import Path

from tokenizers import processors

from original_layouts.parts import (
    CLIP,
    DECODER,
    affine,
    byte_level_bpe,
    decoder_shapes,
    layers,
    random_weights,
    sentencepiece_model,
    under,
    write_json,
    write_weights,
)

INTERNVL_DECODERS = ("internlm2", "qwen2", "phi3", "llama")


def added_tokens(tokens, rstrip=()):
    """The `added_tokens_decoder` of tokenizer_config.json, from {id: token}."""
    flags = {"lstrip": False, "normalized": False, "single_word": False, "special": True}
    return {i: {"content": token, "rstrip": token in rstrip} | flags for i, token in tokens.items()}


def write_internvl_tokenizer(folder, decoder):
    """Returns the size of the vocabulary."""
    image = ["<img>", "</img>", "<IMG_CONTEXT>"]
    chat = ["<|im_start|>", "<|im_end|>"]
    if decoder in ("internlm2", "phi3"):
        is_phi = decoder == "phi3"
        (folder / "tokenizer.model").write_bytes(sentencepiece_model(dummy_prefix=is_phi))
        roles = ["<|system|>", "<|user|>", "<|assistant|>", "<|end|>"] if is_phi else []
        tokens = dict(enumerate(roles + image, 400))
        size = 400 + len(tokens)
        tokens |= {} if is_phi else dict(enumerate(chat, 3))  # InternLM2 renames unused pieces.
        settings = {"added_tokens_decoder": added_tokens(tokens, rstrip=roles)}
        settings |= {"tokenizer_class": "InternLM2Tokenizer", "additional_special_tokens": image}
        settings |= {"tokenizer_class": "LlamaTokenizer", "legacy": False} if is_phi else {}
    else:
        bpe = byte_level_bpe()
        tokens = dict(enumerate(["<|endoftext|>", *chat, *image], bpe.get_vocab_size()))
        size = max(tokens) + 1
        settings = {"added_tokens_decoder": added_tokens(tokens), "eos_token": "<|im_end|>"}
        if decoder == "qwen2":
            settings["tokenizer_class"] = "Qwen2Tokenizer"
            bpe.model.save(str(folder))
        else:
            settings["tokenizer_class"] = "PreTrainedTokenizerFast"
            bpe.add_special_tokens(list(tokens.values()))
            bpe.post_processor = processors.TemplateProcessing(
                single="<|endoftext|> $A", special_tokens=[("<|endoftext|>", min(tokens))]
            )
            saved = json.loads(bpe.to_str())
            saved["model"]["merges"] = [" ".join(pair) for pair in saved["model"]["merges"]]
            write_json(folder / "tokenizer.json", saved)
    write_json(folder / "tokenizer_config.json", settings)
    return size


def write_internvl2(folder, decoder="internlm2"):
    """4 visual tokens a tile. With "llama" comes the larger tower: RMS norms and QK norm."""
    folder = Path(folder)
    folder.mkdir(parents=True, exist_ok=True)
    long_rope = {"type": "su", "short_factor": [1.0, 1.1, 1.5, 2.0], "long_factor": [2.0] * 4}
    dynamic_rope = {"type": "dynamic", "factor": 2.0}
    architecture, template, settings = {
        "internlm2": ("InternLM2", "internlm2-chat", {"bias": False, "rope_scaling": dynamic_rope}),
        "qwen2": ("Qwen2", "Hermes-2", {"sliding_window": 32768, "use_sliding_window": False}),
        "phi3": (
            "Phi3",
            "phi3-chat",
            {
                "rope_scaling": long_rope,
                "original_max_position_embeddings": 1024,
                "sliding_window": 262144,
                "pad_token_id": 2,
            },
        ),
        "llama": ("Llama", "internlm2-chat", {}),
    }[decoder]
    text = DECODER | settings | {"architectures": [f"{architecture}ForCausalLM"], "rope_theta": 1e6}
    text |= {"torch_dtype": "bfloat16", "do_sample": False, "num_beams": 1, "max_length": 20}
    text["vocab_size"] = write_internvl_tokenizer(folder, decoder)
    large, width = decoder == "llama", 16
    vision = CLIP | {
        "hidden_size": width,
        "qkv_bias": not large,
        "qk_normalization": large,
        "norm_type": "rms_norm" if large else "layer_norm",
    }
    config = {
        "model_type": "internvl_chat",
        "auto_map": {"AutoConfig": "configuration_internvl_chat.InternVLChatConfig"},
        "llm_config": text,
        "vision_config": vision,
        "template": template,
        "force_image_size": 56,
        "downsample_ratio": 0.5,
        "ps_version": "v2",
        "select_layer": -1,
        "dynamic_image_size": True,
        "max_dynamic_patch": 12,
        "use_thumbnail": True,
    }
    write_json(folder / "config.json", config)
    layer = {"ls1": (width,), "ls2": (width,)} | affine("attn.qkv", 3 * width, width)
    layer |= affine("norm1", width) | affine("norm2", width)
    if large:
        layer = {name: shape for name, shape in layer.items() if not name.endswith("bias")}
        layer |= {"attn.q_norm.weight": (width,), "attn.k_norm.weight": (width,)}
    layer |= affine("attn.proj", width, width)
    layer |= affine("mlp.fc1", 32, width) | affine("mlp.fc2", width, 32)
    shapes = {
        "vision_model.embeddings.class_embedding": (1, 1, width),
        "vision_model.embeddings.position_embedding": (1, 17, width),
        **affine("vision_model.embeddings.patch_embedding", width, 3, 14, 14),
        **layers("vision_model.encoder.layers", 2, layer),
        **affine("mlp1.0", 4 * width),
        **affine("mlp1.1", 32, 4 * width),
        **affine("mlp1.3", 32, 32),
        **under("language_model.", decoder_shapes(text, decoder)),
    }
    write_weights(folder, random_weights(shapes))
    return folder
