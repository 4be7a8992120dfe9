"""Med-Flamingo's few-shot prompt."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from medvcd_adapters.prompting import left_pad
from medvcd_sdk.errors import InputError
from medvcd_sdk.plugin.loader import Prompter, Turn

END_OF_CHUNK = "<|endofchunk|>"
IMAGE = "<image>"
PREAMBLE = (
    "You are a helpful medical assistant. You are being provided with images, a question about "
    "the image and an answer. Follow the examples and answer the last question. "
)


class MedFlamingoPrompter(Prompter):
    """Writes the authors' preamble, any worked examples, and the question."""

    # A model that cannot say <|endofchunk|> goes on to ask itself the next question.
    stop_strings = ("Question:",)

    def __init__(self, tokenizer: Any, image_size: int) -> None:
        from open_clip import image_transform  # Slow to import.

        self.tokenizer = tokenizer
        self.image_size = image_size
        self.transform = image_transform(image_size, is_train=False)

    def encode(self, conversations: Sequence[Sequence[Turn]]) -> dict[str, Tensor]:
        """Left-padded ids, and pixels as (batch, images, 3, height, width)."""
        if any(not turns[-1].images and any(t.images for t in turns) for turns in conversations):
            raise InputError(
                "Med-Flamingo would answer a question without an image from the last example's "
                "image. Give the question an image, or the examples none."
            )
        texts = [PREAMBLE + "".join(map(_chunk, turns)) for turns in conversations]
        inputs = left_pad(self.tokenizer(texts).input_ids, self.tokenizer.pad_token_id)
        images = [[image for turn in turns for image in turn.images] for turns in conversations]
        if slots := max(map(len, images)):
            pixels = torch.zeros(len(images), slots, 3, self.image_size, self.image_size)
            for row, row_images in enumerate(images):
                for slot, image in enumerate(row_images):
                    pixels[row, slot] = self.transform(image)
            inputs["pixel_values"] = pixels
        return inputs


def _chunk(turn: Turn) -> str:
    text = f"{IMAGE * len(turn.images)}Question: {turn.question} Answer:"
    if turn.answer is None:
        return text
    stop = "" if turn.answer.endswith((".", "!", "?")) else "."
    return f"{text} {turn.answer}{stop}{END_OF_CHUNK}"
