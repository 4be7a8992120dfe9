"""The weights, tokenizers and files that several layouts share."""

import functools
import io
import json

import sentencepiece
import torch
from safetensors.torch import save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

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
