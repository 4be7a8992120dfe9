"""Tiny random models of every image-text-to-text type in transformers, each with a prompt."""

from copy import deepcopy
from typing import Any

import torch
import transformers
from torch.nn.functional import normalize
from transformers import AutoModelForImageTextToText
from transformers.models.auto.modeling_auto import MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES

from medvcd_sdk.errors import UnsupportedError
from medvcd_sdk.plugin.registry import unknown
from medvcd_sdk.testing.catalogue.configs import tiny_config
from medvcd_sdk.testing.catalogue.prompts import one_image_prompt
from medvcd_sdk.testing.catalogue.recipes import RECIPES

MODEL_TYPES = tuple(MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES)
_MOST_WEIGHTS = 20_000_000


def tiny_model(model_type: str, **options: Any) -> tuple[Any, dict[str, Any]]:
    """A random model of four layers, and `generate`'s arguments for an image and then some text.

    `options` are those of `from_config`, such as `attn_implementation="eager"`.
    """
    model = build(model_type, **options)
    return model, one_image_prompt(model, RECIPES[model_type])


def build(model_type: str, **options: Any) -> Any:
    """The model alone."""
    if model_type not in MODEL_TYPES:
        raise unknown("model type", model_type, MODEL_TYPES)
    kind = getattr(transformers, MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES[model_type])
    recipe = RECIPES[model_type]
    config = tiny_config(kind.config_class(**deepcopy(recipe.start)), recipe.config)
    with torch.random.fork_rng(devices=[]), torch.no_grad():
        with torch.device("meta"):
            outline = AutoModelForImageTextToText.from_config(deepcopy(config))
        size = sum(tensor.numel() for tensor in (*outline.parameters(), *outline.buffers()))
        if size > _MOST_WEIGHTS:
            raise UnsupportedError(f"{model_type} still has {size:,} weights after shrinking.")
        torch.manual_seed(0)
        model = AutoModelForImageTextToText.from_config(config, dtype=torch.float32, **options)
        _enliven(model)
    return model.eval()


def _enliven(model: Any) -> None:
    """Weights large enough that attention is uneven, and gates open, so that the image matters."""
    for name, weight in model.named_parameters():
        if "quantize" in name:
            # Codes of one length differ by direction, so no single one is always the nearest.
            weight.copy_(normalize(torch.randn_like(weight), dim=-1))
        elif weight.ndim > 1:
            weight.normal_(std=weight[0].numel() ** -0.5)
        elif weight.numel() == 1 and not weight.any():
            weight.fill_(1)
