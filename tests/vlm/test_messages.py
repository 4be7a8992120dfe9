"""System prompts, conversations in the chat format, and following a batch while it is written."""

import base64
import io
import shutil

import pytest
import tiny
from hypothesis import given
from hypothesis import strategies as st

from medvcd_sdk import VLM, MedVCDError, Question, load
from medvcd_sdk.asking.messages import read_messages
from medvcd_sdk.errors import InputError
from medvcd_sdk.plugin.loader import Prompter, Turn

SHORT = {"max_new_tokens": 5}
SCAN = tiny.picture()


@pytest.fixture(scope="module")
def vlm(smolvlm_folder):
    return load(smolvlm_folder)


def says(role, *parts):
    def part(each):
        if isinstance(each, str):
            return {"type": "text", "text": each}
        return each if isinstance(each, dict) else {"type": "image", "image": each}

    return {"role": role, "content": list(map(part, parts))}


def prompts_of(vlm, monkeypatch, *asked, **settings):
    """The text of every prompt that the call gives the model."""
    seen, placed = [], type(vlm.replier())._placed

    def spy(self, inputs, *rest):
        seen.extend(vlm.prompter.tokenizer.batch_decode(inputs["input_ids"]))
        return placed(self, inputs, *rest)

    monkeypatch.setattr(type(vlm.replier()), "_placed", spy)
    vlm.ask(*asked, max_new_tokens=1, **settings)
    return seen


def test_a_conversation_is_what_transformers_makes_of_it(vlm):
    earlier = [says("system", "Be brief."), says("user", SCAN, "What?"), says("assistant", "CT")]
    messages = [*earlier, says("user", "Why?")]
    inputs = vlm.prompter.processor.apply_chat_template(
        messages, add_generation_prompt=True, tokenize=True, return_dict=True, return_tensors="pt"
    )
    expected = vlm.wrapped.generate(**inputs, **SHORT)[0, -5:].tolist()
    answer = vlm.ask(messages=messages, **SHORT)
    assert (answer.token_ids, answer.method) == (expected, "medvcd")
    assert vlm.ask(None, "Why?", messages=earlier[1:], system="Be brief.", **SHORT) == answer
    assert "".join(vlm.stream(messages=messages, **SHORT)) == answer.text
    together = vlm.ask_batch([(SCAN, "Why?"), messages], **SHORT)
    assert together[0].token_ids != together[1].token_ids == expected


def test_every_way_to_give_an_image(vlm, tmp_path):
    SCAN.save(file := io.BytesIO(), "png")
    SCAN.save(path := tmp_path / "scan.png")
    data = base64.b64encode(file.getvalue()).decode()
    expected = vlm.ask(SCAN, "Why?", max_new_tokens=1)
    for part in [
        {"type": "image", "path": path},
        {"type": "image", "url": str(path), "image": None},
        {"type": "image", "base64": data},
        {"type": "image_url", "image_url": {"url": f"data:image/png;base64,{data}"}},
    ]:
        assert vlm.ask(messages=[says("user", "Why?", part)], max_new_tokens=1) == expected
    for content in ("Why?", [{"type": "image"}, {"type": "text", "text": "Why?"}]):
        messages = [{"role": "user", "content": content}]
        assert vlm.ask(path, messages=messages, max_new_tokens=1) == expected


def test_words_between_images_keep_their_places():
    chat = read_messages([says("user", "Before:", b"1", "Now:", b"2"), says("user", "Worse?")])
    assert chat.image == [b"1", b"2"]
    assert chat.text == "Before:\n(image 1)\nNow:\n(image 2)\nWorse?"


@pytest.mark.parametrize(
    ("messages", "cause"),
    [
        ("Roe", "is a list"),
        ([says("tool", "Roe")], r"messages\[0\] needs a \"role\""),
        ([says("user", "Roe"), says("assistant", "Roe")], "end with the user"),
        ([says("user", "Roe"), says("system", "Roe"), says("user", "Roe")], "system prompt first"),
        ([says("system", SCAN, "Roe"), says("user", "Roe")], "only the user"),
        ([says("user", SCAN)], "no text"),
        ([says("user", {"type": "image"}, "Roe")], "name no image"),
        ([says("user", {"type": "image", "file": "Roe.png"}, "Roe")], "neither"),
        ([says("user", {"type": "image", "url": "https://roe.invalid/Roe"}, "?")], "none is fetch"),
        ([says("user", {"type": "image", "base64": "Roe?"}, "Roe")], "not base64"),
    ],
)
def test_bad_messages_are_refused_by_cause(messages, cause):
    with pytest.raises(InputError, match=cause) as caught:
        Question.from_messages(messages)
    assert "Roe" not in str(caught.value)


WORDS = st.sampled_from(["role", "content", "type", "text", "image", "url", "user", "system", ""])
CONTENT = (
    st.none()
    | WORDS
    | st.lists(WORDS | st.dictionaries(WORDS, st.none() | WORDS, max_size=2), max_size=2)
)


@given(st.lists(st.fixed_dictionaries({"role": WORDS, "content": CONTENT}), max_size=3))
def test_any_json_is_read_or_refused(messages):
    try:
        assert read_messages(messages).text.strip()
    except MedVCDError as error:
        assert "message" in str(error)


@pytest.mark.parametrize(
    ("for_system", "expected"),
    [
        ("", "Be brief.\n\nWhich?"),
        ("{{ raise_exception('No system role') }}", "Be brief.\n\nWhich?"),
        ("[{{ m.content }}]", "[Be brief.]"),
        ("{{ '[' + m.content + ']' }}", "[Be brief.]"),
    ],
)
def test_any_template_shows_the_system_prompt(
    smolvlm_folder, tmp_path, monkeypatch, for_system, expected
):
    folder = shutil.copytree(smolvlm_folder, tmp_path / "model")
    own = "{% for m in messages if m.role == 'system' %}" + for_system + "{% endfor %}"
    rest = tiny.TEMPLATE.replace("in messages", "in messages if m.role != 'system'")
    (folder / "chat_template.jinja").write_text(own + rest)
    asked = {"system": "Be brief.", "choices": ["CT", "MRI"]}
    seen = prompts_of(load(folder), monkeypatch, SCAN, "Which?", **asked)
    assert len(seen) > 2 and all(expected in each for each in seen)


def test_a_prompter_that_knows_no_system_prompt_still_shows_it(vlm, monkeypatch):
    class Released(Prompter):
        tokenizer = vlm.prompter.tokenizer

        def encode(self, conversations):
            bare = [[Turn(t.images, t.question, t.answer) for t in each] for each in conversations]
            return vlm.prompter.encode(bare)

    (seen,) = prompts_of(VLM(vlm.wrapped, Released()), monkeypatch, SCAN, "Why?", system="<pad>")
    assert "<\u200bpad>\n\nWhy?" in seen


def test_a_template_may_be_a_conversation(vlm):
    other = tiny.picture(1)
    template = [says("system", "Be brief."), says("user", other, "What?"), says("assistant", "CT")]
    template.append({"role": "user", "content": "{question} Say."})
    expected = vlm.ask(
        SCAN, "Why? Say.", system="Be brief.", examples=[(other, "What?", "CT")], seed=0, **SHORT
    )
    assert vlm.ask(SCAN, "Why?", template=template, seed=0, **SHORT) == expected


def test_each_row_of_a_batch_is_followed_and_stopped_alone(vlm):
    asked = [(SCAN, "A longer one?"), Question(SCAN, "Is it?", ["yes", "no"]), (SCAN, "Why?")]
    pieces = [[], [], []]
    answers = vlm.ask_batch(
        asked,
        max_new_tokens=16,
        on_text=lambda index, piece: pieces[index].append(piece),
        should_stop=lambda index, count: index == 2 and count == 7,
    )
    assert ["".join(each) for each in pieces] == [each.text for each in answers]
    assert len(pieces[0]) > 1
    assert [each.stop_reason for each in answers] == ["length", "choice", "stopped"]
    assert answers[2].token_ids == vlm.ask(SCAN, "Why?", max_new_tokens=7).token_ids
    cut = vlm.ask(SCAN, "Why?", num_beams=2, should_stop=lambda _, count: count == 3)
    assert len(cut.token_ids) == 3


@pytest.mark.parametrize("beams", [1, 2])
def test_an_answer_counts_its_prompt_and_lists_likely_tokens(vlm, beams):
    texts = ["A longer one?", "Why?"]
    answers = vlm.ask_batch([(SCAN, t) for t in texts], top_logprobs=20, num_beams=beams, **SHORT)
    for text, answer in zip(texts, answers, strict=True):
        assert answer.prompt_tokens == vlm.text.encode([[Turn([SCAN], text)]])["input_ids"].numel()
        own = zip(answer.tokens, answer.probabilities, strict=True)
        assert all(
            each in [pytest.approx(a) for a in likely]
            for each, likely in zip(own, answer.alternatives, strict=True)
        )
    assert not vlm.ask(SCAN, "Why?", **SHORT).alternatives
