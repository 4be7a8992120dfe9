"""Loads CLIP and SigLIP checkpoints in transformers' layout, such as the port of PubMedCLIP."""

from collections.abc import Mapping, Sequence
from typing import Any

from PIL.Image import Image
from torch import Tensor, nn
from transformers import AutoModel

from medvcd_adapters.clip.adapters import MODEL_TYPES
from medvcd_adapters.native_checkpoints import read_model, read_processor
from medvcd_adapters.prompting import processor_settings
from medvcd_sdk.engine.refusals import check_count
from medvcd_sdk.plugin.dual import TEMPLATE, DualPrompter, Pixels
from medvcd_sdk.plugin.loader import Checkpoint, Loader, LoadOptions, Prompter


class CLIPPrompter(DualPrompter):
    """Prepares images and texts with a transformers CLIP processor."""

    def __init__(self, processor: Any, context: int, template: str) -> None:
        super().__init__(processor.tokenizer, context, template)
        self.tokenizer.split_special_tokens = True
        self.image_processor = processor.image_processor

    def pixels(self, images: Sequence[Image]) -> Pixels:
        """The images as the vision tower takes them: for NaFlex, with their mask and grid."""
        batch = self.image_processor(list(images), return_tensors="pt")
        return dict(batch) if "spatial_shapes" in batch else batch.pixel_values

    def tokens(self, texts: Sequence[str]) -> Mapping[str, Tensor]:
        """The texts' ids and mask, padded on the right."""
        rows = self.tokenizer(list(texts), padding=True, padding_side="right", return_tensors="pt")
        return {name: rows[name] for name in ("input_ids", "attention_mask")}


class SigLIPPrompter(CLIPPrompter):
    """Prepares texts as SigLIP was trained on them, which its processors leave to the caller."""

    def canonical(self, text: str) -> str:
        """In lower case. Not every SigLIP 2 checkpoint's tokenizer sees to that."""
        return text.lower()

    def tokens(self, texts: Sequence[str]) -> Mapping[str, Tensor]:
        """Ids that fill the context, with no mask: the last position, padding or not, is read."""
        rows = self.tokenizer(
            list(map(self.canonical, texts)),
            padding="max_length",
            max_length=self.context,
            padding_side="right",
            return_tensors="pt",
        )
        return {"input_ids": rows["input_ids"]}


class CLIPLoader(Loader):
    """transformers' CLIP, SigLIP and SigLIP 2."""

    name = "clip"
    priority = 6

    @classmethod
    def matches(cls, checkpoint: Checkpoint) -> bool:
        """Whether config.json describes a CLIP or a SigLIP."""
        return checkpoint.config.get("model_type") in MODEL_TYPES

    @classmethod
    def load(cls, checkpoint: Checkpoint, options: LoadOptions) -> tuple[nn.Module, Prompter]:
        """Both towers, and a prompter for them."""
        processor, kind = read_processor(checkpoint), checkpoint.config["model_type"]
        images = processor.image_processor
        sizes = {"max_num_patches": images.max_num_patches} if kind == "siglip2" else {}
        settings = processor_settings(options.processor_kwargs, template=TEMPLATE, **sizes)
        for name in sizes:
            check_count(name, settings[name])
            setattr(images, name, settings[name])
        model = read_model(AutoModel, checkpoint, options)
        context = model.config.text_config.max_position_embeddings
        prompter = CLIPPrompter if kind == "clip" else SigLIPPrompter
        return model, prompter(processor, context, settings["template"])
