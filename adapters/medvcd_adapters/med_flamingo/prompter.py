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
    """Writes the system prompt or the authors' preamble, any earlier turns, and the question."""

    # A model that cannot say <|endofchunk|> goes on to ask itself the next question.
    stop_strings = ("Question:",)

    def __init__(self, tokenizer: Any, image_size: int) -> None:
        from open_clip import image_transform  # Slow to import.

        self.tokenizer = tokenizer
        self.image_size = image_size
        self.transform = image_transform(image_size, is_train=False)

    def encode(self, conversations: Sequence[Sequence[Turn]]) -> dict[str, Tensor]:
        """Left-padded ids, and pixels as (batch, images, 3, height, width)."""
        if any(map(_would_borrow_an_image, conversations)):
            raise InputError(
                "Med-Flamingo would answer a question without an image from the last example's "
                "image. Give the question an image, or the examples none."
            )
        texts = list(map(_prompt, conversations))
        inputs = left_pad(self.tokenizer(texts).input_ids, self.tokenizer.pad_token_id)
        images = [[image for turn in turns for image in turn.images] for turns in conversations]
        if slots := max(map(len, images)):
            pixels = torch.zeros(len(images), slots, 3, self.image_size, self.image_size)
            for row, row_images in enumerate(images):
                for slot, image in enumerate(row_images):
                    pixels[row, slot] = self.transform(image)
            inputs["pixel_values"] = pixels
        return inputs


def _would_borrow_an_image(turns: Sequence[Turn]) -> bool:
    """Text reads the latest image before it, even if that is an unrelated example's."""
    start = max((at for at, turn in enumerate(turns) if not turn.follows_up), default=0)
    return not any(t.images for t in turns[start:]) and any(t.images for t in turns)


def _prompt(turns: Sequence[Turn]) -> str:
    text = f"{turns[0].system.strip()} " if turns[0].system else PREAMBLE
    for at, turn in enumerate(turns):
        if at:  # A chunk is an image with all that is said about it.
            text += " " if turn.follows_up and not turn.images else END_OF_CHUNK
        text += f"{IMAGE * len(turn.images)}Question: {turn.question} Answer:"
        if turn.answer is not None:
            text += f" {turn.answer}{'' if turn.answer.endswith(('.', '!', '?')) else '.'}"
    return text
