"""What the page says of each answer's claims, and of the words in which the two differ."""

import re
from dataclasses import replace

import pytest
import tiny
from hypothesis import given
from hypothesis import strategies as st

from medvcd_sdk import Answer
from medvcd_sdk.claims import Claim, Stance, find_claims
from medvcd_sdk.explain import explain
from medvcd_sdk.explain.comparing import differences, only_in
from medvcd_sdk.pages.marking import mark

REPORT = "There is a mass. No effusion is seen."


def claim(text, start, end, support=0.1, stance=Stance.ASSERTED):
    words, checked = text[start:end], stance is not Stance.UNCHECKED
    said = Claim(text=words, span=(start, end), thing=words, stance=stance, anchor=start)
    return replace(said, support=support, calibrated=checked, doubtful=checked and support < 0.5)


def saying(vlm, text, image=None, **settings):
    ids = vlm.text.ids(text)
    settings |= {"max_new_tokens": len(ids)}
    start = []

    def only_the_next(_, so_far):
        start.append(len(so_far))
        return [ids[len(so_far) - start[0]]]

    image = image or tiny.picture()
    return explain(vlm, image, "Why?", prefix_allowed_tokens_fn=only_the_next, **settings)


def for_clinicians(explanation):
    part = re.search(r"<body>(.*)<section id=\"research\">", explanation.html(), re.S)[1]
    return " ".join(re.sub("<[^>]*>", "", part).split())


@pytest.mark.parametrize(
    ("first", "second", "expected"),
    [
        ("A left effusion.", "A right effusion.", (["left"], ["right"])),
        ("No effusion.", "Effusion.", (["No"], [])),
        ("It is <1.5 cm.", "It is >1.8 cm.", (["<1.5"], [">1.8"])),
        ("A mass.\nIt is big.", "a mass. It is  big.", ([], [])),
        ("", "Yes", ([], ["Yes"])),
    ],
)
def test_the_words_that_differ(first, second, expected):
    found = zip((first, second), differences(first, second), strict=True)
    assert tuple([text[a:b] for a, b in spans] for text, spans in found) == expected


@given(st.text("ab .", max_size=30), st.text("ab .", max_size=30), st.data())
def test_marking_keeps_every_letter_and_places_every_veto(text, other, data):
    places = st.integers(0, len(text))
    spans = data.draw(st.lists(st.tuples(places, places).map(sorted), max_size=4))
    gaps = data.draw(st.lists(places, max_size=4))
    claims, vetoed = [claim(text, *span) for span in spans], [claim(text, at, at) for at in gaps]
    vetoed = [replace(each, thing="withheld") for each in vetoed]
    written, flagged, placed = "", set(), []
    for passage in mark(text, claims, vetoed, differences(text, other)[0]).passages:
        placed += [len(written)] * len(passage.withheld)
        start, written = len(written), written + "".join(run for run, _ in passage.runs)
        flagged |= set() if passage.flagged is None else set(range(start, len(written)))
    assert written == text and len(placed) == len(gaps)
    for at, gap in zip(placed, sorted(gaps), strict=True):
        assert at <= gap and " " not in text[at:gap]
        assert not re.fullmatch(r"\S\S", f" {text}"[at : at + 2])
    assert flagged == {place for span in spans for place in range(*span)}


def test_a_repeated_statement_is_listed_once_and_marked_each_time():
    text = "mass, mass, no mass"
    claims = [claim(text, 0, 4, 0.4), claim(text, 6, 10), claim(text, 15, 19, 0.3, Stance.DENIED)]
    marked = mark(text, claims)
    assert marked.doubtful == claims[1:]
    assert [passage.flagged for passage in marked.passages] == [0, None, 0, None, 1, None]


def test_both_answers_get_the_claims_that_verify_gives(vlm):
    images = [tiny.picture(seed) for seed in range(2)]
    found = saying(vlm, REPORT, images, method="plain")
    expected = vlm.verify(images, REPORT)
    assert [(each.text, each.stance) for each in expected] == [
        ("mass", "asserted"),
        ("effusion", "denied"),
    ]
    assert found.plain.answer.claims == found.steered.answer.claims == expected
    page = for_clinicians(found)
    assert "Not calibrated, so any of it may be false" in page and "To calibrate" in page
    assert not re.search("Doubtful:|Highlighted|Passed|`", page)
    assert "The two answers have the same words" in page
    assert "Findings need a calibration" in page and "not the chance that one is true" in page
    assert not re.search(r"VATS|\bnats?\b|token|attention|probability", page, re.IGNORECASE)


@pytest.mark.parametrize(("text", "why"), [("Yes.", "found none"), ("没有胸腔积液。", "English")])
def test_an_answer_that_was_not_checked_never_looks_clean(vlm, text, why):
    page = for_clinicians(saying(vlm, text, method="plain"))
    assert re.search(f"Not checked, so any of it may be false. [^.]*{why}", page)
    assert "Doubtful:" not in page


def test_a_sentence_that_was_not_checked_is_neither_doubted_nor_passed(explanation):
    text = "A mass. Kein Erguss."
    claims = [claim(text, 2, 6, 0.499), claim(text, 8, 20, 0, Stance.UNCHECKED)]
    plain = replace(explanation.plain, answer=Answer(text, "plain", "end", claims=claims))
    page = for_clinicians(replace(explanation, plain=replace(plain, attention=None)))
    assert "Doubtful: 1 of 1 statement. Part of it is not checked." in page
    assert "support 0.49" in page and page.count("Kein Erguss") == 1


def answer_of(text, **fields):
    return Answer(text, "plain", "end", claims=[replace(c, **fields) for c in find_claims(text)])


def test_what_only_one_answer_says_goes_by_findings_and_not_by_words():
    one = answer_of("Pacemaker. No pneumothorax. The heart is enlarged. Left effusion. A mass.")
    other = answer_of("Cardiomegaly. There is a mass. Right effusion.")
    assert [c.label for c in only_in(one, other)] == ["Left effusion", "pneumothorax", "Pacemaker"]
    assert [c.label for c in only_in(other, one)] == ["Right effusion"]


def test_long_answers_that_differ_all_over_are_listed_and_not_underlined(explanation):
    texts = ("There is a mass in the liver. " * 8, "No fracture was seen on this film. " * 8)
    plain, steered = (replace(explanation.plain, answer=answer_of(each)) for each in texts)
    shown = replace(explanation, plain=replace(plain, attention=None), steered=steered)
    page = for_clinicians(shown)
    assert "<u>" not in shown.html() and "only ranks them" not in page.partition("How far")[0]
    assert (
        page.index("What the model saw") < page.index("fracture (absent)") < page.index("No frac")
    )


@pytest.mark.parametrize(
    "text",
    [
        "Left and right effusions.",
        "An effusion is seen on the left. One more effusion on the right.",
    ],
)
def test_each_side_is_its_own_statement_and_is_named(text):
    marked = mark(text, answer_of(text, calibrated=True, passed=True).claims)
    assert [each.label.rstrip("s") for each in marked.passed] == ["left effusion", "right effusion"]


def test_nothing_is_both_withheld_and_said_or_both_uncertain_and_passed():
    said = answer_of("Two dogs.", calibrated=True, support=0.4).claims
    marked = mark("Two dogs.", said, find_claims("A dog and a cat."))
    assert [each.thing for each in marked.withheld] == ["cat"]
    assert (marked.uncertain, marked.passed) == (said, [])
