"""The page of `explain` in Chromium: a tiny model's evidence, under invented answers."""

import base64
import io
import subprocess
from dataclasses import replace

import numpy as np
import pytest
import tiny
from PIL import Image

from medvcd_sdk import load
from medvcd_sdk.claims import Claim, Stance, find_claims
from medvcd_sdk.explain import explain

MARKUP = '</script></iframe><img src=x onerror="alert(1)"> {{ 7 * 7 }} &amp;'
FILLER = " It was read with care, and then it was read again." * 20
PLAIN = f"There is a left effusion. No fracture is seen.{FILLER} So it ends plainly."
STEERED = f"There is a right effusion. No fracture is seen.{FILLER} So it ends steered."


def saying(evidence, text, vetoed=()):
    tokens = [f" {word}" for word in text.split()]
    claims = [
        replace(claim, support=0.5, calibrated=True, doubtful=doubted, passed=not doubted)
        for claim in find_claims(text)
        for doubted in ["effusion" in claim.text]
    ]
    answer = replace(
        evidence.answer,
        text=text,
        tokens=tokens,
        probabilities=[0.1] * len(tokens),
        image_dependence=[1.0] * len(tokens),
        claims=claims,
        vetoed=vetoed,
    )
    rows = np.zeros(len(tokens), int)
    kept = None if evidence.kept is None else evidence.kept[rows]
    return replace(evidence, answer=answer, attention=evidence.attention[rows], kept=kept)


def veto(text):
    span = (STEERED.index("right"),) * 2
    return Claim(text=text, span=span, thing=text, stance=Stance.HEDGED, anchor=0, support=0.3)


@pytest.fixture(scope="module")
def found(smolvlm_folder):
    found = explain(load(smolvlm_folder), tiny.picture(), "Why?", max_new_tokens=1)
    steered = saying(found.steered, STEERED, [veto("pneumothorax")])
    return replace(found, plain=saying(found.plain, PLAIN), steered=steered)


def ready(page):
    page.locator(".answer").last.locator("[aria-selected]").wait_for()
    return page.locator(".answer").last.locator("span")


def test_doubts_vetoes_and_differences_come_first(found, open_page, tmp_path):
    page = open_page(found.save(tmp_path / "page.html"))
    plain, steered = page.locator("#claims article").all()
    assert plain.locator(".text u").all_inner_texts() == ["left", "plainly"]
    assert steered.locator(".text u").all_inner_texts() == ["right", "steered"]
    assert steered.locator(".text mark").all_inner_texts() == ["", "right effusion"]
    assert steered.locator(".text").inner_text() == STEERED
    assert "the check did not confirm it" in steered.locator(".doubtful").inner_text()
    assert "pneumothorax (possible)" in steered.locator(".withheld").inner_text()
    assert "fracture (absent)" in steered.locator(".passed").inner_text()
    assert page.locator("#apart b").all_inner_texts() == ["left effusion", "right effusion"]
    assert steered.locator("mark").last.bounding_box()["y"] < 844


def test_a_phone_opens_with_the_image_and_a_statement_leads_to_its_map(found, open_page, tmp_path):
    page = open_page(found.save(tmp_path / "page.html"), width=390)
    tokens, (image, apart) = ready(page), (page.locator(p) for p in ("#seen img", "#apart b"))
    assert image.bounding_box()["y"] < apart.last.bounding_box()["y"] < 800
    image.click()
    assert page.locator("#zoom[open] img").bounding_box()["width"] == 390
    page.click("#zoom img")
    assert page.locator("#zoom img").bounding_box()["width"] > 900
    page.click("#zoom button")
    apart.last.click()
    assert page.inner_text("#chosen").startswith('Med-VCD: " effusion."')
    assert 0 < tokens.nth(4).bounding_box()["y"] < page.locator("#heat").bounding_box()["y"] < 844


def test_a_token_draws_its_own_map(found, open_page, tmp_path):
    # The third token looks at the top right cell, and the fourth at the bottom left.
    attention, cells = np.zeros_like(found.steered.attention), np.flatnonzero(found.steered.visual)
    attention[2, cells[3]] = attention[3, cells[12]] = 0.5
    found = replace(found, steered=replace(found.steered, attention=attention))
    page = open_page(found.save(tmp_path / "page.html"))

    def tinted():
        url = page.locator("#heat canvas").evaluate("canvas => canvas.toDataURL()")
        drawn = Image.open(io.BytesIO(base64.b64decode(url.partition(",")[2]))).convert("RGB")
        differs = np.asarray(drawn) != np.asarray(found.views[0].image)
        return np.argwhere(differs.reshape(4, 8, 4, -1).any((1, 3))).tolist()

    ready(page).nth(2).click()
    assert "Attention on the image: 50%" in page.inner_text("#chosen")
    assert tinted() == [[0, 3]]
    page.keyboard.press("ArrowRight")
    assert tinted() == [[3, 0]]
    page.keyboard.press("Shift+Tab")
    assert page.inner_text("#chosen").startswith("Plain")
    assert "VATS is off" in page.inner_text("#kept")


def test_on_a_phone_a_tapped_words_result_is_on_the_screen(found, open_page, cut_off, tmp_path):
    page = open_page(found.save(tmp_path / "page.html"), width=390)
    ready(page)
    assert cut_off(page) == []
    for mark, words in zip(
        page.locator(".text mark").all()[1:], ("pneumo", "confirm"), strict=True
    ):
        mark.click()
        note = mark.evaluate("mark => ({ ...getComputedStyle(mark, '::before') })")
        assert words in note["content"] and note["position"] == "fixed"
    for token in (page.locator(".answer span").nth(3), ready(page).last):
        token.click()
        assert token.inner_text() in page.inner_text("#chosen")
        word, panel = token.bounding_box(), page.locator("#panel").bounding_box()
        assert 0 <= word["y"] <= panel["y"] - word["height"]
        for part in page.locator("#chosen, #panel canvas").all():
            box = part.bounding_box()
            assert box["y"] + box["height"] <= 844


def test_a4_has_whole_answers_with_their_shading(found, open_page, printed, program, tmp_path):
    page = open_page(found.save(tmp_path / "page.html"))
    ready(page)
    words = printed(page)
    assert words.count("plainly.") == words.count("steered.") == 2
    assert "pneumothorax" in words and "of its attention" in words
    subprocess.run([program("pdftoppm"), "-r", "40", "printed.pdf", "a4"], cwd=tmp_path, check=True)
    sheets = [np.asarray(Image.open(path), int) for path in sorted(tmp_path.glob("a4-*"))]
    assert (np.abs(sheets[0] - (255, 217, 120)).max(2) < 10).sum() > 20  # The doubtful claims.
    assert sum((np.abs(each - (177, 188, 204)).max(2) < 3).sum() for each in sheets[1:]) > 2000


@pytest.mark.parametrize("in_notebook", [False, True])
def test_users_text_stays_text(found, open_page, tmp_path, in_notebook):
    steered = saying(found.steered, STEERED, [veto(MARKUP)])
    answer = replace(steered.answer, text=STEERED + MARKUP)
    answer = replace(answer, tokens=[MARKUP, *answer.tokens[1:]])
    found = replace(found, question=MARKUP, model=MARKUP, steered=replace(steered, answer=answer))
    path = tmp_path / "page.html"
    path.write_text(found._repr_html_() if in_notebook else found.html(), "utf-8")
    page = open_page(path)
    page = page.frame_locator("iframe") if in_notebook else page
    assert ready(page).first.inner_text() == page.locator("h1").inner_text() == MARKUP
    assert page.locator(".text").last.inner_text().endswith(MARKUP)
    assert MARKUP in page.locator(".withheld li").inner_text()
    assert MARKUP in page.locator(".text .gap").get_attribute("data-note")
