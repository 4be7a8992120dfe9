"""Every sentence here is invented, but for the reports in the last test."""

import json
import re
import subprocess
import sys
import tempfile

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from medvcd_sdk.checking import support
from medvcd_sdk.claims import Stance, find_claims, language, sentences

MARKS = {Stance.ASSERTED: "", Stance.DENIED: "-", Stance.HEDGED: "?"}
quick = settings(max_examples=100, derandomize=True, deadline=None)


def read(text):
    return " | ".join(MARKS[claim.stance] + claim.thing for claim in find_claims(text))


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("A man holds a red tennis racket.", "man | tennis racket"),
        ("The image features a bear next to a sink.", "bear | sink"),
        ("A cat rests on the dining table in the background.", "cat | dining table"),
        ("There is a group of people, a stop sign and an orange.", "people | stop sign | orange"),
        ("The man is not wearing a helmet.", "man | -helmet"),
        ("The room doesn’t contain any chairs.", "room | -chairs"),
        ("A dog sits by a box, possibly a suitcase.", "dog | box | ?suitcase"),
        ("Not only a cat but also a dog.", "cat | dog"),
        ("A large stuffed bear holds a remote control.", "stuffed bear | remote control"),
        ("The items in the basket include shoes.", "basket | shoes"),
        ("No effusion, heart size normal.", "-effusion | -cardiomegaly"),
        ("Mild cardiomegaly.", "cardiomegaly"),
        ("There is a small left pleural effusion.", "pleural effusion"),
        ("No effusion", "-effusion"),
        ("\x1b[1;32mNo effusion\x1b[0m", "-effusion"),
        ("NO EFFUSION.", "-effusion"),
        ("There is no\npneumothorax.", "-pneumothorax"),
        ("There is no\r\npneumothorax.", "-pneumothorax"),
        ("No effusion\nCardiomegaly", "-effusion | cardiomegaly"),
        ("- no effusion\n- cardiomegaly", "-effusion | cardiomegaly"),
        ("No effusion.Cardiomegaly.", "-effusion | cardiomegaly"),
        ("No 2.5 cm nodule or mass.", "-2.5 cm nodule | -mass"),
        ("Edema without pneumothorax or consolidation.", "edema | -pneumothorax | -consolidation"),
        ("No evidence of mass, scarring, or infiltrate.", "-mass | -scarring | -infiltrate"),
        ("No large effusion.", "-large effusion"),
        ("No opacity in the left lung.", "-opacity in the left lung"),
        ("No acute, displaced rib fracture.", "-acute, displaced rib fracture"),
        ("No opacity to suggest pneumonia.", "-opacity | -pneumonia"),
        ("No effusion, but there is edema.", "-effusion | edema"),
        ("No effusion and the heart is enlarged.", "-effusion | enlarged heart"),
        ("No pneumothorax, small effusion.", "-pneumothorax | effusion"),
        ("No change in the effusion.", "effusion"),
        ("Effusion is not seen.", "-effusion"),
        ("Effusion isn't visible.", "-effusion"),
        ("Pneumonia was ruled out.", "-pneumonia"),
        ("Mass, effusion or edema is not seen.", "-mass | -effusion | -edema"),
        ("There is edema and effusion is not seen.", "edema | -effusion"),
        ("The effusion seen on the prior study has resolved.", "-effusion"),
        ("The effusion, which was small, is no longer present.", "-effusion"),
        ("The effusion has not resolved.", "effusion"),
        ("The effusion has partially resolved.", "effusion"),
        ("Pneumothorax: none. Edema: present.", "-pneumothorax | edema"),
        ("The heart is not enlarged.", "-enlarged heart"),
        ("The heart is not enlarged and there is edema.", "-enlarged heart | edema"),
        ("The heart may be enlarged.", "?enlarged heart"),
        ("Possible pneumonia.", "?pneumonia"),
        ("Cannot exclude a small effusion.", "?small effusion"),
        ("Effusion cannot be entirely excluded.", "?effusion"),
        ("Effusion is not ruled out.", "?effusion"),
        ("Effusion may be present.", "?effusion"),
        ("Effusion is unlikely.", "?effusion"),
        ("Rule out pneumonia.", "?pneumonia"),
        ("Probably no effusion.", "?effusion"),
        ("The opacity may represent atelectasis.", "opacity | ?atelectasis"),
        ("Atelectasis vs. pneumonia.", "?atelectasis | ?pneumonia"),
        ("Is there an effusion?", "?effusion"),
        ("no rib fracture.right effusion is present.", "-rib fracture | effusion"),
        ("No pneumothorax, large right effusion.", "-pneumothorax | effusion"),
        (
            "No pneumothorax, left effusion, no mass or cyst.",
            "-pneumothorax | effusion | -mass | -cyst",
        ),
        ("No mass, effusion, large pneumothorax.", "-mass | -effusion | -large pneumothorax"),
        ("No consolidation, effusion is present.", "-consolidation | effusion"),
        ("Negative for mass, positive for edema.", "-mass | edema"),
        ("Neg. for edema.", "-edema"),
        ("The study fails to show a cyst.", "-cyst"),
        ("No mass concerning for cancer, edema, or cyst.", "-mass | -cancer | -edema | -cyst"),
        ("Hyperinflation without edema, consistent with COPD.", "hyperinflation | -edema | ?copd"),
        ("No clear cause for the edema.", "edema"),
        ("No sign of the previously seen nodule.", "-nodule"),
        ("No edema despite the effusion.", "-edema | effusion"),
        ("No abnormality other than edema.", "-abnormality | edema"),
        ("The catheter does not reach the atrium.", "catheter | atrium"),
        ("The image does not show the brain.", "-brain"),
        ("Removal of the drain and new edema.", "-drain | edema"),
        ("Cardiomegaly (no edema) and effusion.", "cardiomegaly | -edema | effusion"),
        ("Edema (-), effusion (+).", "-edema | effusion"),
        ("A cyst cannot be ruled in or out.", "?cyst"),
        ("A cyst cannot be fully and confidently excluded.", "?cyst"),
        ("The views do not allow us to exclude a cyst.", "?cyst"),
        ("The mass is not well seen.", "?mass"),
        ("Scarring or atelectasis at the base.", "?scarring | ?atelectasis at the base"),
        ("Question edema. ?pneumonia", "?edema | ?pneumonia"),
        ("The mass was not seen on the prior study.", "mass"),
        ("A mass was seen on the prior study.", ""),
        ("The prior CT showed a mass. There is now an effusion.", "effusion"),
        ("The prior CT showed a mass, which is unchanged.", "mass"),
        ("The prior film showed edema, which has resolved.", "-edema"),
        ("History of sarcoidosis, with new edema.", "edema"),
        ("At risk of aspiration.", ""),
        ("Nodule, CT is recommended to exclude cancer.", "nodule"),
        ("If there is concern for fracture, consider a rib series.", ""),
        ("Discussed with the referring surgeon.", ""),
        ("The van is parked by a sign.", "van | sign"),
        ("No signs of edema.", "-edema"),
        ("Yes.", ""),
        ("No, there is a cat.", "cat"),
        ("", ""),
    ],
)
def test_reading(text, expected):
    assert read(text) == expected


def test_a_claim_points_at_its_words():
    text = "Stable. There is a Small left pleural effusion."
    (claim,) = find_claims(text)
    assert claim.text == "Small left pleural effusion" == text[slice(*claim.span)]
    assert text[claim.anchor :] == "pleural effusion."


def test_an_attribute_is_a_claim_of_its_own():
    road, wet = find_claims("The road is not wet.")
    assert (road.attribute, wet.attribute, wet.text) == (False, True, "is not wet")


def test_repr_shows_no_words_of_the_report():
    (claim,) = find_claims("A 3 cm left adrenal myelolipoma.")
    assert not re.search("cm|left|adrenal|lipoma", repr(claim))


def test_asides_are_read_on_request():
    text = "History of lymphoma. No history of asthma."
    assert [claim.stance for claim in find_claims(text, asides=True)] == ["asserted", "denied"]


def test_no_word_makes_a_long_question():
    claims = find_claims(f"There is a {'x' * 9900}. No {'qz' * 20} {' '.join(['qz' * 20] * 30)}.")
    assert claims and max(len(claim.thing) for claim in claims) <= 160


def test_what_is_taken_for_granted_is_marked():
    claims = find_claims("The cat's collar and its paws are on a bed.")
    assert [claim.thing for claim in claims if claim.definite] == ["cat", "collar", "paws"]


@pytest.mark.parametrize(
    "text",
    [
        "Kein Pneumothorax.",
        "No hay derrame pleural.",
        "Un chat est sur la table.",
        "Herz normal groß. Lunge frei belüftet. Zwerchfell glatt begrenzt.",
        "The heart 未见胸腔积液。",
    ],
)
def test_another_language_is_unchecked_sentence_by_sentence(text):
    claims = find_claims(text)
    assert " ".join(claim.text for claim in claims) == text
    assert {(claim.stance, claim.passed) for claim in claims} == {("unchecked", False)}


def test_the_language_check_writes_no_file(monkeypatch):
    monkeypatch.setattr(tempfile, "TemporaryFile", None)
    language._detector.cache_clear()
    assert find_claims("Zwerchfell beidseits glatt begrenzt.")[0].stance == "unchecked"


@pytest.mark.parametrize(
    "text",
    [
        "Situs inversus totalis. Spina bifida occulta.",
        "Bibasilar atelectasis. Tortuous aorta. No visible pleural fluid. Pneumoperitoneum.",
    ],
)
def test_a_terse_report_is_english(text):
    assert {claim.stance for claim in find_claims(text)} - {"denied"} == {"asserted"}


FINITE = st.floats(-1e4, 1e4)


@quick
@given(FINITE, FINITE, st.floats(-1e4, 0), FINITE, st.floats(0, 50))
def test_a_firmer_yes_raises_an_assertion_and_lowers_a_denial(margin, bias, listed, fall, more):
    def supports(margin):
        signals = support.SupportSignals(bias, {"mass": margin}, {"mass": listed}, {"mass": fall})
        return [signals.checked(claim).support for claim in find_claims("A mass. No mass.")]

    (asserted, denied), (raised, lowered) = supports(margin), supports(margin + more)
    assert 0 <= asserted <= raised <= 1 and 0 <= lowered <= denied <= 1


THINGS = st.sampled_from(["pleural effusion", "cardiomegaly", "tennis racket", "zorblax", "sink"])
FRAMES = {
    "There is a {}.": Stance.ASSERTED,
    "No {}.": Stance.DENIED,
    "The {} is not seen.": Stance.DENIED,
    "Possible {}.": Stance.HEDGED,
    "A {} cannot be excluded.": Stance.HEDGED,
}
WORDS = "no not is seen the a effusion cat or and with in may possible enlarged Heart cannot be but"
PIECES = f"{WORDS} excluded there which none resolved left normal 's İ é , . ; vs. 2.5".split()
MARKUP = """** - : ? | |---| # 1. > ``` <p> </p> <td> </table> <b> &amp; <think> </think> { } [ ]
    " ( ) {"name": "present": false Findings: History: \xad"""


def texts(pieces, gaps):
    spaced = st.tuples(st.sampled_from(pieces), st.sampled_from(gaps)).map("".join)
    return st.lists(spaced, max_size=25).map("".join)


PROSE = texts(PIECES, [" "])
TEXTS = st.text(max_size=40) | texts([*PIECES, *MARKUP.split()], [" ", " ", " ", "", "\n"])


@quick
@given(st.lists(st.tuples(THINGS, st.sampled_from(list(FRAMES))), max_size=5))
def test_a_stance_stays_in_its_sentence(parts):
    text = " ".join(frame.format(thing) for thing, frame in parts)
    found = [(claim.thing, claim.stance) for claim in find_claims(text)]
    assert found == [(thing, FRAMES[frame]) for thing, frame in parts]


@quick
@given(TEXTS)
def test_spans_are_exact_and_in_order(text):
    start = 0
    for claim in find_claims(text):
        assert start <= claim.span[0] < claim.span[1]
        assert claim.text == text[slice(*claim.span)]
        assert claim.span[0] <= claim.anchor < claim.span[1]
        start = claim.span[0]
    assert "".join(text[slice(*span)] for span in sentences(text)) == text


@quick
@given(PROSE)
def test_a_text_read_as_it_is_written_gives_the_same_claims(text):
    found, done = [], 0
    for length in range(len(text) + 1):
        for span in list(sentences(text[:length], done, finished=length == len(text))):
            found += find_claims(text[:length], *span)
            done = span[1]
    assert found == find_claims(text)


def test_a_sentence_waits_for_what_follows():
    assert not list(sentences("A nodule of 2.", finished=False))
    assert list(sentences("A nodule. It", finished=False)) == [(0, 9)]


def test_torch_is_not_imported():
    code = "import sys, medvcd_sdk.claims as c; c.find_claims('A'); exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == 0


def test_real_reports_that_open_with_no_assert_no_effusion(shared_data):
    lines = (shared_data / "iu-xray" / "iuxray_test.jsonl").read_text().splitlines()
    reports = {json.loads(line)["report"] for line in lines}
    stances = [
        claim.stance
        for report in reports
        for start, end in sentences(report)
        if re.match(r"\s*(No|There (is|are) no) (?!change)", report[start:end])
        for claim in find_claims(report, start, end)
        if re.search("effusion|pneumothorax", claim.thing)
    ]
    assert len(stances) > 400
    assert set(stances) == {Stance.DENIED}
