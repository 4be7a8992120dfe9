"""Strict loading of checkpoints whose layout is not transformers' own.

    weights = rename(read_weights(checkpoint), {r"^transformer\\.wte\\.": "model.embed_tokens."})
    model = load_converted(ModelClass, config, weights, **options.model_kwargs)

A weight is read only when the model takes it, so loading holds no second copy of the checkpoint.
Files are not memory-mapped: a map would stay resident beside each weight that is recast or split.
"""

import copy
import pickle
import re
from collections import Counter
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, fields
from functools import partial
from pathlib import Path
from typing import Any
from zipfile import is_zipfile

import torch
from huggingface_hub.errors import StrictDataclassError
from safetensors import SafetensorError, safe_open
from torch import Tensor
from transformers import PreTrainedConfig

from medvcd_sdk.errors import CheckpointError
from medvcd_sdk.hf.hub import WITHOUT_HUB_KERNELS
from medvcd_sdk.plugin.loader import Checkpoint


@dataclass(frozen=True)
class Weight:
    """A tensor that is still on disk."""

    meta: Tensor
    """Its shape and dtype, without data."""

    read: Callable[[], Tensor]

    def map(self, convert: Callable[..., Tensor], *others: "Weight") -> "Weight":
        """The weight that `convert` makes from this one and any others."""
        sources = (self, *others)
        try:
            meta = convert(*(source.meta for source in sources))
        except (RuntimeError, IndexError) as error:
            shapes = " and ".join(str(tuple(source.meta.shape)) for source in sources)
            raise CheckpointError(
                f"Weights of shape {shapes} do not fit the checkpoint's config.json. Check that "
                "all its files and parts belong to the same model."
            ) from error
        return Weight(meta, lambda: convert(*(source.read() for source in sources)))

    # `from_pretrained` reads a state dict's values with [...], and asks for their dtype.
    def __getitem__(self, index: Any) -> Tensor:
        return self.read()[index].contiguous()

    @property
    def dtype(self) -> torch.dtype:
        """The dtype that it has on disk."""
        return self.meta.dtype

    def is_floating_point(self) -> bool:
        """As for a tensor."""
        return self.meta.is_floating_point()


Weights = dict[str, Weight]


def read_weights(checkpoint: Checkpoint) -> Weights:
    """The weights of a checkpoint saved by transformers: safetensors or .bin, whole or sharded."""
    for name in ("model.safetensors", "pytorch_model.bin"):
        shards = checkpoint.read_json(f"{name}.index.json").get("weight_map", {})
        files = sorted(set(shards.values())) or [name]
        folder = checkpoint.folder(*files)
        if shards or (folder / name).is_file():
            return {key: value for file in files for key, value in read_file(folder / file).items()}
    raise CheckpointError(
        f"{checkpoint.source} has no model.safetensors, no pytorch_model.bin and no index of their "
        "shards. Download the whole checkpoint."
    )


def read_file(path: Path) -> Weights:
    """The weights in one safetensors file, or in one `torch.save` file that holds only tensors."""
    try:
        return _read_safetensors(path) if path.suffix == ".safetensors" else _read_pickle(path)
    except (OSError, EOFError, RuntimeError, SafetensorError, pickle.UnpicklingError) as error:
        raise CheckpointError(
            f"{path} is absent, cut short, a Git LFS pointer, or holds more than tensors "
            f"({type(error).__name__}). Download it anew."
        ) from error


def _read_safetensors(path: Path) -> Weights:
    with safe_open(path, framework="pt") as mapped:
        names = mapped.keys()
        metas = {name: mapped.get_tensor(name).to("meta") for name in names}
    file = safe_open(path, framework="pt", backend="pread")
    return {name: Weight(meta, partial(file.get_tensor, name)) for name, meta in metas.items()}


def _read_pickle(path: Path) -> Weights:
    is_archive = is_zipfile(path)  # Files from before torch 1.6 can only be read whole.
    tensors = torch.load(path, map_location="meta" if is_archive else "cpu", weights_only=True)
    if not isinstance(tensors, dict) or not all(map(torch.is_tensor, tensors.values())):
        raise pickle.UnpicklingError("not a state dict")
    return {
        name: Weight(
            tensor.to("meta"),
            partial(_read_archived, path, tensor) if is_archive else tensor.detach,
        )
        for name, tensor in tensors.items()
    }


def _read_archived(path: Path, meta: Any) -> Tensor:
    """Reads a tensor that `torch.load` left on the meta device, noting its place in the file."""
    last = sum((size - 1) * step for size, step in zip(meta.shape, meta.stride(), strict=True))
    data = torch.empty(max(last + 1, 0), dtype=meta.dtype, device="cpu")
    with path.open("rb") as file:
        file.seek(meta.untyped_storage()._checkpoint_offset + meta.storage_offset() * meta.itemsize)
        file.readinto(data.view(torch.uint8).numpy().data)
    return data.as_strided(meta.shape, meta.stride())


def rename(weights: Weights, rules: Mapping[str, str | None]) -> Weights:
    """Applies every regular-expression rule, in order. A replacement of None drops the weight."""
    for pattern, replacement in rules.items():
        renamed: Weights = {}
        for name, weight in weights.items():
            if replacement is not None:
                name = re.sub(pattern, replacement, name)
            elif re.search(pattern, name):
                continue
            if name in renamed:
                raise CheckpointError(f"The checkpoint holds {name} twice. Download it anew.")
            renamed[name] = weight
        weights = renamed
    return weights


def split_qkv(weights: Weights, fused: str, groups: int = 1, queries: int = 1) -> Weights:
    """Splits each module named `fused` into q_proj, k_proj and v_proj.

    Its rows are `groups` blocks, each of `queries` query parts, a key part and a value part.
    """

    def rows(parts: slice, tensor: Tensor) -> Tensor:
        blocks: Tensor = tensor.unflatten(0, (groups, queries + 2, -1))
        return blocks[:, parts].clone().flatten(0, 2)  # A view would keep all three alive.

    targets = {"q_proj": slice(queries), "k_proj": slice(-2, -1), "v_proj": slice(-1, None)}
    result = dict(weights)
    for name in weights:
        if f".{fused}." in name:
            weight = result.pop(name)
            for target, parts in targets.items():
                result[name.replace(f".{fused}.", f".{target}.")] = weight.map(partial(rows, parts))
    return result


def native_config(config_class: Any, settings: Mapping[str, Any], **overrides: Any) -> Any:
    """A config from those of a checkpoint's settings that describe this class's architecture."""
    names = {field.name for field in fields(config_class)} | {"rope_theta", "rope_scaling"}
    names -= {field.name for field in fields(PreTrainedConfig)}
    known = {name: copy.deepcopy(value) for name, value in settings.items() if name in names}
    # Old checkpoints have wrong token ids, such as a pad id of -1. Those of the tokenizer count.
    known |= {name: None for name in names if name.endswith("_token_id")}
    try:
        return config_class(**known | overrides)
    except StrictDataclassError as error:
        raise CheckpointError(f"config.json has an invalid setting. {error}") from error


def load_converted(model_class: Any, config: Any, weights: Weights, **kwargs: Any) -> Any:
    """A model built from weights that already have its names."""
    # Checked first, as transformers compares no shape of a weight that it quantises or offloads.
    with torch.device("meta"):
        expected = model_class(copy.deepcopy(config)).state_dict()
    mismatched = [
        (name, weight.meta.shape, expected[name].shape)
        for name, weight in weights.items()
        if name in expected and weight.meta.shape != expected[name].shape
    ]
    _refuse_misfits((), (), mismatched)
    if kwargs.get("dtype") == "auto":
        # transformers would go by the first weight, which may be a small part kept in float32.
        sizes: Counter[torch.dtype] = Counter()
        for weight in weights.values():
            sizes[weight.dtype] += weight.meta.numel() * weight.is_floating_point()
        kwargs["dtype"] = max(sizes, key=sizes.__getitem__, default=None)
    return load_strictly(model_class, None, config=config, state_dict=weights, **kwargs)


def load_strictly(model_class: Any, source: str | Path | None, **kwargs: Any) -> Any:
    """`from_pretrained`, with a missing, unexpected or misshapen weight as an error."""
    kwargs |= WITHOUT_HUB_KERNELS
    model, report = model_class.from_pretrained(
        source, output_loading_info=True, ignore_mismatched_sizes=True, **kwargs
    )
    _refuse_misfits(report["missing_keys"], report["unexpected_keys"], report["mismatched_keys"])
    return model


def _refuse_misfits(
    missing: Collection[str], unexpected: Collection[str], mismatched: Collection[Any]
) -> None:
    faults = {
        "missing": missing,
        "unexpected": unexpected,
        "of the wrong shape": [
            f"{name} is {tuple(found)}, not {tuple(wanted)}" for name, found, wanted in mismatched
        ],
    }
    found = [
        f"{len(names)} {fault} ({'; '.join(sorted(names)[:3])}{'; ...' * (len(names) > 3)})"
        for fault, names in faults.items()
        if names
    ]
    if found:
        raise CheckpointError(
            f"The weights do not fit the model: {', '.join(found)}. Check that the download is "
            "complete, and that config.json and any parts belong to these weights."
        )
