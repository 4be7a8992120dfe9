"""Loads CLIP checkpoints in transformers' layout, such as the port of PubMedCLIP."""

from collections.abc import Mapping, Sequence
from typing import Any

from PIL.Image import Image
from torch import Tensor, nn
from transformers import AutoModel

from medvcd_adapters.native_checkpoints import read_model, read_processor
from medvcd_adapters.prompting import processor_settings
from medvcd_sdk.plugin.dual import TEMPLATE, DualPrompter
from medvcd_sdk.plugin.loader import Checkpoint, Loader, LoadOptions, Prompter


class CLIPPrompter(DualPrompter):
    """Prepares images and texts with a transformers CLIP processor."""

    def __init__(self, processor: Any, context: int, template: str) -> None:
        super().__init__(processor.tokenizer, context, template)
        self.tokenizer.split_special_tokens = True
        self.image_processor = processor.image_processor

    def pixels(self, images: Sequence[Image]) -> Tensor:
        """The images as the vision tower takes them."""
        pixels: Tensor = self.image_processor(list(images), return_tensors="pt").pixel_values
        return pixels

    def tokens(self, texts: Sequence[str]) -> Mapping[str, Tensor]:
        """The texts' ids and mask, padded on the right."""
        rows = self.tokenizer(list(texts), padding=True, padding_side="right", return_tensors="pt")
        return {name: rows[name] for name in ("input_ids", "attention_mask")}


class CLIPLoader(Loader):
    """transformers' CLIPModel."""

    name = "clip"
    priority = 6

    @classmethod
    def matches(cls, checkpoint: Checkpoint) -> bool:
        """Whether config.json describes a CLIP."""
        return checkpoint.config.get("model_type") == "clip"

    @classmethod
    def load(cls, checkpoint: Checkpoint, options: LoadOptions) -> tuple[nn.Module, Prompter]:
        """Both towers, and a prompter for them."""
        settings = processor_settings(options.processor_kwargs, template=TEMPLATE)
        processor = read_processor(checkpoint)
        model = read_model(AutoModel, checkpoint, options)
        context = model.config.text_config.max_position_embeddings
        return model, CLIPPrompter(processor, context, **settings)
