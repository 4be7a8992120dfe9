"""InternVL-2, from the checkpoints that its authors published, as transformers' InternVL."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from PIL.Image import Image, Resampling
from torch import Tensor, nn
from transformers import (
    InternVLConfig,
    InternVLForConditionalGeneration,
    InternVLVisionConfig,
    LlamaConfig,
    Phi3Config,
    Qwen2Config,
    Qwen2Tokenizer,
    TokenizersBackend,
)
from transformers.image_utils import IMAGENET_DEFAULT_MEAN, IMAGENET_DEFAULT_STD
from transformers.models.got_ocr2.image_processing_pil_got_ocr2 import get_optimal_tiled_canvas

from medvcd_adapters.prompting import PlaceholderPrompter, processor_settings, read_sentencepiece
from medvcd_adapters.weights import (
    Weights,
    load_converted,
    native_config,
    read_weights,
    rename,
    split_qkv,
)
from medvcd_sdk.errors import CheckpointError, OptionError
from medvcd_sdk.plugin.loader import Checkpoint, Loader, LoadOptions, Prompter, Turn

MOST_TILES = 128
"""More would fill the 32,768 positions of the usual decoder with one image."""

DECODERS = {
    "InternLM2ForCausalLM": LlamaConfig,
    "LlamaForCausalLM": LlamaConfig,
    "Phi3ForCausalLM": Phi3Config,
    "Qwen2ForCausalLM": Qwen2Config,
}

NATIVE_NAMES = {
    r"^vision_model\.": "model.vision_tower.",
    r"\.class_embedding$": ".cls_token",
    r"\.position_embedding$": ".position_embeddings",
    r"\.patch_embedding\.": ".patch_embeddings.projection.",
    r"\.encoder\.layers\.": ".encoder.layer.",
    r"\.ls([12])$": r".lambda_\1",
    r"\.norm1\.": ".layernorm_before.",
    r"\.norm2\.": ".layernorm_after.",
    r"\.attn\.proj\.": ".attn.projection_layer.",
    r"\.attn\.": ".attention.",
    r"^mlp1\.0\.": "model.multi_modal_projector.layer_norm.",
    r"^mlp1\.1\.": "model.multi_modal_projector.linear_1.",
    r"^mlp1\.3\.": "model.multi_modal_projector.linear_2.",
    r"^language_model\.model\.": "model.language_model.",
    r"^language_model\.(lm_head|output)\.": "lm_head.",
    # InternLM2 is Llama under other names.
    r"\.tok_embeddings\.": ".embed_tokens.",
    r"\.attention_norm\.": ".input_layernorm.",
    r"\.ffn_norm\.": ".post_attention_layernorm.",
    r"\.attention\.wqkv\.": ".self_attn.wqkv.",
    r"\.attention\.wo\.": ".self_attn.o_proj.",
    r"\.feed_forward\.w1\.": ".mlp.gate_proj.",
    r"\.feed_forward\.w2\.": ".mlp.down_proj.",
    r"\.feed_forward\.w3\.": ".mlp.up_proj.",
}


@dataclass(frozen=True)
class Template:
    """How one of InternVL's chat formats opens and ends a turn, and its system message."""

    role: str = "<|im_start|>{}\n"
    end: str = "<|im_end|>"
    system: str = (
        "你是由上海人工智能实验室联合商汤科技开发的书生多模态大模型，英文名叫InternVL, "
        "是一个有用无害的人工智能助手。"
    )


TEMPLATES = {
    "Hermes-2": Template(),
    "internlm2-chat": Template(),
    "phi3-chat": Template(role="<|{}|>\n", end="<|end|>"),
    "internvl2_5": Template(
        end="<|im_end|>\n",
        system="你是书生·万象，英文名是InternVL，是由上海人工智能实验室、"
        "清华大学及多家合作单位联合开发的多模态大语言模型。",
    ),
}


class InternVL2Prompter(PlaceholderPrompter):
    """InternVL-2's chat template, and its cutting of an image into tiles."""

    placeholder = "<IMG_CONTEXT>"
    image_tags = ("<img>", "</img>")
    markers = ("<image>",)

    def __init__(
        self, checkpoint: Checkpoint, vision: Any, processor_kwargs: Mapping[str, Any]
    ) -> None:
        config = checkpoint.config
        self.template = _supported("template", config.get("template"), TEMPLATES)
        self.system = config.get("system_message") or self.template.system
        self.end_tokens = (self.template.end.strip(),)
        self.tokenizer = _read_tokenizer(checkpoint)
        self.size = config.get("force_image_size") or vision.image_size[0]
        side = self.size // vision.patch_size[0] * config.get("downsample_ratio", 0.5)
        self.tokens_per_tile = int(side**2)
        self.use_thumbnail = config.get("use_thumbnail", False)

        most = config.get("max_dynamic_patch", 6) if config.get("dynamic_image_size") else 1
        self.max_patches = processor_settings(processor_kwargs, max_patches=most)["max_patches"]
        if type(self.max_patches) is not int or not 1 <= self.max_patches <= MOST_TILES:
            raise OptionError(
                f"max_patches={self.max_patches!r} is not a whole number from 1 to {MOST_TILES}."
            )

    def tiles(self, image: Image) -> Tensor:
        """The image in the grid of tiles nearest to its shape, then any thumbnail."""
        from torchvision.transforms.functional import normalize, to_tensor

        size = self.size
        columns, rows = get_optimal_tiled_canvas(
            (image.height, image.width), (size, size), 1, self.max_patches
        )
        canvas = to_tensor(image.resize((columns * size, rows * size), Resampling.BICUBIC))
        tiles = [tile for row in canvas.split(size, dim=1) for tile in row.split(size, dim=2)]
        if self.use_thumbnail and len(tiles) > 1:
            tiles.append(to_tensor(image.resize((size, size), Resampling.BICUBIC)))
        pixels: Tensor = normalize(torch.stack(tiles), IMAGENET_DEFAULT_MEAN, IMAGENET_DEFAULT_STD)
        return pixels

    def render(self, turns: Sequence[Turn], spans: Sequence[Sequence[str]]) -> str:
        """The system message and the turns, each with its images before its question."""
        role, end = self.template.role.format, self.template.end
        prompt: str = role("system") + (turns[0].system or self.system) + end
        for turn, images in zip(turns, spans, strict=True):
            if len(images) > 1:
                images = [f"Image-{number}: {span}" for number, span in enumerate(images, 1)]
            prompt += role("user") + "\n".join([*images, turn.question]) + end + role("assistant")
            if turn.answer is not None:
                prompt += turn.answer + end
        return prompt


class InternVL2Loader(Loader):
    """InternVL-2, in its authors' layout."""

    name = "internvl2"
    priority = 10
    renames = NATIVE_NAMES

    @classmethod
    def matches(cls, checkpoint: Checkpoint) -> bool:
        """Whether config.json is of the authors' type."""
        return checkpoint.config.get("model_type") == "internvl_chat"

    @classmethod
    def load(cls, checkpoint: Checkpoint, options: LoadOptions) -> tuple[nn.Module, Prompter]:
        """transformers' InternVL with these weights, and its prompter."""
        settings = checkpoint.config
        _supported("ps_version", settings.get("ps_version", "v1"), {"v2": None})
        text = _text_config(settings.get("llm_config", {}))
        vision = _vision_config(settings.get("vision_config", {}))
        prompter = InternVL2Prompter(checkpoint, vision, options.processor_kwargs)
        config = InternVLConfig(
            vision_config=vision,
            text_config=text,
            image_token_id=prompter.token_id(prompter.placeholder),
            image_seq_length=prompter.tokens_per_tile,
            downsample_ratio=settings.get("downsample_ratio", 0.5),
            vision_feature_layer=settings.get("select_layer", -1),
            tie_word_embeddings=False,
        )
        model = load_converted(
            InternVLForConditionalGeneration,
            config,
            _native_weights(read_weights(checkpoint), text),
            generation_config=prompter.generation_config(text.vocab_size),
            **options.model_kwargs,
        )
        return model, prompter


def _supported(setting: str, value: Any, choices: Mapping[str, Any]) -> Any:
    if value not in choices:
        raise CheckpointError(
            f"This InternVL's {setting} is {value!r}, and InternVL-2's is one of "
            f"{', '.join(choices)}. Load its conversion to transformers' format, whose name on "
            "the Hub ends in -hf."
        )
    return choices[value]


def _text_config(settings: dict[str, Any]) -> Any:
    architecture = (settings.get("architectures") or [None])[0]
    if architecture == "InternLM2ForCausalLM":
        settings = settings | {"attention_bias": settings.get("bias", True)}
    config_class = _supported("decoder", architecture, DECODERS)
    return native_config(config_class, settings, tie_word_embeddings=False)


def _vision_config(settings: dict[str, Any]) -> Any:
    return native_config(
        InternVLVisionConfig,
        settings,
        attention_bias=settings.get("qkv_bias", False),
        use_qk_norm=settings.get("qk_normalization", True),
        norm_type=settings.get("norm_type", "rms_norm"),
    )


def _native_weights(weights: Weights, text: Any) -> Weights:
    weights = split_qkv(rename(weights, NATIVE_NAMES), "qkv")
    groups = text.num_key_value_heads
    return split_qkv(weights, "wqkv", groups, queries=text.num_attention_heads // groups)


def _read_tokenizer(checkpoint: Checkpoint) -> Any:
    folder = checkpoint.folder("tokenizer*", "*tokens*.json", "vocab.json", "merges.txt")
    if (merges := folder / "merges.txt").is_file():
        tokenizer_class = Qwen2Tokenizer
    elif (folder / "tokenizer.json").is_file() and not (folder / "tokenizer.model").is_file():
        tokenizer_class = TokenizersBackend
    else:
        return read_sentencepiece(checkpoint)
    try:
        tokenizer = tokenizer_class.from_pretrained(folder, padding_side="left")
    except Exception as error:  # The tokenizers library raises no narrower class.
        raise CheckpointError(
            f"The tokenizer files in {folder} are incomplete or damaged. Download them anew."
        ) from error
    if merges.is_file():
        # Each token but the 256 bytes has a line, or the file would load and split words wrongly.
        # transformers 4.37 saved InternVL2-1B's without the lines that start with "#".
        optional = sum(token.startswith("#") for token in tokenizer.get_vocab())
        if merges.read_bytes().count(b"\n") < tokenizer.vocab_size - 257 - optional:
            raise CheckpointError(f"{merges} is cut short. Download it anew.")
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    return tokenizer
