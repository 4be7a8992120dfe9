"""One `generate` call: transformers' own loop, with the prefill and each step taken over."""

import warnings
from collections.abc import Callable
from copy import copy
from dataclasses import dataclass, replace
from functools import partial, update_wrapper
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad
from torch.utils._pytree import tree_map_only
from transformers import GenerationMixin, LogitsProcessorList

from medvcd_sdk.engine import caches
from medvcd_sdk.engine.branch import BranchRows, branch_inputs
from medvcd_sdk.engine.carry import Carry, resume
from medvcd_sdk.engine.compiler import Compiler
from medvcd_sdk.engine.cutoff import Cutoff
from medvcd_sdk.engine.decoding import Decoding, Observer
from medvcd_sdk.engine.request import (
    TAPPED,
    check_call,
    check_images,
    check_model,
    naming_image_mismatch,
    naming_options,
    settle_search,
)
from medvcd_sdk.engine.step import Kwargs, Stepper
from medvcd_sdk.engine.tap import Tap
from medvcd_sdk.engine.tokens import keep_tokens, media_of, prompt_ids, real_tokens
from medvcd_sdk.engine.twin import Twin
from medvcd_sdk.errors import NoImageWarning, UnsupportedError
from medvcd_sdk.plugin.adapter import Adapter
from medvcd_sdk.plugin.method import Engine, Method, Need, Prompt, Step


@dataclass(frozen=True)
class Setup:
    """What a call needs beside its arguments."""

    model: Any
    adapt: Callable[[Twin], Adapter]
    method: Method
    compiler: Compiler | None = None
    observe: Observer | None = None


@dataclass(frozen=True)
class _Reader(Method):
    """Reads a prompt and steers nothing."""

    name = "prefill"
    wants: frozenset[Need]

    @property
    def needs(self) -> frozenset[Need]:
        return self.wants


class _PromptRead(Exception):
    """Leaves `generate` after the prefill."""


class Call:
    def __init__(self, setup: Setup, *, prompt_only: bool = False) -> None:
        self.setup, self.method, self.prompt_only = setup, setup.method, prompt_only
        self.twin = Twin(setup.model)
        self.adapter = setup.adapt(self.twin)
        self.cutoff = Cutoff(self.method.cutoff, self.adapter.model.dtype)
        self.tap: Tap | None = None
        self.carry: Carry | None = None
        self.unexpanded: tuple[Tensor, Kwargs] | None = None
        self.cache: Any = None
        self.decoding: Decoding

    def __enter__(self) -> "Call":
        return self

    def __exit__(self, *_: object) -> None:
        # Hooks form reference cycles, which would hold the cache until a full collection.
        self.twin.release()
        if hasattr(self, "decoding"):
            vars(self.decoding).clear()
        vars(self).clear()

    @property
    def untouched(self) -> bool:
        """An uncompiled method that is off keeps the bare model's very rounding."""
        return not self.method.needs and not self.setup.compiler and not self.carry

    def generate(self, arguments: Kwargs) -> Any:
        inputs = self._prepare(arguments)
        if search := self.method.search():
            engine = Engine(self._memories, self.setup.observe or (lambda step, scored: None))
            inputs["custom_generate"] = partial(search, engine)
        for module in self.adapter.model.modules():
            if isinstance(module, GenerationMixin):
                self._take_over(module)
        try:
            output = self.twin.model.generate(**inputs)
        except _PromptRead:
            output = None
        if self.cache is None:
            raise UnsupportedError(
                f"{type(self.adapter.model).__name__} decodes in a loop of its own, where "
                f"{self.method.name} cannot apply."
            )
        self._hand_back(output, arguments)
        return output

    def _prepare(self, arguments: Kwargs) -> Kwargs:
        adapter, method, inputs = self.adapter, self.method, dict(arguments)
        check_model(adapter, method)
        config = settle_search(adapter, inputs)
        check_call(adapter, method, inputs, config)
        if self.setup.compiler and config.output_hidden_states:
            raise UnsupportedError("output_hidden_states needs compile=False.")
        self.given_cache = inputs.get("cache")
        real = real_tokens(inputs)
        decoder_only = not adapter.model.config.is_encoder_decoder
        self.repadded = bool(method.needs and decoder_only and not real[:, -1].all())
        if self.repadded:
            inputs = keep_tokens(adapter, inputs, real)
        used = self.given_cache is not None and caches.length_of(self.given_cache)
        if used and (not self.untouched or hasattr(self.given_cache, "medvcd_carry")):
            self.carry = resume(adapter, method, inputs)
        self.inputs, self.processors = dict(inputs), inputs.get("logits_processor") or []
        if encoded := inputs.get("mm_encoder_outputs"):
            # Beam search expands these in place.
            inputs["mm_encoder_outputs"] = {kind: copy(out) for kind, out in encoded.items()}
        if method.needs or self.setup.compiler:
            self.visual = adapter.visual_tokens(inputs)
            check_images(adapter, inputs, self.visual[:, self.carry.length if self.carry else 0 :])
            self.active = self.visual.any(1) | (not method.needs)
            if not self.active.all() and not self.prompt_only:
                rows = (~self.active).nonzero().flatten().tolist()
                message = f"Rows {rows} hold no image, so they are decoded without {method.name}."
                warnings.warn(message, NoImageWarning, stacklevel=5)
        return inputs

    def _take_over(self, generator: Any) -> None:
        expand, build = generator._expand_inputs_for_generation, generator._get_logits_processor

        def with_cutoff(**given: Any) -> Any:
            # Taken from the call, since some models' own `generate` would drop them.
            processors = LogitsProcessorList([*self.processors, self.cutoff])
            return self.cutoff.arrange(build(**given | {"logits_processor": processors}))

        def remember(expand_size: int, input_ids: Tensor, **kwargs: Any) -> Any:
            if expand_size > 1 and not self.untouched:
                self.unexpanded = input_ids, dict(kwargs)
                del self.unexpanded[1]["is_encoder_decoder"]
                kwargs.pop("mm_encoder_outputs", None)
                if "encoder_outputs" in kwargs:
                    kwargs["encoder_outputs"] = copy(kwargs["encoder_outputs"])
            return expand(expand_size=expand_size, input_ids=input_ids, **kwargs)

        # transformers would withhold the tokenizer and the streamer from a method's own loop.
        extract = generator._extract_generation_mode_kwargs
        generator._extract_generation_mode_kwargs = lambda _, *args: extract(None, *args)
        generator._get_logits_processor = naming_options(with_cutoff)
        for check in ("_validate_model_kwargs", "_validate_generation_mode"):
            setattr(generator, check, naming_options(getattr(generator, check)))
        generator._expand_inputs_for_generation = remember
        generator._prefill = partial(self._prefill, generator, generator._prefill)

    def _memories(self) -> list[dict[str, Tensor]]:
        return [memory.other for memory in self.tap.layers] if self.tap else []

    def _install(self, generator: Any, rows: int) -> Decoding:
        adapter, method, setup = self.adapter, self.method, self.setup
        if method.needs & TAPPED or setup.compiler:
            row = method.contrast_row() if Need.CONTRAST_ROW in method.needs else None
            self.tap = Tap(adapter, method, row)
            self.tap.start(self.visual, real_tokens(self.inputs), self.active)
            if self.carry and self.carry.history and self.tap.keeps_history:
                self.tap.layers = self.carry.history
        stepper = Stepper(adapter, method, generator, self.tap)
        stepper.embeddings = self.carry.embeddings if self.carry else None
        # A method's own loop tells the observer which rows count.
        observe = None if method.search() else setup.observe
        decoding = Decoding(
            method, stepper, self.cutoff, self.cache, rows, setup.compiler, observe, self.untouched
        )
        generator.forward = update_wrapper(partial(decoding.forward), generator.forward)
        generator._reorder_cache = decoding.reorder
        return decoding

    def _prefill(
        self,
        generator: Any,
        prefill: Callable[..., Any],
        input_ids: Tensor,
        config: Any,
        model_kwargs: Kwargs,
        **options: Any,
    ) -> Any:
        """Read each prompt once, however many beams or samples it has."""
        self.cutoff.beams = config.num_beams > 1
        if self.given_cache is not None and "cache" not in self.inputs:
            vars(self.given_cache).update(vars(model_kwargs["cache"]))
            model_kwargs["cache"] = self.given_cache
        self.cache = model_kwargs.get("cache")
        if self.cache is None:
            raise UnsupportedError(f"{type(generator).__name__} keeps no standard `cache`.")
        ids, kwargs = self.unexpanded or (input_ids, {})
        decoding = self.decoding = self._install(generator, len(ids))
        in_prompt = decoding.stepper.row and not self.adapter.image_in_cross_attention
        with naming_image_mismatch(
            new_turn=bool(self.carry and media_of(self.adapter, self.inputs)),
            repeats_image_token=bool(in_prompt and self.visual[:, -1].any()),
        ):
            output = prefill(ids, config, model_kwargs | kwargs, **options)
        decoding.prefilling, step = False, decoding.step
        self._remember_prompt()
        if self.method.needs and not self.active.all():
            self.cutoff.active = self.active
        if self.unexpanded:
            rows = torch.arange(len(input_ids)) * len(ids) // len(input_ids)

            def spread(tensor: Tensor) -> Tensor:
                if not tensor.ndim or len(tensor) % len(ids):
                    return tensor
                return torch.unflatten(tensor, 0, (len(ids), -1))[rows].flatten(0, 1)

            decoding.reorder(self.cache, rows)
            output = tree_map_only(Tensor, spread, output)
            step = Step(**tree_map_only(Tensor, spread, vars(step)))
        if self.prompt_only:
            decoding.step = step
            updated = generator._update_model_kwargs_for_generation(
                output, model_kwargs, is_encoder_decoder=generator.config.is_encoder_decoder
            )
            # Any token stands in for the one yet to be chosen.
            self.next_inputs = generator.prepare_inputs_for_generation(
                pad(input_ids, (0, 1)), next_sequence_length=1, **updated
            )
            raise _PromptRead
        if Need.BRANCH in self.method.needs:
            step = replace(step, contrast=self._start_branch())
        decoding.output = output
        return decoding.publish(output, step, self.method.score(step))

    def _remember_prompt(self) -> None:
        tap, embeddings = self.tap, self.decoding.stepper.embeddings
        media = media_of(self.adapter, self.inputs)
        self.cache.medvcd_carry = Carry(
            ids=prompt_ids(self.inputs)[:, :-1],
            real=real_tokens(self.inputs)[:, :-1],
            # After a turn that added images, no one set of arguments describes them all.
            media=(self.carry.media if not media else {}) if self.carry else media,
            residue=self.twin.residue(self.adapter.model),
            history=tap.prompt_history if tap and tap.keeps_history else None,
            embeddings=None if embeddings is None else embeddings[..., :-1, :],
            causal=tap.causal if tap else "token_type_ids" not in self.inputs,
        )

    def _start_branch(self) -> Tensor:
        needs_class = Need.CLASS_ATTENTION in self.method.needs
        prompt = Prompt(
            self.visual,
            self.tap.prompt_attention if self.tap else [],
            self.adapter.class_attention(self.inputs) if needs_class else None,
        )
        reader = Setup(self.setup.model, self.setup.adapt, _Reader(frozenset({Need.LOGITS})))
        inputs = {k: v for k, v in self.inputs.items() if k not in ("cache", "streamer")}
        with Call(reader, prompt_only=True) as call:
            call.generate(branch_inputs(call.adapter, self.method.branch(prompt), inputs))
            length = caches.length_of(call.cache)
            rows = BranchRows(call.next_inputs, length, self.decoding.stepper.prefix)
            self.decoding.add_branch(rows, call.cache)
            return call.decoding.step.logits

    def _hand_back(self, output: Any, arguments: Kwargs) -> None:
        self.decoding.finish()
        sequences = getattr(output, "sequences", output)
        if self.repadded and sequences is not None:
            prompt = arguments["input_ids"]
            copies = len(sequences) // len(prompt)
            sequences[:, : prompt.shape[1]] = prompt.repeat_interleave(copies, 0)


def read_prompt(setup: Setup, inputs: Kwargs) -> Any:
    """A cache of all but the last token of a prompt, from which any method can resume."""
    reader = Setup(setup.model, setup.adapt, _Reader(frozenset({Need.HISTORY})))
    with Call(reader, prompt_only=True) as call:
        call.generate({**inputs, "max_new_tokens": 1, "num_beams": 1, "num_return_sequences": 1})
        return call.cache
