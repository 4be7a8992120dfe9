"""Tiny random models and prompts for them."""

import numpy as np
import torch
from PIL import Image
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import (
    Idefics3Config,
    Idefics3ForConditionalGeneration,
    Idefics3ImageProcessor,
    Idefics3Processor,
    LlavaConfig,
    LlavaForConditionalGeneration,
    PreTrainedTokenizerFast,
)

IMAGE, VISUAL_TOKENS = 3, 16
TEXT = {
    "model_type": "llama",
    "hidden_size": 32,
    "intermediate_size": 64,
    "num_hidden_layers": 3,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "vocab_size": 96,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": None,
}
VISION = {
    "hidden_size": 16,
    "intermediate_size": 32,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "image_size": 32,
    "patch_size": 8,
}
TEMPLATE = (
    "{% for m in messages %}{{ m.role }}: {% for part in m.content %}"
    "{{ part.text if part.type == 'text' else '<image>' }}{% endfor %}<end_of_utterance>\n"
    "{% endfor %}{% if add_generation_prompt %}assistant:{% endif %}"
)


def lively(model, seed=0):
    """Weights large enough that attention is uneven and the image matters."""
    generator = torch.Generator().manual_seed(seed)
    with torch.no_grad():
        for weight in model.parameters():
            if weight.ndim > 1:
                weight.normal_(std=1.3 * weight[0].numel() ** -0.5, generator=generator)
    return model.eval()


def llava(**text):
    config = LlavaConfig(
        text_config=TEXT | text,
        vision_config={"model_type": "clip_vision_model", **VISION},
        image_token_index=IMAGE,
        image_seq_length=VISUAL_TOKENS,
    )
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        return lively(LlavaForConditionalGeneration(config))


def prompt(words=6, images=1, seed=0):
    """One row for `llava`."""
    generator = torch.Generator().manual_seed(seed)
    ids = [1, 9] + ([IMAGE] * VISUAL_TOKENS + [7]) * images
    ids = torch.tensor([ids + torch.randint(4, 96, (words,), generator=generator).tolist()])
    inputs = {"input_ids": ids, "attention_mask": torch.ones_like(ids)}
    if images:
        inputs["pixel_values"] = torch.randn(images, 3, 32, 32, generator=generator)
    return inputs


def batch(rows, side="left"):
    def pad(name):
        tensors = [row[name][0] for row in rows]
        return torch.nn.utils.rnn.pad_sequence(tensors, batch_first=True, padding_side=side)

    pixels = torch.cat([row["pixel_values"] for row in rows if "pixel_values" in row])
    return {name: pad(name) for name in ("input_ids", "attention_mask")} | {"pixel_values": pixels}


def picture(seed=0, size=(40, 40)):
    pixels = np.random.default_rng(seed).integers(0, 256, (size[1], size[0], 3), dtype=np.uint8)
    return Image.fromarray(pixels)


def byte_tokenizer(*special):
    """Spells text out in bytes, but for a few common answers."""
    merges = []
    for word in ("Ġyes", "Ġno", "ĠYes", "ĠNo", "yes", "no", "Yes", "No"):
        merges += [(word[:n], word[n]) for n in range(1, len(word))]
    merges = list(dict.fromkeys(merges))
    names = [*special, *sorted(pre_tokenizers.ByteLevel.alphabet()), *map("".join, merges)]
    core = Tokenizer(models.BPE({name: i for i, name in enumerate(names)}, merges))
    core.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    core.decoder = decoders.ByteLevel()
    return PreTrainedTokenizerFast(
        tokenizer_object=core,
        pad_token=special[0],
        eos_token=special[1],
        extra_special_tokens=list(special[2:]),
    )


def write_smolvlm(folder):
    """A checkpoint in SmolVLM's layout, with one tile of 16 visual tokens by default."""
    tiles = [f"<row_{row}_col_{column}>" for row in (1, 2, 3) for column in (1, 2, 3)]
    tokenizer = byte_tokenizer(
        "<pad>",
        "<end_of_utterance>",
        "<fake_token_around_image>",
        "<image>",
        "<global-img>",
        *tiles,
    )
    images = Idefics3ImageProcessor(
        size={"longest_edge": 64}, max_image_size={"longest_edge": 32}, do_image_splitting=False
    )
    processor = Idefics3Processor(images, tokenizer, VISUAL_TOKENS, chat_template=TEMPLATE)
    config = Idefics3Config(
        text_config=TEXT | {"vocab_size": len(tokenizer), "eos_token_id": 1},
        vision_config=VISION | {"patch_size": 4},
        scale_factor=2,
        image_token_id=IMAGE,
        pad_token_id=0,
    )
    model = lively(Idefics3ForConditionalGeneration(config))
    model.generation_config.update(eos_token_id=1, pad_token_id=0)
    model.save_pretrained(folder)
    processor.save_pretrained(folder)
    return folder
