"""BiomedGPT's input: one stretched image and one question in lower case."""

import re
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torchvision import transforms

from medvcd_adapters.prompting import left_pad
from medvcd_sdk.errors import InputError
from medvcd_sdk.plugin.loader import Prompter, Turn


class BiomedGPTPrompter(Prompter):
    """Prepares a question and its image as BiomedGPT saw them in training."""

    def __init__(self, tokenizer: Any, image_size: int) -> None:
        self.tokenizer = tokenizer
        self.size = (image_size, image_size)
        self.transform = transforms.Compose(
            [
                transforms.Resize(self.size, transforms.InterpolationMode.BICUBIC),
                transforms.ToTensor(),
                transforms.Normalize(mean=0.5, std=0.5),
            ]
        )

    def encode(self, conversations: Sequence[Sequence[Turn]]) -> dict[str, Tensor]:
        """Left-padded ids and, if any row has an image, the pixels and `has_image`."""
        if any(len(turns) != 1 or len(turns[0].images) > 1 for turns in conversations):
            raise InputError(
                "BiomedGPT takes one question about at most one image, and no examples or "
                "earlier turns. Ask about each image separately."
            )
        turns = [turn for (turn,) in conversations]
        # Lower case could turn harmless text such as <S> into a special token.
        rows = self.tokenizer(
            [_as_in_training(t.question) for t in turns], split_special_tokens=True
        )
        inputs = left_pad(rows.input_ids, self.tokenizer.pad_token_id)
        if any(has_image := [bool(turn.images) for turn in turns]):
            blank = torch.zeros(3, *self.size)
            inputs["has_image"] = torch.tensor(has_image)
            inputs["pixel_values"] = torch.stack(
                [self.transform(turn.images[0]) if turn.images else blank for turn in turns]
            )
        return inputs


def _as_in_training(question: str) -> str:
    """Lower-case words, each after one space, with hyphens and slashes read as spaces."""
    return "".join(f" {word}" for word in re.findall(r"[^\s/-]+", question.lower()))
