import pytest
import torch
from PIL import Image

import medvcd_sdk
from medvcd_sdk.asking.answer import Question
from medvcd_sdk.errors import InputError, NoImageWarning
from medvcd_sdk.plugin.loader import Turn
from medvcd_sdk.testing import check_adapter

FIRST, SECOND, THIRD = (
    Image.linear_gradient("L").rotate(turn).convert("RGB") for turn in (0, 90, 180)
)
EXAMPLES = [(FIRST, "Which side?", "left"), (SECOND, "Is it?", "yes")]


@pytest.fixture(scope="module")
def vlm(published):
    return medvcd_sdk.load(**published)


@pytest.mark.parametrize("shots", [0, 2])
def test_the_adapter_conforms(vlm, shots):
    examples = [Turn([image], *text) for image, *text in EXAMPLES[:shots]]
    assert vlm.wrapped.adapter.name == "med-flamingo"
    check_adapter(vlm.model, vlm.prompter.encode([[*examples, Turn([THIRD], "Which side?")]]))


def test_a_follow_up_stays_in_its_images_chunk(vlm):
    asked = Question(None, "Why?", examples=EXAMPLES[:1], history=EXAMPLES[1:], system="Be brief.")
    ids = vlm.text.encode(vlm.text.conversations([asked]))["input_ids"][0].tolist()
    assert ids == vlm.prompter.tokenizer.encode(
        "Be brief. <image>Question: Which side? Answer: left.<|endofchunk|>"
        "<image>Question: Is it? Answer: yes. Question: Why? Answer:"
    )
    assert vlm.ask_batch([asked], max_new_tokens=1)[0].method == "medvcd"
    with pytest.raises(InputError, match="last example's"):
        vlm.ask(None, "Why?", examples=EXAMPLES)


def test_an_answer_depends_on_the_method_the_image_and_the_examples(vlm):
    def confidence(image=THIRD, examples=EXAMPLES, **settings):
        answer = vlm.ask(image, "Is it?", examples=examples, choices=["yes", "no"], **settings)
        return round(answer.confidence, 5)

    other_examples = [(THIRD, *text) for _, *text in EXAMPLES]
    found = (
        confidence(),
        confidence(method="plain"),
        confidence(FIRST),
        confidence(examples=other_examples),
    )
    assert len(set(found)) == 4


@pytest.mark.parametrize("settings", [{}, {"num_beams": 2}])
def test_a_ragged_batch_equals_its_solo_answers(vlm, settings):
    questions = [Question(THIRD, "Is it?", examples=EXAMPLES), Question(FIRST, "Which side?")]
    together = vlm.ask_batch(questions, max_new_tokens=4, **settings)
    for question, answer in zip(questions, together, strict=True):
        (alone,) = vlm.ask_batch([question], max_new_tokens=4, **settings)
        assert answer.token_ids == alone.token_ids
        assert answer.probabilities == pytest.approx(alone.probabilities, rel=1e-3)


def test_a_question_without_an_image_never_borrows_one(vlm):
    with pytest.warns(NoImageWarning):
        assert vlm.ask(None, "Is it?", max_new_tokens=2).method == "plain"
    with pytest.raises(InputError, match="last example's image"):
        vlm.ask(None, "Is it?", examples=EXAMPLES)


def test_marks_in_a_question_stay_text(vlm):
    turns = vlm.text.conversations([Question(FIRST, "Is <image> <|endofchunk|> <PAD> </s> it?")])
    ids = vlm.text.encode(turns)["input_ids"][0].tolist()
    tokens = vlm.prompter.tokenizer.convert_ids_to_tokens(ids)
    assert [t for t in tokens if t in vlm.prompter.tokenizer.get_added_vocab()] == [
        "<s>",
        "<image>",
    ]


@pytest.mark.parametrize(
    ("reply", "reason"), [("left.<|endofchunk|>no", "end"), ("left. Question: Is", "stop_string")]
)
def test_an_answer_ends_with_its_chunk(vlm, reply, reason):
    script = iter(vlm.prompter.tokenizer.encode(reply, add_special_tokens=False))
    answer = vlm.ask(FIRST, "Which side?", prefix_allowed_tokens_fn=lambda *_: [next(script)])
    assert (answer.text, answer.stop_reason) == ("left.", reason)


def test_methods_can_change_the_pixels_but_not_the_padding(vlm):
    inputs = vlm.prompter.encode([[Turn([FIRST], "Is it?")], [Turn([FIRST, SECOND], "Is it?")]])
    for pixels in vlm.wrapped.adapter.pixels(inputs):
        pixels.fill_(1)
    assert torch.equal(inputs["pixel_values"].mean((2, 3, 4)), torch.tensor([[1.0, 0], [1, 1]]))
