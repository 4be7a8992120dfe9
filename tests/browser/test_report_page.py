import csv
import io
import json
import subprocess
from base64 import b64decode
from itertools import product

import numpy as np
import pytest
from PIL import Image

from medvcd_sdk.evaluation.items import FORMAT, Record
from medvcd_sdk.evaluation.report import pictures
from medvcd_sdk.evaluation.report.writing import write_report
from medvcd_sdk.evaluation.scoring import score

MARKUP = "</script><img src=x onerror=alert(1)>&amp; <!--"
LONG = "medvcd(alpha=0.5,beta=0.1,keep_ratio=0.8,plausibility=0.1,layers=(1,2,3))"
ODD = "(α=½) é中😀 50% $x^_$ \\input{a} [*] ~&#"
# The items that each method gets wrong.
WRONG = {"plain": range(20), LONG: [0, 1, 59], MARKUP: range(1, 21), ODD: range(20)}


def answers():
    for (method, wrong), n in product(WRONG.items(), range(60)):
        gold = ("yes", "no")[n % 2]
        yield Record(
            id=str(n),
            method=method,
            family=method,
            model="model",
            dataset="scans",
            image=f"{n}.png",
            kind="yes_no",
            category=("anatomy", "measurement", "symptom", "technique")[n % 4],
            question=MARKUP if n == 0 else f"Is finding {n} there?",
            gold=gold,
            reply=("no", "yes")[n % 2] if n in wrong else gold,
            confidence=0.5 + n / 200,
            seconds=1.0,
            new_tokens=7,
        )


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("run")
    for n in range(60):
        image = Image.new("L", (64, 64), 4 * n)
        image.putpixel((0, 0), 255)
        image.save(folder / f"{n}.png")
    lines = [record.to_line() for record in answers()]
    (folder / "answers.jsonl").write_text("".join(lines))
    manifest = {"format": FORMAT, "expected_answers": len(lines), "settings": {}}
    (folder / "manifest.json").write_text(json.dumps(manifest))
    return folder


@pytest.fixture(scope="module")
def report(run):
    return write_report(score(run), run / "report", images=run)[0]


def listed(page):
    return [text.split()[1] for text in page.locator(".words > small").all_inner_texts()]


def test_it_opens_with_what_won_and_marks_the_best(open_page, report):
    page = open_page(report)
    assert page.inner_text("body").startswith(f"{LONG} beat plain decoding")
    assert page.locator(".scores").first.locator("strong").all_inner_texts() == ["95.0"]
    assert page.evaluate("[...document.images].slice(0, 4).every((it) => it.naturalWidth)")


def test_a_methods_wrong_answers_are_found_with_their_images(open_page, report):
    page = open_page(report)
    page.select_option("#arm", label=LONG)
    page.select_option("#result", label="Wrong")
    assert listed(page) == ["0", "1", "59"]
    with (report.parent / "items.csv").open(encoding="utf-8-sig") as file:
        rows = [row for row in csv.DictReader(file) if row["method"] == LONG]
    assert [row["id"] for row in rows if row["result"] == "wrong"] == listed(page)
    page.select_option("#result", label="Broken")
    assert listed(page) == ["59"] and page.locator(".answer").count() == 4
    page.click(".pictures button")
    shown = b64decode(page.get_attribute("#zoom[open] img", "src").partition(",")[2])
    assert np.median(Image.open(io.BytesIO(shown))) == pytest.approx(4 * 59, abs=1)
    page.keyboard.press("Escape")
    page.fill("#search", "no such words")
    assert "0 of 60 items" in page.inner_text("#count")


def test_paging_reaches_every_item_once(open_page, report):
    page = open_page(report)
    seen = listed(page)
    while page.is_enabled("#next"):
        page.click("#next")
        seen += listed(page)
    assert seen == [str(n) for n in range(60)]
    page.get_by_label("Category").select_option(label="symptom")
    assert listed(page) == [str(n) for n in range(2, 60, 4)]


def test_after_back_the_list_matches_its_filters(open_page, report):
    page = open_page(report)
    page.select_option("#arm", label="plain")
    page.select_option("#result", label="Wrong")
    page.get_by_label("Category").select_option(label="symptom")
    page.click("figcaption a")
    page.go_back()
    assert page.input_value("#result") == "Wrong" and listed(page) == ["2", "6", "10", "14", "18"]


def test_it_links_its_tables_and_explains_its_columns(open_page, report):
    page = open_page(report)
    links = page.locator("nav a:not([href^='#'])").all_inner_texts()
    assert {"report.csv", "report.tex"} <= set(links)
    assert all((report.parent / name).is_file() for name in links)
    assert "60 items on 60 images" in page.inner_text("h2")
    assert all(term in page.inner_text("#legend") for term in ("Majority is", "Acc-A,"))


def test_users_text_stays_text(open_page, report):
    page = open_page(report)
    assert page.locator("article h3").first.inner_text() == MARKUP
    assert MARKUP in page.locator(".scores").first.inner_text()
    assert MARKUP in page.locator("#arm option").all_inner_texts()
    assert page.locator("img[src=x]").count() == 0


@pytest.mark.parametrize("width", [320, 390, 840])
def test_nothing_is_cut_off_on_a_small_screen(open_page, cut_off, report, width):
    page = open_page(report, width)
    assert cut_off(page) == []
    assert all(cell.is_visible() for cell in page.locator("td[data-label=Verdict]").all())


def test_it_prints_every_figure_item_and_image(open_page, printed, program, report, tmp_path):
    page = open_page(report)
    figures = page.locator(".scores td").all_inner_texts()
    text = printed(page)
    assert all(word in text for figure in figures for word in figure.split())
    assert all(f"Is finding {n} there?" in text for n in range(1, 60))
    images = subprocess.check_output([program("pdfimages"), "-list", tmp_path / "printed.pdf"])
    assert images.count(b" jpeg ") == 60
    assert len(listed(page)) == 25


def test_many_images_load_from_beside_the_page(open_page, run, tmp_path, monkeypatch):
    monkeypatch.setattr(pictures, "MOST_EMBEDDED", 10)
    page = open_page(write_report(score(run), tmp_path, images=run)[0])
    assert page.locator("article img").first.get_attribute("src").startswith("report-images/")
    widths = page.locator("article img").evaluate_all("all => all.map((it) => it.naturalWidth)")
    assert widths == [64] * 25


def test_the_latex_compiles_with_labels_and_the_best_in_bold(report, program, pdf_text, tmp_path):
    fragment = (report.parent / "report.tex").read_text("utf-8")
    (tmp_path / "report.tex").write_text(fragment, "utf-8")
    (tmp_path / "paper.tex").write_text(
        r"\documentclass{article}\usepackage{booktabs,graphicx}\begin{document}"
        r"See table \ref{tab:scans:summary}. \input{report}\end{document}"
    )
    command = [program("pdflatex"), "-halt-on-error", "-interaction=batchmode", "paper.tex"]
    for _ in range(2):
        subprocess.run(command, cwd=tmp_path, check=True, capture_output=True)
    assert "Overfull" not in (tmp_path / "paper.log").read_text(errors="replace")
    text = pdf_text(tmp_path / "paper.pdf")
    assert "See table 1." in text and "[U+4E2D]" in text and "50% $x" in text
    assert r"\textbf{95.0}" in fragment and "95.0 [86.3, 98.3]" in text
