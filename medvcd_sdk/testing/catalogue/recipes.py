"""What the general rules cannot work out, for each type of model."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from medvcd_sdk.testing.catalogue.configs import IMAGE_SIDE, WIDTH

Settings = dict[str, Any]


@dataclass(frozen=True)
class Recipe:
    config: Settings = field(default_factory=dict)
    """Changes to the shrunken config, by dotted path."""
    processor: Settings = field(default_factory=dict)
    images_like: str | None = None
    """The type whose image processor to use."""
    placeholders: int = 16
    """Needed only if the model does not say how many it wants."""
    inputs: Callable[[Settings, Tensor], Settings] = lambda inputs, image: {}
    """Further arguments, from the others and the placeholders' positions."""


_ONE_TILE = {"image_grid_pinpoints": [[IMAGE_SIDE, IMAGE_SIDE]]}
_ANY_RESOLUTION = Recipe(_ONE_TILE, _ONE_TILE)


def _after(image: Tensor) -> Tensor:
    return image.cumsum(1).clamp(max=1)


RECIPES = {
    "florence2": Recipe(
        {
            "vision_config.depths": [1] * 4,
            "vision_config.patch_size": [3] * 4,
            "vision_config.patch_stride": [2, 2, 2, 1],
            "vision_config.patch_padding": [1] * 4,
            "vision_config.num_groups": [4] * 4,
            "vision_config.window_size": 4,
        }
    ),
    "idefics": Recipe(
        {"cross_layer_interval": 2},
        images_like="llava",
        placeholders=1,
        inputs=lambda inputs, image: {
            "pixel_values": inputs["pixel_values"][None],
            "image_attention_mask": _after(image)[..., None],
        },
    ),
    "idefics3": Recipe(processor={"do_image_splitting": False}),
    "instructblip": Recipe(
        inputs=lambda inputs, image: {"qformer_input_ids": inputs["input_ids"][:, -4:]},
    ),
    "llava_next": _ANY_RESOLUTION,
    "llava_next_video": _ANY_RESOLUTION,
    "llava_onevision": _ANY_RESOLUTION,
    "mllama": Recipe(
        {"vision_config.vision_output_dim": 2 * WIDTH},
        placeholders=1,
        inputs=lambda inputs, image: {
            "cross_attention_mask": _after(image)[..., None, None] * torch.tensor([1, 0, 0, 0])
        },
    ),
    "paligemma": Recipe(inputs=lambda inputs, image: {"token_type_ids": 0 * image.long()}),
    "smolvlm": Recipe(processor={"do_image_splitting": False}),
}
