"""Qwen-VL-Chat's tokenizer, template and image preprocessing."""

from base64 import b64decode
from collections.abc import Sequence
from itertools import count
from pathlib import Path
from typing import Any

from PIL.Image import Image, Resampling
from tokenizers import normalizers
from torch import Tensor
from transformers import TokenizersBackend
from transformers.convert_slow_tokenizer import TikTokenConverter
from transformers.image_utils import OPENAI_CLIP_MEAN, OPENAI_CLIP_STD
from transformers.models.qwen2.tokenization_qwen2 import PRETOKENIZE_REGEX

from medvcd_adapters.prompting import PlaceholderPrompter
from medvcd_sdk.errors import CheckpointError
from medvcd_sdk.plugin.loader import Checkpoint, Turn

# These follow the vocabulary file's tokens, in this order.
CHAT_TOKENS = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]
SPARE_TOKENS = [f"<|extra_{number}|>" for number in range(205)]
GROUNDING_TOKENS = ["<ref>", "</ref>", "<box>", "</box>", "<quad>", "</quad>"]
IMAGE_TOKENS = ["<img>", "</img>", "<imgpad>"]


class _FileConverter(TikTokenConverter):
    @staticmethod
    def load_tiktoken_bpe(path: Path) -> dict[bytes, int]:
        # tiktoken's reader keeps a copy for each path, and would miss a file that was replaced.
        words = path.read_bytes().split()
        return dict(zip(map(b64decode, words[::2]), map(int, words[1::2]), strict=True))


def read_tokenizer(checkpoint: Checkpoint) -> Any:
    """A transformers tokenizer from qwen.tiktoken, with Qwen-VL's added tokens."""
    path = checkpoint.folder("qwen.tiktoken") / "qwen.tiktoken"
    try:
        backend = _FileConverter(path, pattern=PRETOKENIZE_REGEX).converted()
    except (OSError, ValueError) as error:
        raise CheckpointError(f"{path} is absent or damaged. Download it anew.") from error
    backend.normalizer = normalizers.NFC()
    backend.add_special_tokens(CHAT_TOKENS + SPARE_TOKENS)
    backend.add_tokens(GROUNDING_TOKENS)  # Not special: an answer's boxes must stay in its text.
    backend.add_special_tokens(IMAGE_TOKENS)
    return TokenizersBackend(
        tokenizer_object=backend,
        eos_token="<|im_end|>",
        pad_token="<|endoftext|>",
        padding_side="left",
    )


class QwenVLPrompter(PlaceholderPrompter):
    """Qwen-VL-Chat's ChatML template, with one square of pixels for each image."""

    placeholder = "<imgpad>"
    image_tags = ("<img>", "</img>")
    end_tokens = ("<|im_end|>", "<|im_start|>", "<|endoftext|>")

    def __init__(self, checkpoint: Checkpoint, size: int, tokens: int) -> None:
        self.tokenizer = read_tokenizer(checkpoint)
        self.size = size
        self.tokens_per_tile = tokens

    def tiles(self, image: Image) -> Tensor:
        """The whole image, stretched to a square."""
        from torchvision.transforms.functional import normalize, to_tensor

        square = to_tensor(image.resize((self.size, self.size), Resampling.BICUBIC))
        pixels: Tensor = normalize(square[None], OPENAI_CLIP_MEAN, OPENAI_CLIP_STD)
        return pixels

    def render(self, turns: Sequence[Turn], spans: Sequence[Sequence[str]]) -> str:
        """The turns in ChatML, with the pictures numbered throughout."""
        system = turns[0].system or "You are a helpful assistant."
        prompt = f"<|im_start|>system\n{system}<|im_end|>\n"
        numbers = count(1)
        for turn, images in zip(turns, spans, strict=True):
            pictures = "".join(f"Picture {next(numbers)}: {span}\n" for span in images)
            prompt += f"<|im_start|>user\n{pictures}{turn.question.strip()}<|im_end|>\n"
            prompt += "<|im_start|>assistant\n"
            if turn.answer is not None:
                prompt += f"{turn.answer.strip()}<|im_end|>\n"
        return prompt
