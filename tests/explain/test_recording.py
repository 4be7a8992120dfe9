from dataclasses import dataclass, field

import flamingo_layout
import numpy as np
import pytest
import tiny
import torch

from medvcd_sdk import VLM, Question, load, wrap
from medvcd_sdk.asking.trace import Trace
from medvcd_sdk.errors import InputError, OptionError
from medvcd_sdk.explain import explain
from medvcd_sdk.methods.medvcd import MedVCDPaper
from medvcd_sdk.plugin.loader import Prompter
from medvcd_sdk.plugin.registry import registry

EIGHT = {"max_new_tokens": 8, "min_new_tokens": 8}


class FixedPrompter(Prompter):
    tokenizer = tiny.byte_tokenizer("<pad>", "<end>")

    def encode(self, conversations):
        pixels = np.array(conversations[0][0].images[0].resize((32, 32))) / 127.5 - 1
        return tiny.prompt() | {"pixel_values": torch.tensor(pixels).permute(2, 0, 1)[None]}


def with_one_prompt(model):
    vlm = VLM(wrap(model), FixedPrompter())
    vlm.verify = lambda *_, **__: []  # Its prompter can put no other question.
    return vlm


@pytest.mark.parametrize(
    ("method", "search"),
    [
        ("medvcd", {"do_sample": True, "seed": 1}),
        ("vcd", {"num_beams": 2}),
        ("medvcd", {"system": "Be brief."}),
    ],
)
def test_the_answers_are_those_of_ask(vlm, method, search):
    asked, search = (tiny.picture(), "Why?"), {"seed": 0, **search}
    found = explain(vlm, *asked, method=method, max_new_tokens=6, **search)
    for evidence, name in ((found.plain, "plain"), (found.steered, method)):
        expected = vlm.ask(*asked, method=name, max_new_tokens=6, **search)
        assert evidence.answer.token_ids == expected.token_ids
        assert evidence.answer.probabilities == expected.probabilities
        assert evidence.attention[:, evidence.visual].shape == (len(expected.tokens), 16)
        assert (evidence.kept is not None) == name.startswith("medvcd")


@pytest.mark.parametrize("name", sorted(registry().methods))
def test_under_every_method_the_replay_is_steered_as_the_answer_was(vlm, name, monkeypatch):
    if name == "damro":  # It needs a tower with a class token.
        vlm = with_one_prompt(tiny.llava())
    first, on_step = [], Trace._on_step

    def keep_first(trace, step, scored):
        if not step.index:
            first.append((trace.method.name, step.logits[0].clone()))
        on_step(trace, step, scored)

    monkeypatch.setattr(Trace, "_on_step", keep_first)
    found = explain(vlm, tiny.picture(), "Why?", method=name, max_new_tokens=2, min_new_tokens=2)
    (asked, logits), (replayed, again) = first[:2]
    assert (asked, replayed) == (name, "explain")
    torch.testing.assert_close(again, logits, atol=1e-4, rtol=0)
    assert found.steered.answer.method == name
    assert found.steered.attention[:, found.steered.visual].shape == (2, 16)
    assert (found.plain.answer.image_dependence is not None) == name.startswith("medvcd")


def test_examples_are_in_the_replayed_prompt_too(vlm):
    settings = {"examples": [(tiny.picture(1), "Who?", "Me.")], "max_new_tokens": 2}
    found = explain(vlm, tiny.picture(), "Why?", **settings)
    expected = vlm.ask(tiny.picture(), "Why?", **settings)
    assert found.steered.answer.token_ids == expected.token_ids
    assert found.steered.attention.shape == (2, expected.prompt_tokens)
    assert "examples" in found.no_map


def test_image_dependence_is_asks_and_covers_the_plain_answer(vlm, explanation):
    expected = vlm.ask(tiny.picture(), "Why?", **EIGHT).image_dependence
    assert explanation.steered.answer.image_dependence == pytest.approx(expected, abs=1e-4)
    assert len(explanation.plain.answer.image_dependence) == 8


def test_a_shallow_contrast_does_not_pass_for_image_dependence(vlm):
    hides_nothing = MedVCDPaper(mask_ratio=0, beta=0, keep_ratio=1)
    found = explain(vlm, tiny.picture(), "Why?", method=hides_nothing, **EIGHT)
    assert found.steered.answer.image_dependence == pytest.approx([0] * 8, abs=1e-4)


@pytest.mark.parametrize("text", [{}, {"model_type": "mistral", "sliding_window": 14}])
def test_plain_attention_is_the_bare_models(text):
    vlm = with_one_prompt(model := tiny.llava(**text))
    plain = explain(vlm, tiny.picture(), "Why?", **EIGHT).plain
    inputs = vlm.text.encode(vlm.text.conversations([Question(tiny.picture(), "Why?")]))
    ids = torch.cat([inputs["input_ids"], torch.tensor([plain.answer.token_ids[:-1]])], 1)
    model.set_attn_implementation("eager")
    with torch.no_grad():
        layers = model(ids, inputs["pixel_values"].float(), output_attentions=True).attentions
    expected = torch.cat(layers).mean((0, 1))[-8:, : inputs["input_ids"].shape[1]]
    np.testing.assert_allclose(plain.attention, expected, atol=1e-5)


@dataclass(frozen=True, kw_only=True)
class Spy(MedVCDPaper):
    """Keeps what every beam read, during the search itself."""

    layers: list = field(default_factory=list)

    def attend(self, attention):
        mix = super().attend(attention)
        kept = mix.weights[:, :, 0] > 0
        self.layers.append(torch.stack([mix.weights.mean((1, 2)), kept.float().mean(1)], 1))
        return mix


def test_the_evidence_follows_the_winning_beam(vlm):
    spy, by_prefix, asked = Spy(refresh_every=2), {}, (tiny.picture(), "Why?")

    def close_step(input_ids, scores):
        rows = torch.stack(spy.layers).mean(0).expand(len(input_ids), -1, -1)
        spy.layers.clear()
        for beam, (ids, row) in enumerate(zip(input_ids.tolist(), rows, strict=True)):
            by_prefix.setdefault(tuple(ids), (beam, row))
        return scores

    vlm.ask(*asked, method=spy, num_beams=3, logits_processor=[close_step], **EIGHT)
    found = explain(vlm, *asked, method=MedVCDPaper(refresh_every=2), num_beams=3, **EIGHT).steered
    prompt, ids = next(iter(by_prefix)), found.answer.token_ids
    beams, rows = zip(*(by_prefix[*prompt, *ids[:step]] for step in range(8)), strict=True)
    expected = torch.stack([row[:, : len(prompt)] for row in rows], 1)
    assert len(set(beams)) > 1
    np.testing.assert_allclose([found.attention, found.kept], expected, atol=1e-5)
    assert 0.7 < found.kept[0].mean() < 0.85


def test_an_answer_may_run_past_the_checkpoints_end_token(vlm):
    only_ends = {"prefix_allowed_tokens_fn": lambda *_: [1], "max_new_tokens": 3}
    found = explain(vlm, tiny.picture(), "Why?", eos_token_id=7, **only_ends)
    assert (found.plain.attention.sum(1) > 0).tolist() == [True] * 3


def test_an_empty_answer_still_makes_a_page(vlm):
    found = explain(vlm, tiny.picture(), "Why?", prefix_allowed_tokens_fn=lambda *_: [1])
    assert found.html().count("The model wrote nothing") == 2


def test_latents_in_cross_attention_get_figures_but_no_map(tmp_path):
    vlm = load(**flamingo_layout.write_med_flamingo(tmp_path))
    found = explain(vlm, tiny.picture(), "Why?", **EIGHT)
    assert found.steered.visual.all()
    np.testing.assert_allclose(found.plain.attention.sum(1), 1, atol=1e-5)
    assert [view.tokens for view in found.views] == [None]
    page = found.html()
    assert "No map is drawn" in page and "<canvas" not in page and "Figure 4" in page


def test_it_takes_no_threshold(vlm):
    with pytest.raises(OptionError, match="threshold"):
        explain(vlm, tiny.picture(), "Why?", threshold=0.5)


def test_it_needs_an_image(vlm):
    with pytest.raises(InputError, match="at least one image"):
        explain(vlm, None, "Why?")


def test_each_of_several_images_gets_its_own_view_and_tokens(vlm):
    images = [tiny.picture(seed, (32, 32)) for seed in range(2)]
    found = explain(vlm, images, "Why?", max_new_tokens=2)
    assert found.steered.answer.token_ids == vlm.ask(images, "Why?", max_new_tokens=2).token_ids
    assert [view.tokens.flatten().tolist() for view in found.views] == [
        list(range(16)),
        list(range(16, 32)),
    ]
    for view, image in zip(found.views, images, strict=True):
        assert np.corrcoef(np.ravel(view.image), np.ravel(image))[0, 1] > 0.9
    assert "(image 2 of 2)" in found.html()
