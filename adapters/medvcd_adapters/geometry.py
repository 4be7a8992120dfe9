"""Token-to-pixel geometry, for the transformers models whose layout a test has confirmed.

Shapes cannot settle it: 64 resampled latents look just like an 8 × 8 grid of patches.
"""

from math import isqrt
from typing import Any

import torch
from torch import Tensor

from medvcd_sdk.errors import UnsupportedError
from medvcd_sdk.plugin.adapter import Adapter, Inputs
from medvcd_sdk.plugin.geometry import Tile


def _patch_side(model: Any) -> int:
    size = model.config.vision_config.patch_size
    return int(size if isinstance(size, int) else size[0])


def _whole_patches(model: Any, pixels: Tensor) -> Tensor:
    """(tiles, 3, height, width), less any margin too narrow for a patch, which the tower skips."""
    height, width = (side - side % _patch_side(model) for side in pixels.shape[-2:])
    return pixels.flatten(0, -4)[..., :height, :width]


def _in_reading_order(model: Any, pictures: Tensor, count: int) -> list[Tile]:
    """Equal pictures share `count` tokens, each of which stands for a square of patches."""
    tiles, _, height, width = pictures.shape
    area = tiles * height * width
    side = isqrt(area // count)
    if area != count * side**2 or height % side or width % side or side % _patch_side(model):
        raise UnsupportedError(f"Its {count:,} visual tokens form no even grid over the pixels.")
    grids = torch.arange(count).view(tiles, height // side, width // side)
    return [Tile(pixels, grid) for pixels, grid in zip(pictures, grids, strict=True)]


def _tiled(model: Any, inputs: Inputs, count: int) -> list[Tile]:
    """The processor gives whole pictures: the image, or its tiles and an overview."""
    return _in_reading_order(model, _whole_patches(model, inputs["pixel_values"]), count)


def _unrolled(model: Any, inputs: Inputs, count: int) -> list[Tile]:
    """The processor gives a list of patches, in which those that will merge are neighbours."""
    merge, patch = model.config.vision_config.spatial_merge_size, _patch_side(model)
    _, rows, columns = inputs["image_grid_thw"][0].tolist()
    shape = rows // merge, columns // merge, merge, merge, 3, -1, patch, patch
    first_frame = inputs["pixel_values"].reshape(shape)[:, :, :, :, :, 0]
    pixels = first_frame.permute(4, 0, 2, 5, 1, 3, 6).reshape(1, 3, rows * patch, columns * patch)
    return _in_reading_order(model, pixels, count)


def _packed(model: Any, inputs: Inputs, count: int) -> list[Tile]:
    """LLaVA-NeXT joins its tiles' rows and drops the padding. Its own code does so to labels."""
    strategy = model.config.vision_feature_select_strategy
    pictures = _whole_patches(model, inputs["pixel_values"])
    side = pictures.shape[-1] // _patch_side(model)
    patches = len(pictures) * side**2
    labels = torch.arange(patches).view(len(pictures), -1, 1)
    (packed,), _ = model.base_model.pack_image_features(
        [labels], inputs["image_sizes"], strategy, torch.tensor([-1])
    )
    if len(packed) != count:
        raise UnsupportedError(f"Its {count:,} visual tokens are not its tiles' patches.")
    # The newlines' label, -1, lands in a spare last place.
    tokens = torch.full((patches + 1,), -1)
    tokens[packed.flatten()] = torch.arange(count)
    grids = tokens[:-1].view(-1, side, side)
    return [Tile(pixels, grid) for pixels, grid in zip(pictures, grids, strict=True)]


_TILED = (
    "aya_vision cohere2_vision deepseek_vl gemma3 idefics3 internvl janus llama4 llava mistral3 "
    "paligemma smolvlm vipllava"
)
_UNROLLED = "glm4v glm4v_moe qwen2_5_vl qwen2_vl qwen3_5 qwen3_5_moe qwen3_vl qwen3_vl_moe"
LAYOUTS = (
    dict.fromkeys(_TILED.split(), _tiled)
    | dict.fromkeys(_UNROLLED.split(), _unrolled)
    | {"llava_next": _packed}
)


def native_geometry(adapter: Adapter, inputs: Inputs) -> list[Tile]:
    """The pixels behind each visual token, for the layouts of transformers' own models."""
    model_type = adapter.model.config.model_type
    if model_type not in LAYOUTS:
        raise UnsupportedError(
            f"The visual tokens of a {model_type!r} model are not known to stand for one patch "
            "each. They may be resampled latents, which each draw on the whole image."
        )
    return LAYOUTS[model_type](adapter.model, inputs, int(adapter.visual_tokens(inputs).sum()))
