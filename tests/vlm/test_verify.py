"""`verify` on tiny random models, with invented texts."""

import json
from dataclasses import replace

import original_layouts
import pytest
import tiny
from flamingo_layout import write_med_flamingo
from typer.testing import CliRunner

from medvcd_sdk import load
from medvcd_sdk.checking.grounded import Grounded
from medvcd_sdk.claims import find_claims
from medvcd_sdk.cli import app
from medvcd_sdk.errors import InputError, UnsupportedError
from medvcd_sdk.plugin.method import Need

REPORT = "  There is a small left effusion. Pneumothorax is not seen.\nPossible pneumonia."


@pytest.fixture(scope="module")
def vlm(smolvlm_folder):
    return load(smolvlm_folder, device_map="cpu")


def supports(claims):
    return pytest.approx([claim.support for claim in claims], abs=1e-4)


def test_each_claim_has_its_span_and_a_support_that_rests_on_the_image(vlm):
    claims = vlm.verify(tiny.picture(), REPORT)
    assert [claim.stance for claim in claims] == ["asserted", "denied", "hedged"]
    assert [replace(claim, support=0) for claim in claims] == find_claims(REPORT)
    assert all(REPORT[slice(*c.span)] == c.text and 0 < c.support < 1 for c in claims)
    assert [c.support for c in vlm.verify([tiny.picture(1)] * 2, REPORT)] != supports(claims)
    assert vlm.verify(tiny.picture(), "Yes.") == []


def test_whole_prompts_give_what_the_shared_prefix_does_and_the_image_is_encoded_once(
    vlm, monkeypatch
):
    text, encodings = "No effusion, pneumothorax or mass.", []
    hook = vlm.model.model.vision_model.register_forward_hook(lambda *_: encodings.append(1))
    shared = vlm.verify(tiny.picture(), text)
    refusal = {Need.REVIEW: "it is tested without"}
    monkeypatch.setattr(type(vlm.wrapped.adapter), "lacks", lambda _, need: refusal.get(need))
    assert [claim.support for claim in vlm.verify(tiny.picture(), text)] == supports(shared)
    hook.remove()
    assert len(encodings) == 1


@pytest.mark.parametrize("write", [original_layouts.write_llava_med_v1, write_med_flamingo])
def test_families_that_share_no_prefix_are_verified_too(write, tmp_path):
    written = write(tmp_path)
    vlm = load(**(written if isinstance(written, dict) else {"source": written}), device_map="cpu")
    one, other = (vlm.verify(tiny.picture(seed), "A cat.")[0].support for seed in (0, 1))
    assert 0 < one < 1 and one != other
    with pytest.raises(UnsupportedError, match=r"question first|cross-attention"):
        vlm.ask(tiny.picture(), "What?", method=Grounded())


def test_special_tokens_stay_text(vlm, monkeypatch):
    read = []
    embedding = vlm.model.get_input_embeddings()
    hook = embedding.register_forward_pre_hook(lambda _, ids: read.append(ids[0]))
    assert vlm.verify(tiny.picture(), "The <image> shows a <image>cat<global-img>.")
    hook.remove()
    assert sum(int((ids == tiny.IMAGE).sum()) for ids in read) == tiny.VISUAL_TOKENS


def test_what_is_not_english_is_not_passed_as_checked(vlm):
    english, german = vlm.verify(tiny.picture(), "There is a mass. Kein Pneumothorax.")
    assert (german.text, german.stance, german.support) == ("Kein Pneumothorax.", "unchecked", 0)
    assert not german.passed and english.support > 0
    with pytest.raises(UnsupportedError, match="English"):
        vlm.verify(tiny.picture(), "未见胸腔积液。")


def test_a_users_synonyms_reach_both_checks(smolvlm_folder, tmp_path):
    (own := tmp_path / "own.toml").write_text('[findings]\nmass = ["lump"]')
    vlm = load(smolvlm_folder, "medvcd-grounded", device_map="cpu", synonyms=own)
    ids = vlm.text.ids(" A lump.")
    bias = {(*vlm.text.ids("assistant:")[-1:], *ids[:n]): 1e3 for n in range(1, len(ids) + 1)}
    answer = vlm.ask(tiny.picture(), "What?", sequence_bias=bias, max_new_tokens=len(ids))
    assert answer.claims[0].finding == vlm.verify(tiny.picture(), "A lump.")[0].finding == "mass"


def test_bad_input_is_named(vlm):
    for text, cause in ((" ", "blank"), (None, "string"), ("A cat. " * 2000, "in parts")):
        with pytest.raises(InputError, match=cause):
            vlm.verify(tiny.picture(), text)
    with pytest.raises(InputError, match="no image"):
        vlm.verify(None, "A cat.")


def test_the_command_reads_text_a_file_or_its_input(vlm, smolvlm_folder, tmp_path):
    tiny.picture().save(image := tmp_path / "scan.png")
    (file := tmp_path / "report.txt").write_text(REPORT, "utf-8-sig", newline="\r\n")

    def verify(*arguments, **more):
        given = ["verify", image, "--model", smolvlm_folder, *arguments]
        return CliRunner().invoke(app, list(map(str, given)), **more)

    found = json.loads(verify("--file", file, "--json").stdout)["claims"]
    assert [each["support"] for each in found] == supports(vlm.verify(image, REPORT))
    printed = verify("--file", "-", input="A cat. No mass.").stdout
    assert printed.index("mass (denied, not calibrated)") < printed.index("cat")
    assert "To calibrate" in printed and "doubtful" not in printed
    judged = verify("--text", "No mass.", "--calibrated-for", "everything").stdout
    assert "calibrate" not in judged and ("doubtful" in judged or "passed" in judged)
    (own := tmp_path / "own.toml").write_text('[findings]\nmass = ["lump"]')
    found = json.loads(verify("--text", "A lump.", "--synonyms", own, "--json").stdout)["claims"]
    assert [(each["finding"], each["kind"]) for each in found] == [("mass", "finding")]
    assert "either --text or --file" in str(verify().exception)
    file.write_text(REPORT, "utf-16")
    assert "UTF-8" in str(verify("--file", file).exception)
