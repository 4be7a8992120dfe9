"""One `generate` call: plan it, read its prompts, and let transformers' search drive the steps."""

from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from typing import Any

from torch import Tensor
from transformers import PrefixConstrainedLogitsProcessor, StoppingCriteriaList

from medvcd_sdk.engine import unsteered
from medvcd_sdk.engine.cutoff import around_cutoff, cut_off
from medvcd_sdk.engine.decode import Decoder, Steps
from medvcd_sdk.engine.forward import Prefilled
from medvcd_sdk.engine.own_copy import Setup
from medvcd_sdk.engine.plan import Plan, make_plan
from medvcd_sdk.engine.review.rewriting import Rewriter
from medvcd_sdk.hf.loop import Kwargs, PreparedCall
from medvcd_sdk.plugin.method import Engine, Method, Need, Step
from medvcd_sdk.plugin.review import Reviewer

Observer = Callable[[Step, Tensor], None]


def generate(
    setup: Setup,
    method: Method,
    arguments: Kwargs,
    on_step: Observer | None = None,
    on_review: Callable[[Reviewer], None] | None = None,
) -> Any:
    """transformers' `generate` under `method`."""
    with setup.own_copy() as own:
        plan, studied = make_plan(own.adapter, method, arguments, setup.speed), {}
        if Need.HIDDEN_STATES in method.needs:
            studied = dict(plan.method.study_prompt(partial(unsteered.read_states, setup, plan)))
        output = own.generate(plan, studied, _Search(setup, plan, on_step, on_review).after_prompt)
    if plan.repadded:
        sequences, prompt = getattr(output, "sequences", output), arguments["input_ids"]
        sequences[:, : prompt.shape[1]] = prompt.repeat_interleave(len(sequences) // len(prompt), 0)
    return output


@dataclass(frozen=True)
class _Search:
    """All that follows the reading of a call's prompt."""

    setup: Setup
    plan: Plan
    on_step: Observer | None
    on_review: Callable[[Reviewer], None] | None

    def after_prompt(self, call: PreparedCall, prompt: Prefilled) -> Any:
        branch, needs = None, self.plan.method.needs
        if Need.BRANCH in needs:
            branch = unsteered.read_branch(self.setup, self.plan, call, prompt)
        start = partial(
            Decoder, prompt, branch, self.plan.speed.steps(self.plan, call, prompt) or Steps
        )
        if Need.REVIEW in needs:
            return self._reviewed(call, prompt, start)
        with closing(start()) as decoder:
            criteria = call.stopping_criteria
            if prompt.step.logits.device.type != "cpu":
                criteria = StoppingCriteriaList([*criteria, decoder.overflowed])
            return self._run(call, decoder, decoder, criteria, [], [])

    def _reviewed(self, call: PreparedCall, prompt: Prefilled, start: Callable[[], Decoder]) -> Any:
        first_inputs, method = call.first_step_inputs(prompt.output), self.plan.method
        # A caller's processors may keep count of their calls, so only the search runs them.
        own = self.plan.inputs.get("logits_processor") or []
        configured = [
            each
            for each in call.processors
            if each not in own and not isinstance(each, PrefixConstrainedLogitsProcessor)
        ]
        with (
            unsteered.examining(self.setup, self.plan, prompt, first_inputs) as examination,
            closing(start()) as decoder,
        ):
            reviewer = method.reviewer(examination)
            if self.on_review:
                self.on_review(reviewer)
            around = around_cutoff(configured, method.cutoff)
            rewriter = Rewriter(decoder, reviewer, call, first_inputs, *around)
            criteria = call.stopping_criteria
            return self._run(call, decoder, rewriter, criteria, [rewriter.ban], [rewriter.sample])

    def _run(
        self,
        call: PreparedCall,
        decoder: Decoder,
        source: Decoder | Rewriter,
        criteria: Any,
        bans: list[Any],
        last: list[Any],
    ) -> Any:
        """The search, on the logits of `source`. `bans` precede the cutoff; `last` follow all."""
        method, attention = self.plan.method, decoder.model.attention
        own_loop = method.search()
        if own_loop:
            engine = Engine(
                lambda: [memory.other for memory in attention.state.layers] if attention else [],
                self.on_step or (lambda step, scored: None),
            )
            own_loop = partial(own_loop, engine)

        def publish() -> Any:
            # A method's own loop tells the observer which rows count.
            if self.on_step and not own_loop:
                self.on_step(*source.latest)
            return decoder.output(source.latest.logits)

        def forward(**inputs: Any) -> Any:
            source.step(inputs)
            return publish()

        def cutoff(input_ids: Tensor, scores: Tensor) -> Tensor:
            beams = call.config.num_beams > 1
            return cut_off(scores, source.latest, method.cutoff, decoder.active, beams=beams)

        before, after = around_cutoff(call.processors, method.cutoff)
        processors = [*before, *bans, cutoff, *after, *call.warpers, *last]
        criteria = _ObservedCriteria(criteria, source.note_picks)
        output = call.search(publish(), forward, decoder.reorder, processors, criteria, own_loop)
        decoder.check()
        return output


class _ObservedCriteria(StoppingCriteriaList):
    """Stopping criteria whose tokens and joint result are shown to `observe`."""

    def __init__(self, criteria: Any, observe: Callable[[Tensor, Tensor], None]) -> None:
        super().__init__(criteria)
        self.observe = observe

    def __call__(self, input_ids: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        finished: Tensor = super().__call__(input_ids, *args, **kwargs)
        self.observe(input_ids, finished)
        return finished
