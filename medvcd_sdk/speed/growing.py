"""Uncompiled decoding steps, on a cache that grows in place."""

from dataclasses import replace
from typing import Any

import torch
from torch import nn
from transformers import DynamicLayer

from medvcd_sdk.engine.cutoff import Scored
from medvcd_sdk.engine.decode import Steps
from medvcd_sdk.engine.forward import SteeredModel
from medvcd_sdk.engine.passes import Pass
from medvcd_sdk.hf.caches import self_attention_cache
from medvcd_sdk.hf.copying import hooks_on
from medvcd_sdk.hf.loop import Kwargs
from medvcd_sdk.plugin.method import Step
from medvcd_sdk.speed.caches import ExtraKeyBuffers, GrowingLayer
from medvcd_sdk.speed.weights import PackedWeights
from medvcd_sdk.store import map_tensors


def is_observed(module: nn.Module) -> bool:
    """Whether someone else's hook, or a quantiser's tensors, take part in its forward pass."""
    owners = (getattr(hook, "__module__", "") for hook in hooks_on(module).values())
    return any(
        not str(owner).startswith(("medvcd_sdk.", "transformers.")) for owner in owners
    ) or any(type(weight) is not nn.Parameter for weight in module.parameters(recurse=False))


class GrowingSteps(Steps):
    """Steps on GrowingLayers."""

    def __init__(
        self, weights: PackedWeights, model: SteeredModel, cache: Any, *, branched: bool
    ) -> None:
        super().__init__(model, cache, branched=branched)
        self._weights = weights
        self._fronts = ExtraKeyBuffers(model.attention.state.extra_keys if model.attention else 0)
        self._layers = self_attention_cache(cache).layers
        self._replaced = {
            index: layer
            for index, layer in enumerate(self._layers)
            if type(layer) is DynamicLayer
            and layer.is_initialized
            and index not in (model.adapter.image_cache_layers if layer.keys.ndim == 4 else {index})
        }
        for index, layer in self._replaced.items():
            self._layers[index] = GrowingLayer(layer, self._fronts)
            layer.keys = layer.values = None
        modules = [*model.adapter.decoder.modules(), model.adapter.head]
        self._unobserved = len(self._replaced) == len(self._layers) and not any(
            map(is_observed, modules)
        )
        """Whether only a step's logits and the buffers can reach the caller."""

    def run(self, inputs: Kwargs) -> tuple[Any, Scored]:
        """Read one more token in each row."""
        self._weights.count_pass(self.model.adapter)
        if not self._unobserved or inputs.get("output_hidden_states"):
            return super().run(inputs)
        with torch.inference_mode():
            output, (step, scored) = super().run(inputs)
        # Tensors from that mode could be neither written to nor trained on.
        fields, scored = map_tensors(torch.clone, (vars(step), scored))
        return output, Scored(Step(**fields), scored)

    def next_pass(self, device: torch.device) -> Pass:
        """The pass, whose extra keys go into the room in front."""
        self._fronts.clear()
        return replace(super().next_pass(device), prepend=self._fronts.prepend)

    def close(self) -> None:
        """Put the cache's own layers back."""
        self._fronts.clear()
        for index, layer in self._replaced.items():
            layer.keys, layer.values = self._layers[index].keys, self._layers[index].values
            self._layers[index] = layer
