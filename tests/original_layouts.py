"""Tiny random checkpoints, with the files and weight names that the models' authors publish.

Each `write_<family>(folder)` returns the folder, which `medvcd_sdk.load` takes as it is.
"""

import base64
import functools
import io
import json
from pathlib import Path

import sentencepiece
import torch
from safetensors.torch import save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors, trainers
from transformers.convert_slow_tokenizer import bytes_to_unicode

CORPUS = [
    "Is there a fracture in the left lung? Yes, there is. No, the heart is normal. yes no",
    "What does this image show? A chest X-ray with a small pleural effusion.",
    "[INST] Picture 1: [/INST] ###Human: ###Assistant: system user assistant abcdef",
]
DECODER = {
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 2048,
    "rms_norm_eps": 1e-5,
    "hidden_act": "silu",
    "tie_word_embeddings": False,
}
CLIP = {
    "hidden_size": 128,
    "intermediate_size": 32,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "image_size": 56,
    "patch_size": 14,
}
INTERNVL_DECODERS = ("internlm2", "qwen2", "phi3", "llama")


def write_json(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(content))


def random_weights(shapes, seed=0):
    """Large enough that every layer, and so the image, moves the logits."""
    generator = torch.Generator().manual_seed(seed)
    weights = {}
    for name, shape in shapes.items():
        noise = torch.randn(shape, generator=generator)
        if len(shape) > 1:
            is_table = any(word in name for word in ("embed_tokens", "tok_embeddings", "wte"))
            weights[name] = noise if is_table else noise / noise[0].numel() ** 0.5
        else:
            weights[name] = 0.1 * noise + (not name.endswith("bias"))
    return weights


def write_weights(folder, weights, name="model.safetensors"):
    """Two shards and their index."""
    stem, suffix = name.split(".")
    save = save_file if suffix == "safetensors" else torch.save
    names, index = list(weights), {}
    for number, keys in enumerate((names[::2], names[1::2]), 1):
        file = f"{stem}-0000{number}-of-00002.{suffix}"
        extra = {"metadata": {"format": "pt"}} if save is save_file else {}
        save({key: weights[key] for key in keys}, folder / file, **extra)
        index |= dict.fromkeys(keys, file)
    write_json(folder / f"{name}.index.json", {"metadata": {}, "weight_map": index})


def under(prefix, shapes):
    return {prefix + name: shape for name, shape in shapes.items()}


def layers(prefix, count, shapes):
    return {f"{prefix}.{i}.{name}": shape for i in range(count) for name, shape in shapes.items()}


def affine(name, *shape):
    """A linear layer, convolution or norm with a bias."""
    return {f"{name}.weight": shape, f"{name}.bias": shape[:1]}


@functools.cache
def sentencepiece_model(dummy_prefix=True):
    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(CORPUS),
        model_writer=model,
        model_type="bpe",
        vocab_size=400,
        byte_fallback=True,
        add_dummy_prefix=dummy_prefix,
        remove_extra_whitespaces=False,
        normalization_rule_name="identity",
        user_defined_symbols=["[UNUSED_0]", "[UNUSED_1]"],  # Ids 3 and 4.
        num_threads=1,
        minloglevel=2,
    )
    return model.getvalue()


def byte_level_bpe():
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(vocab_size=320, initial_alphabet=alphabet, show_progress=False)
    tokenizer.train_from_iterator(CORPUS, trainer)
    return tokenizer


def added_tokens(tokens, rstrip=()):
    """The `added_tokens_decoder` of tokenizer_config.json, from {id: token}."""
    flags = {"lstrip": False, "normalized": False, "single_word": False, "special": True}
    return {i: {"content": token, "rstrip": token in rstrip} | flags for i, token in tokens.items()}


def decoder_shapes(config, kind="llama"):
    width, inner, vocab = config["hidden_size"], config["intermediate_size"], config["vocab_size"]
    keys = width // config["num_attention_heads"] * config["num_key_value_heads"]
    norms = {"input_layernorm": (width,), "post_attention_layernorm": (width,)}
    outputs = {"self_attn.o_proj": (width, width), "mlp.down_proj": (width, inner)}
    ends = ("model.embed_tokens", "lm_head")
    if kind == "internlm2":
        ends = ("model.tok_embeddings", "output")
        layer = {
            "attention_norm": (width,),
            "ffn_norm": (width,),
            "attention.wqkv": (width + 2 * keys, width),
            "attention.wo": (width, width),
            "feed_forward.w1": (inner, width),
            "feed_forward.w2": (width, inner),
            "feed_forward.w3": (inner, width),
        }
    elif kind == "phi3":
        layer = norms | outputs
        layer["self_attn.qkv_proj"] = (width + 2 * keys, width)
        layer["mlp.gate_up_proj"] = (2 * inner, width)
    else:
        layer = norms | outputs | dict.fromkeys(["mlp.gate_proj", "mlp.up_proj"], (inner, width))
        layer["self_attn.q_proj"] = (width, width)
        layer["self_attn.k_proj"] = layer["self_attn.v_proj"] = (keys, width)
    layer = {f"{name}.weight": shape for name, shape in layer.items()}
    if kind == "qwen2":
        for letter, rows in zip("qkv", (width, keys, keys), strict=True):
            layer[f"self_attn.{letter}_proj.bias"] = (rows,)
    shapes = {f"{name}.weight": (vocab, width) for name in ends} | {"model.norm.weight": (width,)}
    return shapes | layers("model.layers", config["num_hidden_layers"], layer)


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


def write_qwen_vl(folder, width=128, queries=16):
    """`queries` visual tokens an image. The resampler has a head for every 128 of `width`."""
    folder = Path(folder)
    to_byte = {character: byte for byte, character in bytes_to_unicode().items()}
    vocabulary = byte_level_bpe().get_vocab()
    visual = {"image_size": 112, "patch_size": 14, "width": 16, "layers": 2, "heads": 2}
    visual |= {"mlp_ratio": 2.01, "output_dim": width, "n_queries": queries}
    config = {
        "model_type": "qwen",
        "auto_map": {"AutoConfig": "configuration_qwen.QWenConfig"},
        "vocab_size": len(vocabulary) + 256,  # As published, some rows have no token.
        "hidden_size": width,
        "intermediate_size": 96,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
        "kv_channels": width // 4,
        "layer_norm_epsilon": 1e-6,
        "rotary_emb_base": 10000,
        "seq_length": 2048,
        "max_position_embeddings": 8192,
        "visual": visual | {"image_start_id": len(vocabulary) + 214},
    }
    write_json(folder / "config.json", config)
    write_json(folder / "generation_config.json", {"chat_format": "chatml", "do_sample": True})
    lines = [
        b"%s %d\n" % (base64.b64encode(bytes(map(to_byte.get, token))), vocabulary[token])
        for token in sorted(vocabulary, key=vocabulary.get)
    ]
    (folder / "qwen.tiktoken").write_bytes(b"".join(lines))
    block = affine("ln_1", 16) | affine("attn.in_proj", 48, 16) | affine("attn.out_proj", 16, 16)
    block |= affine("ln_2", 16) | affine("mlp.c_fc", 32, 16) | affine("mlp.c_proj", 16, 32)
    tower = {
        "conv1.weight": (16, 3, 14, 14),
        "positional_embedding": (256, 16),
        **affine("ln_pre", 16),
        **layers("transformer.resblocks", 2, block),
        "attn_pool.query": (queries, width),
        "attn_pool.pos_embed": (queries, width),
        "attn_pool.kv_proj.weight": (width, 16),
        "attn_pool.attn.in_proj_weight": (3 * width, width),
        "attn_pool.attn.in_proj_bias": (3 * width,),
        **affine("attn_pool.attn.out_proj", width, width),
        **affine("attn_pool.ln_q", width),
        **affine("attn_pool.ln_kv", width),
        **affine("ln_post", width),
        "proj": (width, width),
    }
    layer = {
        "ln_1.weight": (width,),
        "ln_2.weight": (width,),
        **affine("attn.c_attn", 3 * width, width),
        "attn.c_proj.weight": (width, width),
        "mlp.w1.weight": (48, width),
        "mlp.w2.weight": (48, width),
        "mlp.c_proj.weight": (width, 48),
    }
    shapes = {
        "transformer.wte.weight": (config["vocab_size"], width),
        "transformer.ln_f.weight": (width,),
        "lm_head.weight": (config["vocab_size"], width),
        **layers("transformer.h", 2, layer),
        **under("transformer.visual.", tower),
    }
    write_weights(folder, random_weights(shapes), "pytorch_model.bin")
    return folder
