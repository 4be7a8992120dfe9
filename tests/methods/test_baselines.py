"""The baselines that keep transformers' loop, and the controls, on a tiny random LLaVA."""

import pytest
import tiny
import torch
from methods import naive

from medvcd_sdk import load, wrap
from medvcd_sdk.errors import InputError, NoImageWarning, OptionError
from medvcd_sdk.plugin.registry import make_method
from medvcd_sdk.testing.probes import run

NAMES = [
    "vcd",
    "dola",
    "avisc",
    "m3id",
    "damro",
    "pai",
    "icd",
    "sid",
    "deco",
    "vaf",
    "vista",
    "only",
]
SETTINGS = {
    "icd": {"token_ids": [50, 51], "markers": [7]},
    "deco": {"layers": [1, 2]},
    "vista": {"layers": [1, 2], "strength": 0.17},
    "only": {"threshold": 1},  # So that some steps agree and some do not.
}


def method(name):
    return make_method(name, **SETTINGS.get(name, {}))


@pytest.fixture(scope="module")
def model():
    model = tiny.llava(num_hidden_layers=6)
    model.set_attn_implementation("eager")
    return model


@pytest.mark.parametrize("name", NAMES)
@torch.no_grad()
def test_the_fused_form_equals_the_naive_one(model, name):
    prompt = tiny.prompt()
    output = run(wrap(model, method(name)), prompt, max_new_tokens=6, output_scores=True)
    answer = output.sequences[0, -6:].tolist()
    for step, scores in enumerate(output.scores):
        expected = getattr(naive, name)(model, prompt, answer[:step])
        torch.testing.assert_close(scores[0], expected, atol=2e-4, rtol=0)


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("search", [{"num_beams": 3}, {"do_sample": True}], ids=str)
def test_every_row_of_a_search_is_scored_on_its_own_past(model, name, search):
    prompt, wrapped = tiny.prompt(), wrap(model, method(name))
    torch.manual_seed(0)
    output = run(wrapped, prompt, **search, num_return_sequences=3, max_new_tokens=5)
    assert len(set(map(tuple, output.sequences.tolist()))) > 1
    for row, sequence in enumerate(output.sequences):
        forced = run(
            wrapped,
            prompt,
            max_new_tokens=5,
            prefix_allowed_tokens_fn=lambda _, ids, sequence=sequence: [sequence[len(ids)]],
        )
        rows = output.beam_indices[row] if "beam_indices" in output else [row] * 5
        torch.testing.assert_close(
            output.logits[rows, range(5)], forced.logits[0], atol=2e-4, rtol=0
        )


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize(("beams", "side"), [(1, "right"), (2, "left")])
def test_a_padded_batch_equals_its_solo_runs(name, beams, side):
    model = tiny.llava(model_type="mistral", sliding_window=20)
    rows = [tiny.prompt(2, images=2), tiny.prompt(9, images=0), tiny.prompt(5, seed=1)]
    settings = {"num_beams": beams, "repetition_penalty": 1.0, "max_new_tokens": 6}
    with pytest.warns(NoImageWarning):
        together = run(wrap(model, method(name)), tiny.batch(rows, side), **settings)
    for logits, row in zip(together.logits.chunk(3), rows, strict=True):
        alone = run(
            wrap(model, method(name) if "pixel_values" in row else "plain"), row, **settings
        )
        torch.testing.assert_close(logits, alone.logits, atol=2e-4, rtol=0)


@pytest.mark.parametrize("name", NAMES)
def test_a_prompt_with_no_image_is_decoded_plainly(model, name):
    prompt = tiny.prompt(images=0)
    with pytest.warns(NoImageWarning):
        found = run(wrap(model, method(name)), prompt)
    assert torch.equal(found.sequences, run(model, prompt).sequences)


@pytest.mark.parametrize("name", NAMES)
def test_a_second_turn_on_the_returned_cache_equals_a_fresh_run(model, name):
    prompt, wrapped = tiny.prompt(), wrap(model, method(name))
    first = run(wrapped, prompt)
    ids = torch.cat([first.sequences, torch.tensor([[20, 21]])], 1)
    turn = {"input_ids": ids, "attention_mask": torch.ones_like(ids)}
    fresh = run(wrapped, prompt | turn).logits
    resumed = run(wrapped, turn, cache=first.cache).logits
    torch.testing.assert_close(resumed, fresh, atol=2e-4, rtol=0)


@pytest.mark.parametrize(
    ("name", "off"),
    [
        *((name, {"alpha": 0}) for name in ("vcd", "icd", "sid", "deco")),
        ("pai", {"alpha": 0, "gamma": 1}),
        ("vaf", {"enhance": 1, "suppress": 1}),
        ("vista", {"strength": 0, "early_share": 0}),
        ("only", {"alpha": 0, "agreement": 0}),
    ],
)
def test_neutral_settings_give_the_bare_model(model, name, off):
    prompt = tiny.prompt()
    assert torch.equal(run(wrap(model, name, **off), prompt).logits, run(model, prompt).logits)


def test_pai_boosts_the_first_token_and_cuts_nothing_without_guidance(model):
    prompt = tiny.prompt()
    first = run(wrap(model, "pai", gamma=1), prompt, output_scores=True).scores[0]
    assert first.isfinite().all()
    assert not torch.allclose(first, run(model, prompt).logits[:, 0], atol=1e-3)


def test_vcd_leaves_the_callers_pixels_alone_and_refuses_encoded_ones(model):
    prompt, wrapped = tiny.prompt(), wrap(model, "vcd")
    run(wrapped, prompt)
    assert torch.equal(prompt["pixel_values"], tiny.prompt()["pixel_values"])
    encoded = {"image": model.get_image_features(prompt.pop("pixel_values"))}
    with pytest.raises(InputError, match="changes the pixels"):
        run(wrapped, prompt, mm_encoder_outputs=encoded)


def test_vcd_encodes_an_image_and_its_noised_copy_once(smolvlm_folder):
    vlm, encodings = load(smolvlm_folder, "vcd"), []
    vlm.model.model.vision_model.register_forward_hook(lambda *_: encodings.append(1))
    for question in ("Is it?", "And is it not?"):
        vlm.ask(tiny.picture(), question, max_new_tokens=2)
    assert len(encodings) == 2


def test_the_cutoff_alone_changes_only_what_may_be_sampled(model):
    prompt = tiny.prompt()
    found, bare = (run(m, prompt, output_scores=True) for m in (wrap(model, "cutoff"), model))
    assert torch.equal(found.sequences, bare.sequences)
    logits = bare.logits[0, 0]
    torch.testing.assert_close(found.scores[0][0], naive.cut(logits, logits))


@pytest.mark.parametrize(
    ("name", "of_32", "of_16"),
    [("deco", (20, 29), (10, 14)), ("vaf", (9, 15), (4, 8)), ("vista", (26, 32), (13, 16))],
)
def test_the_authors_layers_scale_with_the_decoder(name, of_32, of_16):
    band = make_method(name).band
    assert (band(32), band(16)) == (range(*of_32), range(*of_16))
    assert all(band(depth) and max(band(depth)) < depth for depth in range(1, 100))


def test_deco_gives_a_probability_to_choices_that_are_no_candidates(smolvlm_folder):
    vlm = load(smolvlm_folder, "deco", candidates=1)
    choices = vlm.ask(tiny.picture(), "Is it?", choices=["yes", "no"]).choices
    assert min(choices.values()) > 1e-3


def test_icd_spells_its_instruction_as_text_and_finds_the_images_markers(smolvlm_folder):
    vlm = load(smolvlm_folder, "icd", instruction="Miss the <image>.")
    found, tokenizer = vlm.wrapped.method, vlm.prompter.tokenizer
    assert tokenizer.decode(found.token_ids, skip_special_tokens=True) == "Miss the <image>.\n"
    assert tokenizer.convert_tokens_to_ids("<fake_token_around_image>") in found.markers


def test_yes_bias_moves_the_odds_of_yes_by_its_constant(smolvlm_folder):
    vlm = load(smolvlm_folder, "yes-bias", bias=1.5)

    def log_odds(**method):
        choices = vlm.ask(tiny.picture(), "Is it?", choices=["yes", "no"], **method).choices
        return torch.tensor(choices["yes"] / choices["no"]).log()

    assert log_odds() - log_odds(method="plain") == pytest.approx(1.5, abs=1e-3)
    with pytest.raises(OptionError, match="No single token"):
        load(smolvlm_folder, "yes-bias", word="perhaps")


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("yes-bias", {}, "token_ids="),
        ("yes-bias", {"token_ids": [96]}, "past the model's 96"),
        ("yes-bias", {"token_ids": "yes"}, "not a list of token ids"),
        ("vcd", {"noise_step": 1000}, r"outside \[0, 999\]"),
        ("vcd", {"plausibility": 10}, "pass 0.1"),
        ("dola", {"layers": "lo"}, "not 'low', 'high' or a list"),
        ("dola", {"layers": []}, "not 'low', 'high' or a list"),
        ("dola", {"layers": [6]}, "0 to 5"),
        ("damro", {"outliers": 16}, "nothing to contrast"),
        ("pai", {"start_layer": 6}, "at most 5"),
        ("icd", {}, "has no tokenizer"),
        ("icd", {"token_ids": [96]}, "past the model's 96"),
        ("sid", {"start_layer": 6}, "0 to 5"),
        ("deco", {"layers": "20-28"}, "not a list of layers"),
        ("vaf", {"layers": [6]}, "0 to 5"),
        ("vista", {"normed": "no"}, "not True or False"),
        ("only", {"layer": 5}, "not before the decoder's last"),
        ("m3id", {"decay": 0}, "outside"),
    ],
)
def test_bad_settings_are_named(model, name, options, message):
    with pytest.raises(OptionError, match=message):
        run(wrap(model, name, **options), tiny.prompt())
