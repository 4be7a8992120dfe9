"""How choices are worded, weighed and turned into a confidence."""

import json
import math
from collections import defaultdict

import pytest
import tiny
import torch
from hypothesis import given
from hypothesis import strategies as st

from medvcd_sdk import Question, load
from medvcd_sdk.asking.choices import ChoiceTree, pool, spellings
from medvcd_sdk.asking.forcing import teacher_forcing
from medvcd_sdk.plugin.loader import Turn
from medvcd_sdk.prompts import pose
from medvcd_sdk.samples import demo_image
from medvcd_sdk.vlm.model import ABSTENTION

SCANS = ["CT", "MRI", "X-ray"]
LETTERED = "Which?\nA. CT\nB. MRI\nC. X-ray\nAnswer with the letter of one option."


@pytest.fixture(scope="module")
def vlm(smolvlm_folder):
    return load(smolvlm_folder, device_map="cpu")


def test_the_choices_reach_the_prompt_once():
    assert pose("Which?", SCANS).prompt == pose(LETTERED, SCANS).prompt == LETTERED
    assert pose(LETTERED, ["A", "B", "C"]) == pose("Which?", SCANS)
    inline = pose("Which? (A) CT (B) MRI (C) X-ray", SCANS)
    assert inline.prompt.count("MRI") == 1
    assert inline.by_letter == pose("Which?", SCANS).by_letter
    assert pose("Which? (A: CT, B: MRI, C: X-ray)", SCANS).by_letter == inline.by_letter
    for question in ("Is it?", "Is it? answer yes or no. "):
        assert pose(question, ["No", "Yes"]).prompt == "Is it? Answer yes or no."
    assert pose("Hepatitis A. Or B. Which?", ["left", "right"]).prompt.count("right") == 1
    assert "7, 8" in pose("How many?", list(map(str, range(40)))).prompt


@given(st.lists(st.text("xy {}().", min_size=1).map("w{}".format), min_size=2, max_size=25))
def test_each_choice_stands_under_each_letter_once(words):
    ballots, words = pose("{options}?", words).by_letter, [each.strip() for each in words]
    for index, each in enumerate([*words, "None of the above"]):
        letters = [replies[index][0] for _, replies in ballots]
        assert len(set(letters)) == len(words) + 1
        for letter, (prompt, _) in zip(letters, ballots, strict=True):
            assert prompt.startswith("{options}?") and f"\n{letter}. {each}\n" in prompt


def test_options_that_name_letters_keep_their_places():
    assert len(pose("Which?", ["CT", "MRI", "Both A and B"]).by_letter) == 1
    assert not pose("Which type?", ["B", "A", "O"]).by_letter


@pytest.mark.parametrize(
    ("reply", "picked"),
    [("B", 1), ("Answer: (A)", 0), ("Left lung.", 1), ("left", 0), ("A mass", None), ("", None)],
)
def test_a_free_reply_picks_the_choice_that_it_opens_with(reply, picked):
    assert pose("Where?", ["left", "left lung"]).picked(reply) == picked


def tallied(ways, model):
    tally = ChoiceTree(ways)
    while forks := tally.open_forks():
        tally.follow(forks[0], torch.tensor(model[forks[0]]).log())
    return tally.probabilities()


@given(st.lists(st.integers(0, 3), max_size=30))
def test_the_length_of_a_wording_costs_it_nothing(tail):
    model = defaultdict(lambda: [0.25] * 4, {(): [0.1, 0.6, 0.2, 0.1]})
    assert tallied([{(0,)}, {(1, *tail)}], model) == pytest.approx([0.1, 0.6])


def test_choices_that_start_alike_share_that_start():
    model = {(): [0.5, 0.1, 0.4], (0,): [0.2, 0.7, 0.1]}
    assert tallied([{(0,)}, {(0, 1, 2)}, {(1,)}], model) == pytest.approx([0.15, 0.35, 0.1])


def test_a_bias_toward_a_letter_cancels_and_no_fit_counts_against_all():
    belief, bias = torch.tensor([0.1, 0.3, 0.6]), torch.tensor([1.0, 1.0, 500.0])
    seen = [belief * bias.roll(first) for first in range(3)]
    shares, fit = pool(2, [(0.5 * each / each.sum()).tolist() for each in seen], None)
    assert (shares, fit) == (pytest.approx([0.25, 0.75]), pytest.approx(0.5 * 0.4))


def test_every_spelling_of_a_choice_counts(vlm):
    assert {vlm.text.decode(ids) for ids in spellings(vlm.text, ["a"])} == {"a", "A", " a", " A"}


def test_confidence_is_the_probability_that_the_method_gave(vlm):
    image, encode = tiny.picture(), vlm.prompter.tokenizer.encode
    inputs = vlm.prompter.encode([[Turn([image], "Is it? Answer yes or no.")]])
    settings = {"max_new_tokens": 1, "return_dict_in_generate": True, "output_logits": True}
    first = vlm.wrapped.generate(**inputs, **settings).logits[0][0].softmax(-1)
    yes, no = (
        sum(float(first[encode(s + w)[0]]) for s in ("", " ") for w in (word, word.title()))
        for word in ("yes", "no")
    )
    answer = vlm.ask(image, "Is it?", choices=["yes", "no"])
    assert answer.choices["yes"] == pytest.approx(yes / (yes + no), abs=1e-4)
    assert (answer.fit, answer.confidence) == pytest.approx((yes + no, max(yes, no)), rel=1e-3)
    assert (answer.text, answer.stop_reason) == ("yes" if yes > no else "no", "choice")
    unsure = vlm.ask(image, "Is it?", choices=["yes", "no"], threshold=0.5)
    assert (unsure.abstained, unsure.text, unsure.choices) == (True, ABSTENTION, answer.choices)


def test_choices_that_start_alike_are_decoded_until_they_part(vlm):
    image = tiny.picture()
    inputs = vlm.prompter.encode([[Turn([image], "Which?")]])

    def likelihood(text):
        ids = vlm.prompter.tokenizer.encode(text)
        whole = torch.cat([inputs["input_ids"], torch.tensor([ids])], 1)
        logits = vlm.model(whole, pixel_values=inputs["pixel_values"]).logits[0, -len(ids) - 1 : -1]
        return math.exp(logits.log_softmax(-1)[range(len(ids)), ids].sum().item())

    one, two = (likelihood(word) + likelihood(" " + word) for word in ("T1", "T2"))
    choices = ["T1", "T2-weighted, with fat suppression"]
    answer = vlm.ask(image, "Which?", choices=choices, method="plain", template="{question}")
    assert answer.choices["T1"] == pytest.approx(one / (one + two), abs=1e-3)
    assert answer.fit == pytest.approx(one + two, rel=1e-2)


@pytest.mark.parametrize("reply", ["Yes", "No", "?"])
def test_a_free_reply_has_the_confidence_of_what_it_says(vlm, reply):
    asked, token = (tiny.picture(), "Is it?"), vlm.prompter.tokenizer.encode(reply)
    says = teacher_forcing(lambda _: token, 1)
    free = vlm.ask(*asked, choices=["yes", "no"], constrain=False, **says)
    assert free.choices == pytest.approx(vlm.ask(*asked, choices=["yes", "no"]).choices)
    expected = free.probabilities[0] if reply == "?" else free.choices[reply.lower()] * free.fit
    assert (free.text, free.confidence) == (reply, pytest.approx(expected))


def test_a_batch_of_mixed_kinds_equals_its_solo_answers(vlm):
    asked = [Question(tiny.picture(), "Which?", SCANS), Question(tiny.picture(1), "Why?")]
    asked.append(Question(tiny.picture(2), "Is it?", ["yes", "no"]))
    for question, answer in zip(asked, vlm.ask_batch(asked, max_new_tokens=2), strict=True):
        (alone,) = vlm.ask_batch([question], max_new_tokens=2, batch_size=1)
        assert (answer.text, answer.error) == (alone.text, None)
        assert answer.confidence == pytest.approx(alone.confidence, rel=1e-2)


def test_a_tuned_file_of_format_1_brings_its_prompts_and_search(vlm, tmp_path):
    path, template = tmp_path / "tuned.json", "Yes or no: {question}"
    tuned = {"format": 1, "method": "medvcd", "options": {}, "generate": {"num_beams": 3}}
    path.write_text(json.dumps(tuned | {"run": {"prompts": {"yes_no": template}}}))
    image, closed = tiny.picture(), {"choices": ["yes", "no"]}
    expected = vlm.ask(image, "Is it?", template=template, **closed)
    assert vlm.ask(image, "Is it?", method=path, **closed) == expected
    assert vlm.ask(image, "Is it?", **closed) != expected
    beams = vlm.ask(image, "Why?", num_beams=3, max_new_tokens=6)
    assert vlm.ask(image, "Why?", method=path, max_new_tokens=6) == beams


@pytest.mark.real_weights
def test_choices_that_do_not_fit_do_not_pass(real_smolvlm):
    question, absurd = "What is the imaging modality?", ["banana", "carburettor"]
    answer = real_smolvlm.ask(demo_image(), question, choices=absurd, method="plain", threshold=0.5)
    assert answer.abstained
