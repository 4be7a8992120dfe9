"""The weights that a LLaVA-Med checkpoint may lack: its CLIP tower, and the base of a delta."""

from math import isqrt
from pathlib import PurePath
from typing import Any

from torch import Tensor
from transformers import CLIPVisionConfig

from medvcd_adapters.weights import Weights, native_config, read_weights, rename
from medvcd_sdk.errors import CheckpointError
from medvcd_sdk.plugin.loader import Checkpoint

STORED_TOWER = "model.vision_tower.vision_tower.vision_model."
CLIP_HEAD_WIDTH = 64

# A trained decoder's last norm scales by about 1, and fine-tuning barely moves it.
LARGEST_DELTA_OF_NORM = 0.1


def find_tower(config: dict[str, Any], weights: Weights, source: str | None) -> tuple[Any, Weights]:
    """The tower's config, and its weights under the names of `CLIPVisionModel`."""
    named = config["mm_vision_tower"]
    stored = {
        name.removeprefix(STORED_TOWER): weight
        for name, weight in weights.items()
        if name.startswith(STORED_TOWER)
    }
    # Version 1.5 holds a copy of OpenAI's tower, so it loads without a network.
    if source is None and stored and PurePath(named).name.startswith("clip-vit-"):
        return _openai_config(stored), stored
    try:
        return _read_tower(Checkpoint(source or named))
    except CheckpointError as error:
        raise CheckpointError(
            f"This checkpoint needs the vision tower {named!r}; give a copy as "
            f'parts={{"vision_tower": FOLDER}}. {error}'
        ) from error


def _openai_config(tower: Weights) -> Any:
    """OpenAI's towers differ only in sizes, which their weights show."""
    try:
        width, _, patch, _ = tower["embeddings.patch_embedding.weight"].meta.shape
        positions = len(tower["embeddings.position_embedding.weight"].meta)
        inner = len(tower["encoder.layers.0.mlp.fc1.weight"].meta)
    except KeyError as error:
        raise CheckpointError(f"The stored tower is missing {error}. Download it anew.") from None
    return CLIPVisionConfig(
        hidden_size=width,
        intermediate_size=inner,
        num_hidden_layers=len({name.split(".")[2] for name in tower if ".layers." in name}),
        num_attention_heads=width // CLIP_HEAD_WIDTH,
        image_size=isqrt(positions - 1) * patch,
        patch_size=patch,
    )


def _read_tower(tower: Checkpoint) -> tuple[Any, Weights]:
    if tower.config.get("model_type") not in ("clip", "clip_vision_model"):
        raise CheckpointError(f"{tower.source} is not a CLIP model in transformers' format.")
    config = native_config(CLIPVisionConfig, tower.config.get("vision_config", tower.config))
    unused = r"^(text_model|text_projection|visual_projection|logit_scale)\b"
    return config, rename(read_weights(tower), {unused: None, r"^vision_model\.": ""})


def merge_delta(weights: Weights, base: str | None) -> Weights:
    """The decoder's weights, with the base added if they are a delta."""
    norm = weights.get("model.norm.weight")
    is_delta = norm is not None and norm.read().abs().mean() < LARGEST_DELTA_OF_NORM
    if base is None:
        if is_delta:
            raise CheckpointError(
                "These weights are a delta, which gives nonsense by itself. Give the model that it "
                'was made from (LLaMA-7B for LLaVA-Med 1.0) as parts={"base": FOLDER}.'
            )
        return weights
    if not is_delta:
        raise CheckpointError('These weights are not a delta. Leave "base" out of parts.')

    originals = read_weights(Checkpoint(base))
    differing = [
        name
        for name in sorted(weights.keys() ^ originals.keys())
        if not name.startswith("model.mm_projector.") and not name.endswith(".inv_freq")
    ]
    if differing:
        raise CheckpointError(
            f"{base} is not this delta's base: {len(differing)} weights, such as {differing[0]}, "
            "are in only one of them."
        )
    return {
        name: delta.map(_add, originals[name]) if name in originals else delta
        for name, delta in weights.items()
    }


def _add(delta: Tensor, base: Tensor) -> Tensor:
    merged = delta.clone()
    merged[: len(base)] += base.to(delta.dtype)  # The rows of added tokens are stored whole.
    return merged
