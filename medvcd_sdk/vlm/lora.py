"""A LoRA adapter, put on a loaded model whole or not at all.

PEFT passes over weights whose names the model lacks, which would leave a fine-tune silently off.
"""

import pickle
import re
from collections.abc import Mapping
from copy import deepcopy
from dataclasses import dataclass, replace
from typing import Any, Self

import torch
from safetensors import SafetensorError
from torch import Tensor, nn

from medvcd_sdk.checking.identity import keeping_identity
from medvcd_sdk.errors import CheckpointError
from medvcd_sdk.plugin.loader import Checkpoint

# LLaVA's training script saves the projector beside the adapter, under this name.
_TRAINED_WHOLE = "non_lora_trainables.bin"
_PEFT_PREFIX = "base_model.model."
_UNREADABLE = (
    EOFError,
    OSError,
    RuntimeError,
    SafetensorError,
    TypeError,
    ValueError,
    pickle.UnpicklingError,
)
_FACTOR = re.compile(r"(.+)\.lora_(embedding_)?[AB](\.weight)?")
# The share of a layer's change that rounding the merged weights may take away.
_MOST_LOST = 0.01


@dataclass(frozen=True, repr=False)
class Lora:
    """An adapter's settings and weights, read first so that a bad one fails before a long load."""

    source: str
    config: Any
    weights: dict[str, Tensor]
    trained_whole: dict[str, Tensor]

    @classmethod
    def read(cls, source: str) -> Self:
        """From a folder or Hub repository as PEFT saves it. Only tensors are unpickled."""
        from peft import LoraConfig, load_peft_weights

        checkpoint = Checkpoint(source)
        folder = checkpoint.folder("adapter_*", _TRAINED_WHOLE)
        if checkpoint.read_json("adapter_config.json").get("peft_type") != "LORA":
            raise CheckpointError(
                f"{source} has no adapter_config.json of type LORA. Name the folder that PEFT "
                "saved. For another kind of adapter, put it on the model yourself, and `wrap`."
            )
        try:
            if not any(folder.glob("adapter_model.*")):  # PEFT would look for it on the Hub.
                raise FileNotFoundError("adapter_model.safetensors")
            config = LoraConfig.from_pretrained(str(folder))
            weights = load_peft_weights(str(folder), device="cpu")
            others = folder / _TRAINED_WHOLE
            whole = torch.load(others, "cpu", weights_only=True) if others.exists() else {}
        except _UNREADABLE as error:
            raise CheckpointError(
                f"The adapter in {source} is incomplete or damaged. Copy it anew. {error!r:.200}"
            ) from error
        return cls(source, config, weights, whole)

    def apply(self, model: nn.Module, renames: Mapping[str, str | None]) -> None:
        """Add it to `model`. `renames` lead from the names it was trained on to the model's."""
        from peft import inject_adapter_in_model, set_peft_model_state_dict

        modules = dict(model.named_modules())

        def here(name: str) -> str:
            name = name.removeprefix(_PEFT_PREFIX)
            if re.sub(r"\.(lora_.*|(base_layer\.)?\w+)$", "", name) not in modules:
                for pattern, replacement in renames.items():
                    name = re.sub(pattern, replacement or "", name)
            return name

        def patterns(table: dict[str, Any]) -> dict[str, Any]:
            return {here(f"{key}.weight").removesuffix(".weight"): table[key] for key in table}

        weights = {here(name): weight for name, weight in self.weights.items()}
        whole = {here(name): weight for name, weight in self.trained_whole.items()}
        targets = {found[1] for name in weights if (found := _FACTOR.fullmatch(name))}
        if strangers := sorted(targets - modules.keys()):
            raise self._misfit(f"the model has no {strangers[0]}")
        try:
            strangers += model.load_state_dict(whole, strict=False).unexpected_keys
            # The saved patterns describe the old names, and may catch the image encoder too.
            config = replace(
                self.config,
                target_modules=sorted(targets),
                exclude_modules=None,
                layers_to_transform=None,
                layers_pattern=None,
                rank_pattern=patterns(self.config.rank_pattern),
                alpha_pattern=patterns(self.config.alpha_pattern),
            )
            inject_adapter_in_model(config, model)
            report: Any = set_peft_model_state_dict(model, weights)
        except (RuntimeError, ValueError, KeyError) as error:
            raise self._misfit(f"{error!s:.300}") from error
        strangers += report.unexpected_keys
        if odd := strangers + [name for name in report.missing_keys if ".lora_" in name]:
            raise self._misfit(f"only one of them has {odd[0]}")
        model.eval()  # The new layers would apply their dropout.
        with keeping_identity(model):
            for name in targets:
                if (merged := _merged(model.get_submodule(name))) is not None:
                    model.set_submodule(name, merged)

    def _misfit(self, cause: str) -> CheckpointError:
        return CheckpointError(
            f"The adapter in {self.source} does not fit this model: {cause}. Name the model that "
            "it was trained on, or merge it with the code that trained it and load the result."
        )


@torch.no_grad()
def _merged(layer: Any) -> nn.Linear | None:
    """The plain linear layer that does what `layer` does, unless rounding would lose its change."""
    base = layer.get_base_layer()
    if type(base) is not nn.Linear or type(base.weight) is not nn.Parameter or base.weight.is_meta:
        return None  # Not linear, quantised or offloaded.
    if layer.lora_variant and not all(layer.use_dora.values()):
        return None  # Such an adapter acts on some tokens only.
    dtype = base.weight.dtype
    wide = deepcopy(layer).to(torch.promote_types(dtype, torch.float32))
    wide.merge()
    exact = wide.get_base_layer().weight
    change, kept = exact - base.weight, exact.to(dtype).to(exact) - base.weight
    if ((change - kept) * change).sum().abs() > _MOST_LOST * change.square().sum():
        return None
    for name, weight in wide.get_base_layer().named_parameters():
        # A new parameter, since a head may share its weight with the embeddings.
        setattr(base, name, nn.Parameter(weight.to(dtype), requires_grad=False))
    return base
