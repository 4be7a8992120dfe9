"""Where BiomedGPT keeps its image: the cross-attention keys are the patches, then the question."""

import math
from typing import Any

import torch
from torch import Tensor

from medvcd_biomedgpt.model import PATCH_SIZE, BiomedGPT
from medvcd_sdk.plugin.adapter import Adapter, Inputs


class BiomedGPTAdapter(Adapter):
    """BiomedGPT, whose visual tokens are the patches among its encoder's states."""

    name = "biomedgpt"

    @classmethod
    def matches(cls, model: Any) -> bool:
        """Whether `model` is this plugin's BiomedGPT."""
        return isinstance(model, BiomedGPT)

    def visual_tokens(self, inputs: Inputs) -> Tensor:
        """Which of the encoder's states are an image's patches: (batch, patches + tokens)."""
        question = torch.zeros_like(inputs["input_ids"], dtype=torch.bool)
        if (pixels := inputs.get("pixel_values")) is None:
            return question
        patches = math.prod(math.ceil(side / PATCH_SIZE) for side in pixels.shape[2:])
        has_image = inputs.get("has_image", question.new_ones(len(question)))
        return torch.cat([has_image.bool().unsqueeze(1).expand(-1, patches), question], dim=1)

    def pixels(self, inputs: Inputs) -> list[Tensor]:
        """The image of each row that has one."""
        shown = self.visual_tokens(inputs).any(dim=1).tolist()
        return [inputs["pixel_values"][row] for row, is_shown in enumerate(shown) if is_shown]
