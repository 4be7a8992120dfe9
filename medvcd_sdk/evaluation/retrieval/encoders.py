"""Image encoders from open_clip, timm or transformers, as one kind of function."""

import os
import pickle
from collections.abc import Callable, Sequence

import torch
from PIL.Image import Image
from safetensors import SafetensorError
from torch import Tensor
from transformers import AutoImageProcessor, AutoModel

from medvcd_sdk.errors import CheckpointError, UnsupportedError
from medvcd_sdk.plugin.loader import Checkpoint
from medvcd_sdk.plugin.registry import registry
from medvcd_sdk.vlm.dual import DualVLM
from medvcd_sdk.vlm.loading import load
from medvcd_sdk.vlm.placement import default_device

Encoder = Callable[[Sequence[Image]], Tensor]
"""From RGB images to their features: (images, width)."""


def load_encoder(source: str | os.PathLike[str], parts: dict[str, str] | None = None) -> Encoder:
    """The encoder in a folder or on the Hub: any dual encoder that `load` takes, or a backbone."""
    checkpoint = Checkpoint(os.fspath(source))
    if registry().best_match(registry().loaders.values(), checkpoint) is None:
        return _backbone(checkpoint)
    vlm = load(source, "plain", dtype="float32", parts=parts)  # In 16 bits, near images would tie.
    if not isinstance(vlm, DualVLM):
        raise UnsupportedError(
            f"{source} writes text. Retrieval needs an image encoder: a CLIP, timm or DINOv2 model."
        )
    return lambda images: vlm.wrapped.adapter.image_features(vlm.prompter.pixels(images))


def _backbone(checkpoint: Checkpoint) -> Encoder:
    library = _timm if "pretrained_cfg" in checkpoint.config else _transformers
    try:
        return library(checkpoint, default_device())
    except (OSError, RuntimeError, ValueError, SafetensorError, pickle.UnpicklingError) as error:
        raise CheckpointError(
            f"{checkpoint.source} is not a whole open_clip, timm or transformers image encoder. "
            f"{error!r:.400}"
        ) from error


def _timm(checkpoint: Checkpoint, device: str) -> Encoder:
    import timm

    folder = checkpoint.folder("config.json", "model.safetensors")
    model = timm.create_model(f"local-dir:{folder}", pretrained=True).to(device).eval()
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(model))

    def encode(images: Sequence[Image]) -> Tensor:
        states = model.forward_features(torch.stack([*map(transform, images)]).to(device))
        features: Tensor = model.forward_head(states, pre_logits=True)
        return features

    return encode


def _transformers(checkpoint: Checkpoint, device: str) -> Encoder:
    source = checkpoint.place
    processor = AutoImageProcessor.from_pretrained(source, trust_remote_code=False)
    model, report = AutoModel.from_pretrained(
        source, trust_remote_code=False, dtype=torch.float32, output_loading_info=True
    )
    # A ViT that was trained to classify has no pooler, and transformers makes a random one up.
    pooled = not report["missing_keys"]
    if missing := sorted(key for key in report["missing_keys"] if not key.startswith("pooler.")):
        raise CheckpointError(
            f"{source} lacks {len(missing)} weights, such as {missing[0]}. Download it anew."
        )
    forward = getattr(model.to(device), "get_image_features", model)

    def encode(images: Sequence[Image]) -> Tensor:
        output = forward(**processor(list(images), return_tensors="pt").to(device))
        features: Tensor | None = output.get("pooler_output") if pooled else None
        return output.last_hidden_state[:, 0] if features is None else features.flatten(1)

    return encode
