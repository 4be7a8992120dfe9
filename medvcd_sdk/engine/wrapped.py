"""`wrap`, and what it returns."""

import sys
import threading
from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from typing import Any, NoReturn, Self

from torch import Tensor, nn
from transformers import GenerationConfig

from medvcd_sdk.engine.dual import Similarities, decide, similarities
from medvcd_sdk.engine.generation import Observer, generate
from medvcd_sdk.engine.own_copy import Setup, adapter_for
from medvcd_sdk.engine.refusals import check_model
from medvcd_sdk.engine.unsteered import read_prefix
from medvcd_sdk.engine.visual_states import visual_states
from medvcd_sdk.errors import OptionError, UnsupportedError
from medvcd_sdk.hf.copying import WeightSharingCopy, core_of
from medvcd_sdk.hf.encodings import EncodingCache
from medvcd_sdk.plugin.adapter import Adapter
from medvcd_sdk.plugin.dual import NO_DECODER, NO_TEXT, DualAdapter, Pixels
from medvcd_sdk.plugin.method import Method, Need, Step
from medvcd_sdk.plugin.registry import MethodSpec, find_adapter, make_method
from medvcd_sdk.plugin.review import Reviewer
from medvcd_sdk.speed import Compiler, DraftSources, FastRuntime, PackedWeights, on_a_roomy_stack

AdapterSpec = str | type[Adapter] | Adapter | None
_POSITIONAL = ("inputs", "generation_config", "logits_processor", "stopping_criteria")
# Calls share recorded graphs, and recording fails if another thread waits for the device meanwhile.
_CUDA_GRAPHS = threading.RLock()


class Wrapped(nn.Module):
    """A model whose `generate` applies a method. Every other attribute is the model's own."""

    def __init__(
        self,
        model: nn.Module,
        method: Method,
        adapter: Adapter,
        compiler: Compiler | None = None,
        encodings: EncodingCache | None = None,
        drafts: DraftSources | None = None,
        packed: PackedWeights | None = None,
    ) -> None:
        super().__init__()
        check_model(adapter, method)
        if compiler:
            compiler.check(adapter, method)
        self.unwrapped: Any = model
        self.method, self.adapter = method, adapter
        self.compiler, self.encodings = compiler, encodings
        self.drafts = drafts
        """The earlier text from which tokens are drafted. None drafts nothing."""
        self._packed = packed or PackedWeights()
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
        """The bare model's."""
        return self.unwrapped.state_dict(*args, **kwargs)

    def load_state_dict(self, *args: Any, **kwargs: Any) -> Any:
        """Load into the bare model."""
        return self.unwrapped.load_state_dict(*args, **kwargs)

    def with_method(self, method: MethodSpec, **options: Any) -> Self:
        """The same model, compiled code and caches under another method."""
        chosen = make_method(method, **options)
        shared = self.compiler, self.encodings, self.drafts, self._packed
        return type(self)(self.unwrapped, chosen, self.adapter, *shared)

    def clear_caches(self) -> None:
        """Forget the earlier text from which tokens are drafted."""
        if self.drafts is not None:
            self.drafts.clear()

    def _setup(self) -> Setup:
        if self.compiler:
            self.compiler.check(self.adapter, self.method)  # Hooks may have been added since.
        needs, encodings, speed = self.method.needs, self.encodings, None
        if needs or self.compiler or encodings is not None:
            speed = FastRuntime(self.compiler, self._packed, self.drafts)
        if encodings is None and needs & {Need.BRANCH, Need.HIDDEN_STATES}:
            encodings = EncodingCache(sys.maxsize)  # This call may read the same pixels again.
        return Setup(self.unwrapped, self.adapter, encodings, speed)

    def generate(
        self,
        *args: Any,
        on_step: Observer | None = None,
        on_review: Callable[[Reviewer], None] | None = None,
        **kwargs: Any,
    ) -> Any:
        """transformers' `generate` under the method.

        `on_step` is called with each Step and the method's logits for it, before any cutoff.
        `on_review` is handed the call's Reviewer, if the method has one.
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
        alone = _CUDA_GRAPHS if self.compiler and self.device.type == "cuda" else nullcontext()
        with alone:
            call = partial(generate, self._setup(), self.method, kwargs, on_step, on_review)
            return on_a_roomy_stack(call)

    def prefill(self, **inputs: Any) -> Any:
        """Read one prompt, given as `generate`'s arguments, and return a `cache` for prompts that
        start with all but the last of its tokens."""
        return read_prefix(self._setup(), inputs)

    def visual_states(self, **inputs: Any) -> list[Tensor]:
        """For each prompt, its visual tokens as they enter the decoder: (tokens, width)."""
        return visual_states(self._setup(), inputs)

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
        if Need.EARLY_LOGITS in method.needs:
            raise UnsupportedError(f"{method.name} needs {Need.EARLY_LOGITS.value}: {NO_DECODER}.")
        super().__init__(model, method, adapter, *rest)
        method.check(len(adapter.layers), GenerationConfig(num_beams=1, do_sample=False))

    def score(
        self,
        pixel_values: Pixels,
        input_ids: Tensor,
        attention_mask: Tensor | None = None,
        **layout: Tensor,
    ) -> Similarities:
        """Every preprocessed image against every tokenised candidate, under the method.

        `layout` is what else the processor gives for the images, such as NaFlex's mask and grid.
        """
        pixels = {"pixel_values": pixel_values, **layout} if layout else pixel_values
        return self.decide(self.similarities(pixels, input_ids, attention_mask))

    def similarities(
        self, pixel_values: Pixels, input_ids: Tensor, attention_mask: Tensor | None = None
    ) -> Step:
        """The first half of `score`: the images' own logits, and the contrast row's."""
        with WeightSharingCopy(self.unwrapped) as copied:
            adapter = adapter_for(copied, self.adapter)
            return similarities(adapter, self.method, pixel_values, input_ids, attention_mask)

    def decide(self, step: Step) -> Similarities:
        """The second half: the method's logits, and the best candidate that passes its cutoff."""
        return decide(self.method, step, next(self.parameters()).dtype)

    def generate(self, *args: Any, **kwargs: Any) -> NoReturn:
        """Refused: a dual encoder writes no text."""
        raise UnsupportedError(NO_TEXT)

    prefill = generate

    def _hooked(self, inputs: dict[str, Any]) -> list[str]:
        return ["a dual encoder", self.adapter.describe()]


def wrap(
    model: nn.Module,
    method: MethodSpec = "medvcd",
    *,
    adapter: AdapterSpec = None,
    compile: bool = False,
    draft: bool = True,
    **options: Any,
) -> Wrapped:
    """Apply a decoding method to `model`, which is neither copied nor changed.

    `method` is a name, a Method or a file from `medvcd tune`; `options` are its settings.
    `adapter` is the name, class or instance of one, if not the one that would be found. `compile`
    runs the steps as compiled code on a CPU, and as recorded graphs on a GPU. With `draft`, a
    greedy search checks several tokens in each pass, which it guesses from earlier text.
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
        adapter = find_adapter(core_of(model), adapter)(core_of(model))
    if isinstance(adapter, DualAdapter):
        if compile:
            raise OptionError("compile=True speeds up decoding steps; a dual encoder has none.")
        return WrappedDual(model, chosen, adapter)
    compiler, drafts = Compiler() if compile else None, DraftSources() if draft else None
    return Wrapped(model, chosen, adapter, compiler, drafts=drafts)
