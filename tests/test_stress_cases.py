"""Ways in which decoding tools are known to break, where no area's own tests cover them."""

import pytest
import tiny
import torch

from medvcd_sdk import load, wrap
from medvcd_sdk.testing.catalogue import tiny_model

STEPS = 6
SHORT = {"max_new_tokens": STEPS}
PRESETS = ["medvcd", "medvcd-paper"]


def run(model, inputs, **settings):
    """The new tokens and their logits."""
    output = model.generate(
        **inputs, **SHORT | settings, return_dict_in_generate=True, output_logits=True
    )
    return output.sequences[:, inputs["input_ids"].shape[1] :], torch.stack(output.logits, 1)


@pytest.mark.parametrize("side", ["left", "right"])
@pytest.mark.parametrize("method", PRESETS)
def test_the_mask_is_trusted_when_padding_is_the_end_token(method, side):
    end, wrapped = 2, wrap(tiny.llava(), method)
    ends = {"eos_token_id": end, "pad_token_id": end, "min_new_tokens": STEPS}
    rows = [tiny.prompt(4), tiny.prompt(9, seed=1)]
    for row in rows:
        row["input_ids"][0, -2] = end  # As after an earlier turn.
    batch = tiny.batch(rows, side)
    batch["input_ids"].masked_fill_(batch["attention_mask"] == 0, end)
    _, together = run(wrapped, batch, **ends)
    alone = torch.cat([run(wrapped, row, **ends)[1] for row in rows])
    torch.testing.assert_close(together, alone, atol=1e-4, rtol=0)


@pytest.mark.parametrize("method", PRESETS)
def test_a_row_that_ends_early_leaves_its_batch_alone(smolvlm_folder, method):
    vlm = load(smolvlm_folder, method)
    asked = [(tiny.picture(), text) for text in ("Why?", "What is that?", "a")]
    settings = SHORT | {"eos_token_id": vlm.ask(*asked[0], **SHORT).token_ids[2]}
    together = vlm.ask_batch(asked, **settings)
    assert {answer.stop_reason for answer in together} == {"end", "length"}
    for question, answer in zip(asked, together, strict=True):
        alone = vlm.ask(*question, **settings)
        assert (answer.token_ids, answer.stop_reason) == (alone.token_ids, alone.stop_reason)
        assert answer.probabilities == pytest.approx(alone.probabilities, abs=1e-4)


def test_an_empty_answer_gives_its_reason_and_no_confidence(smolvlm_folder):
    vlm, asked = load(smolvlm_folder), (tiny.picture(), "Why?")
    first = vlm.ask(*asked, max_new_tokens=1).token_ids[0]
    answer = vlm.ask(*asked, eos_token_id=first)
    assert (answer.text, answer.stop_reason, answer.confidence) == ("", "end", 0)
    assert vlm.ask(*asked, eos_token_id=first, threshold=0.01).abstained


def test_running_out_of_memory_within_a_pass_spoils_no_cached_prefix(smolvlm_folder):
    vlm, asked = load(smolvlm_folder), (tiny.picture(), "Why?")
    before, passes = vlm.ask(*asked, **SHORT), []

    def fail_in_the_third_pass(*_):
        passes.append(1)
        if len(passes) == 3:
            raise torch.OutOfMemoryError

    layer = vlm.model.model.text_model.layers[1]
    with layer.register_forward_hook(fail_in_the_third_pass):
        with pytest.raises(torch.OutOfMemoryError):
            vlm.ask(*asked, **SHORT)
        after = vlm.ask(*asked, **SHORT)
    assert after.token_ids == before.token_ids
    assert after.probabilities == pytest.approx(before.probabilities, abs=1e-5)


@pytest.mark.parametrize("method", ["medvcd", "m3id"])
def test_the_bare_models_rotary_offset_is_neither_read_nor_changed(method):
    model, inputs = tiny_model("qwen2_vl")
    _, expected = run(wrap(model, method), inputs)
    left_over = model.model.rope_deltas = torch.tensor([[-7], [5]])
    _, found = run(wrap(model, method), inputs)
    assert torch.equal(found, expected)
    assert model.model.rope_deltas is left_over
