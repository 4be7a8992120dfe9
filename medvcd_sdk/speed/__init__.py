"""Quicker ways to run the engine's steps, which change nothing but rounding."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

from transformers import DynamicCache, DynamicLayer

from medvcd_sdk.engine.attention import SteeredAttention
from medvcd_sdk.engine.forward import Prefilled
from medvcd_sdk.engine.plan import Plan, Runtime
from medvcd_sdk.hf.loop import PreparedCall
from medvcd_sdk.plugin.adapter import Adapter
from medvcd_sdk.plugin.method import Method, Need
from medvcd_sdk.speed import eligibility
from medvcd_sdk.speed.compiler import Compiler
from medvcd_sdk.speed.growing import GrowingSteps
from medvcd_sdk.speed.layers import quicken_layers, without_cudnn_attention
from medvcd_sdk.speed.ngrams import DraftSources
from medvcd_sdk.speed.replaying import ReplayedAttention
from medvcd_sdk.speed.speculation import SpeculativeSteps
from medvcd_sdk.speed.stack import on_a_roomy_stack
from medvcd_sdk.speed.static import StaticSteps
from medvcd_sdk.speed.tower import quicken_tower
from medvcd_sdk.speed.weights import PackedWeights

__all__ = ["Compiler", "DraftSources", "FastRuntime", "PackedWeights", "on_a_roomy_stack"]


class FastRuntime(Runtime):
    """Quicker forms of some layers, and a cache that is written in place. With a compiler the
    steps are compiled, and with sources tokens are drafted."""

    def __init__(
        self, compiler: Compiler | None, weights: PackedWeights, sources: DraftSources | None
    ) -> None:
        self.compiles = compiler is not None
        self._compiler, self._weights, self._sources = compiler, weights, sources

    def attention(self, adapter: Adapter, *rest: Any) -> SteeredAttention:
        """With a compiler on a GPU, the prompt's layers share a graph."""
        if self._compiler and adapter.model.device.type == "cuda":
            return ReplayedAttention(self._compiler.recordings, adapter, *rest)
        return SteeredAttention(adapter, *rest)

    def steps(self, plan: Plan, call: PreparedCall, prompt: Prefilled) -> Callable[..., Any]:
        """The quickest kind that the call allows."""
        compiler, weights = self._compiler, self._weights
        if self._sources is not None and plan.drafts and eligibility.prompt_allows(call, prompt):
            texts = eligibility.prompt_texts(plan, prompt)
            returned = bool(call.config.return_dict_in_generate) or plan.given_cache is not None
            return partial(
                SpeculativeSteps, compiler, weights, self._sources, call, texts, returned
            )
        return (
            partial(StaticSteps, compiler, weights) if compiler else partial(GrowingSteps, weights)
        )

    def drafts(self, adapter: Adapter, method: Method, config: Any) -> bool:
        """Only where that gives the tokens that single steps would."""
        return self._sources is not None and eligibility.call_allows(adapter, method, config)

    def wants_attention(self, adapter: Adapter) -> bool:
        """In 16 bits on a CPU, the engine's fused call takes a fifth of the time of the model's."""
        model = adapter.model
        return (
            (model.device.type, model.dtype.itemsize) == ("cpu", 2)
            and not (adapter.lacks(Need.ATTENTION) or adapter.image_in_cross_attention)
            and all(type(each) is DynamicLayer for each in DynamicCache(config=model.config).layers)
        )

    @contextmanager
    def tuned(self, adapter: Adapter) -> Iterator[None]:
        """Replace the layers of the call's copy of the model."""
        quicken_tower(adapter)
        quicken_layers(adapter.model)
        self._weights.lend(adapter)
        with without_cudnn_attention(adapter.model.device):
            yield
