import base64
from pathlib import Path

from transformers.convert_slow_tokenizer import bytes_to_unicode

from original_layouts.parts import (
    affine,
    byte_level_bpe,
    layers,
    random_weights,
    under,
    write_json,
    write_weights,
)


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
