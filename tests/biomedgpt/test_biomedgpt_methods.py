import pytest
import torch
from PIL import Image

import medvcd_sdk
from medvcd_sdk.errors import NoImageWarning
from medvcd_sdk.plugin.loader import Turn
from medvcd_sdk.testing import check_adapter

pytest.importorskip("medvcd_biomedgpt", reason="needs `pip install ./plugins/biomedgpt`")

FIRST, SECOND = (Image.linear_gradient("L").rotate(turn).convert("RGB") for turn in (0, 90))


@pytest.fixture(scope="module")
def vlm(published):
    return medvcd_sdk.load(**published)


def test_the_adapter_is_found_by_entry_point_and_conforms(vlm):
    assert vlm.wrapped.adapter.name == "biomedgpt"
    check_adapter(vlm.model, vlm.prompter.encode([[Turn([FIRST], "Which side?")]]))


def test_a_system_prompt_opens_the_question(vlm):
    told = vlm.ask(FIRST, "Is it?", system="Be brief.", max_new_tokens=2)
    assert told == vlm.ask(FIRST, "Be brief. Is it?", max_new_tokens=2)


@pytest.mark.parametrize(("size", "patches"), [((64, 64), 16), ((33, 50), 12)])
def test_the_patches_come_first_among_the_keys(vlm, size, patches):
    inputs = {"input_ids": torch.tensor([[0, 9, 2]]), "pixel_values": torch.ones(1, 3, *size)}
    assert vlm.model.encoder(**inputs).last_hidden_state.shape[1] == patches + 3
    assert vlm.wrapped.adapter.visual_tokens(inputs).tolist() == [[True] * patches + [False] * 3]


def test_an_answer_depends_on_the_method_and_the_image(vlm):
    def confidence(image, **settings):
        return round(vlm.ask(image, "Is it?", choices=["yes", "no"], **settings).choices["no"], 5)

    assert len({confidence(FIRST), confidence(SECOND), confidence(FIRST, method="plain")}) == 3


@pytest.mark.parametrize("settings", [{}, {"num_beams": 2}])
def test_a_padded_batch_equals_its_solo_answers(vlm, settings):
    questions = [(FIRST, "Which side?"), (SECOND, "What does the image describe?")]
    together = vlm.ask_batch(questions, max_new_tokens=4, **settings)
    for question, answer in zip(questions, together, strict=True):
        alone = vlm.ask(*question, max_new_tokens=4, **settings)
        assert answer.token_ids == alone.token_ids
        assert answer.probabilities == pytest.approx(alone.probabilities, rel=1e-3)


def test_a_question_without_an_image_is_decoded_plainly(vlm):
    with pytest.warns(NoImageWarning):
        answers = vlm.ask_batch([(None, "Is it?"), (FIRST, "Is it?")], max_new_tokens=2)
    assert [answer.method for answer in answers] == ["plain", "medvcd"]


def test_methods_can_change_the_pixels_but_not_the_padding(vlm):
    inputs = vlm.prompter.encode([[Turn([], "Is it?")], [Turn([FIRST], "Is it?")]])
    for pixels in vlm.wrapped.adapter.pixels(inputs):
        pixels.fill_(1)
    assert inputs["pixel_values"].mean((1, 2, 3)).tolist() == [0, 1]
