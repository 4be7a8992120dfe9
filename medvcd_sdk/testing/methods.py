from collections.abc import Mapping
from typing import Any

import torch
from torch import nn
from transformers import LlavaConfig, LlavaForConditionalGeneration

from medvcd_sdk.engine.twin import Twin
from medvcd_sdk.engine.wrapped import wrap
from medvcd_sdk.errors import MedVCDError
from medvcd_sdk.plugin.method import Method, Need, Step
from medvcd_sdk.plugin.registry import MethodSpec, make_method
from medvcd_sdk.testing import probes
from medvcd_sdk.testing.probes import expect, run

_HOOKS = {
    "attend": Need.ATTENTION,
    "contrast_row": Need.CONTRAST_ROW,
    "branch": Need.BRANCH,
    "early_layers": Need.EARLY_LOGITS,
}


def check_method(
    method: MethodSpec, model: nn.Module | None = None, inputs: Mapping[str, Any] | None = None
) -> None:
    """Raise PluginError unless `method` behaves, on `model` or else on a tiny random LLaVA."""
    chosen = make_method(method)
    if model is None or inputs is None:
        model, inputs = _tiny_llava()
    for hook, need in _HOOKS.items():
        defined = getattr(type(chosen), hook) is not getattr(Method, hook)
        expect(
            not defined or need in chosen.needs,
            f"{chosen.name} defines `{hook}`, which never runs because `needs` lacks {need}",
        )
    wrapped, prompt = wrap(model, chosen), probes.one_prompt(inputs)
    with probes.leaving_no_trace(model):
        state = torch.get_rng_state()
        steps: list[Step] = []
        first = run(wrapped, prompt, output_scores=True, on_step=lambda step, _: steps.append(step))
        second = run(wrapped, prompt)
        expect(torch.equal(state, torch.get_rng_state()), "it draws on the global random generator")
        expect(torch.equal(first.logits, second.logits), "the same call gave two answers")
        if Need.BRANCH in chosen.needs:
            expect(
                any(
                    step.contrast is not None
                    and not torch.allclose(step.contrast, step.logits, atol=1e-6)
                    for step in steps
                ),
                f"the branch of {chosen.name} gives the same logits as the prompt",
            )
        bare = run(Twin(model).model, prompt, output_scores=True, **chosen.generation_defaults)
        same = all(
            probes.close(ours, theirs, wrapped.dtype)
            for ours, theirs in zip(first.scores, bare.scores, strict=True)
        )
        expect(
            same != bool(chosen.needs), f"{chosen.name} is {'off' if same else 'on'} unannounced"
        )
        probes.check_padded_batch(wrapped, prompt)
        for search in ({"num_beams": 2}, {"do_sample": True, "num_beams": 1}):
            try:
                with torch.random.fork_rng(devices=[]):
                    run(wrapped, prompt, **search)
            except MedVCDError as refusal:
                expect(chosen.search(), f"{search} failed: {refusal}")


def _tiny_llava() -> tuple[nn.Module, dict[str, Any]]:
    shape = {"hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 4}
    config = LlavaConfig(
        text_config=shape | {"num_hidden_layers": 6, "vocab_size": 64, "initializer_range": 0.25},
        vision_config=shape | {"num_hidden_layers": 2, "image_size": 32, "patch_size": 8},
        image_token_index=3,
    )
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        model, pixels = LlavaForConditionalGeneration(config).eval(), torch.randn(1, 3, 32, 32)
    return model, {
        "input_ids": torch.tensor([[1, *[3] * 16, *range(10, 18)]]),
        "pixel_values": pixels,
    }
