"""The hooks that steer the prompt, hidden states, a bias, the contrast row and a branch's text."""

from dataclasses import dataclass

import pytest
import tiny
import torch
from engine.test_compiled import assert_same_as_uncompiled, interpreted

from medvcd_sdk import Method, wrap
from medvcd_sdk.errors import PluginError, UnsupportedError
from medvcd_sdk.methods.vcd import VCD
from medvcd_sdk.plugin.attention import Bias, Mix
from medvcd_sdk.plugin.method import Branch, ContrastRow, Need
from medvcd_sdk.testing import check_method
from medvcd_sdk.testing.catalogue import tiny_model
from medvcd_sdk.testing.probes import run


@pytest.fixture(scope="module")
def model():
    return tiny.llava()


def assert_close(found, expected):
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=0)


def steps_of(model, method, inputs, **search):
    steps = []
    output = run(wrap(model, method), inputs, on_step=lambda step, _: steps.append(step), **search)
    return steps, output


class ByWeights(Method):
    name = "by-weights"

    def attend(self, attention):
        return Mix((attention.logits + 2.0 * attention.visual.unsqueeze(2)).softmax(-1))


class ByBias(Method):
    name = "by-bias"

    def attention_bias(self, attention):
        return Bias(2.0 * attention.visual.unsqueeze(2))


class Blind(Method):
    """No text sees the image."""

    name = "blind"

    def attend_prompt(self, attention):
        return attention.logits.masked_fill(attention.visual & attention.after_image, -torch.inf)

    def attention_bias(self, attention):
        return Bias(-1e30 * attention.visual.unsqueeze(2))


class Shifted(Method):
    name = "shifted"

    def study_prompt(self, read):
        return {"shift": read(Branch()).states - read(Branch(without_image=True)).states}

    def edit_states(self, states):
        return states.hidden + 0.1 * states.studied["shift"][:, states.layer, None]


@dataclass(frozen=True, kw_only=True)
class OtherText(Method):
    name = "other-text"
    needs = frozenset({Need.BRANCH, Need.IMAGE_IN_PROMPT, Need.BIAS})
    attention_bias = ByBias.attention_bias

    def branch(self, prompt):
        return Branch(insert=(50, 51, 52))

    def score(self, step):
        return 2 * step.logits - step.contrast


class Erasing(Method):
    """Contrasts with an image that lacks the pixels behind each row's second visual token."""

    name = "erasing"
    needs = frozenset({Need.BRANCH, Need.PIXELS})

    def branch(self, prompt):
        erased = (prompt.visual.cumsum(1) == 2)[prompt.visual]

        def erase(tile):
            cells = erased[tile.tokens].float()[None, None]
            return tile.pixels * (
                1 - torch.nn.functional.interpolate(cells, tile.pixels.shape[1:])[0]
            )

        return Branch(distort_tile=erase)


class SteeredRow(Method):
    """Its first layer tells the later ones which keys to hide from the contrast row."""

    name = "steered-row"

    def contrast_row(self):
        return ContrastRow(torch.zeros_like)

    def attend(self, attention):
        hidden = attention.handed_on.setdefault("hidden", attention.visual.unsqueeze(2))
        blind = attention.contrast_logits.masked_fill(hidden, -torch.inf)
        return Mix(attention.weights, contrast_weights=blind.softmax(-1))

    def score(self, step):
        return 2 * step.logits - step.contrast


@pytest.mark.parametrize("method", [ByBias, Blind, Shifted, OtherText, SteeredRow])
def test_conformance(method):
    check_method(method)


@pytest.mark.parametrize("family", ["llava", "gemma3"])
def test_a_bias_equals_the_same_steering_by_weights(family):
    model, inputs = tiny_model(family)
    found, expected = (run(wrap(model, m), inputs, num_beams=2) for m in (ByBias, ByWeights))
    assert_close(found.logits, expected.logits)


def test_a_bias_leaves_out_the_layers_that_the_method_does_not_steer(model):
    found, expected = (
        run(
            wrap(model, type("Second", (kind,), {"steers_layer": lambda _, n: n == 1})),
            tiny.prompt(),
        )
        for kind in (ByBias, ByWeights)
    )
    assert_close(found.logits, expected.logits)


def test_a_branch_that_the_model_cannot_take_is_refused_even_if_undeclared():
    class Blanking(Method):
        name = "blanking"

        def branch(self, prompt):
            return Branch(blank=prompt.visual)

    model, inputs = tiny_model("mllama")
    with pytest.raises(UnsupportedError, match="cross-attention"):
        run(wrap(model, Blanking), inputs)


def test_the_prompt_is_steered_and_its_cache_serves_no_other_method(model):
    inputs = tiny.prompt()
    visual = inputs["input_ids"] == tiny.IMAGE
    positions = torch.arange(visual.shape[1])[None]
    masked = inputs | {"attention_mask": (~visual).long(), "position_ids": positions}
    blind = run(wrap(model, Blind), inputs)
    assert_close(blind.logits, run(model, masked).logits)
    again = run(wrap(model, "plain"), {"input_ids": inputs["input_ids"]}, cache=blind.cache)
    assert_close(again.logits, run(model, inputs).logits)


@torch.no_grad()
def test_states_are_read_and_added_to(model):
    inputs, layers, read = tiny.prompt(), model.model.language_model.layers, []
    hooks = [m.register_forward_hook(lambda _, __, out: read.append(out[:, -1])) for m in layers]
    model(**inputs)
    model(inputs["input_ids"][inputs["input_ids"] != tiny.IMAGE][None])
    for hook in hooks:
        hook.remove()
    hooks = [
        layer.register_forward_hook(lambda _, __, out, by=seen - unseen: out + 0.1 * by)
        for layer, seen, unseen in zip(layers, read[:3], read[3:], strict=True)
    ]
    expected = run(model, inputs).logits
    for hook in hooks:
        hook.remove()
    assert_close(run(wrap(model, Shifted), inputs).logits, expected)


@pytest.mark.parametrize("family", ["llava", "gemma3", "qwen2_vl"])
def test_a_longer_branch_reads_its_own_text_and_leaves_the_cache_unpadded(family):
    model, inputs = tiny_model(family)
    words = {"suppress_tokens": list(range(64))}
    steps, output = steps_of(model, OtherText, inputs, **words)
    assert output.cache.get_seq_length() == output.sequences.shape[1] - 1
    assert_close(steps[0].logits, steps_of(model, ByBias, inputs)[0][0].logits)
    adapter = wrap(model).adapter
    end = int(adapter.visual_tokens(inputs)[0].nonzero()[-1]) + 1
    ids = output.sequences[:, :-1]
    longer = torch.cat([ids[:, :end], torch.tensor([[50, 51, 52]]), ids[:, end:]], 1)
    whole = {"input_ids": longer, "attention_mask": torch.ones_like(longer)}
    for name in {"token_type_ids", "mm_token_type_ids"} & inputs.keys():
        whole[name] = adapter.visual_tokens(whole).long()
    assert_close(steps[-1].contrast, run(model, inputs | whole, max_new_tokens=1).logits[:, 0])


def test_a_distortion_knows_the_pixels_behind_each_token(model):
    inputs = tiny.batch([tiny.prompt(), tiny.prompt(3, seed=1)])
    found = steps_of(model, Erasing, inputs)[0][0].contrast
    inputs["pixel_values"][:, :, :8, 8:16] = 0
    assert_close(found, run(model, inputs).logits[:, 0])
    model, inputs = tiny_model("qwen2_vl")
    with pytest.raises(UnsupportedError, match="whole pictures"):
        run(wrap(model, Erasing), inputs)


def test_the_contrast_row_is_steered(model):
    class Hidden(Method):
        name = "hidden"

        def contrast_row(self):
            return ContrastRow(torch.clone)

    found, expected = (steps_of(model, m, tiny.prompt())[0][0] for m in (SteeredRow, Hidden))
    assert_close(found.contrast, expected.contrast)


@torch.no_grad()
def test_early_logits_may_pass_the_final_norm(model):
    class Normed(Method):
        name, norms_early_logits = "normed", True

        def early_layers(self, depth):
            return [1]

    state = model(**tiny.prompt(), output_hidden_states=True).hidden_states[1][:, -1]
    expected = model.lm_head(model.model.language_model.norm(state))
    assert_close(steps_of(model, Normed, tiny.prompt())[0][0].early[:, 0], expected)


@pytest.mark.parametrize("window", [None, 20])
def test_keys_hidden_from_the_contrast_row_equal_the_same_steering_by_weights(window):
    class ByHand(SteeredRow):
        def attend(self, attention):
            attention.handed_on.clear()
            return super().attend(attention) if attention.layer else Mix(attention.weights)

    class Fused(SteeredRow):
        def steers_layer(self, layer):
            return layer == 0

        def attend(self, attention):
            attention.hide_from_contrast(attention.visual[:, 0])
            return Mix(attention.weights)

    model, inputs = tiny.llava(model_type="mistral", sliding_window=window), tiny.prompt()
    found, expected = (run(wrap(model, m), inputs, num_beams=2) for m in (Fused, ByHand))
    assert_close(found.logits, expected.logits)


@pytest.mark.parametrize("name", ["icd", "sid", "deco", "vaf", "vista", "only", "dola", "yes-bias"])
def test_a_method_compiles_for_any_number_of_rows(model, name):
    options = {"token_ids": [50, 51]} if name in ("icd", "yes-bias") else {}
    wrapped = interpreted(model, name, **options)
    assert_same_as_uncompiled(wrapped, tiny.prompt(), steps=4, atol=2e-4, num_beams=4)


class Undeclared(ByWeights):
    needs = frozenset({Need.LOGITS})


class AddedToABaseline(VCD):
    attend = ByWeights.attend


class Misspelt(Method):
    name = "misspelt"

    def scores(self, step):
        return -step.logits


class MisspeltBesideACutoff(Misspelt):
    cutoff = 0.1


@pytest.mark.parametrize(
    ("method", "message"),
    [
        (Undeclared, "never runs"),
        (AddedToABaseline, "never runs"),
        (Misspelt, "do nothing"),
        (MisspeltBesideACutoff, "Is it `score`"),
    ],
)
def test_a_hook_that_would_never_run_is_refused(model, method, message):
    with pytest.raises(PluginError, match=message):
        wrap(model, method)
