"""Loads checkpoints in open_clip's layout, such as BiomedCLIP."""

import pickle
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from PIL.Image import Image
from safetensors import SafetensorError
from torch import Tensor, nn
from transformers import CONFIG_MAPPING

from medvcd_adapters.prompting import processor_settings
from medvcd_sdk.errors import CheckpointError, OptionError
from medvcd_sdk.plugin.dual import TEMPLATE, DualPrompter
from medvcd_sdk.plugin.loader import Checkpoint, Loader, LoadOptions, Prompter

CONFIG = "open_clip_config.json"
_WEIGHTS = ("open_clip_*model.safetensors", "open_clip_*model.bin")


class OpenClipPrompter(DualPrompter):
    """Prepares images and texts with open_clip's own transform and tokenizer."""

    def __init__(self, tokenizer: Any, preprocessing: Mapping[str, Any], template: str) -> None:
        from open_clip.transform import PreprocessCfg, image_transform_v2

        super().__init__(tokenizer, tokenizer.context_length, template)
        self.transform = image_transform_v2(PreprocessCfg(**preprocessing), is_train=False)
        # Cleaning turns "&lt;END_OF_TEXT&gt;" into a special token, so those are broken after it.
        # "<" is split from a letter anyway, so the space changes no other text's tokens.
        clean = tokenizer.clean_fn
        if inner := getattr(tokenizer, "tokenizer", None):
            inner.split_special_tokens = True
        else:
            tokenizer.clean_fn = lambda text: re.sub(r"<(?=[^\W\d_])", "< ", clean(text))
        tokenizer.get_added_vocab = dict  # None is left for `ask` to defuse.

    def pixels(self, images: Sequence[Image]) -> Tensor:
        """The images as the vision tower takes them."""
        return torch.stack([self.transform(image) for image in images])

    def tokens(self, texts: Sequence[str]) -> Mapping[str, Tensor]:
        """The texts' ids, padded to the model's context."""
        return {"input_ids": self.tokenizer(list(texts))}


@contextmanager
def reading(checkpoint: Checkpoint) -> Iterator[None]:
    """open_clip reports a bad checkpoint by whichever error it first runs into."""
    try:
        yield
    except (pickle.UnpicklingError, EOFError, SafetensorError) as error:
        raise CheckpointError(
            f"The weights of {checkpoint.source} are cut short, a Git LFS pointer, or hold more "
            "than tensors. Download them anew."
        ) from error
    except (OSError, RuntimeError, LookupError, TypeError, ValueError) as error:
        raise CheckpointError(
            f"{checkpoint.source} does not load whole. Download all its files anew. {error!r:.400}"
        ) from error


def placement(options: LoadOptions) -> dict[str, Any]:
    """The arguments of `Module.to`. These models are small, and go on one device."""
    others = dict(options.model_kwargs)
    device, dtype = others.pop("device_map"), others.pop("dtype")
    if device == "auto":
        device = "cuda" if torch.cuda.is_available() else "cpu"
    try:
        device = torch.device(device)
    except (RuntimeError, TypeError):
        raise OptionError("An open_clip model takes one device, such as 'cuda:0'.") from None
    if "quantization_config" in others:
        raise OptionError("An open_clip model has no decoder to quantise. Leave `bits` out.")
    if others:
        raise OptionError(f"An open_clip model takes no model_kwargs: {', '.join(others)}.")
    return {"device": device, "dtype": torch.float32 if dtype == "auto" else dtype}


def _text_tower(checkpoint: Checkpoint, options: LoadOptions) -> dict[str, Any]:
    """The text tower's settings, with a transformers tower's config found on disk."""
    settings = dict(checkpoint.read_json(CONFIG).get("model_cfg", {}).get("text_cfg", {}))
    if not (name := settings.get("hf_model_name")):
        return settings
    text = Checkpoint(options.parts.get("text", name))
    try:
        known = text.config.get("model_type") in CONFIG_MAPPING
    except CheckpointError:
        known = False
    if not known:
        raise CheckpointError(
            f"The text tower needs the config.json of {name}, of a type that transformers knows. "
            'Without a network, put that file in a folder and pass parts={"text": folder}.'
        )
    return settings | {
        "hf_model_name": str(text.folder("config.json")),
        "hf_model_pretrained": False,
    }


class OpenClipLoader(Loader):
    """A folder or Hub repository with an open_clip_config.json."""

    name = "open-clip"
    priority = 5
    parts = ("text",)

    @classmethod
    def matches(cls, checkpoint: Checkpoint) -> bool:
        """Whether it has open_clip's config, and none for transformers."""
        return "model_type" not in checkpoint.config and bool(checkpoint.read_json(CONFIG))

    @classmethod
    def load(cls, checkpoint: Checkpoint, options: LoadOptions) -> tuple[nn.Module, Prompter]:
        """The model as open_clip builds it, from local files alone, and its prompter."""
        import open_clip

        settings = processor_settings(options.processor_kwargs, template=TEMPLATE)
        place, text = placement(options), _text_tower(checkpoint, options)
        if "auto_map" in checkpoint.read_json("tokenizer_config.json"):
            raise CheckpointError(f"The tokenizer of {checkpoint.source} is remote code.")
        for weights in _WEIGHTS:  # Repositories hold both, and one is enough.
            folder = checkpoint.folder("*.json", "*.txt", "*.model", weights)
            if any(folder.glob(weights)):
                break
        name = f"local-dir:{folder}"
        with reading(checkpoint):
            model = open_clip.create_model(name, require_pretrained=True, text_cfg=text)
            tokenizer = open_clip.get_tokenizer(name)
            if tokenizer.vocab_size <= len(tokenizer.all_special_ids):
                raise OSError("It has no vocabulary.")
        prompter = OpenClipPrompter(tokenizer, model.visual.preprocess_cfg, **settings)
        return model.to(**place).eval(), prompter
