"""Loads PubMedCLIP as its authors publish it: OpenAI's layout, in a training checkpoint."""

import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from medvcd_adapters.clip.open_clip_loader import OpenClipPrompter, placement, reading
from medvcd_adapters.prompting import processor_settings
from medvcd_sdk.plugin.dual import TEMPLATE
from medvcd_sdk.plugin.loader import Checkpoint, Loader, LoadOptions, Prompter

HUB_ID = "sarahesl/pubmedclip"
VIT_FILE = "PubMedCLIP_ViT32.pth"
_HEAD_WIDTH = 64  # In all of OpenAI's models.


def _depth(weights: Mapping[str, Tensor], stack: str) -> int:
    return len(
        {name.removeprefix(stack).split(".")[0] for name in weights if name.startswith(stack)}
    )


def _vision(weights: Mapping[str, Tensor]) -> dict[str, Any]:
    width, _, patch, _ = weights["visual.conv1.weight"].shape
    if "visual.proj" in weights:
        side = math.isqrt(len(weights["visual.positional_embedding"]) - 1)
        layers = _depth(weights, "visual.transformer.resblocks.")
        return {"layers": layers, "width": width, "patch_size": patch, "image_size": side * patch}
    side = math.isqrt(len(weights["visual.attnpool.positional_embedding"]) - 1)
    stages = [_depth(weights, f"visual.layer{stage}.") for stage in (1, 2, 3, 4)]
    return {"layers": stages, "width": 2 * width, "image_size": 32 * side}


def _architecture(weights: Mapping[str, Tensor]) -> dict[str, Any]:
    """The file has no config, so the shapes tell."""
    context, width = weights["positional_embedding"].shape
    text = {
        "context_length": context,
        "width": width,
        "heads": width // _HEAD_WIDTH,
        "layers": _depth(weights, "transformer.resblocks."),
    }
    embed_dim = weights["text_projection"].shape[1]
    return {"embed_dim": embed_dim, "vision_cfg": _vision(weights), "text_cfg": text}


class PubMedCLIPLoader(Loader):
    """A .pth file in OpenAI's layout, or a folder or the Hub repository with PubMedCLIP's ViT."""

    name = "pubmedclip"
    priority = 20  # Other loaders take a file for a Hub name that cannot be reached.

    @classmethod
    def matches(cls, checkpoint: Checkpoint) -> bool:
        """Whether the source is a .pth file, or is or holds PubMedCLIP's release."""
        path = Path(checkpoint.place)
        if path.is_dir():
            return (path / VIT_FILE).is_file() and not checkpoint.config
        return (path.suffix == ".pth" and path.is_file()) or checkpoint.source.lower() == HUB_ID

    @classmethod
    def load(cls, checkpoint: Checkpoint, options: LoadOptions) -> tuple[nn.Module, Prompter]:
        """An open_clip model of the shape that the weights have, and its prompter."""
        import open_clip

        settings = processor_settings(options.processor_kwargs, template=TEMPLATE)
        place, path = placement(options), Path(checkpoint.place)
        path = path if path.is_file() else checkpoint.folder(VIT_FILE) / VIT_FILE
        with reading(checkpoint):
            weights = open_clip.factory.load_state_dict(str(path), weights_only=True)
            model = open_clip.CLIP(**_architecture(weights), quick_gelu=True)
            model.load_state_dict(weights)
        tokenizer = open_clip.SimpleTokenizer(context_length=model.context_length)
        prompter = OpenClipPrompter(tokenizer, {"size": model.visual.image_size}, **settings)
        return model.to(**place).eval(), prompter
