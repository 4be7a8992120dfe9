"""Branches on every named family, against a second `generate` of the bare model."""

import pytest
import torch
from methods.families import BASELINES, FAMILIES, PAGE, TABLE, family, refusal

from medvcd_sdk import wrap
from medvcd_sdk.engine.tokens import map_tokens, media_of
from medvcd_sdk.errors import UnsupportedError
from medvcd_sdk.hf.copying import WeightSharingCopy
from medvcd_sdk.ops.noise import add_noise
from medvcd_sdk.plugin.method import Need
from medvcd_sdk.testing.probes import run, with_other_image

STEPS = 3


def contrast_and_answer(wrapped, prompt):
    """The branch's logits along the best of two beams, and that beam's tokens."""
    steps = []
    output = run(
        wrapped,
        prompt,
        num_beams=2,
        max_new_tokens=STEPS,
        on_step=lambda step, _: steps.append(step.contrast),
    )
    rows = output.beam_indices[0]
    return torch.stack(steps)[range(STEPS), rows], output.sequences[0, -STEPS:].tolist()


def second_pass(model, prompt, answer):
    tokens = iter(answer)

    def force(_, scores):
        return torch.full_like(scores, -torch.inf).index_fill(1, torch.tensor(next(tokens)), 0)

    return run(
        WeightSharingCopy(model).model, prompt, max_new_tokens=STEPS, logits_processor=[force]
    ).logits[0]


@pytest.mark.parametrize("name", FAMILIES)
def test_a_noised_branch_equals_a_second_pass(name):
    model, prompt = family(name)
    if name == "Idefics":
        # Its features have a row for each image, not for each prompt.
        prompt = prompt | {
            "pixel_values": torch.cat([prompt["pixel_values"], -prompt["pixel_values"]], 1),
            "image_attention_mask": prompt["image_attention_mask"].repeat(1, 1, 2),
        }
    wrapped = wrap(model, "vcd")
    found, answer = contrast_and_answer(wrapped, prompt)
    noised = prompt | {"pixel_values": prompt["pixel_values"].clone()}
    for view in wrapped.adapter.pixels(noised):
        view.copy_(add_noise(view, 500, seed=0))
    assert (noised["pixel_values"] != prompt["pixel_values"])[prompt["pixel_values"] != 0].all()
    torch.testing.assert_close(found, second_pass(model, noised, answer), atol=3e-4, rtol=0)


# EXAONE is given no positions, and counts them from its cache.
@pytest.mark.parametrize("name", [*FAMILIES, "exaone4_5"])
def test_a_branch_without_the_image_equals_a_second_pass(name):
    model, prompt = family(name)
    adapter = wrap(model, "plain").adapter
    if adapter.lacks(Need.IMAGE_IN_PROMPT):
        assert "cross-attention" in adapter.lacks(Need.IMAGE_IN_PROMPT)
        return
    found, answer = contrast_and_answer(wrap(model, "m3id"), prompt)
    words = ~adapter.visual_tokens(prompt)[0]
    text = {name: value for name, value in prompt.items() if name not in media_of(adapter, prompt)}
    text = map_tokens(text, adapter.per_token_inputs, lambda value: value[:, words])
    # InstructBLIP itself cannot run without an image.
    model = model.language_model if name == "InstructBLIP" else model
    torch.testing.assert_close(found, second_pass(model, text, answer), atol=3e-4, rtol=0)


@pytest.mark.parametrize("name", ["Qwen3-VL", "granite4_vision", "chameleon", "kosmos-2"])
def test_a_blank_branch_learns_nothing_of_the_image_by_another_route(name):
    model, prompt = family(name)
    # No token is that far above the mean, so every one is blanked.
    wrapped, steps = wrap(model, "avisc", deviations=100), []
    for inputs in (prompt, with_other_image(wrapped.adapter, prompt)):
        run(wrapped, inputs, max_new_tokens=1, on_step=lambda step, _: steps.append(step))
    assert not torch.equal(steps[0].logits, steps[1].logits)
    assert torch.equal(steps[0].contrast, steps[1].contrast)


def test_a_shorter_branch_is_refused_where_it_would_get_wrong_positions():
    model, prompt = family("kosmos-2")
    with pytest.raises(UnsupportedError, match="counts positions itself"):
        run(wrap(model, "m3id"), prompt)


@pytest.mark.parametrize("name", FAMILIES)
def test_each_baseline_runs_or_is_refused_as_the_docs_say(name):
    model, prompt = family(name)
    lines = TABLE.search(PAGE.read_text("utf-8"))[0].splitlines()
    (row,) = [line.strip("| ").split(" | ") for line in lines if line.startswith(f"| {name} |")]
    for method, cell in zip(BASELINES, row[1:], strict=True):
        if reason := refusal(method, model):
            assert f"{cell[4:-1]}. {reason}".lower() in map(str.lower, lines)
        else:
            assert cell == "yes"
            output = run(wrap(model, method), prompt, max_new_tokens=2)
            assert output.logits.amax(-1).isfinite().all()
