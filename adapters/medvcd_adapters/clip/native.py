"""Loads CLIP checkpoints in transformers' layout, such as the port of PubMedCLIP."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from PIL.Image import Image
from safetensors import SafetensorError
from torch import Tensor, nn
from transformers import AutoModel, AutoProcessor

from medvcd_adapters.prompting import processor_settings
from medvcd_adapters.weights import load_strictly
from medvcd_sdk.errors import CheckpointError
from medvcd_sdk.plugin.dual import TEMPLATE, DualPrompter
from medvcd_sdk.plugin.loader import Checkpoint, Loader, LoadOptions, Prompter


class CLIPPrompter(DualPrompter):
    def __init__(self, processor: Any, context: int, template: str) -> None:
        super().__init__(processor.tokenizer, context, template)
        self.tokenizer.split_special_tokens = True
        self.image_processor = processor.image_processor

    def pixels(self, images: Sequence[Image]) -> Tensor:
        pixels: Tensor = self.image_processor(list(images), return_tensors="pt").pixel_values
        return pixels

    def tokens(self, texts: Sequence[str]) -> Mapping[str, Tensor]:
        rows = self.tokenizer(list(texts), padding=True, padding_side="right", return_tensors="pt")
        return {name: rows[name] for name in ("input_ids", "attention_mask")}


class CLIPLoader(Loader):
    """transformers' CLIPModel."""

    name = "clip"
    priority = 6

    @classmethod
    def matches(cls, checkpoint: Checkpoint) -> bool:
        return checkpoint.config.get("model_type") == "clip"

    @classmethod
    def load(cls, checkpoint: Checkpoint, options: LoadOptions) -> tuple[nn.Module, Prompter]:
        settings = processor_settings(options.processor_kwargs, template=TEMPLATE)
        source = str(Path(checkpoint.source).expanduser())
        common = {"revision": checkpoint.revision, "trust_remote_code": False}
        try:
            processor = AutoProcessor.from_pretrained(source, **common)
            if len(processor.tokenizer) <= len(processor.tokenizer.all_special_ids):
                raise OSError("It has no vocabulary.")
            model = load_strictly(AutoModel, source, **common | options.model_kwargs)
        except (OSError, SafetensorError) as error:
            raise CheckpointError(
                f"{checkpoint.source} is incomplete. Download all its files anew. {error}"
            ) from error
        context = model.config.text_config.max_position_embeddings
        return model, CLIPPrompter(processor, context, **settings)
