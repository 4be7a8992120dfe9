"""`medvcd-grounded`: its rules on a scripted model, and its plumbing on a tiny random one."""

import json
import pickle
from copy import copy
from dataclasses import replace

import pytest
import tiny
import torch
from engine.test_compiled import Interpreter
from PIL import Image
from transformers import AutoProcessor

from medvcd_sdk import MedVCD, Question, load, wrap
from medvcd_sdk.asking.forcing import teacher_forcing
from medvcd_sdk.checking import photographs
from medvcd_sdk.checking.grounded import Grounded
from medvcd_sdk.claims import find_claims
from medvcd_sdk.cli import app
from medvcd_sdk.errors import OptionError, UnsupportedError
from medvcd_sdk.plugin.review import Draft, Examination
from medvcd_sdk.testing import check_method

TOKENIZER = tiny.byte_tokenizer("<pad>", "<end>")
METHOD = Grounded(calibrated_for="everything").with_template(TOKENIZER, "\n{question} Answer:")


def written(*wordings, absent="mass", **settings):
    """The answer of a model that writes the first of `wordings` that it may, and sees all things
    but the `absent`: its text, claims and vetoed claims, and the questions of each pass."""
    passes = []

    def ask(questions):
        passes.append(texts := [TOKENIZER.decode(each.tokens) for each in questions])
        replies = [TOKENIZER.decode(each.reply).strip().lower() for each in questions]
        there = [not any(word in text for word in absent.split()) for text in texts]
        return [
            -0.1 if "show any" in text and (reply == "yes") == seen else -9
            for text, reply, seen in zip(texts, replies, there, strict=True)
        ]

    reviewer = replace(METHOD, **settings).reviewer(Examination(ask, None))
    scripts = [[*TOKENIZER.encode(each), 1] for each in wordings]
    tokens, banned, dictated, settled = [], set(), [], 0
    for step in range(1000):
        nexts = [each[len(tokens)] for each in scripts if each[: len(tokens)] == tokens]
        allowed = [token for token in nexts if (*tokens, token) not in banned]
        tokens.append(dictated.pop(0) if dictated else (allowed or nexts)[0])
        draft = Draft(0, tuple(tokens), settled, tokens[-1] == 1, [0.0] * len(tokens), 128)
        ((settled, veto, _, again),) = reviewer.review([draft], step)
        if veto is not None:
            assert veto >= settled
            banned.add(tuple(tokens[: veto + 1]))
            tokens, dictated = tokens[:veto], list(again)
        elif draft.ended:
            break
    reviewer.finish([draft])
    return TOKENIZER.decode(tokens[:-1]), *reviewer.findings(0), passes


def test_an_unsupported_thing_is_replaced_and_listed_with_all_that_went_with_it():
    text, claims, vetoed, passes = written(
        "There is a tube. There is a mass and an effusion. There is a rib.",
        "There is a tube. There is a cyst. There is a rib.",
    )
    assert [text[slice(*claim.span)] for claim in claims] == ["tube", "cyst", "rib"]
    assert not any(claim.doubtful for claim in claims)
    assert [(c.text, c.doubtful) for c in vetoed] == [("mass", True), ("effusion", False)]
    assert vetoed[0].span == (text.index("cyst"),) * 2
    assert len(passes) == 4


@pytest.mark.parametrize(
    "first",
    [
        "There is no tube.",
        "A mass is not seen.",
        "The lungs are clear and a mass at the apex is not seen.",
        "There may be a mass.",
        "A mass cannot be excluded.",
        "There is a mass, but no effusion.",
        "There is a mass, possibly a cyst.",
        "The mass is large.",
        "Yes, there is a mass.",
        "B. A mass",
        "Kein mass im Bild.",
    ],
)
def test_denials_hedges_and_closed_answers_are_flagged_and_never_vetoed(first):
    absent = "rib" if "tube" in first else "mass"
    other = first.replace("mass", "rib").replace("tube", "rib")
    text, claims, vetoed, _ = written(first, other, absent=absent)
    assert (text, vetoed) == (first, [])
    assert [
        replace(claim, support=0, calibrated=False, doubtful=False, passed=False)
        for claim in claims
    ] == find_claims(first)
    about = [claim for claim in claims if "mass" in claim.text or "tube" in claim.text]
    assert about[0].passed == (about[0].stance == "denied" and absent == "mass")


@pytest.mark.parametrize(
    ("first", "second"),
    [
        ("There is mass.", "There is absence of effusion."),
        ("There is mass.", "There is possibly a mass."),
        ("There is a mass.", "There is a rib, but no mass."),
        ("A tube and mass are seen.", "A tube and rib are not seen."),
        ("Mass is seen.", "Effusion is not seen."),
    ],
)
def test_a_rewrite_that_changes_a_stance_is_undone(first, second):
    text, claims, vetoed, _ = written(first, second)
    assert (text, vetoed) == (first, [])
    assert [claim.thing for claim in claims if claim.doubtful] == ["mass"]


@pytest.mark.parametrize("settings", [{"budget": 0}, {"veto_below": 0}])
def test_a_claim_that_stays_keeps_its_low_support(settings):
    text, (claim,), vetoed, _ = written("There is a mass.", "There is a rib.", **settings)
    assert (text, claim.doubtful, vetoed) == ("There is a mass.", True, [])


@pytest.mark.parametrize(("calibrated_for", "thing"), [("auto", "cat"), ("objects", "mass")])
def test_nothing_is_withheld_or_judged_without_a_calibration(calibrated_for, thing):
    first, settings = f"There is a {thing}.", {"calibrated_for": calibrated_for, "absent": thing}
    text, (claim, *_), vetoed, _ = written(first, "There is a dog.", **settings)
    assert (text, vetoed) == (first, []) and claim.support < 0.5
    assert not (claim.calibrated or claim.doubtful or claim.passed)


def test_an_object_is_not_withheld_at_the_cost_of_a_finding():
    settings = {"calibrated_for": "objects", "absent": "cat"}
    assert written("There is a cat.", "There is a dog.", **settings)[0] == "There is a dog."
    first = "There is a cat and a mass."
    assert written(first, "There is a dog.", **settings)[0] == first


@pytest.fixture(scope="module")
def vlm(smolvlm_folder):
    return load(smolvlm_folder, "medvcd-grounded", device_map="cpu")


def talking(vlm, *wordings):
    """A `sequence_bias` under which the tiny model says the first of these that it may."""
    start, bias = vlm.text.ids("assistant:")[-1:], {}
    for rank, text in enumerate(wordings):
        ids = (*start, *vlm.text.ids(text), 1)
        for end in range(2, len(ids) + 1):
            bias.setdefault(ids[:end], 1000.0 - 200 * rank)
    return {"sequence_bias": bias, "max_new_tokens": 48}


STRICT = Grounded(calibrated_for="everything", veto_below=1, budget=0.15, refresh_every=8)
TALK = (" A rib is on a cat.", " A rib is on a dog.")


@pytest.mark.filterwarnings("ignore:Rows")
@pytest.mark.parametrize("every", [1, 3])
def test_a_row_equals_its_solo_run_and_its_stream(vlm, every):
    search = {"method": replace(STRICT, check_every=every), **talking(vlm, *TALK)}
    asked = [(tiny.picture(), "What?"), (tiny.picture(1), "And where?"), (None, "Why?")]
    *answers, blind = vlm.ask_batch(asked, on_error="raise", **search)
    assert (blind.text, blind.claims, blind.method) == (TALK[0].strip(), (), "plain")
    for question, answer in zip(asked, answers, strict=False):
        assert answer.text == "A rib is on a dog."
        assert [answer.text[slice(*claim.span)] for claim in answer.claims] == ["rib", "dog"]
        assert [claim.text for claim in answer.vetoed] == ["cat"]
        stream = vlm.stream(*question, **search)
        assert "".join(stream) == answer.text
        solo = [claim.support for claim in (*stream.answer.claims, *stream.answer.vetoed)]
        assert solo == pytest.approx(
            [c.support for c in (*answer.claims, *answer.vetoed)], abs=1e-4
        )


@pytest.mark.parametrize("search", [{}, {"do_sample": True, "seed": 0}])
def test_the_engine_puts_a_first_wording_back(vlm, search):
    talk = talking(vlm, " There is air.", " There is possibly air.")
    answer = vlm.ask(tiny.picture(), "What?", method=STRICT, **talk, **search)
    assert (answer.text, answer.vetoed, len(answer.claims)) == ("There is air.", (), 1)


def test_claims_end_at_a_stop_string_and_a_choice_has_none(vlm):
    talk = talking(vlm, " A rib. A cat.")
    answer = vlm.ask(tiny.picture(), "What?", method=Grounded(budget=0), stop_strings="A c", **talk)
    assert [claim.text for claim in answer.claims] == ["rib"]
    asked = [Question(tiny.picture(), "Is it?", ["yes", "no"])]
    (free,) = vlm.ask_batch(asked, method=STRICT, constrain=False, **talking(vlm, *TALK))
    assert (free.text, free.claims, free.vetoed) == (TALK[0].strip(), (), ())
    assert vlm.ask_batch(asked, method=STRICT)[0].choices == pytest.approx(free.choices, abs=1e-5)


def test_wrap_needs_a_template_and_then_agrees_with_load(vlm, smolvlm_folder):
    inputs = vlm.text.encode(vlm.text.conversations([Question(tiny.picture(), "What?")]))
    with pytest.raises(OptionError, match="with_processor"):
        wrap(vlm.model, Grounded()).generate(**inputs)
    tail = "<fake_token_around_image>{question}<end_of_utterance>\nassistant:"
    methods = [
        STRICT.with_processor(AutoProcessor.from_pretrained(smolvlm_folder)),
        STRICT.with_template(vlm.prompter.tokenizer, tail),
        pickle.loads(pickle.dumps(STRICT.with_prompter(vlm.prompter))),
    ]
    found = []
    for method in methods:
        wrap(vlm.model, method).generate(**inputs, **talking(vlm, *TALK), on_review=found.append)
    assert found[0].findings(0)[1]
    assert found[0].findings(0) == found[1].findings(0) == found[2].findings(0)
    check_method(vlm.wrapped.method, vlm.model, inputs)
    check_method(replace(vlm.wrapped.method, calibrated_for="objects"), vlm.model, inputs)


def test_without_vetoes_or_a_contrast_it_is_vats_and_sac(vlm):
    methods = Grounded(alpha=0, budget=0), MedVCD(alpha=0)
    ours, theirs = (vlm.ask(tiny.picture(), "What?", method=m, max_new_tokens=9) for m in methods)
    torch.testing.assert_close(ours.probabilities, theirs.probabilities, atol=1e-5, rtol=0)


def test_by_default_an_unfitted_model_writes_what_medvcd_does_and_says_so(vlm):
    ours, theirs = (
        vlm.ask(tiny.picture(), "What?", method=method, **talking(vlm, *TALK))
        for method in (Grounded(veto_below=1), MedVCD())
    )
    torch.testing.assert_close(ours.image_dependence, theirs.image_dependence, atol=1e-5, rtol=0)
    torch.testing.assert_close(ours.probabilities, theirs.probabilities, atol=1e-5, rtol=0)
    assert ours.text == theirs.text and len(ours.claims) == 2 and not ours.vetoed
    assert "To calibrate" in ours.note and theirs.note is None


def test_in_one_batch_only_the_photograph_is_calibrated(vlm, monkeypatch):
    for module in ("photographs", "answers"):
        monkeypatch.setattr(f"medvcd_sdk.checking.{module}.is_fitted_model", lambda model: True)
    monkeypatch.setattr(photographs, "_MEDICAL", [("Is it?", ("yes", "no"), 1.1)])
    red, grey = (Image.effect_noise((32, 32), 50).convert("RGB") for _ in range(2))
    red.paste("red", (0, 0, 16, 32))
    search = {"method": replace(STRICT, calibrated_for="auto"), **talking(vlm, *TALK)}
    asked = [(image, "What?") for image in (grey, red, [red, red])]
    scan, photograph, pair = vlm.ask_batch(asked, on_error="raise", **search)
    assert (scan.text, pair.text, photograph.text) == tuple(TALK[i].strip() for i in (0, 0, 1))
    assert [claim.calibrated for claim in photograph.claims] == [False, True]  # "rib", "dog".
    assert vlm.verify(red, "A cat.")[0].calibrated and not vlm.verify(grey, "A cat.")[0].calibrated
    monkeypatch.setattr(photographs, "_MEDICAL", [("Is it?", ("yes", "no"), 0)])
    assert not vlm.verify(red, "A cat.")[0].calibrated


def test_a_processor_that_overrules_every_draft_is_not_taken_for_endless_vetoes(vlm):
    wanted = vlm.text.ids(" a b c d e f g h i j k l m n o p")
    search = teacher_forcing(lambda step: [wanted[step]] * 2, len(wanted)) | {"method": STRICT}
    answers = vlm.ask_batch([(tiny.picture(seed), "What?") for seed in (0, 1)], **search)
    assert [tuple(answer.token_ids) for answer in answers] == [wanted] * 2


def test_compiled_steps_go_back_as_others_do(vlm):
    compiled = copy(vlm)
    compiled.wrapped.compiler = Interpreter()
    search = {"method": STRICT, **talking(vlm, *TALK)}
    ours, theirs = (each.ask(tiny.picture(), "What?", **search) for each in (compiled, vlm))
    assert compiled.wrapped.compiler.traces and ours.vetoed
    torch.testing.assert_close(ours.probabilities, theirs.probabilities, atol=1e-4, rtol=0)


def test_what_does_not_apply_is_refused_by_name(vlm):
    with pytest.raises(UnsupportedError, match="num_beams=1"):
        vlm.ask(tiny.picture(), "What?", num_beams=2)
    with pytest.raises(OptionError, match="objects, everything"):
        Grounded(calibrated_for="scans")


def test_a_run_with_several_seeds_records_the_claims(smolvlm_folder, tmp_path):
    tiny.picture().save(tmp_path / "a.png")
    (data := tmp_path / "questions.csv").write_text("image,question,answer\na.png,What?,a rib\n")
    given = f"run --model {smolvlm_folder} --data {data} --images {tmp_path} --out {tmp_path}/run"
    more = "--methods medvcd-grounded --seeds 0,1 --max-new-tokens 4"
    app([*given.split(), *more.split()], standalone_mode=False)
    (answers,) = tmp_path.glob("run/answers*")
    records = list(map(json.loads, answers.read_text("utf-8").splitlines()))
    ours = [each for each in records if each["method"] == "medvcd-grounded"]
    assert {each["seed"] for each in ours} == {0, 1} and all("vetoed" in each for each in ours)
