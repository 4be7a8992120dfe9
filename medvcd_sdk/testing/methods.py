"""The conformance check for a method."""

from collections.abc import Mapping
from copy import copy
from dataclasses import replace
from numbers import Real
from typing import Any

import torch
from torch import Tensor, nn
from transformers import LlavaConfig, LlavaForConditionalGeneration

from medvcd_sdk.engine.wrapped import Wrapped, wrap
from medvcd_sdk.errors import MedVCDError, OptionError
from medvcd_sdk.hf.copying import WeightSharingCopy
from medvcd_sdk.methods.medvcd import MedVCD
from medvcd_sdk.plugin.attention import Bias
from medvcd_sdk.plugin.method import HOOKS, Attention, Branch, Method, Mix, Need, Prompt, Step
from medvcd_sdk.plugin.registry import MethodSpec, make_method
from medvcd_sdk.testing import probes
from medvcd_sdk.testing.probes import Inputs, expect, run


def check_method(
    method: MethodSpec, model: nn.Module | None = None, inputs: Mapping[str, Any] | None = None
) -> None:
    """Raise PluginError unless `method` behaves, on `model` or else on a tiny random LLaVA."""
    chosen = make_method(method)
    if model is None and inputs is None:
        model, inputs = _tiny_llava()
    if model is None or inputs is None:
        raise OptionError("Pass both `model` and `inputs`, or neither for a tiny random LLaVA.")
    wrapped = wrap(probes.without_dropout(model), chosen)
    _check_definition(chosen)
    prompt = probes.one_prompt(wrapped.adapter, inputs)
    with probes.leaving_no_trace(wrapped.unwrapped):
        _check_greedy(wrapped, prompt)
        probes.check_padded_batch(wrapped, prompt)
        for search in ({"num_beams": 2}, {"do_sample": True, "num_beams": 1}):
            try:
                with torch.random.fork_rng(devices=[]):
                    run(wrapped, prompt, **search)
            except MedVCDError as refusal:
                expect(
                    chosen.search() or Need.REVIEW in chosen.needs, f"{search} failed: {refusal}"
                )


def _check_definition(method: Method) -> None:
    """`wrap` has checked the hooks against `needs`, as far as no setting could explain a gap."""
    expect(
        isinstance(method.cutoff, Real) and 0 <= method.cutoff <= 1,
        f"`cutoff` of {method.name} is not a property that gives a number from 0 to 1",
    )
    contrasts = {Need.BRANCH, Need.CONTRAST_ROW}
    for hook, need in HOOKS.items():
        # Med-VCD's `attend` serves one of its settings only, and a setting may pick the contrast.
        if need in contrasts and all(map(method.defines, ("branch", "contrast_row"))):
            expect(bool(contrasts & method.needs), f"neither contrast of {method.name} ever runs")
        elif method.defines(hook) and getattr(type(method), hook) is not MedVCD.attend:
            fault = f"defines `{hook}`, which never runs because `needs` lacks {need}"
            expect(need in method.needs, f"{method.name} {fault}")


def _watched(method: Method) -> Method:
    """The same method, with a check on what its hooks return."""
    name = method.name

    def attend(attention: Attention) -> Mix:
        mix = method.attend(attention)
        expect(isinstance(mix, tuple), f"`attend` of {name} does not return a Mix")
        return mix

    def branch(prompt: Prompt) -> Branch:
        made = method.branch(prompt)
        expect(isinstance(made, Branch), f"`branch` of {name} does not return a Branch")
        need = Need.PIXELS if made.distort or made.distort_tile else Need.IMAGE_IN_PROMPT
        expect(need in method.needs, f"the branch of {name} takes {need}, which `needs` lacks")
        return made

    def scoring(hook: str) -> Any:
        def checked(step: Step, *rest: Any) -> Tensor:
            own = replace(step, logits=step.logits.clone())
            scored: Tensor = getattr(method, hook)(own, *rest)
            expect(
                isinstance(scored, Tensor) and scored.shape == step.logits.shape,
                f"`{hook}` of {name} does not return a tensor shaped like `step.logits`",
            )
            expect(
                not method.cutoff or own.logits.equal(step.logits),
                f"`{hook}` of {name} writes to `step.logits`, by which its cutoff is judged",
            )
            return scored

        return checked

    def returning(hook: str, kind: type) -> Any:
        def checked(*args: Any) -> Any:
            result = getattr(method, hook)(*args)
            expect(
                isinstance(result, kind), f"`{hook}` of {name} does not return a {kind.__name__}"
            )
            return result

        return checked

    kinds = {"attention_bias": Bias, "attend_prompt": Tensor, "edit_states": Tensor}
    watched = copy(method)
    vars(watched).update({hook: returning(hook, kind) for hook, kind in kinds.items()})
    vars(watched).update({hook: scoring(hook) for hook in ("score", "score_with_past")})
    vars(watched).update(attend=attend, branch=branch)
    return watched


def _check_greedy(wrapped: Wrapped, prompt: Inputs) -> None:
    method, state = wrapped.method, torch.get_rng_state()
    if method.needs:
        method = method.at_depth(len(wrapped.adapter.layers))
    steps: list[Step] = []
    watched = type(wrapped)(wrapped.unwrapped, _watched(method), wrapped.adapter)
    first = run(watched, prompt, output_scores=True, on_step=lambda step, _: steps.append(step))
    if Need.BRANCH in method.needs:
        expect(
            any(
                step.contrast is not None
                and not probes.close(step.contrast, step.logits, torch.float32)
                for step in steps
            ),
            f"the branch of {method.name} gives the same logits as the prompt",
        )
    second = run(type(wrapped)(wrapped.unwrapped, method, wrapped.adapter), prompt)
    expect(torch.equal(state, torch.get_rng_state()), "it draws on the global random generator")
    expect(torch.equal(first.logits, second.logits), "the same call gave two answers")
    search = {**method.generation_defaults, "do_sample": False}
    bare = run(WeightSharingCopy(wrapped.unwrapped).model, prompt, output_scores=True, **search)
    same = all(
        probes.close(ours, theirs, wrapped.dtype)
        for ours, theirs in zip(first.scores, bare.scores, strict=True)
    )
    if method.needs:
        expect(not same, f"{method.name} leaves every score as it was")
    else:
        expect(same, f"{method.name} changes the scores, though its `needs` are empty")
    # A method that only cuts tokens off, searches or reviews need not move the others' odds.
    if (
        method.needs - {Need.LOGITS, Need.PAST}
        and not method.search()
        and Need.REVIEW not in method.needs
    ):
        expect(
            _moves_the_odds(first, bare, wrapped.dtype),
            f"among the tokens that it keeps, {method.name} changes the odds by no more than "
            f"{wrapped.dtype} rounds them. Early logits may need `norms_early_logits`; a mild "
            "method may need a model in float32 to show",
        )


def _moves_the_odds(ours: Any, bare: Any, dtype: torch.dtype) -> bool:
    """Whether two runs differ by more than rounding, a common shift and the tokens that one drops.

    Only steps with the same past count, since rounding alone can tip a tie and part two answers.
    """
    steps = ours.logits.shape[1]
    agreeing = int((ours.sequences == bare.sequences)[0, -steps:].cumprod(0).sum())
    for scored, plain in zip(ours.logits[0, : agreeing + 1], bare.logits[0], strict=False):
        kept = (scored.softmax(-1) > 0) & (plain > probes.BANNED)
        change = (scored - plain).where(kept, torch.nan)
        moved = (change - change.nanmean()).nan_to_num()
        # Both runs round, so allow twice what one does.
        if not probes.close(plain + moved / 2, plain, dtype):
            return True
    return False


def _tiny_llava() -> tuple[nn.Module, dict[str, Any]]:
    shape = {"hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 4}
    config = LlavaConfig(
        text_config=shape | {"num_hidden_layers": 6, "vocab_size": 2048, "initializer_range": 0.25},
        vision_config=shape | {"num_hidden_layers": 2, "image_size": 32, "patch_size": 8},
        image_token_index=3,
    )
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        model, pixels = LlavaForConditionalGeneration(config).eval(), torch.randn(1, 3, 32, 32)
        # As in trained models, states that skip the final norm are large, and favour other tokens.
        nn.init.constant_(model.model.language_model.norm.weight, -1)
        for layer in model.model.language_model.layers:
            layer.self_attn.o_proj.weight.data *= 10
            layer.mlp.down_proj.weight.data *= 10
    return model, {
        "input_ids": torch.tensor([[1, *[3] * 16, *range(10, 18)]]),
        "pixel_values": pixels,
    }
