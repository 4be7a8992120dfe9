"""A tiny random Med-Flamingo in the published layout, written without our model's help."""

import json

import sentencepiece
import torch
from safetensors.torch import save_file

WIDTH, INNER, LAYERS, VOCAB = 32, 48, 8, 360
GATED_LAYERS = (3, 7)
TOWER_WIDTH, PATCH, GRID = 64, 14, 2
TEXT = (
    "You are a helpful medical assistant. You are being provided with images, a question about "
    "the image and an answer. Follow the examples and answer the last question. "
    "Question: Is the heart enlarged? Answer: yes. Question: Which side? Answer: no, left."
)


def write_med_flamingo(folder):
    """Returns the arguments for `load`, as in `load(**write_med_flamingo(folder))`."""
    generator = torch.Generator().manual_seed(0)
    trained, base, tower = (folder / name for name in ("med-flamingo", "llama", "clip"))
    for part in (trained, base, tower):
        part.mkdir(parents=True)
    torch.save(with_aliases(random_weights(trained_shapes(), generator)), trained / "model.pt")
    save_file(random_weights(clip_shapes(), generator), tower / "open_clip_model.safetensors")
    rotary = {
        f"model.layers.{index}.self_attn.rotary_emb.inv_freq": 1e4 ** (-torch.arange(4) / 4)
        for index in range(LAYERS)
    }
    torch.save(random_weights(llama_shapes(), generator) | rotary, base / "pytorch_model.bin")
    write_llama_files(base)
    return {"source": str(trained), "parts": {"base": str(base), "vision_tower": str(tower)}}


def random_weights(shapes, generator):
    """Matrices keep their input's scale. Norms and gates lie near 1, and biases near 0."""
    weights = {}
    for name, shape in shapes.items():
        noise = torch.randn(shape, generator=generator)
        if len(shape) > 1:
            weights[name] = noise / noise[0].numel() ** 0.5
        else:
            weights[name] = 0.1 * noise + (not name.endswith(("bias", "mean")))
    return weights


def under(prefix, shapes):
    return {f"{prefix}.{name}": shape for name, shape in shapes.items()}


def norm(name, width):
    return under(name, {"weight": (width,), "bias": (width,)})


def linear(name, outputs, inputs):
    return under(name, {"weight": (outputs, inputs), "bias": (outputs,)})


def attention(width):
    return {
        "to_q.weight": (512, width),
        "to_kv.weight": (1024, TOWER_WIDTH),
        "to_out.weight": (width, 512),
    }


def feed_forward(width):
    return norm("0", width) | {"1.weight": (4 * width, width), "3.weight": (width, 4 * width)}


def trained_shapes():
    shapes = {
        "lang_encoder.model.embed_tokens.weight": (VOCAB + 3, WIDTH),
        "perceiver.latents": (64, TOWER_WIDTH),
        **norm("perceiver.norm", TOWER_WIDTH),
    }
    norms = norm("norm_media", TOWER_WIDTH) | norm("norm_latents", TOWER_WIDTH)
    for index in range(6):
        shapes |= under(f"perceiver.layers.{index}.0", attention(TOWER_WIDTH) | norms)
        shapes |= under(f"perceiver.layers.{index}.1", feed_forward(TOWER_WIDTH))
    block = under("attn", attention(WIDTH) | norm("norm", WIDTH)) | under("ff", feed_forward(WIDTH))
    block |= {"attn_gate": (1,), "ff_gate": (1,)}
    for index in GATED_LAYERS:
        shapes |= under(f"lang_encoder.gated_cross_attn_layers.{index}", block)
    return shapes


def with_aliases(weights):
    aliases = {}
    for index in GATED_LAYERS:
        names = f"gated_cross_attn_layers.{index}", f"model.layers.{index}.gated_cross_attn_layer"
        aliases |= {name.replace(*names): weight for name, weight in weights.items()}
    return aliases


def clip_shapes():
    width = TOWER_WIDTH
    visual = {
        "conv1.weight": (width, 3, PATCH, PATCH),
        "class_embedding": (width,),
        "positional_embedding": (GRID**2 + 1, width),
        "proj": (width, 16),
        **norm("ln_pre", width),
        **norm("ln_post", width),
    }
    block = {"attn.in_proj_weight": (3 * width, width), "attn.in_proj_bias": (3 * width,)}
    block |= linear("attn.out_proj", width, width) | norm("ln_1", width) | norm("ln_2", width)
    block |= linear("mlp.c_fc", 4 * width, width) | linear("mlp.c_proj", width, 4 * width)
    blocks = under("transformer.resblocks.0", block) | under("transformer.resblocks.1", block)
    text = {
        "token_embedding.weight": (10, width),
        "positional_embedding": (7, width),
        "text_projection": (width, 16),
        "logit_scale": (),
        **norm("ln_final", width),
    }
    return under("visual", visual | blocks) | text | blocks


def llama_shapes():
    layer = {f"self_attn.{name}_proj.weight": (WIDTH, WIDTH) for name in "qkvo"} | {
        "mlp.gate_proj.weight": (INNER, WIDTH),
        "mlp.up_proj.weight": (INNER, WIDTH),
        "mlp.down_proj.weight": (WIDTH, INNER),
        "input_layernorm.weight": (WIDTH,),
        "post_attention_layernorm.weight": (WIDTH,),
    }
    shapes = {
        "model.embed_tokens.weight": (VOCAB, WIDTH),
        "model.norm.weight": (WIDTH,),
        "lm_head.weight": (VOCAB, WIDTH),
    }
    for index in range(LAYERS):
        shapes |= under(f"model.layers.{index}", layer)
    return shapes


def write_llama_files(folder):
    """With the blank special tokens and wrong ids of the earliest LLaMA conversions."""
    config = {
        "model_type": "llama",
        "architectures": ["LLaMAForCausalLM"],
        "hidden_size": WIDTH,
        "intermediate_size": INNER,
        "num_hidden_layers": LAYERS,
        "num_attention_heads": 4,
        "vocab_size": VOCAB,
        "rms_norm_eps": 1e-6,
        "bos_token_id": 0,
        "eos_token_id": 1,
        "pad_token_id": -1,
        "torch_dtype": "float32",
    }
    blank = {"bos_token": "", "eos_token": "", "unk_token": "", "tokenizer_class": "LLaMATokenizer"}
    (folder / "config.json").write_text(json.dumps(config))
    (folder / "tokenizer_config.json").write_text(json.dumps(blank))
    with (folder / "tokenizer.model").open("wb") as file:
        sentencepiece.SentencePieceTrainer.train(
            sentence_iterator=iter([TEXT]),
            model_writer=file,
            model_type="bpe",
            vocab_size=VOCAB,
            byte_fallback=True,
            normalization_rule_name="identity",
            remove_extra_whitespaces=False,
            minloglevel=2,
        )
