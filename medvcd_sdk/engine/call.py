"""One `generate` call: transformers' own loop, with the prefill and each step taken over."""

import warnings
from collections.abc import Callable
from contextlib import ExitStack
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
from medvcd_sdk.engine.compiled import CompiledSteps
from medvcd_sdk.engine.compiler import Compiler
from medvcd_sdk.engine.cutoff import Cutoff
from medvcd_sdk.engine.kernels import plain_linears, use_few_row_products, without_view_tracking
from medvcd_sdk.engine.request import (
    TAPPED,
    check_call,
    check_images,
    check_model,
    naming_options,
    settle_search,
)
from medvcd_sdk.engine.static import appending_in_place
from medvcd_sdk.engine.step import Kwargs, Stepper
from medvcd_sdk.engine.tap import Pass, Tap
from medvcd_sdk.engine.tokens import keep_tokens, media_of, prompt_ids, real_tokens
from medvcd_sdk.engine.twin import Twin
from medvcd_sdk.errors import NoImageWarning, UnsupportedError
from medvcd_sdk.plugin.adapter import Adapter
from medvcd_sdk.plugin.method import Engine, Method, Need, Prompt, Step

Observer = Callable[[Step, Tensor], None]
_GROWTH = 64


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
        self.branch: BranchRows | None = None
        self.compiled: CompiledSteps | None = None
        self.unexpanded: tuple[Tensor, Kwargs] | None = None
        self.cache: Any = None
        self.prefilling = True
        self.step: Step
        """The prompt's."""

    def __enter__(self) -> "Call":
        return self

    def __exit__(self, *_: object) -> None:
        # Hooks form reference cycles, which would hold the cache until a full collection.
        self.twin.release()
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
        if self.prefilling:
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
        generator._reorder_cache = self._reorder

    def _memories(self) -> list[dict[str, Tensor]]:
        return [memory.other for memory in self.tap.layers] if self.tap else []

    def _install(self, generator: Any) -> None:
        adapter, method = self.adapter, self.method
        if method.needs & TAPPED or self.setup.compiler:
            row = method.contrast_row() if Need.CONTRAST_ROW in method.needs else None
            self.tap = Tap(adapter, method, row)
            self.tap.start(self.visual, real_tokens(self.inputs), self.active)
            if self.carry and self.carry.history and self.tap.keeps_history:
                self.tap.layers = self.carry.history
        self.stepper = Stepper(adapter, method, generator, self.tap)
        self.stepper.embeddings = self.carry.embeddings if self.carry else None
        generator.forward = update_wrapper(partial(self._forward), generator.forward)
        self.linears = []
        if not self.untouched:
            head = generator.get_output_embeddings()
            self.linears = plain_linears(torch.nn.ModuleList([adapter.decoder, head]))
            use_few_row_products(self.linears)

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
        self._install(generator)
        self.cutoff.beams = config.num_beams > 1
        if self.given_cache is not None and "cache" not in self.inputs:
            vars(self.given_cache).update(vars(model_kwargs["cache"]))
            model_kwargs["cache"] = self.given_cache
        self.cache = model_kwargs.get("cache")
        if self.cache is None:
            raise UnsupportedError(f"{type(generator).__name__} keeps no standard `cache`.")
        ids, kwargs = self.unexpanded or (input_ids, {})
        output = prefill(ids, config, model_kwargs | kwargs, **options)
        self.prefilling, self.rows, step = False, len(ids), self.step
        self._remember_prompt()
        if self.method.needs and not self.active.all():
            self.cutoff.active = self.active
        if self.unexpanded:
            rows = torch.arange(len(input_ids)) * len(ids) // len(input_ids)

            def spread(tensor: Tensor) -> Tensor:
                if not tensor.ndim or len(tensor) % len(ids):
                    return tensor
                return torch.unflatten(tensor, 0, (len(ids), -1))[rows].flatten(0, 1)

            self._reorder(self.cache, rows)
            output = tree_map_only(Tensor, spread, output)
            step = Step(**tree_map_only(Tensor, spread, vars(step)))
        if self.prompt_only:
            self.step = step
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
        self.output = output
        return self._publish(output, step, self.method.score(step))

    def _remember_prompt(self) -> None:
        tap, embeddings = self.tap, self.stepper.embeddings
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
            self.branch = BranchRows(call.next_inputs, length, self.stepper.prefix)
            caches.append_rows(self.cache, call.cache)
            logits: Tensor = call.step.logits
        if self.tap:
            self.tap.take(torch.arange(self.rows).repeat(2))
            steered = torch.arange(2 * self.rows, device=logits.device) < self.rows
            self.tap.shared.other["active"] = steered & self.tap.shared.other.get("active", True)
        return logits

    def _forward(self, **inputs: Any) -> Any:
        count = self.stepper.tokens(inputs).shape[1]
        length = (self.compiled.length if self.compiled else caches.length_of(self.cache)) + count
        if self.prefilling:
            self.prompt_length = length
            if self.tap:
                self.tap.check_prompt(length)
        index = length - self.prompt_length
        if self.branch:
            inputs = self.branch.join(inputs, index, length)
        if self.setup.compiler and not self.prefilling:
            self.compiled = self.compiled or CompiledSteps(
                self.setup.compiler,
                self.stepper,
                self.cache,
                self.linears,
                self._decode,
                self.output,
            )
            return self._publish(*self.compiled.step(inputs, index))
        device = self.stepper.tokens(inputs).device
        now = Pass(torch.tensor(length - 1, device=device), length, self.method.refreshes(index))
        if self.prefilling:
            mask = inputs.get(f"{self.stepper.prefix}attention_mask")
            shape = self.stepper.tokens(inputs).shape[:2]
            now.real = torch.ones(shape, device=device) if mask is None else mask[:, -count:]
        if self.tap:
            now.length += self.tap.queries - 1
            if now.length > self.tap.capacity:
                self.tap.resize(now.length + _GROWTH)
        with ExitStack() as stack:
            stack.enter_context(caches.forgetting_contrast_row(self.cache, self.tap))
            if not self.untouched:
                stack.enter_context(without_view_tracking())
            if self.prefilling:
                output, self.step = self.stepper.run(inputs, now, torch.tensor(0, device=device))
                return output
            if not self.untouched:
                layers = caches.self_attention_cache(self.cache).layers
                stack.enter_context(appending_in_place(layers, own=index > 1))
            return self._publish(*self._decode(inputs, now, torch.tensor(index, device=device)))

    def _decode(self, inputs: Kwargs, now: Pass, index: Tensor) -> tuple[Any, Step, Tensor]:
        """A whole decoding step. This is what `compile=True` compiles."""
        output, step = self.stepper.run(inputs, now, index)
        if self.branch:
            logits, contrast = step.logits.chunk(2)
            early = None if step.early is None else step.early.chunk(2)[0]
            step = Step(index, logits, contrast, early)
        return output, step, self.method.score(step)

    def _publish(self, output: Any, step: Step, scored: Tensor) -> Any:
        """Give `generate` the output that the bare model would, but for the logits."""
        if (active := self.cutoff.active) is not None:
            scored = scored.where(active.to(scored.device).unsqueeze(1), step.logits)
        self.cutoff.step, self.cutoff.scored = step, scored
        if self.setup.observe and not self.method.search():
            self.setup.observe(step, scored)
        output.logits = scored.unsqueeze(1)
        for name in ("hidden_states", "decoder_hidden_states"):
            if states := output.get(name):
                tokens = slice(-1 if self.stepper.row else None)
                output[name] = tuple(s[: len(scored), tokens] for s in states)
        return output

    def _reorder(self, cache: Any, rows: Tensor) -> Any:
        """Make the cache, and all that the call keeps beside it, hold these rows."""
        before, self.rows = self.rows, len(rows)
        if rows.tolist() == list(range(before)):
            return cache
        if (active := self.cutoff.active) is not None:
            self.cutoff.active = active[rows.to(active.device)]
        if self.branch:
            rows = torch.cat([rows, rows + before])
        if self.compiled:
            self.compiled.reorder(rows)
            return cache
        cache.reorder_cache(rows)
        if self.tap:
            self.tap.take(rows)
        return cache

    def _hand_back(self, output: Any, arguments: Kwargs) -> None:
        if self.compiled:
            self.compiled.write_back()
        if self.branch:
            self.cache.reorder_cache(torch.arange(self.rows))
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
