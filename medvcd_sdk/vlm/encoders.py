"""Image encoders from open_clip, timm or transformers, as one kind of function."""

import math
import os
import pickle
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from PIL.Image import Image
from safetensors import SafetensorError
from torch import Tensor
from transformers import AutoImageProcessor, AutoModel

from medvcd_sdk.errors import CheckpointError, UnsupportedError
from medvcd_sdk.hf.hub import WITHOUT_HUB_KERNELS
from medvcd_sdk.plugin.loader import Checkpoint
from medvcd_sdk.plugin.registry import registry
from medvcd_sdk.vlm.dual import DualVLM
from medvcd_sdk.vlm.loading import load
from medvcd_sdk.vlm.placement import default_device

Encoder = Callable[[Sequence[Image]], Tensor]
"""From RGB images to their features: (images, width)."""
_LARGEST_SIDE = 1024


@dataclass(frozen=True)
class ImageEncoder:
    """An `Encoder` that can also give its feature maps."""

    pooled: Encoder
    states: Callable[[Sequence[Image]], Sequence[Tensor]]
    """Each layer's output: (images, tokens, width), or (images, width, rows, columns)."""

    def __call__(self, images: Sequence[Image]) -> Tensor:
        return self.pooled(images)

    def maps(self, images: Sequence[Image]) -> list[Tensor]:
        """Of the middle and the last layer, which together show more findings than the last alone:
        (images, rows, columns, width). Images are made square, so that no crop loses their ends."""
        squares = [each.resize((min(max(each.size), _LARGEST_SIDE),) * 2) for each in images]
        states = self.states(squares)
        return [_as_map(each.float()) for each in (states[(len(states) - 1) // 2], states[-1])]


def _as_map(states: Tensor) -> Tensor:
    if states.ndim == 4:
        return states.permute(0, 2, 3, 1)
    side = math.isqrt(states.shape[1])  # Class and register tokens come first.
    return states[:, -side * side :].reshape(len(states), side, side, -1)


def load_encoder(
    source: str | os.PathLike[str], parts: dict[str, str] | None = None
) -> ImageEncoder:
    """The encoder in a folder or on the Hub: any dual encoder that `load` takes, or a backbone."""
    checkpoint = Checkpoint(os.fspath(source))
    if registry().best_match(registry().loaders.values(), checkpoint) is None:
        return _backbone(checkpoint)
    vlm = load(source, "plain", dtype="float32", parts=parts)  # In 16 bits, near images would tie.
    if not isinstance(vlm, DualVLM):
        raise UnsupportedError(
            f"{source} writes text. Name an image encoder: a CLIP, timm or DINOv2 model."
        )
    return ImageEncoder(
        lambda images: vlm.wrapped.adapter.image_features(vlm.prompter.pixels(images)),
        partial(_tower_states, vlm),
    )


def _tower_states(vlm: DualVLM, images: Sequence[Image]) -> list[Tensor]:
    states: list[Tensor] = []
    adapter = vlm.wrapped.adapter
    with ExitStack() as hooks:
        for layer, _ in adapter.blocks():
            hooks.enter_context(layer.register_forward_hook(lambda *call: states.append(call[2])))
        adapter.image_features(vlm.prompter.pixels(images))
    return states


def _backbone(checkpoint: Checkpoint) -> ImageEncoder:
    library = _timm if "pretrained_cfg" in checkpoint.config else _transformers
    try:
        return library(checkpoint, default_device())
    except (OSError, RuntimeError, ValueError, SafetensorError, pickle.UnpicklingError) as error:
        raise CheckpointError(
            f"{checkpoint.source} is not a whole open_clip, timm or transformers image encoder. "
            f"{error!r:.400}"
        ) from error


def _timm(checkpoint: Checkpoint, device: str) -> ImageEncoder:
    import timm

    folder = checkpoint.folder("config.json", "model.safetensors")
    model = timm.create_model(f"local-dir:{folder}", pretrained=True).to(device).eval()
    config = timm.data.resolve_model_data_config(model)
    transform = timm.data.create_transform(**config)
    uncropped = timm.data.create_transform(**config | {"crop_pct": 1.0})

    def encode(images: Sequence[Image]) -> Tensor:
        states = model.forward_features(torch.stack([*map(transform, images)]).to(device))
        features: Tensor = model.forward_head(states, pre_logits=True)
        return features

    def states(images: Sequence[Image]) -> Any:
        pixels = torch.stack([*map(uncropped, images)]).to(device)
        if not hasattr(model, "forward_intermediates"):
            return [model.forward_features(pixels)]
        return model.forward_intermediates(pixels, intermediates_only=True)

    return ImageEncoder(encode, states)


def _transformers(checkpoint: Checkpoint, device: str) -> ImageEncoder:
    source = checkpoint.place
    processor = AutoImageProcessor.from_pretrained(source, trust_remote_code=False)
    model, report = AutoModel.from_pretrained(
        source,
        trust_remote_code=False,
        dtype=torch.float32,
        output_loading_info=True,
        **WITHOUT_HUB_KERNELS,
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

    def states(images: Sequence[Image]) -> Any:
        crops = getattr(processor, "do_center_crop", False) and getattr(
            processor, "crop_size", None
        )
        whole = {"do_center_crop": False, "size": dict(crops)} if crops else {}
        pixels = processor(list(images), return_tensors="pt", **whole).to(device)
        return forward(**pixels, output_hidden_states=True).hidden_states

    return ImageEncoder(encode, states)
