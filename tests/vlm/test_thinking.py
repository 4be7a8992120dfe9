"""Models that think before they reply: tiny random ones, whose templates end as real ones do."""

import json
import math
import pickle

import pytest
import tiny
import torch
from hypothesis import given
from hypothesis import strategies as st
from transformers import AutoModelForImageTextToText, AutoProcessor
from typer.testing import CliRunner

from medvcd_sdk import Grounded, Question, load, thoughts
from medvcd_sdk.checking.questions import Phrasing
from medvcd_sdk.cli import app
from medvcd_sdk.errors import InputError, OptionError, UnsupportedError
from medvcd_sdk.plugin.loader import Turn

PICTURE, YES_NO = tiny.picture(), ["yes", "no"]
THINK, MEDGEMMA = ["<think>", "</think>"], ["<unused94>", "<unused95>"]
EMPTY = "<think>\n\n</think>\n\n"
ALWAYS = "{{ '<think>\\n' }}"
SWITCHED = (
    "{{ '<think>\\n\\n</think>\\n\\n' if enable_thinking is defined and not enable_thinking "
    "else '<think>\\n' }}"
)


@pytest.fixture(scope="module")
def write(smolvlm_folder, tmp_path_factory):
    def checkpoint(ending="", marks=THINK, special=False, unprompted=False):
        """With `unprompted`, the colon that ends a prompt is followed by the first mark."""
        processor = AutoProcessor.from_pretrained(smolvlm_folder)
        processor.tokenizer.add_tokens(marks, special_tokens=special)
        processor.chat_template = tiny.TEMPLATE.replace("assistant:", "assistant:" + ending) + "\n"
        model = AutoModelForImageTextToText.from_pretrained(smolvlm_folder)
        model.resize_token_embeddings(len(processor.tokenizer), mean_resizing=False)
        colon, opener = processor.tokenizer.convert_tokens_to_ids([":", marks[0]])
        with torch.no_grad():
            tiny.lively(model).lm_head.weight[opener:] = 0
            model.get_input_embeddings().weight[colon, 0] = 100
            model.lm_head.weight[opener, 0] = 3 * unprompted
        model.save_pretrained(folder := tmp_path_factory.mktemp("thinker"))
        processor.save_pretrained(folder)
        return folder

    return checkpoint


@pytest.fixture(scope="module")
def thinker(write):
    return load(write(ALWAYS))


def prompt_of(vlm):
    ids = vlm.text.encode([[Turn([PICTURE], "Why?")]])["input_ids"][0]
    return vlm.prompter.tokenizer.decode(ids)


def scores(vlm):
    """Every kind of number that is read from a reply's first tokens."""
    among = vlm.ask(PICTURE, "Which?", choices=["CT", "MRI", "PET"])
    free = vlm.ask(PICTURE, "Is it?", choices=YES_NO, constrain=False, max_new_tokens=2)
    claims = vlm.verify(PICTURE, "There is a liver. No effusion.")
    fits = [math.log(among.fit), math.log(free.fit)]
    return [*among.choices.values(), *free.choices.values(), *fits, *(c.support for c in claims)]


@pytest.mark.parametrize(
    ("checkpoint", "closed"),
    [
        ({"ending": ALWAYS}, EMPTY),
        ({"ending": SWITCHED, "special": True}, EMPTY),
        ({"ending": "<think>"}, "<think></think>"),
        ({"marks": MEDGEMMA, "unprompted": True}, "<unused94>thought\n<unused95>"),
        ({"marks": MEDGEMMA}, ""),
    ],
    ids=["Qwen3-VL-Thinking", "Qwen3.5", "no newline", "MedGemma 1.5", "Gemma 3"],
)
def test_choices_and_claims_are_scored_after_a_closed_thought(write, checkpoint, closed):
    vlm = load(write(**checkpoint))
    by_hand = load(write(**checkpoint | {"ending": f"{{{{ {closed!r} }}}}"}))
    assert prompt_of(by_hand).endswith("assistant:" + closed)
    assert prompt_of(vlm.with_template_options(enable_thinking=False)) == prompt_of(by_hand)
    assert (prompt_of(vlm) == prompt_of(by_hand)) == (not closed)
    assert scores(vlm) == pytest.approx(scores(by_hand), abs=1e-4)


def test_whole_prompts_check_claims_outside_the_thought_too(thinker, monkeypatch):
    shared = thinker.verify(PICTURE, "No effusion.")[0].support
    lacks = {"REVIEW": "it is tested without"}
    monkeypatch.setattr(type(thinker.wrapped.adapter), "lacks", lambda _, n: lacks.get(n.name))
    assert thinker.verify(PICTURE, "No effusion.")[0].support == pytest.approx(shared, abs=1e-4)


def test_the_side_questions_of_grounded_end_in_a_closed_thought(thinker):
    processor, tokenizer = thinker.prompter.processor, thinker.prompter.tokenizer
    for method in (
        Grounded().with_prompter(thinker.prompter),
        Grounded().with_processor(processor),
        Grounded().with_template(tokenizer, "{question} assistant:<think>\n"),
    ):
        for prompt in vars(method)["phrasing"]._prompts:
            ids = prompt if isinstance(prompt, list) else prompt["input_ids"][0]
            assert tokenizer.decode(ids).endswith("assistant:" + EMPTY)


def test_a_thought_that_the_prompt_opened_is_marked_and_is_no_reply(thinker):
    stream = thinker.stream(PICTURE, "Why?", max_new_tokens=6, method="medvcd-grounded")
    text, answer = "".join(stream), stream.answer
    assert text == answer.text and text.startswith("<think>") and answer.confidence == 0
    assert answer.tokens[0].startswith("<think>") and len(answer.tokens) == len(answer.token_ids)
    assert Phrasing.of_prompter(thinker.prompter).decode(answer.token_ids).startswith("<think>")


@pytest.mark.parametrize(
    ("marks", "special", "shown"),
    [
        (MEDGEMMA, False, MEDGEMMA),
        (MEDGEMMA, True, THINK),
        (["<|channel>", "<channel|>"], True, THINK),
    ],
)
def test_a_thought_stays_marked_and_only_the_reply_is_scored(write, marks, special, shown):
    vlm = load(write(marks=marks, special=special), "plain")
    script = vlm.prompter.tokenizer.encode(f"{marks[0]}No{marks[1]}Yes")

    def settings():
        tokens = iter(script)
        only = torch.eye(len(vlm.prompter.tokenizer)).log()
        return {"max_new_tokens": 4, "logits_processor": [lambda *_: only[next(tokens)][None]]}

    answer = vlm.ask(PICTURE, "Is it?", **settings())
    assert answer.text == "".join(answer.tokens) == f"{shown[0]}No{shown[1]}Yes"
    assert answer.confidence == pytest.approx(answer.probabilities[-1])
    chosen = vlm.ask(PICTURE, "Is it?", choices=YES_NO, constrain=False, **settings())
    assert chosen.confidence == pytest.approx(chosen.choices["yes"] * chosen.fit)


def test_an_earlier_reply_goes_back_without_its_thought(thinker):
    history = [(PICTURE, "Is it?", "<think>Hm, no.</think>Yes.")]
    (turns,) = thinker.text.conversations([Question(None, "Why?", history=history)])
    assert turns[0].answer == "Yes."


def test_a_thought_that_cannot_be_closed_is_refused(write, thinker, monkeypatch):
    missed = load(write(marks=MEDGEMMA, unprompted=True))
    missed.prompter.unprompted_thought = None
    vlm = pickle.loads(pickle.dumps(thinker))
    monkeypatch.setattr(vlm.prompter, "with_template_options", lambda options: vlm.prompter)
    for each in (missed, vlm):
        with pytest.raises(InputError, match="thinks before it answers"):
            each.ask(PICTURE, "Is it?", choices=YES_NO)
    with pytest.raises(UnsupportedError, match="inside a thought"):
        vlm.verify(PICTURE, "There is a liver.")


def test_template_options_come_from_load_a_view_or_a_command(write, tmp_path):
    folder = write("{{ tone }}" + SWITCHED)
    off = load(folder, processor_kwargs={"enable_thinking": False, "tone": "calm"})
    assert prompt_of(off).endswith("assistant:calm" + EMPTY)
    assert prompt_of(off.with_template_options(enable_thinking=True)).endswith("calm<think>\n")
    assert off.with_template_options(enable_thinking=False) is off
    for wrong in ({"tune": 1}, {"messages": []}, {"chat_template": "x"}, {"enable_thinking": "no"}):
        with pytest.raises(OptionError, match="enable_thinking"):
            off.with_template_options(**wrong)
    PICTURE.save(path := tmp_path / "scan.png")
    command = ["ask", str(path), "Why?", "--model", str(folder), "--max-new-tokens", "4", "--json"]
    command += ["--processor", "enable_thinking=False", "--processor", "tone=calm"]
    said = json.loads(CliRunner().invoke(app, command).stdout)
    assert said["text"] == off.ask(PICTURE, "Why?", max_new_tokens=4).text


def test_thinking_cannot_be_turned_on_where_the_template_has_no_switch(smolvlm_folder):
    vlm = load(smolvlm_folder)
    assert vlm.with_template_options(enable_thinking=False) is vlm
    with pytest.raises(OptionError, match="cannot turn thinking on"):
        vlm.with_template_options(enable_thinking=True)


@given(st.sampled_from(thoughts.THOUGHTS), st.text("ab \n<>"), st.text("ab \n<>"))
def test_the_reply_is_what_follows_the_thought(marks, thought, reply):
    text = marks.opener + thought + marks.closer + reply
    assert text[thoughts.reply_start(text) :] == reply
    assert thoughts.reply_start(marks.opener + thought) == len(marks.opener + thought)
    assert thoughts.reply_start(reply) == 0
    for prompt in (reply, reply + marks.opener, reply + marks.opener + "\n", reply + marks.empty):
        closed = prompt + thoughts.closing(prompt, marks)
        assert thoughts.ends_a_thought(closed) and closed.count(marks.closer) == 1
