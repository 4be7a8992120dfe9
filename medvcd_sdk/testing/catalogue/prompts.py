"""A prompt with one image, for a tiny model."""

import inspect
import re
from typing import Any

import numpy as np
import torch
import transformers
from PIL import Image
from transformers.models.auto.image_processing_auto import IMAGE_PROCESSOR_MAPPING_NAMES

from medvcd_sdk.hf.copying import WeightSharingCopy
from medvcd_sdk.store import map_tensors
from medvcd_sdk.testing.catalogue.configs import FIRST_WORD, IMAGE_SIDE, PATCH_SIDE, WIDTH
from medvcd_sdk.testing.catalogue.recipes import Recipe

_BEFORE, _AFTER = [FIRST_WORD, FIRST_WORD + 1], list(range(FIRST_WORD + 2, FIRST_WORD + 10))
_FEATURES = re.compile(r"(?:features:?|Got) \(?(\d+)")
_SIZES = ("size", "crop_size", "max_image_size", "high_res_size", "tile_size", "patch_size")


def one_image_prompt(
    model: Any, recipe: Recipe, image: Image.Image | None = None
) -> dict[str, Any]:
    """`generate`'s arguments for one random image and a few words."""
    accepted = inspect.signature(model.forward).parameters
    media = {
        name: v for name, v in _process(model.config, recipe, image).items() if name in accepted
    }
    media = map_tensors(lambda v: v.float() if v.is_floating_point() else v, media)

    def prompt(placeholders: int) -> dict[str, Any]:
        if model.config.is_encoder_decoder and model.main_input_name != "input_ids":
            return dict(media)
        marker = getattr(model.config, recipe.marker, None) or FIRST_WORD - 1
        ids = torch.tensor([_BEFORE + [marker] * placeholders + _AFTER])
        inputs = {**media, "input_ids": ids, "attention_mask": torch.ones_like(ids)}
        for name in accepted.keys() & {"token_type_ids", "mm_token_type_ids"}:
            inputs[name] = (ids == marker).long()
        return inputs | recipe.inputs(inputs, ids == marker)

    def tried(inputs: dict[str, Any]) -> dict[str, Any]:
        WeightSharingCopy(model).model.generate(**inputs, max_new_tokens=2)
        return inputs

    try:
        return tried(prompt(recipe.placeholders))
    except ValueError as error:
        # Nearly every model says how many placeholders it wanted.
        if not (wanted := _FEATURES.search(str(error))):
            raise
    count = int(wanted[1])
    # Some count each feature's numbers.
    return tried(prompt(count // WIDTH if count >= 16 * WIDTH else count))


def _process(config: Any, recipe: Recipe, image: Image.Image | None) -> Any:
    """What the model's own image processor, scaled down like its config, makes of some noise."""
    names = IMAGE_PROCESSOR_MAPPING_NAMES[recipe.images_like or config.model_type]
    kind = getattr(transformers, names.get("torchvision") or names["pil"])
    small = {
        name: _scale(name, value) for name, value in kind().to_dict().items() if name in _SIZES
    }
    noise = np.random.default_rng(0).integers(0, 256, (IMAGE_SIDE, IMAGE_SIDE, 3), dtype=np.uint8)
    return kind(**small | recipe.processor)([image or Image.fromarray(noise)], return_tensors="pt")


def _scale(name: str, size: Any) -> Any:
    if isinstance(size, dict):
        return {key: _scale(name, value) for key, value in size.items()}
    if name == "patch_size" or size is None:
        return size and PATCH_SIDE
    # Processors for any resolution give their limits as areas.
    return IMAGE_SIDE**2 if size > 3000 else IMAGE_SIDE
