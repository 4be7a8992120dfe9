"""A tiny random BiomedGPT in the Hub layout, written without our model's help."""

import json

import torch
from flamingo_layout import linear, norm, random_weights, under
from tokenizers import ByteLevelBPETokenizer
from torchvision.models.resnet import Bottleneck, ResNet

WIDTH, INNER, HEADS, LAYERS = 32, 48, 4, 2
TOKEN_BUCKETS, GRID, LONGEST = 8, 42, 1024
TEXT = " is the heart enlarged? what does the image describe? which side? yes no left"


def write_biomedgpt(folder):
    """Returns the arguments for `load`."""
    tokenizer = ByteLevelBPETokenizer()
    specials = ["<s>", "<pad>", "</s>", "<unk>", "<mask>"]
    tokenizer.train_from_iterator([TEXT], 300, 1, show_progress=False, special_tokens=specials)
    tokenizer.save_model(str(folder))
    vocab_size = tokenizer.get_vocab_size() + 8192 + 1000
    config = {
        "model_type": "ofa",
        "architectures": ["OFAModel"],
        "vocab_size": vocab_size,
        "d_model": WIDTH,
        "resnet_type": "resnet18",
        "token_bucket_size": TOKEN_BUCKETS,
        "use_cache": False,
        "forced_eos_token_id": 2,
    }
    for side in ("encoder", "decoder"):
        sizes = {"layers": LAYERS, "attention_heads": HEADS, "ffn_dim": INNER}
        config |= {f"{side}_{name}": size for name, size in sizes.items()}
    (folder / "config.json").write_text(json.dumps(config))

    shapes = under("encoder", encoder_shapes(vocab_size)) | under("decoder", decoder_shapes())
    weights = random_weights(shapes, torch.Generator().manual_seed(0))
    for name in ("decoder.embed_tokens.weight", "decoder.output_projection.weight"):
        weights[name] = weights["encoder.embed_tokens.weight"]
    for name in weights:
        if name.endswith("num_batches_tracked"):
            weights[name] = torch.tensor(0)
    weights["decoder.image_position_idx"] = torch.zeros(1025, dtype=torch.long)
    torch.save(weights, folder / "pytorch_model.bin")
    return {"source": str(folder), "processor_kwargs": {"image_size": 64}}


def stack_shapes(attentions, position_maps):
    layer = linear("fc1", INNER, WIDTH) | linear("fc2", WIDTH, INNER)
    layer |= norm("ffn_layer_norm", INNER) | norm("final_layer_norm", WIDTH)
    for name in attentions:
        layer |= norm(f"{name}_layer_norm", WIDTH) | norm(f"{name}_mid_layer_norm", WIDTH)
        layer[f"{name}.c_attn"] = (HEADS,)
        for part in ("q", "k", "v", "out"):
            layer |= linear(f"{name}.{part}_proj", WIDTH, WIDTH)
    shapes = {
        "embed_positions.weight": (LONGEST + 2, WIDTH),
        "embed_image_positions.weight": (GRID**2 + 1, WIDTH),
    }
    for name in ("layernorm_embedding", "pos_ln", "image_pos_ln", "layer_norm"):
        shapes |= norm(name, WIDTH)
    for name in position_maps:
        shapes |= linear(f"{name}_q_linear", WIDTH, WIDTH) | linear(
            f"{name}_k_linear", WIDTH, WIDTH
        )
    for index in range(LAYERS):
        shapes |= under(f"layers.{index}", layer)
        shapes[f"token_rel_pos_table_list.{index}.weight"] = (2 * TOKEN_BUCKETS - 1, HEADS)
        shapes[f"image_rel_pos_table_list.{index}.weight"] = ((2 * GRID - 1) ** 2 + 3, HEADS)
    return shapes


def encoder_shapes(vocab_size):
    with torch.device("meta"):
        resnet = ResNet(Bottleneck, [2, 2, 2, 1]).state_dict()
    stages = {n: w.shape for n, w in resnet.items() if not n.startswith(("layer4", "fc"))}
    return {
        **stack_shapes(["self_attn"], ["pos"]),
        **under("embed_images", stages),
        **linear("image_proj", WIDTH, 1024),
        **norm("patch_layernorm_embedding", WIDTH),
        "embed_tokens.weight": (vocab_size, WIDTH),
        "type_embedding.weight": (2, WIDTH),
    }


def decoder_shapes():
    shapes = stack_shapes(["self_attn", "cross_attn"], ["self_pos", "cross_pos"])
    return shapes | norm("code_layernorm_embedding", WIDTH)
