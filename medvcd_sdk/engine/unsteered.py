"""Reads prompts on model copies that no method steers: a prefix, a branch, side questions."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeVar

import torch
from torch import Tensor

from medvcd_sdk.engine.branch import BranchRows, branch_inputs
from medvcd_sdk.engine.decode import ReadBranch
from medvcd_sdk.engine.forward import Prefilled, on_output
from medvcd_sdk.engine.own_copy import Setup
from medvcd_sdk.engine.plan import Plan, make_plan
from medvcd_sdk.engine.review.side_questions import SideQuestions
from medvcd_sdk.engine.tokens import real_tokens
from medvcd_sdk.errors import UnsupportedError
from medvcd_sdk.hf.caches import length_of
from medvcd_sdk.hf.loop import Kwargs, PreparedCall
from medvcd_sdk.plugin.adapter import Adapter
from medvcd_sdk.plugin.method import Branch, Method, Need, Prompt, Reading
from medvcd_sdk.plugin.review import Examination

Result = TypeVar("Result")

_ONE_ROW_EACH = {"max_new_tokens": 1, "min_new_tokens": None}
_ONE_ROW_EACH |= {"num_beams": 1, "num_return_sequences": 1}


@dataclass(frozen=True)
class _Reader(Method):
    """Reads a prompt and steers nothing."""

    name = "prefill"
    wants: Need

    @property
    def needs(self) -> frozenset[Need]:
        return frozenset({self.wants})


def _read(
    setup: Setup,
    arguments: Callable[[Adapter], Kwargs],
    result: Callable[[PreparedCall, Prefilled], Result],
    wants: Need = Need.LOGITS,
) -> Result:
    """The `result` of reading the prompt that `arguments` makes for a fresh copy's adapter."""
    results = []

    def keep(call: PreparedCall, prompt: Prefilled) -> Tensor:
        results.append(result(call, prompt))
        return call.input_ids

    with setup.own_copy() as own:
        inputs = arguments(own.adapter) | {"return_dict_in_generate": False, "streamer": None}
        plan = make_plan(own.adapter, _Reader(wants), inputs, setup.speed, prompt_only=True)
        own.generate(plan, {}, keep)
    return results[0]


def _changed(plan: Plan, branch: Branch, adapter: Adapter) -> Kwargs:
    return branch_inputs(adapter, branch, {k: v for k, v in plan.inputs.items() if k != "cache"})


def read_prefix(setup: Setup, inputs: Kwargs) -> Any:
    """A cache of all but the last token of a prompt, from which any method can resume."""
    return _read(setup, lambda _: inputs | _ONE_ROW_EACH, lambda _, read: read.cache, Need.HISTORY)


def read_states(setup: Setup, plan: Plan, branch: Branch) -> Reading:
    """What the model makes of the last token of the call's prompt, as `branch` changes it."""
    states: list[Tensor] = []

    def keep(hidden: Tensor) -> Tensor:
        states.append(hidden[:, -1].clone())
        return hidden

    def arguments(adapter: Adapter) -> Kwargs:
        for layer in adapter.layers:
            on_output(layer, keep)
        return _changed(plan, branch, adapter) | _ONE_ROW_EACH

    logits = _read(setup, arguments, lambda _, read: read.step.logits)
    return Reading(logits, torch.stack([state.to(logits.device) for state in states], 1))


def read_branch(setup: Setup, plan: Plan, call: PreparedCall, prompt: Prefilled) -> ReadBranch:
    """Ask the method for its branch of the `prompt` that has been read, and read that too."""
    adapter, needs = prompt.model.adapter, plan.method.needs
    assert plan.visual is not None
    class_attention = (
        adapter.class_attention(plan.inputs) if Need.CLASS_ATTENTION in needs else None
    )
    branch = plan.method.branch(Prompt(plan.visual, prompt.last_attention, class_attention))

    def rows(other: PreparedCall, read: Prefilled) -> ReadBranch:
        first = other.first_step_inputs(read.output), call.first_step_inputs(prompt.output)
        lengths = length_of(prompt.cache), length_of(read.cache)
        joined = BranchRows(*first, lengths, prompt.model.prefix)
        return ReadBranch(joined, read.cache, read.step.logits)

    wants = Need.REWIND if needs & {Need.REWIND, Need.REVIEW} else Need.LOGITS
    return _read(setup, partial(_changed, plan, branch), rows, wants)


@contextmanager
def examining(
    setup: Setup, plan: Plan, prompt: Prefilled, first_inputs: Kwargs
) -> Iterator[Examination]:
    """What a reviewer may ask about the `prompt` that has been read, during the block."""
    if (position := first_inputs.get("position_ids")) is None:
        raise UnsupportedError(
            f"{plan.method.name} cannot take tokens back from a model that counts positions itself."
        )
    assert plan.visual is not None
    copies = len(prompt.step.logits) // len(plan.visual)
    visual, real = (t.repeat_interleave(copies, 0) for t in (plan.visual, real_tokens(plan.inputs)))
    modules = prompt.model.adapter.model.named_modules()
    path = next(path for path, module in modules if module is prompt.model.generator)
    with setup.own_copy() as (_, adapter), plan.speed.tuned(adapter):
        model = adapter.model.get_submodule(path)
        questions = SideQuestions(model, prompt.cache, visual, real, position)
        yield Examination(questions.ask, adapter.visual_tokens)
