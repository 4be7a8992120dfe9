"""`wrap`, and what it returns."""

import sys
import threading
from contextlib import nullcontext
from copy import copy
from dataclasses import replace
from functools import cached_property, partial
from typing import Any, NoReturn, Self, TypeVar

from torch import Tensor, nn
from transformers import GenerationConfig

from medvcd_sdk.engine.call import Call, Setup, read_prompt
from medvcd_sdk.engine.compiler import Compiler
from medvcd_sdk.engine.decoding import Observer
from medvcd_sdk.engine.dual import Scores, decide, similarities
from medvcd_sdk.engine.encodings import EncodingCache
from medvcd_sdk.engine.request import check_model
from medvcd_sdk.engine.twin import Twin
from medvcd_sdk.errors import OptionError, UnsupportedError
from medvcd_sdk.plugin.adapter import Adapter
from medvcd_sdk.plugin.dual import NO_DECODER, NO_TEXT, DualAdapter
from medvcd_sdk.plugin.method import Method, Need, Step
from medvcd_sdk.plugin.registry import MethodSpec, find_adapter, make_method

AdapterSpec = str | type[Adapter] | Adapter | None
Located = TypeVar("Located", bound=Adapter)
_POSITIONAL = ("inputs", "generation_config", "logits_processor", "stopping_criteria")
# Recording a CUDA graph fails if another thread synchronises the device meanwhile.
_CUDA_GRAPHS = threading.RLock()


def _core(model: Any) -> Any:
    """The model inside `torch.compile`'s wrapper and PEFT's."""
    model = model._modules.get("_orig_mod", model)
    return model.get_base_model() if hasattr(type(model), "get_base_model") else model


def _adapt(adapter: Located, encodings: EncodingCache | None, twin: Twin) -> Located:
    located = copy(adapter)
    for name in list(vars(located)):
        if isinstance(getattr(type(located), name, None), cached_property):
            del vars(located)[name]
    located.model = _core(twin.model)
    if encodings is not None:
        encodings.install(located.model)
    return located


class Wrapped(nn.Module):
    """A model whose `generate` applies a method. Every other attribute is the model's own."""

    def __init__(
        self,
        model: nn.Module,
        method: Method,
        adapter: Adapter,
        compiler: Compiler | None = None,
        encodings: EncodingCache | None = None,
    ) -> None:
        super().__init__()
        check_model(adapter, method)
        if compiler:
            compiler.check(adapter, method)
        self.unwrapped: Any = model
        self.method, self.adapter = method, adapter
        self.compiler, self.encodings = compiler, encodings
        self.training = model.training

    def __getattr__(self, name: str) -> Any:
        if "unwrapped" not in vars(self).get("_modules", {}):
            raise AttributeError(name)
        model = self._modules["unwrapped"]
        return model if name == "unwrapped" else getattr(model, name)

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "generation_config":
            setattr(self.unwrapped, name, value)
        else:
            super().__setattr__(name, value)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        """The bare model's forward pass: a decoding method acts in `generate` alone."""
        return self.unwrapped(*args, **kwargs)

    def state_dict(self, *args: Any, **kwargs: Any) -> Any:
        return self.unwrapped.state_dict(*args, **kwargs)

    def load_state_dict(self, *args: Any, **kwargs: Any) -> Any:
        return self.unwrapped.load_state_dict(*args, **kwargs)

    def with_method(self, method: MethodSpec, **options: Any) -> Self:
        """The same model, compiled code and caches under another method."""
        chosen = make_method(method, **options)
        return type(self)(self.unwrapped, chosen, self.adapter, self.compiler, self.encodings)

    def _setup(self) -> Setup:
        if self.compiler:
            self.compiler.check(self.adapter, self.method)  # Hooks may have been added since.
        encodings = self.encodings
        if encodings is None and (self.method.needs or self.compiler):
            # For this call alone. It encodes quicker, and a branch may read the same pixels again.
            encodings = EncodingCache(sys.maxsize)
        adapt = partial(_adapt, self.adapter, encodings)
        return Setup(self.unwrapped, adapt, self.method, self.compiler)

    def generate(self, *args: Any, on_step: Observer | None = None, **kwargs: Any) -> Any:
        """transformers' `generate` under the method.

        `on_step` is called with each Step and the method's logits for it, before any cutoff.
        """
        if len(args) > len(_POSITIONAL):
            raise OptionError(f"Pass the arguments after `{_POSITIONAL[-1]}` by name.")
        kwargs = dict(zip(_POSITIONAL, args, strict=False)) | kwargs
        for alias, name in (
            ("inputs", self.adapter.model.main_input_name),
            ("past_key_values", "cache"),
        ):
            if (value := kwargs.pop(alias, None)) is not None:
                kwargs[name] = value
        for name, value in self.method.generation_defaults.items():
            if getattr(kwargs.get("generation_config"), name, None) is None:
                kwargs.setdefault(name, value)
        setup = replace(self._setup(), observe=on_step)
        alone = _CUDA_GRAPHS if self.compiler and self.device.type == "cuda" else nullcontext()
        with alone, Call(setup) as call:
            return call.generate(kwargs)

    def prefill(self, **inputs: Any) -> Any:
        """A `cache` for prompts that start with all but the last of these tokens."""
        return read_prompt(self._setup(), inputs)

    def describe(self, **inputs: Any) -> str:
        """The adapter, what is hooked and which parts apply; given inputs, the visual tokens."""
        adapter, hooked = self.adapter, self._hooked(inputs)
        return (
            f"{adapter.name} adapter on {type(adapter.model).__name__}: {', '.join(hooked)}\n"
            f"{self.method.name}: {', '.join(self.method.parts()) or 'off'}"
            f"{' (compiled)' if self.compiler else ''}\n{self.method!r}"
        )

    def _hooked(self, inputs: dict[str, Any]) -> list[str]:
        adapter = self.adapter
        cross = sum(site.cross for site in adapter.sites)
        hooked = [f"{len(adapter.sites) - cross} attention layers"]
        hooked += [f"{cross} cross-attention layers, which hold the image"] * bool(cross)
        hooked += [f"{len(adapter.mixers)} recurrent layers, left alone"] * bool(adapter.mixers)
        if inputs and not cross:
            counts = adapter.visual_tokens(inputs).sum(1).tolist()
            hooked.append(f"{', '.join(map(str, counts))} visual tokens")
        return hooked


class WrappedDual(Wrapped):
    """A dual encoder whose `score` applies a method."""

    adapter: DualAdapter

    def __init__(self, model: nn.Module, method: Method, adapter: Adapter, *rest: Any) -> None:
        super().__init__(model, method, adapter, *rest)
        if Need.EARLY_LOGITS in method.needs:
            raise UnsupportedError(f"{method.name} needs {Need.EARLY_LOGITS.value}: {NO_DECODER}.")
        method.check(len(adapter.layers), GenerationConfig(num_beams=1, do_sample=False))

    def score(
        self, pixel_values: Tensor, input_ids: Tensor, attention_mask: Tensor | None = None
    ) -> Scores:
        """Every preprocessed image against every tokenised candidate, under the method."""
        return self.decide(self.similarities(pixel_values, input_ids, attention_mask))

    def similarities(
        self, pixel_values: Tensor, input_ids: Tensor, attention_mask: Tensor | None = None
    ) -> Step:
        """The first half of `score`: the class token's logits, and the contrast row's."""
        twin = Twin(self.unwrapped)
        try:
            adapter = _adapt(self.adapter, None, twin)
            return similarities(adapter, self.method, pixel_values, input_ids, attention_mask)
        finally:
            twin.release()

    def decide(self, step: Step) -> Scores:
        """The second half: the method's logits, and the best candidate that passes its cutoff."""
        return decide(self.method, step, next(self.parameters()).dtype)

    def generate(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise UnsupportedError(NO_TEXT)

    prefill = generate

    def _hooked(self, inputs: dict[str, Any]) -> list[str]:
        layers = (
            f"the class token in {len(self.adapter.sites)} attention layers of the vision tower"
        )
        return ["a dual encoder", self.adapter.tower_fault() or layers]


def wrap(
    model: nn.Module,
    method: MethodSpec = "medvcd",
    *,
    adapter: AdapterSpec = None,
    compile: bool = False,
    **options: Any,
) -> Wrapped:
    """Apply a decoding method to `model`, which is neither copied nor changed.

    `method` is a name, a Method or a file from `medvcd tune`; `options` are its settings.
    Wrapping a wrapped model replaces its method. A dual encoder gives a WrappedDual.
    """
    chosen = make_method(method, **options)
    if isinstance(model, Wrapped):
        model, adapter = model.unwrapped, adapter or model.adapter
    if not isinstance(model, nn.Module):
        raise UnsupportedError(
            f"`wrap` takes a torch model, not a {type(model).__name__}. "
            "For a name or a folder, use `medvcd_sdk.load`."
        )
    if not isinstance(adapter, Adapter):
        adapter = find_adapter(_core(model), adapter)(_core(model))
    if isinstance(adapter, DualAdapter):
        if compile:
            raise OptionError("compile=True speeds up decoding steps; a dual encoder has none.")
        return WrappedDual(model, chosen, adapter)
    return Wrapped(model, chosen, adapter, Compiler() if compile else None)
