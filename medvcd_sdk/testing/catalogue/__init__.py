"""Tiny random models of every image-text-to-text type in transformers, each with a prompt."""

from typing import Any

import torch
from transformers import AutoModelForImageTextToText
from transformers.models.auto.modeling_auto import MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES

from medvcd_sdk.errors import UnsupportedError
from medvcd_sdk.plugin.registry import unknown
from medvcd_sdk.testing.catalogue.configs import tiny_config
from medvcd_sdk.testing.catalogue.prompts import one_image_prompt
from medvcd_sdk.testing.catalogue.recipes import RECIPES, Recipe

MODEL_TYPES = tuple(MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES)
_MOST_WEIGHTS = 20_000_000


def tiny_model(model_type: str, **options: Any) -> tuple[Any, dict[str, Any]]:
    """A random model of four layers, and `generate`'s arguments for an image and then some text.

    `options` go to `from_config`, as `attn_implementation="eager"` does.
    """
    if model_type not in MODEL_TYPES:
        raise unknown("model type", model_type, MODEL_TYPES)
    recipe = RECIPES.get(model_type, Recipe())
    config = tiny_config(model_type, recipe.config)
    with torch.random.fork_rng(devices=[]), torch.no_grad():
        with torch.device("meta"):
            outline = AutoModelForImageTextToText.from_config(config)
        size = sum(t.numel() for t in (*outline.parameters(), *outline.buffers()))
        if size > _MOST_WEIGHTS:
            raise UnsupportedError(f"{model_type} still has {size:,} weights after shrinking.")
        torch.manual_seed(0)
        model = AutoModelForImageTextToText.from_config(config, dtype=torch.float32, **options)
        _enliven(model.eval())
        return model, one_image_prompt(model, recipe)


def _enliven(model: Any) -> None:
    """Weights large enough that attention is uneven, and gates open, so that the image matters."""
    for weight in model.parameters():
        if weight.ndim > 1:
            weight.normal_(std=weight[0].numel() ** -0.5)
        elif weight.numel() == 1 and not weight.any():
            weight.fill_(1)
