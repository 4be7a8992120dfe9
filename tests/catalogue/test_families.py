"""Tiny random models of the families that people use most, and of each mechanism."""

from functools import cache

import pytest
import torch

from medvcd_sdk import wrap
from medvcd_sdk.engine.tokens import map_tokens, media_of
from medvcd_sdk.errors import InputError, UnsupportedError
from medvcd_sdk.testing import check_adapter
from medvcd_sdk.testing.catalogue import build, tiny_model
from medvcd_sdk.testing.probes import close, run

ROTARY_OFFSETS = ["qwen2_vl", "qwen2_5_vl", "qwen3_vl", "qwen3_5"]
DECODERS = [
    *ROTARY_OFFSETS,
    *["internvl", "llava", "llava_next", "llava_onevision", "gemma3", "paligemma"],
    *["idefics3", "smolvlm", "mistral3", "instructblip", "idefics", "mllama"],
]
ENCODER_DECODERS = ["florence2", "pix2struct", "vision-encoder-decoder"]
# Shared keys, residual streams, an indexer, banned tokens, and positions left to the model.
PECULIAR = ["gemma4", "gemma3n", "qwen4", "chameleon", "ovis2_5"]
# By the tests of the engine, of LoRA and of the sweep.
CHECKED_ELSEWHERE = ["llava", "qwen2_5_vl", "idefics3"]
# Hiding nothing, the contrast row equals its token, and so the method equals the bare model.
NEUTRAL = {"mask_ratio": 0, "plausibility": 0, "beta": 0, "keep_ratio": 1}

shared = cache(tiny_model)


def continued(wrapped, inputs, tokens):
    names, count = wrapped.adapter.per_token_inputs, tokens.shape[1]
    longer = map_tokens(inputs, names, lambda t: torch.cat([t, *[t[:, -1:]] * count], 1))
    longer["input_ids"][:, -count:] = tokens
    return longer


def text_of(wrapped, inputs):
    media = media_of(wrapped.adapter, inputs)
    return {name: value for name, value in inputs.items() if name not in media}


def same(first, second):
    return close(first.logits, second.logits, torch.float32)


@pytest.mark.parametrize(
    "family", [f for f in DECODERS + ENCODER_DECODERS + PECULIAR if f not in CHECKED_ELSEWHERE]
)
def test_conformance(family):
    check_adapter(*shared(family))


def test_the_tiny_models_have_their_families_traits():
    gemma, inputs = shared("gemma3")
    text = gemma.config.text_config
    assert set(text.layer_types) == {"sliding_attention", "full_attention"}
    assert inputs["input_ids"].shape[1] > 2 * text.sliding_window
    assert "2 attention layers, 2 recurrent layers" in wrap(shared("qwen3_5")[0]).describe()
    assert "1 cross-attention layers" in wrap(shared("mllama")[0]).describe()


def test_gemma3_slides_past_its_window_while_decoding():
    model = build("gemma3")
    inputs = shared("gemma3")[1]
    length, steps = inputs["input_ids"].shape[1], 12
    model.config.text_config.sliding_window = length + steps // 2
    found = run(wrap(model, **NEUTRAL), inputs, max_new_tokens=steps)
    assert same(found, run(model, inputs, max_new_tokens=steps))
    assert found.cache.layers[0].keys.shape[2] == length + steps // 2 - 1


def test_a_prompt_that_sees_ahead_without_a_mask():
    model, inputs = shared("paligemma")
    inputs = {name: value for name, value in inputs.items() if name != "token_type_ids"}
    assert same(run(wrap(model, **NEUTRAL), inputs), run(model, inputs))


@pytest.mark.parametrize("family", DECODERS)
def test_a_second_turn_equals_a_fresh_run(family):
    model, inputs = shared(family)
    wrapped = wrap(model)
    first = run(wrapped, inputs, suppress_tokens=list(range(64)))
    reply = torch.cat([first.sequences[:, -4:], torch.tensor([[80, 81, 82]])], 1)
    longer = continued(wrapped, inputs, reply)
    assert same(run(wrapped, text_of(wrapped, longer), cache=first.cache), run(wrapped, longer))


def test_a_turn_that_must_reread_images_it_no_longer_has_is_refused():
    model, inputs = shared("llava")
    wrapped, words = wrap(model), {"suppress_tokens": list(range(64))}
    first = run(wrapped, inputs, **words)
    both = torch.cat([first.sequences, inputs["input_ids"]], 1)
    turn = {"input_ids": both, "pixel_values": inputs["pixel_values"]}
    second = run(wrapped, turn, cache=first.cache, **words)
    edited = second.sequences.clone()
    edited[0, 0] += 1
    with pytest.raises(InputError, match="all its images"):
        run(wrapped, {"input_ids": edited}, cache=second.cache)


@pytest.mark.parametrize("beams", [1, 2])
@pytest.mark.parametrize("family", [*ROTARY_OFFSETS, "glm4v"])
def test_a_prefilled_cache_keeps_its_rotary_offset(family, beams):
    model, inputs = shared(family)
    wrapped = wrap(model)
    longer = continued(wrapped, inputs, torch.tensor([[80, 81, 82]]))
    fresh = run(wrapped, longer, num_beams=beams)
    prefix = wrapped.prefill(**inputs)
    assert model.model.rope_deltas is None
    encodings = []
    hook = model.model.visual.register_forward_hook(lambda *_: encodings.append(1))
    resumed = run(wrapped, text_of(wrapped, longer), cache=prefix, num_beams=beams)
    hook.remove()
    assert same(resumed, fresh)
    # Recurrent layers cannot be rewound, so Qwen3.5 reads its prompt again.
    assert len(encodings) == (family == "qwen3_5")


def test_an_image_may_be_passed_by_position():
    model, inputs = shared("vision-encoder-decoder")
    by_name = wrap(model).generate(**inputs, max_new_tokens=3)
    assert torch.equal(wrap(model).generate(inputs["pixel_values"], max_new_tokens=3), by_name)


@pytest.mark.parametrize(
    ("family", "method", "reason"),
    [
        ("git", "medvcd", "no token id or mask"),
        ("mistral4", "medvcd", "text-only"),
        ("pi0", "medvcd", "does not generate text"),
        ("hy_v4_vl", "medvcd", "depends on `s_aux`"),
        ("minimax_m3_vl", "medvcd", "depends on `block_indices`"),
        ("molmo3", "medvcd", "carries `grounding_state`"),
        ("t5gemma2", "medvcd", "merges cross-attention"),
        ("unlimited_ocr", "medvcd", "ReferenceSlidingWindowLayer"),
        ("gemma3n", "medvcd-paper", "residual streams"),
        ("qwen4", "vcd", "compressed keys"),
    ],
)
def test_wrap_refuses_by_cause(family, method, reason):
    with pytest.raises(UnsupportedError, match=reason):
        wrap(build(family), method)
