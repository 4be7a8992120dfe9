import pytest
from hypothesis import given
from hypothesis import strategies as st

from medvcd_sdk.evaluation.metrics.replies import parse_options, parse_yes_no

YES = [
    "yes",
    " YES. ",
    "**Yes**",
    "- Yes",
    "A. Yes",
    "Assistant: Yes",
    "Yes, but no effusion",
    "Yes the heart is enlarged",
    "Yes, there is an opacity, possibly pneumonia.",
    "Yes (assuming that it cannot be anything else)",
    "<think>No, wait.</think> Yes",
    "Looking at the film, the answer is yes.",
    "Present",
    "是",
]
NO = [
    "NO",
    "No\nThe lungs are clear",
    "No, it cannot be seen.",
    "No evidence of effusion.",
    "There is no pneumothorax.",
    "Not seen",
    "None",
    "Absent",
    "2. Is the heart enlarged? - No",
]
UNPARSED = [
    "",
    "   ",
    "-1",
    "Maybe",
    "I cannot tell",
    "Yes or no",
    "Yes/No",
    "yes, no",
    "Yes and no.",
    "Yes, maybe.",
    "Yes, but I'm not sure",
    "No, I cannot determine that.",
    "No idea",
    "No information provided",
    "Normal",
    "Nodule",
    "Yesterday's film",
    "Is there a mass? Yes/No",
    "Is there a mass? [yes, no]",
    "<think>Yes, it could",
]


@pytest.mark.parametrize(("verdict", "texts"), [("yes", YES), ("no", NO), (None, UNPARSED)])
def test_yes_no(verdict, texts):
    assert {text: parse_yes_no(text) for text in texts} == dict.fromkeys(texts, verdict)


@pytest.mark.parametrize(
    ("question", "reply", "verdict"),
    [
        ("Is the heart enlarged? Answer yes or no.", "The heart is enlarged.", "yes"),
        ("Is the heart enlarged?", "The heart isn't enlarged.", "no"),
        ("Is the heart enlarged?", "The heart may be enlarged.", None),
        ("Is the heart enlarged?", "Is the heart enlarged", None),
        ("Is there an effusion?", "The effusion has resolved.", None),
        ("Is the lung normal?", "No abnormality is seen.", None),
    ],
)
def test_a_statement_counts_only_if_it_restates_the_question(question, reply, verdict):
    assert parse_yes_no(reply, question) == verdict


def test_options():
    expected = {
        "C": "C",
        "c.": "C",
        "(B)": "B",
        "B. CT": "B",
        "ct": "B",
        "Answer: D": "D",
        "The answer is B.": "B",
        "A CT scan is shown.": "B",
        "It is the left lung.": "D",
        "Plain": "A",
        "A or B": "AB",
        "B. CT, C. Lung": "BC",
        "A. CT": "",
        "It is not a CT.": "",
        "Perhaps CT": "",
        "E": "",
        "": "",
    }
    options = ("Plain film", "CT", "Lung", "Left lung")
    assert {reply: parse_options(reply, options) for reply in expected} == expected


@pytest.mark.parametrize(
    "options", [("T2", "T2*"), ("<5 cm", ">5 cm"), ("GI", "IV", "Both A and B"), ("No", "Yes")]
)
def test_options_that_look_alike(options):
    for letter, text in zip("ABC", options, strict=False):
        assert {parse_options(reply, options) for reply in (text, f"{letter}. {text}")} == {letter}


@given(st.text(), st.lists(st.text(), min_size=2, max_size=4))
def test_any_text_parses_to_a_legal_answer(reply, options):
    assert parse_yes_no(reply, options[0]) in ("yes", "no", None)
    assert set(parse_options(reply, options)) <= set("ABCD"[: len(options)])
