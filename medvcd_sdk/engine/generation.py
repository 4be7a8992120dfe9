"""One `generate` call: plan it, read its prompts, and let transformers' search drive the steps."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, closing, contextmanager
from copy import copy
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any, TypeVar

import torch
from torch import Tensor
from transformers import PrefixConstrainedLogitsProcessor, StoppingCriteriaList

from medvcd_sdk.engine import resume
from medvcd_sdk.engine.branch import BranchRows, branch_inputs
from medvcd_sdk.engine.cutoff import around_cutoff, cut_off
from medvcd_sdk.engine.decode import Decoder, ReadBranch, Steps
from medvcd_sdk.engine.drafting import Drafts
from medvcd_sdk.engine.forward import on_output
from medvcd_sdk.engine.plan import Plan, Speed, make_plan
from medvcd_sdk.engine.prefill import Prefilled, prefill
from medvcd_sdk.engine.side_questions import SideQuestions
from medvcd_sdk.engine.tokens import real_tokens
from medvcd_sdk.errors import UnsupportedError
from medvcd_sdk.hf import caches
from medvcd_sdk.hf.copying import WeightSharingCopy, core_of
from medvcd_sdk.hf.encodings import EncodingCache
from medvcd_sdk.hf.loop import Kwargs, PreparedCall, generate_through
from medvcd_sdk.plugin.adapter import Adapter
from medvcd_sdk.plugin.method import Branch, Engine, Method, Need, Prompt, Reading, Step
from medvcd_sdk.plugin.review import Examination, Reviewer

Observer = Callable[[Step, Tensor], None]
Located = TypeVar("Located", bound=Adapter)
Result = TypeVar("Result")

_ONE_ROW_EACH = {
    "max_new_tokens": 1,
    "min_new_tokens": None,
    "num_beams": 1,
    "num_return_sequences": 1,
}


@dataclass(frozen=True)
class Setup:
    """What every call of one wrapper needs beside its arguments."""

    model: Any
    adapter: Adapter
    encodings: EncodingCache | None
    speed: Speed | None
    """None skips every optimisation, so that plain logits equal the unwrapped model's."""


def adapter_for(copied: WeightSharingCopy, adapter: Located) -> Located:
    """`adapter`, pointed at a copy of its model."""
    located = copy(adapter)
    for name in list(vars(located)):
        if isinstance(getattr(type(located), name, None), cached_property):
            del vars(located)[name]
    located.model = core_of(copied.model)
    return located


@contextmanager
def _copy_of(setup: Setup) -> Iterator[tuple[WeightSharingCopy, Adapter]]:
    with WeightSharingCopy(setup.model) as copied:
        adapter = adapter_for(copied, setup.adapter)
        if setup.encodings is not None:
            setup.encodings.install(adapter.model)
        yield copied, adapter


def _run(
    setup: Setup,
    plan: Plan,
    copied: WeightSharingCopy,
    adapter: Adapter,
    then: Callable[[PreparedCall, Prefilled], Any],
) -> Any:
    """`generate`'s result, where `then` stands in for all that follows the prompt."""
    entered = []

    def run(call: PreparedCall) -> Any:
        entered.append(True)
        studied: Mapping[str, Tensor] = {}
        if Need.HIDDEN_STATES in plan.method.needs:
            studied = plan.method.study_prompt(partial(_study, setup, plan))
        return then(call, prefill(plan, adapter, copied, call, studied))

    if plan.resumed:
        resume.rewind(adapter, plan.given_cache, plan.resumed)
    with plan.speed.tuned(adapter):
        output = generate_through(copied.model, plan.arguments(), run, read_once=not plan.bit_exact)
    if not entered:
        raise UnsupportedError(
            f"{type(adapter.model).__name__} decodes in a loop of its own, where "
            f"{plan.method.name} cannot apply."
        )
    return output


@dataclass(frozen=True)
class _Reader(Method):
    """Reads a prompt and steers nothing."""

    name = "prefill"
    wants: Need

    @property
    def needs(self) -> frozenset[Need]:
        return frozenset({self.wants})


def _read_alone(
    setup: Setup,
    arguments: Callable[[Adapter], Kwargs],
    result: Callable[[PreparedCall, Prefilled], Result],
    wants: Need = Need.LOGITS,
) -> Result:
    """Read a prompt with a copy of the model that no method steers."""
    results = []

    def keep(call: PreparedCall, prompt: Prefilled) -> Tensor:
        results.append(result(call, prompt))
        return call.input_ids

    with _copy_of(setup) as (copied, adapter):
        inputs = arguments(adapter) | {"return_dict_in_generate": False, "streamer": None}
        plan = make_plan(adapter, _Reader(wants), inputs, setup.speed, prompt_only=True)
        _run(setup, plan, copied, adapter, keep)
    return results[0]


def read_prompt(setup: Setup, inputs: Kwargs) -> Any:
    """A cache of all but the last token of a prompt, from which any method can resume."""
    return _read_alone(setup, lambda _: inputs | _ONE_ROW_EACH, lambda _, p: p.cache, Need.HISTORY)


def _changed(plan: Plan, branch: Branch, adapter: Adapter) -> Kwargs:
    return branch_inputs(adapter, branch, {k: v for k, v in plan.inputs.items() if k != "cache"})


def _study(setup: Setup, plan: Plan, branch: Branch) -> Reading:
    states: list[Tensor] = []

    def arguments(adapter: Adapter) -> Kwargs:
        for layer in adapter.layers:
            on_output(layer, lambda hidden: states.append(hidden[:, -1].clone()) or hidden)  # type: ignore[func-returns-value]
        return _changed(plan, branch, adapter) | _ONE_ROW_EACH

    logits = _read_alone(setup, arguments, lambda _, prompt: prompt.step.logits)
    return Reading(logits, torch.stack([state.to(logits.device) for state in states], 1))


def _read_branch(setup: Setup, plan: Plan, call: PreparedCall, prompt: Prefilled) -> ReadBranch:
    adapter, wants_class = prompt.model.adapter, Need.CLASS_ATTENTION in plan.method.needs
    assert plan.visual is not None
    class_attention = adapter.class_attention(plan.inputs) if wants_class else None
    branch = plan.method.branch(Prompt(plan.visual, prompt.last_attention, class_attention))

    def rows(other: PreparedCall, read: Prefilled) -> ReadBranch:
        first = other.first_step_inputs(read.output), call.first_step_inputs(prompt.output)
        lengths = caches.length_of(prompt.cache), caches.length_of(read.cache)
        return ReadBranch(
            BranchRows(*first, lengths, prompt.model.prefix), read.cache, read.step.logits
        )

    rewinds = plan.method.needs & {Need.REWIND, Need.REVIEW}
    return _read_alone(
        setup, partial(_changed, plan, branch), rows, Need.REWIND if rewinds else Need.LOGITS
    )


def _reviewer(
    setup: Setup, plan: Plan, prompt: Prefilled, first_inputs: Kwargs, stack: ExitStack
) -> Reviewer:
    if (position := first_inputs.get("position_ids")) is None:
        raise UnsupportedError(
            f"{plan.method.name} cannot take tokens back from a model that counts positions itself."
        )
    _, unsteered = stack.enter_context(_copy_of(setup))
    stack.enter_context(plan.speed.tuned(unsteered))
    generator = next(
        mine
        for mine, steered in zip(
            unsteered.model.modules(), prompt.model.adapter.model.modules(), strict=True
        )
        if steered is prompt.model.generator
    )
    assert plan.visual is not None
    copies = len(prompt.step.logits) // len(plan.visual)
    visual, real = (t.repeat_interleave(copies, 0) for t in (plan.visual, real_tokens(plan.inputs)))
    questions = SideQuestions(generator, prompt.cache, visual, real, position)
    return plan.method.reviewer(Examination(questions.ask, unsteered.visual_tokens))


def _search(
    setup: Setup,
    plan: Plan,
    on_step: Observer | None,
    on_review: Callable[[Reviewer], None] | None,
    call: PreparedCall,
    prompt: Prefilled,
) -> Any:
    method, own_loop = plan.method, plan.method.search()
    branch = _read_branch(setup, plan, call, prompt) if Need.BRANCH in method.needs else None
    before, after = around_cutoff(call.processors, method.cutoff)
    criteria, last = call.stopping_criteria, list(call.warpers)
    with ExitStack() as stack:
        reviewer = None
        if Need.REVIEW in method.needs:
            first_inputs = call.first_step_inputs(prompt.output)
            reviewer = _reviewer(setup, plan, prompt, first_inputs, stack)
        decoder = stack.enter_context(closing(Decoder(prompt, branch, plan.speed.steps or Steps)))
        source: Decoder | Drafts = decoder
        if reviewer:
            if on_review:
                on_review(reviewer)
            # A caller's processors may keep count of their calls, so only the search runs them.
            own = plan.inputs.get("logits_processor") or []
            drafting = [
                [
                    p
                    for p in each
                    if p not in own and not isinstance(p, PrefixConstrainedLogitsProcessor)
                ]
                for each in (before, after)
            ]
            source = drafts = Drafts(decoder, reviewer, call, first_inputs, *drafting)
            before, last = [*before, drafts.ban], [*last, drafts.sample]
            criteria = _Observed(criteria, drafts.stop)
        elif prompt.step.logits.device.type != "cpu":
            criteria = StoppingCriteriaList([*criteria, decoder.overflowed])

        def publish() -> Any:
            # A method's own loop tells the observer which rows count.
            if on_step and not own_loop:
                on_step(*source.latest)
            return decoder.output(source.latest.logits)

        def forward(**inputs: Any) -> Any:
            source.step(inputs)
            return publish()

        def cutoff(input_ids: Tensor, scores: Tensor) -> Tensor:
            beams = call.config.num_beams > 1
            return cut_off(scores, source.latest, method.cutoff, decoder.active, beams=beams)

        if own_loop:
            attention = prompt.model.attention
            engine = Engine(
                lambda: [memory.other for memory in attention.layers] if attention else [],
                on_step or (lambda step, scored: None),
            )
            own_loop = partial(own_loop, engine)
        processors = [*before, cutoff, *after, *last]
        output = call.search(publish(), forward, decoder.reorder, processors, criteria, own_loop)
        decoder.check()
    if reviewer:
        # Tokens that were taken back lie among the others, so only the prompt is of use.
        decoder.cache.crop(decoder.prompt_length - caches.length_of(decoder.cache))
    return output


class _Observed(StoppingCriteriaList):
    """Stopping criteria whose joint result passes through `observe`."""

    def __init__(self, criteria: Any, observe: Callable[[Tensor], Tensor]) -> None:
        super().__init__(criteria)
        self.observe = observe

    def __call__(self, *args: Any, **kwargs: Any) -> Tensor:
        return self.observe(super().__call__(*args, **kwargs))


def generate(
    setup: Setup,
    method: Method,
    arguments: Kwargs,
    on_step: Observer | None = None,
    on_review: Callable[[Reviewer], None] | None = None,
) -> Any:
    """transformers' `generate` under `method`."""
    with _copy_of(setup) as (copied, adapter):
        plan = make_plan(adapter, method, arguments, setup.speed)
        output = _run(
            setup, plan, copied, adapter, partial(_search, setup, plan, on_step, on_review)
        )
    if plan.repadded:
        sequences, prompt = getattr(output, "sequences", output), arguments["input_ids"]
        sequences[:, : prompt.shape[1]] = prompt.repeat_interleave(len(sequences) // len(prompt), 0)
    return output
